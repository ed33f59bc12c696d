"""Writing the index's file anew. SQLite leaves old rows' bytes in free pages, between live rows and in its log."""

import contextlib
import os
import sqlite3
from pathlib import Path


def write_copy(path: Path, copy: Path) -> None:
    """Write the committed rows, and nothing else, to a private file that is safe on the disk. It blocks."""
    copy.unlink(missing_ok=True)
    copy.touch(mode=0o600)
    try:
        with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as original:
            original.execute("VACUUM INTO ?", [str(copy)])
        with contextlib.closing(sqlite3.connect(copy)) as written:
            written.execute("PRAGMA journal_mode = WAL")
        with copy.open("rb") as file:
            os.fsync(file.fileno())
    except BaseException:
        copy.unlink(missing_ok=True)
        raise
