"""Who submits, and from where."""

import os
import pwd
from collections.abc import Callable
from pathlib import Path

from benchfleet.client.shell_variables import shell_variables
from benchfleet.local.cluster import LocalCluster
from benchfleet_proto.errors import InputError
from benchfleet_proto.hosts import EVERY_NODE, home_of
from benchfleet_proto.spec import JobSpec, Origin, uses_submitters_folder
from benchfleet_proto.text import as_text


def current_owner() -> str:
    """The submitter's name, which is used for fair turns and in selectors. It is not a proof of identity."""
    if named := os.environ.get("BENCHFLEET_OWNER", "").strip() or os.environ.get("USER", "").strip():
        return as_text(named)[:128]
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def current_origin(
    owner: str, spec: JobSpec, files: Path | None, is_local: bool, notice: Callable[[str], None]
) -> Origin:
    """Describe who submits, and from where. `files` is the folder that files are shipped from, if any are."""
    variables = shell_variables(os.environ, spec, is_local, is_local and bool(LocalCluster().guests()))
    for text in variables.notices:
        notice(text)
    checkout = None
    if files:
        from benchfleet_proto.checkouts import checkout_of

        checkout = checkout_of(str(files))
    folder = _folder(must_be_named=is_local and uses_submitters_folder(spec))
    return Origin(
        owner=owner,
        folder=folder,
        home_of_folder=folder and (EVERY_NODE if is_local else home_of(folder)),
        git_commit=checkout.commit if checkout else None,
        git_dirty=checkout.dirty if checkout else None,
        search_env=variables.search,
        tuning_env=variables.tuning,
        local_tuning=tuple(variables.local_tuning),
        visibility_env=variables.visibility,
    )


def _folder(must_be_named: bool) -> str | None:
    try:
        folder = os.getcwd()
    except OSError:
        if must_be_named:
            raise InputError("the job would run in the current folder, which was deleted; change to another") from None
        return None
    if as_text(folder) == folder:
        return folder
    if must_be_named:
        raise InputError(
            f"the job would run in {as_text(folder)}, whose name is not UTF-8; rename it, or set `workdir`"
        )
    return None
