"""Reading `gpu1`, `me@gpu2`, `me@gpu3:2222` and `NAME=DESTINATION`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from benchfleet_proto.errors import InputError
from benchfleet_proto.subjects import check_node_name

MAX_HOSTS = 1000

# ssh gives the user and the host to a shell, for a ProxyCommand or a Match exec. So they hold only plain characters.
_TARGET = re.compile(
    r"(?:(?P<node>[^=]*)=)?(?:ssh://)?(?P<user>\w[\w.@+-]*@)?"
    r"(?:(?P<host>\w[\w.+-]*|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?|(?P<ipv6>[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*))/?",
    re.ASCII | re.IGNORECASE,
)


class Target(NamedTuple):
    node: str
    destination: str
    """What ssh is given."""


def parse_target(text: str) -> Target:
    found = _TARGET.fullmatch(text)
    if not found or (found["port"] and not 0 < int(found["port"]) < 65536):
        raise InputError(f"{text!r} is no host; write it like gpu1, me@gpu1, me@gpu1:2222 or NAME=me@10.0.0.5")
    user, host = found["user"] or "", found["ipv6"] or found["host"].strip("[]")
    destination = f"ssh://{user}{found['host']}:{found['port']}" if found["port"] else user + host
    node = re.sub("[:+]", "-", host).strip("-") if found["node"] is None else found["node"]
    return Target(check_node_name(node), destination)


def split_names(texts: str | Iterable[str]) -> list[str]:
    """The names in arguments that may each be a list, such as the text of a file of hosts. Repeats are dropped."""
    lines = "\n".join([texts] if isinstance(texts, str) else texts).replace("\ufeff", "")
    return list(dict.fromkeys(filter(None, map(str.strip, re.split("[,\r\n]", lines)))))


def parse_targets(texts: str | Iterable[str]) -> list[Target]:
    targets: dict[str, Target] = {}
    names = split_names(texts)
    if len(names) > MAX_HOSTS:
        raise InputError(f"that is {len(names)} hosts; add at most {MAX_HOSTS} at a time")
    for target in map(parse_target, names):
        if (first := targets.setdefault(target.node, target)) != target:
            raise InputError(
                f"{first.destination} and {target.destination} would both be the node {target.node}; "
                f"give one a name, as in other={target.destination}"
            )
    return list(targets.values())
