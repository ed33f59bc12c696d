"""Keeping a fleet's store with it when its folder moves, or when the store does."""

import os
import shlex
from pathlib import Path

from benchfleet.broker.fleet import Fleet
from benchfleet.broker.store import holds_streams, is_out_of_sight
from benchfleet_proto.errors import InputError


def find_store(fleet: Fleet, folder: Path) -> Path:
    """Where the store is, now that the fleet's files are in `folder`. Raises `InputError` if there are two."""
    recorded = Path(fleet.store)
    if fleet.folder and fleet.folder != str(folder) and recorded.is_relative_to(fleet.folder):
        carried = folder / recorded.relative_to(fleet.folder)
        # Three servers keep their stores on their own hosts, where this move has changed nothing.
        stayed = holds_streams(recorded) or len(fleet.servers) > 1
        return carried if holds_streams(carried) or not stayed else recorded
    # Release 0.2 kept the old path after a move, and its server then began an empty store there.
    inside = folder / "store"
    if fleet.store_is_chosen or not holds_streams(inside) or _is_same(inside, recorded):
        return recorded
    if holds_streams(recorded) or is_out_of_sight(recorded):
        raise InputError(
            f"the server is set to use the store {recorded}, but there is another in {inside}; "
            f"name the one to go on with, as in `{_naming(folder, inside)}`"
        )
    return inside


def check_new_store(fleet: Fleet, folder: Path, wanted: Path) -> None:
    """Refuse a store that would start the fleet empty while its jobs lie in the present one."""
    if holds_streams(wanted) or is_out_of_sight(wanted):
        return
    present = find_store(fleet, folder)
    if not _is_same(present, wanted) and (holds_streams(present) or (is_out_of_sight(present) and present.exists())):
        raise InputError(
            f"the fleet's jobs are in {present}, and {wanted} holds none, so nothing was changed; "
            f"stop nats-server, run `{shlex.join(['mv', '-T', str(present), str(wanted)])}`, and then this command"
        )


def _naming(folder: Path, store: Path) -> str:
    return shlex.join(["benchfleet", "init", str(folder), "--store-dir", str(store)])


def _is_same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
