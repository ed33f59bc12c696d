"""How a controller is set up."""

from dataclasses import dataclass
from pathlib import Path

from benchfleet_proto.units import GIB

DEFAULT_NODE_TIMEOUT_SECONDS = 30.0
DEFAULT_LOG_STORAGE_BYTES = 10 * GIB


@dataclass(frozen=True, kw_only=True)
class Settings:
    state_dir: Path
    node_timeout: float = DEFAULT_NODE_TIMEOUT_SECONDS
    replicas: int | None = None
    """None: 3 on a clustered broker, else 1, and existing streams stay as they are."""
    log_storage: int | None = None
    """None: the default or half the broker's room, whichever is less, and an existing stream stays as it is."""
