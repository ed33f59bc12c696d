"""Installing nats-server for one user, from the distribution's package or from the official release."""

import hashlib
import http.client
import io
import os
import platform
import shutil
import subprocess
import tarfile
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path

from benchfleet.deploy.nats_binary import OLDEST_VERSION, NatsServer, dotted, installed_path, version_of
from benchfleet_proto.errors import BenchfleetError, InputError
from benchfleet_proto.units import MIB, format_size

RELEASES_URL = "https://github.com/nats-io/nats-server/releases/download"
RELEASE_VERSION = "2.15.1"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64le", "s390x": "s390x"}
MAX_BYTES = 200 * MIB
SILENCE_SECONDS = 30
APT_SECONDS = 300


def has_apt() -> bool:
    return bool(shutil.which("apt-get") and shutil.which("dpkg"))


def install_package(home: Path) -> NatsServer:
    """apt checks the package against the distribution's signed index."""

    def unpack(scratch: Path) -> Path:
        _run(["apt-get", "download", "nats-server"], scratch)
        for package in scratch.glob("*.deb"):
            _run(["dpkg", "-x", package.name, "root"], scratch)
        for binary in scratch.glob("root/usr/*bin/nats-server"):
            return binary
        raise BenchfleetError("the distribution's package holds no nats-server")

    return _install(home, unpack)


def install_release(home: Path, version: str = RELEASE_VERSION, mirror: str = RELEASES_URL) -> NatsServer:
    architecture = ARCHITECTURES.get(platform.machine())
    if not architecture:
        raise BenchfleetError(f"no release of nats-server is known for {platform.machine()}; put one on PATH")
    if not mirror.startswith(("https://", "http://")):
        raise InputError(f"the mirror must be an https:// or http:// URL, not {mirror!r}")
    name = f"nats-server-v{version}-linux-{architecture}"
    folder_url = f"{mirror.rstrip('/')}/v{version}"

    def unpack(scratch: Path) -> Path:
        lines = [line.split() for line in _fetch(f"{folder_url}/SHA256SUMS").decode(errors="replace").splitlines()]
        expected = {line[1].lstrip("*"): line[0].lower() for line in lines if len(line) == 2}.get(f"{name}.tar.gz")
        if not expected:
            raise BenchfleetError(f"{folder_url}/SHA256SUMS does not list {name}.tar.gz; nothing was installed")
        archive = _fetch(f"{folder_url}/{name}.tar.gz")
        if hashlib.sha256(archive).hexdigest() != expected:
            raise BenchfleetError(f"{name}.tar.gz does not match its checksum; nothing was installed, so try again")
        binary = scratch / "nats-server"
        binary.write_bytes(_read_member(archive, f"{name}/nats-server"))
        return binary

    return _install(home, unpack)


def _install(home: Path, unpack: Callable[[Path], Path]) -> NatsServer:
    """The earlier one stays unless the new one runs."""
    target = installed_path(home)
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        target.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            binary = unpack(Path(scratch))
            binary.chmod(0o755)
            version = version_of(binary)
            if not version:
                raise BenchfleetError(f"the new nats-server does not run here; is {home} mounted noexec?")
            if version < OLDEST_VERSION:
                raise BenchfleetError(f"nats-server {dotted(version)} is older than {dotted(OLDEST_VERSION)}")
            binary.replace(target)
    except OSError as error:
        raise BenchfleetError(f"cannot write {target}: {error.strerror}; set BENCHFLEET_HOME elsewhere") from error
    return NatsServer(target, version)


def _run(command: list[str], folder: Path) -> None:
    try:
        subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=APT_SECONDS,
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        cause = (error.stderr or b"").decode(errors="replace").strip().rpartition("\n")[2] or "no answer"
        raise BenchfleetError(f"`{' '.join(command)}` failed: {cause}") from error


def _fetch(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=SILENCE_SECONDS) as response:
            content: bytes = response.read(MAX_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        raise BenchfleetError(f"cannot fetch {url} ({cause}); check --version, the network, or use --mirror") from error
    if len(content) > MAX_BYTES:
        raise BenchfleetError(f"{url} is larger than {format_size(MAX_BYTES)}, so it is no release of nats-server")
    return content


def _read_member(archive: bytes, name: str) -> bytes:
    """Only this one file is read, so the archive's paths never reach the disk."""
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            member = tar.getmember(name)
            if member.isfile() and member.size <= MAX_BYTES and (content := tar.extractfile(member)):
                return content.read()
    except (tarfile.TarError, KeyError, EOFError):
        pass
    raise BenchfleetError(f"the release holds no {name}; nothing was installed")
