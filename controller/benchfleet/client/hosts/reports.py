"""What `add` and `remove` say of each node. Each is a line of their `--json`."""

from msgspec import Struct

from benchfleet_proto.api import IdRange, NodeState


class Added(Struct, frozen=True, kw_only=True):
    node: str
    host: str
    """The ssh destination, or the host on which Slurm runs the allocation."""
    ok: bool
    error: str | None = None
    """Why it failed, and what to do."""
    state: NodeState | None = None
    gpus: int = 0
    upgraded: bool = False
    """True if it had been added before."""
    tunnel: bool = False
    user_unit: bool = False
    """True if systemd runs the agent, and so starts it after a boot. Otherwise it is a detached process."""
    folder: str | None = None
    """The folder on the host that holds the agent's log, settings and state."""
    allocation: str | None = None
    """The id of its Slurm job."""
    pending: str | None = None
    """Why Slurm has not started it yet."""
    seconds_left: float | None = None
    notes: list[str] = []


class Removed(Struct, frozen=True, kw_only=True):
    node: str
    ok: bool = True
    """False if its login is revoked in the fleet's folder, but a server has still to read that."""
    moved: list[int] = []
    """Jobs that still ran there, and will run elsewhere."""
    cancelled: list[IdRange] = []
    """Waiting jobs that could run only there."""
    revoked: bool = False
    """True if the node has no login now. False if that is left to do, which `notes` then explain."""
    notes: list[str] = []
