"""Telling this host from others."""

import ipaddress
from pathlib import Path


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
