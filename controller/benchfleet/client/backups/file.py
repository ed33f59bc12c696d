"""The backup file: one gzip stream of MessagePack frames, each after its length. gzip's checksum covers them all.

This is a stored format: add fields with defaults, and never rename or remove one.
"""

import contextlib
import fcntl
import gzip
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from benchfleet_proto import FORMAT_VERSION, subjects
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import timestamp
from benchfleet_proto.units import MIB

SIGNATURE = b"benchfleet backup\n"
SUFFIX = ".backup"
DRAFT_PREFIX = ".benchfleet-backup-draft-"
MAX_FRAME_BYTES = 128 * MIB
LENGTH_BYTES = 4
STORED_OVERHEAD_BYTES = 128
"""About what the broker stores for a message beside its subject and body."""


class Head(Struct, tag=True):
    """The first frame."""

    id: str
    saved_at: float
    version: int = FORMAT_VERSION


class Consumer(Struct):
    """A subscriber's durable consumer."""

    config: dict[str, Any]
    acknowledged: int
    """The sequence up to which its subscriber has dealt with every message."""


class Stream(Struct, tag=True):
    """Opens a stream. The batches up to the next one are its messages."""

    name: str
    config: dict[str, Any]
    consumers: list[Consumer] = []


class Message(Struct, array_like=True, gc=False):
    seq: int
    subject: str
    headers: dict[str, str]
    data: bytes


class Batch(Struct, tag=True):
    messages: list[Message]


Frame = Head | Stream | Batch


class Backup(Struct, kw_only=True):
    """What a backup holds."""

    path: str
    saved_at: str = ""
    results: int = 0
    """How many finished jobs it holds."""
    stored_bytes: int = 0
    """About the room that it takes in a broker."""
    file_bytes: int = 0

    def count(self, frame: Frame) -> None:
        if isinstance(frame, Head):
            self.saved_at = timestamp(frame.saved_at)
        for message in frame.messages if isinstance(frame, Batch) else ():
            self.results += message.subject.startswith(f"{subjects.RESULTS}.")
            self.stored_bytes += len(message.subject) + len(message.data) + STORED_OVERHEAD_BYTES


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Frame).decode


def place_for_backup(named: str | Path) -> Path:
    """The file to write, which in a folder is named by the time. An earlier backup is never replaced."""
    if named in ("", "-"):
        raise InputError("a backup goes into a file; name a new one, or a folder to put one in")
    path = Path(os.path.expanduser(named))
    if os.path.isdir(path) or str(named).endswith("/"):
        path /= time.strftime(f"benchfleet-%Y-%m-%dT%H%M%SZ{SUFFIX}", time.gmtime())
    if os.path.lexists(path):
        raise InputError(f"{path} is there already; name a new file, or a folder to put one in")
    return path


def find_backup(named: str | Path) -> Path:
    """The file to read, which in a folder is its only backup."""
    if not os.path.isdir(path := Path(os.path.expanduser(named))):
        return path
    found = sorted(path.glob(f"[!.]*{SUFFIX}"))
    if len(found) > 1:
        raise InputError(f"{path} holds {len(found)} backups; name one, such as {found[-1]}")
    if not found:
        raise InputError(f"{path} is a folder with no *{SUFFIX} file in it; name the file that `backup` wrote")
    return found[0]


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that adds a frame. The file is private, and gets its name only once it is whole on the disk."""
    draft = path.with_name(DRAFT_PREFIX + os.urandom(8).hex())

    def add(frame: Frame) -> None:
        data = _encode(frame)
        with _explaining_write_errors(path):
            packed.write(len(data).to_bytes(LENGTH_BYTES) + data)

    with _explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(path.parent)
        file = open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        with contextlib.suppress(OSError):  # Where there are no locks, no draft counts as abandoned.
            fcntl.flock(file, fcntl.LOCK_EX)
        packed = gzip.GzipFile("", "wb", 1, file)
        packed.write(SIGNATURE)
    try:
        with _explaining_write_errors(path):
            packed.flush()
        yield add
        with _explaining_write_errors(path):
            packed.close()
            file.flush()
            os.fsync(file.fileno())
            draft.rename(path)
    finally:
        for opened in (packed, file):
            with contextlib.suppress(OSError):
                opened.close()
        draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove what killed backups have left. A running one holds a lock on its draft before it writes to it."""
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        with contextlib.suppress(OSError), draft.open("r+b") as file:
            if os.fstat(file.fileno()).st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()


@contextlib.contextmanager
def _explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def frames(path: Path) -> Iterator[Frame]:
    """Yield the file's frames. Damage may show only after the last, so `check` a file before acting on any."""
    is_backup = False
    try:
        with gzip.open(path) as file:
            if not (is_backup := file.read(len(SIGNATURE)) == SIGNATURE):
                raise gzip.BadGzipFile
            while length := int.from_bytes(file.read(LENGTH_BYTES)):
                frame = _decode(file.read(min(length, MAX_FRAME_BYTES)))
                if isinstance(frame, Head) and frame.version > FORMAT_VERSION:
                    raise InputError(f"{path} has format {frame.version}, from a later release; upgrade benchfleet")
                yield frame
            if file.read(1):
                raise gzip.BadGzipFile
    except EOFError as error:
        raise InputError(f"{path} is cut short; copy it again, or use another backup") from error
    except (gzip.BadGzipFile, zlib.error, msgspec.DecodeError, UnicodeDecodeError) as error:
        problem = "is damaged" if is_backup else "is damaged, or is no benchfleet backup"
        raise InputError(f"{path} {problem}; copy it again, or use another backup") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def check(path: Path) -> tuple[Head, Backup]:
    """Read the whole file. Raises `InputError` if it is damaged or partial."""
    backup, head = Backup(path=str(path)), None
    for frame in frames(path):
        backup.count(frame)
        head = frame if isinstance(frame, Head) else head
    if head is None:
        raise InputError(f"{path} is cut short; copy it again, or use another backup")
    backup.file_bytes = path.stat().st_size
    return head, backup
