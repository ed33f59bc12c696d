"""Saving jobs' artifacts on this machine."""

import hashlib
import os
from collections.abc import Container
from pathlib import Path

from msgspec import Struct

from benchfleet.bus.jetstream import JetStreamError
from benchfleet.client import storing
from benchfleet.client.channel import Channel
from benchfleet_proto import subjects, transfer
from benchfleet_proto.errors import BenchfleetError, InputError
from benchfleet_proto.record import Artifact, AttemptRecord, JobRecord


class SavedArtifact(Struct, frozen=True, kw_only=True):
    """A line of `artifacts --json`."""

    job: int
    attempt: int
    rank: int
    path: str
    size: int
    sha256: str
    file: str | None = None
    """The path at which the artifact was saved."""
    error: str | None = None
    """Why the artifact was not saved."""


class _NotSaved(BenchfleetError):
    pass


def chosen_attempt(record: JobRecord, number: int | None) -> AttemptRecord | None:
    """The attempt of that number if it has ended, or by default the last one that has."""
    ended = [attempt for attempt in record.attempts if attempt.ended_at and number in (None, attempt.number)]
    return ended[-1] if ended else None


async def save_artifacts(
    channel: Channel, record: JobRecord, attempt: AttemptRecord, folder: Path
) -> list[SavedArtifact]:
    """Save an attempt's artifacts. An existing file is replaced only if it equals what another attempt brought back."""
    saved, job = [], record.id
    versions: dict[tuple[int, str], set[str]] = {}
    for artifact in (artifact for other in record.attempts for artifact in other.artifacts):
        versions.setdefault((artifact.rank, artifact.path), set()).add(artifact.sha256)
    for artifact in attempt.artifacts:
        inner = Path(str(job), f"rank{artifact.rank}" if len(attempt.nodes) > 1 else "", artifact.path)
        file, error = None, None
        try:
            await _save(channel, attempt, artifact, folder, folder / inner, versions[artifact.rank, artifact.path])
            file = str(folder / inner)
        except (_NotSaved, JetStreamError) as problem:
            error = str(problem)
        except OSError as problem:
            raise InputError(f"cannot write {folder / inner}: {problem.strerror}; choose another folder") from problem
        saved.append(
            SavedArtifact(
                job=job,
                attempt=attempt.number,
                rank=artifact.rank,
                path=artifact.path,
                size=artifact.size,
                sha256=artifact.sha256,
                file=file,
                error=error,
            )
        )
    return saved


async def _save(
    channel: Channel, attempt: AttemptRecord, artifact: Artifact, folder: Path, target: Path, ours: Container[str]
) -> None:
    named = transfer.is_plain_path(artifact.path) and transfer.is_digest(artifact.sha256)
    if not (named and 0 <= artifact.rank < len(attempt.nodes) and transfer.lies_in(str(target.parent), str(folder))):
        raise _NotSaved(f"its path leads out of {folder}")
    if _digest_to_replace(target, ours) == artifact.sha256:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    # Renamed over the target, which so is never half written, and is replaced rather than followed if it is a link.
    draft, digest = target.with_name(f".benchfleet-{os.urandom(6).hex()}"), hashlib.sha256()
    try:
        mode = 0o777 if artifact.executable else 0o666
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            for index in range(transfer.chunk_count(artifact.size)):
                subject = subjects.artifact(attempt.nodes[artifact.rank].node, attempt.token, artifact.sha256, index)
                if (data := await storing.get(channel, subjects.ARTIFACTS_STREAM, subject)) is None:
                    raise _NotSaved("it is no longer stored: it was deleted, or purged when its room ran out")
                digest.update(data)
                file.write(data)
        if digest.hexdigest() != artifact.sha256:
            raise _NotSaved("the stored copy is damaged")
        _digest_to_replace(target, ours)  # Again, as the transfer may have taken minutes.
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _digest_to_replace(target: Path, ours: Container[str]) -> str | None:
    """The SHA-256 of the file at `target`, if there is one. Raises `_NotSaved` unless it is among `ours`."""
    if not os.path.lexists(target):
        return None
    if target.is_file():
        with target.open("rb") as file:
            if (digest := hashlib.file_digest(file, "sha256").hexdigest()) in ours:
                return digest
    raise _NotSaved(f"{target} is there already and differs, so it was left alone; delete it, or save elsewhere")
