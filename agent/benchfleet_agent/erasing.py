"""Deleting this node's copies of what `benchfleet delete` has removed from the cluster."""

import asyncio
import contextlib
import hashlib
from pathlib import Path

from benchfleet_agent import stored
from benchfleet_agent.attempts import Attempts
from benchfleet_agent.state import StateFolder
from benchfleet_proto.messages import Erase, Erased

POLL_SECONDS = 0.05


async def erase(attempts: Attempts, state: StateFolder, order: Erase) -> Erased:
    tokens = {*order.kept, *order.lost}
    # An attempt that ran on while the node was cut off may yet ship its log, and leave a kept folder.
    while not tokens.isdisjoint(attempts.held):
        await asyncio.sleep(POLL_SECONDS)
    for token in order.lost:
        await asyncio.to_thread(stored.remove_tree, state.scratch(token))
    if tokens:
        await attempts.kept.erase(tokens)
    if order.files:
        await attempts.files.erase(order.files)
        await asyncio.to_thread(_erase_copies_for_scripts, state, set(order.files))
    return Erased(order.token, in_use=await attempts.setups.erase(order.setups))


def _erase_copies_for_scripts(state: StateFolder, digests: set[str]) -> None:
    """Delete the folders that `show --script` has put any of these files in."""
    for folder in Path(state.scratches).glob("*.files"):
        with contextlib.suppress(OSError):
            files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
            if not digests.isdisjoint(map(_digest_of, files)):
                stored.remove_tree(str(folder))


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
