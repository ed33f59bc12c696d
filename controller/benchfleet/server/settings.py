"""How a controller is set up."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_NODE_TIMEOUT_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    state_dir: Path
    node_timeout: float = DEFAULT_NODE_TIMEOUT_SECONDS
    replicas: int | None = None
    """Copies of each stream. By default a new stream gets 3 on a clustered broker, else 1, and others stay as is."""
    log_storage: int | None = None
    """The bytes that logs may take. By default they share the broker's room with artifacts."""
    broker_disk: Path | None = None
    """A folder on the disk that holds the broker's store, if that is on this host."""
    max_gpus_per_owner: int | None = None
