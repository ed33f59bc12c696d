"""Which of the submitting shell's variables go with a submission."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from benchfleet.text.job_text import shortened
from benchfleet.text.wording import first_few
from benchfleet_proto.carried_variables import SEARCH_VARIABLES, is_carried
from benchfleet_proto.errors import InputError
from benchfleet_proto.secrecy import is_kept_back
from benchfleet_proto.spec import JobSpec
from benchfleet_proto.text import as_text
from benchfleet_proto.units import KIB
from benchfleet_proto.visible_devices import VISIBILITY_VARIABLES

MAX_TUNING_BYTES = 64 * KIB
MAX_NAMED = 20
MAX_SHOWN_CHARACTERS = 60

_NAMES_A_PLACE = re.compile(
    r"(?:PATH|DIR|HOME|ROOT|FILE|FILENAMES|PRELOAD|IFNAME|IFACE|INTERFACE|HCA|NETDEV|NET_DEVICES|IF_(?:IN|EX)CLUDE"
    r"|_HOST|_IP|ADDR|COMM_ID)$",
    re.IGNORECASE,
)


class ShellVariables(NamedTuple):
    search: dict[str, str]
    tuning: dict[str, str]
    visibility: dict[str, str]
    notices: list[str]
    local_tuning: list[str]


def shell_variables(
    shell: Mapping[str, str], spec: JobSpec, is_local: bool, has_guests: bool = False
) -> ShellVariables:
    """Choose the shell's variables that go with a job. Paths and interface names go only to the local cluster.

    If that has guests, on other hosts, their agents ignore these.
    """
    carried = ShellVariables({}, {}, {}, [], [])
    secret, local_only, not_text = [], [], []
    for name in sorted(filter(is_carried, shell)):
        value = shell[name]
        if name in spec.env or name in spec.secrets or (name in SEARCH_VARIABLES and not is_local):
            continue
        if as_text(value) != value:
            entries = value.split(":") if name.endswith("PATH") else [value]
            not_text += [f"{as_text(entry)} in {name}" for entry in entries if as_text(entry) != entry]
            if not (value := ":".join(entry for entry in entries if as_text(entry) == entry)):
                continue
        if name in SEARCH_VARIABLES:
            carried.search[name] = value
        elif is_kept_back(name, value):
            secret.append(name)
        elif not is_local and (name in VISIBILITY_VARIABLES or _names_a_place(name, value)):
            local_only.append(name)
        elif name in VISIBILITY_VARIABLES:
            carried.visibility[name] = value
        else:
            carried.tuning[name] = value
            if _names_a_place(name, value):
                carried.local_tuning.append(name)
    if sum(map(len, carried.tuning.values())) > MAX_TUNING_BYTES:
        longest = max(carried.tuning, key=lambda name: len(carried.tuning[name]))
        raise InputError(f"this shell's tuning variables take over {MAX_TUNING_BYTES // KIB} KiB; unset {longest}")
    taken = [
        f"{name}={shortened(value, MAX_SHOWN_CHARACTERS)}"
        for name, value in (carried.visibility | carried.tuning).items()
    ]
    for text, names in (
        ("taken from this shell", taken),
        ("not for added hosts, as they are about this one", [*carried.visibility, *carried.local_tuning] * has_guests),
        ("not sent, as secrets (name them in `secrets`)", secret),
        ("not sent, as they are about this host", local_only),
        ("left out, as it is not UTF-8", not_text),
    ):
        if names:
            carried.notices.append(f"{text}: {first_few(names, MAX_NAMED)}")
    return carried


def _names_a_place(name: str, value: str) -> bool:
    return "/" in value or value.startswith("~") or bool(_NAMES_A_PLACE.search(name) and not value.isdigit())
