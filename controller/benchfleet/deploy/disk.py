"""The room for a folder that need not exist yet."""

import os
import shutil
from pathlib import Path


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def room_for_store(store: Path) -> int:
    """The share of the free space that nats-server would take by itself."""
    return shutil.disk_usage(nearest_existing(store)).free * 3 // 4
