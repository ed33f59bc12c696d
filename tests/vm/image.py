"""Building the guest's disk: Debian 12, with this checkout installed as the manual says.

The programs are installed in a chroot, since pip would take many minutes in an emulated guest. All else that the
manual says is done in the guest.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.vm.manual import ROOT, install_steps

SUITE, PYTHON_VERSION = "bookworm", "3.11"
PACKAGES = [
    *("systemd-sysv", "udev", "dbus", "dbus-user-session", "libpam-systemd", "procps", "linux-image-cloud-amd64"),
    *("qemu-guest-agent", "pipx", "busybox-static", "docker.io", "openssh-server"),
    *("podman", "crun", "uidmap", "fuse-overlayfs", "slirp4netns"),
]
HOST_TOOLS = {"qemu-system-x86_64": "qemu-system-x86", "mmdebstrap": "mmdebstrap", "mkfs.ext4": "e2fsprogs"}
CHECKOUT = "/root/benchfleet"
GUEST_FILES = {
    "etc/hostname": "gpu1\n",
    "etc/hosts": "127.0.0.1 localhost gpu1 head.example.org\n",
    "etc/fstab": "/dev/vda / ext4 defaults 0 1\n",
    "etc/pip.conf": "[global]\nno-index = true\nfind-links = /wheels\n",
}
QUICKER_BOOT = [
    "systemctl disable docker containerd",  # Docker's socket starts it when a test needs it.
    "systemctl mask podman.{service,socket} podman-auto-update podman-restart timers.target getty.target e2scrub_reap",
]
GUEST_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"


def host_problem() -> str | None:
    if os.geteuid() != 0 or os.uname().machine != "x86_64" or not shutil.which("apt-get"):
        return "building the guest needs root, on an x86-64 host with Debian's apt sources"
    return None


def build(folder: Path) -> None:
    """Leaves `disk`, `kernel` and `initrd` there. The base system and the wheels are kept for the next build."""
    folder.mkdir(parents=True, exist_ok=True)
    _install_host_tools()
    root = folder / "root"
    _run("rm", "-rf", "--one-file-system", root, folder / "disk")
    _run("cp", "-a", "--reflink=auto", _base_system(folder), root)
    _copy_checkout(root / CHECKOUT.lstrip("/"))
    shutil.copytree(_wheels(folder), root / "wheels")
    for name, text in GUEST_FILES.items():
        (root / name).write_text(text)
    shutil.copy("/etc/resolv.conf", root / "etc")
    _run_inside(root, [*QUICKER_BOOT, "apt-get -qq update", *install_steps().programs])
    shutil.copy(root / "vmlinuz", folder / "kernel")
    shutil.copy(root / "initrd.img", folder / "initrd")
    _run("mkfs.ext4", "-q", "-d", root, folder / "disk", "4G")
    _run("rm", "-rf", "--one-file-system", root)


def _install_host_tools() -> None:
    if missing := [package for program, package in HOST_TOOLS.items() if not shutil.which(program)]:
        _run("apt-get", "-qq", "update")
        _run("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "install", "--no-install-recommends", *missing)


def _base_system(folder: Path) -> Path:
    base = folder / f"base-{_digest(SUITE, *PACKAGES)}"
    if not base.exists():
        ask = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
        mirror = subprocess.check_output(ask, text=True).split()[:1]
        draft = folder / "draft"
        _run("rm", "-rf", "--one-file-system", draft)
        _run("mmdebstrap", "--variant=apt", f"--include={','.join(PACKAGES)}", SUITE, draft, *mirror)
        draft.rename(base)
    return base


def _wheels(folder: Path) -> Path:
    """The host's pip fetches them, since it knows the host's index."""
    constraints = ROOT / "constraints.txt"
    wheels = folder / f"wheels-{_digest(constraints.read_text(), (ROOT / 'pyproject.toml').read_text())}"
    if not wheels.exists():
        draft = folder / "draft"
        _run("rm", "-rf", "--one-file-system", draft)
        pip = [sys.executable, "-m", "pip", "--quiet"]
        wanted = ["-c", constraints, ROOT, "hatchling", "pip", "setuptools", "wheel"]
        # The first builds what comes only as source. The second is for a host whose Python is not the guest's.
        _run(*pip, "wheel", "-w", draft, *wanted)
        for_guest = ["--python-version", PYTHON_VERSION, "--only-binary", ":all:", "--find-links", draft]
        _run(*pip, "download", "-d", draft, *for_guest, *wanted)
        for own in draft.glob("benchfleet-*"):
            own.unlink()
        draft.rename(wheels)
    return wheels


def _copy_checkout(target: Path) -> None:
    """As it is now, with what is not committed yet."""
    target.mkdir()
    for name in ("proto", "agent", "controller", "systemd"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, target)


def _run_inside(root: Path, commands: list[str]) -> None:
    """In a mount namespace of its own, so that nothing stays mounted if it fails."""
    enter = 'mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && exec chroot "$0" "$@"'
    proxies = [f"{name}={value}" for name, value in os.environ.items() if name.lower().endswith("_proxy")]
    shell = ["env", "-i", "HOME=/root", f"PATH={GUEST_PATH}", *proxies, "bash", "-exc"]
    _run("unshare", "--mount", "sh", "-c", enter, root, *shell, "\n".join([f"cd {CHECKOUT}", *commands]))


def _digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


def _run(*command: str | Path) -> None:
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
