"""Which GPUs are computed on by processes outside benchfleet."""

import re
from collections.abc import Callable, Collection

from benchfleet_agent.gpus.host import Host, read


class ForeignProcesses:
    def __init__(self, host: Host, owns: Callable[[int], bool]) -> None:
        self._host = host
        self._owns = owns
        self.gpus: set[int] = set()
        self._not_ours: dict[int, set[int]] = {}
        self._surely_foreign: dict[int, int | None] = {}

    def note(self, index: int, pids: Collection[int]) -> bool:
        """Take the pids that compute on a GPU. True if that makes it foreign, or ends its being so."""
        not_ours = {pid for pid in pids if not self._owns(pid)}
        before, self._not_ours[index] = self._not_ours.get(index, not_ours), not_ours
        # A pid that is gone may be an attempt that has just ended. If it stays listed, it is in another container.
        visible = {pid for pid in not_ours if (self._host.root / f"proc/{pid}").exists()}
        lasting = visible | (not_ours & before)
        # A pid that we cannot see may be the attempt's own, unless the driver also lists one that we know as ours.
        knows_ours = len(not_ours) < len(pids)
        self._surely_foreign[index] = min(lasting if knows_ours else visible, default=None)
        changed = bool(lasting) != (index in self.gpus)
        if changed:
            self.gpus ^= {index}
        return changed

    def describe(self, index: int) -> str | None:
        if (pid := self._surely_foreign.get(index)) is None:
            return None
        name = re.sub(r"[^\w .:+-]", "?", read(self._host.root / f"proc/{pid}/comm"), flags=re.ASCII)
        return f"process {pid} ({name})" if name else f"process {pid}"
