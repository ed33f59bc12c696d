"""Carrying an install to hosts, which need no pip and no internet for it. Each kind is packed once for all of them."""

import asyncio
import hashlib
import importlib.metadata
import platform
import sysconfig
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar, cast

from benchfleet.client.hosts import packages
from benchfleet.client.hosts.session import Session, Survey
from benchfleet_proto.errors import BenchfleetError

_AGENT_MODULES = ["lz4.block", "benchfleet_agent.lifetime"]
_FULL_MODULES = [*_AGENT_MODULES, "benchfleet.cli.commands.endpoint", "aiohttp", "numpy", "tokenizers", "uvloop"]

P = ParamSpec("P")
T = TypeVar("T")


class Install(NamedTuple):
    name: str
    python: str
    """Its interpreter on the host. The agent is `PYTHON -I -m benchfleet_agent.main`."""


@dataclass(frozen=True, eq=False)
class _Bundle:
    files: packages.Files
    digest: str
    size: int


class Carrier:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="benchfleet-add-")
        self._work: dict[object, asyncio.Future[Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    async def carry(self, session: Session, holder: str, *, full: bool = False) -> Install:
        """Put the install on the host unless it is there, for the folder `holder`: two names, such as `CLUSTER/NODE`.

        The libraries are those that run here if the host can load them, and otherwise wheels that pip fetches here.
        """
        host = session.survey
        misfit = f"it has Python {host.version} on {host.machine}, and this is {_own_platform()}"
        if host.extension == sysconfig.get_config_var("EXT_SUFFIX"):
            try:
                return await self._send(session, holder, full, await self._once(full, self._own_bundle, full))
            except (_Misfit, importlib.metadata.PackageNotFoundError) as error:
                misfit = f"the libraries of this install do not run there ({error})"
        fix = "run `benchfleet add` from an install that is like the host's, or name another Python there with --python"
        try:
            kind = (full, host.extension, host.glibc)
            bundle = await self._once(kind, self._fetched_bundle, full, host)
        except BenchfleetError as error:
            raise BenchfleetError(
                f"{misfit}; pip here could not fetch libraries for it ({error}); let pip reach an index, {fix}"
            ) from error
        try:
            return await self._send(session, holder, full, bundle)
        except _Misfit as error:
            raise BenchfleetError(f"{misfit}; those that pip fetched do not run there ({error}); {fix}") from error

    async def _send(self, session: Session, holder: str, full: bool, bundle: _Bundle) -> Install:
        host = session.survey
        name = hashlib.blake2b(repr((bundle.digest, host.python, host.glibc)).encode(), digest_size=8).hexdigest()
        # The host holds the archive beside its files for a moment, and the archive is under half their size.
        if not await session.call("claim", bool, holder=holder, name=name, size=bundle.size * 3 // 2):
            archive = await self._once(bundle, self._pack, bundle)
            modules = _FULL_MODULES if full else _AGENT_MODULES
            if problem := await session.call("unpack", str, archive, name=name, modules=modules):
                raise _Misfit(problem)
        return Install(name, f"{host.root}/installs/{name}/bin/python")

    async def _once(self, key: object, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function on a thread, unless it has been called under this key."""
        if key not in self._work:
            self._work[key] = asyncio.ensure_future(asyncio.to_thread(function, *args, **kwargs))
        try:
            return cast(T, await asyncio.shield(self._work[key]))
        except OSError as error:
            raise BenchfleetError(f"cannot pack the install in {self._folder.name}: {error}; check TMPDIR") from error

    def _own_bundle(self, full: bool) -> _Bundle:
        libraries = packages.installed_libraries(packages.direct_needs(full))
        return _bundle(full, packages.installed_files(libraries.values()))

    def _fetched_bundle(self, full: bool, host: Survey) -> _Bundle:
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        return _bundle(full, packages.fetched_files(packages.direct_needs(full), host, folder))

    def _pack(self, bundle: _Bundle) -> Path:
        path = Path(self._folder.name, f"{bundle.digest}.tar.gz")
        with tarfile.open(path, "w:gz", compresslevel=1, dereference=True, format=tarfile.GNU_FORMAT) as archive:
            for name, file in bundle.files.items():
                archive.add(file, name, filter=_owned_by_whoever_unpacks)
        return path


class _Misfit(Exception):
    """The host cannot import what was sent."""


def _bundle(full: bool, libraries: packages.Files) -> _Bundle:
    """Join benchfleet's files to the libraries'. The digest reads only its own, as a library's path has its version."""
    own = packages.own_files(full)
    files = dict(sorted((libraries | own).items()))
    sizes = [path.stat().st_size for path in files.values()]
    digest = hashlib.blake2b(repr((list(files), sizes)).encode(), digest_size=16)
    for name in sorted(own):
        digest.update(own[name].read_bytes())
    return _Bundle(files, digest.hexdigest(), sum(sizes))


def _owned_by_whoever_unpacks(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """An old Python that unpacks as root would give the files to the user who has the sender's id."""
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


def _own_platform() -> str:
    return f"Python {sysconfig.get_python_version()} on {platform.machine()}"
