"""Checking `--header` and `--extra-body`. No message here repeats a header's value, or what may be one."""

import re
from typing import Any

import msgspec

from benchfleet.endpoint.plan import ANSWER_LENGTH_FIELDS, MAX_TOKENS, Headers
from benchfleet_proto.errors import InputError

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "content-encoding", "accept-encoding", "upgrade", "expect")
_FIXED_FIELDS = {
    "model": "give --model",
    "messages": "give --dataset or --prefix-tokens",
    "prompt": "give --dataset or --prefix-tokens",
}


def parse_headers(flags: list[list[str]]) -> Headers:
    """`flags` has the words that followed each `--header`."""
    headers = []
    for words in flags:
        name, colon, value = (part.strip() for part in words[0].partition(":"))
        if len(words) > 1 or not colon or not _HEADER_NAME.fullmatch(name):
            raise InputError("--header takes one name and value in quotes, as in --header 'X-Team: search'")
        if not value:
            raise InputError(f"--header {name} has no value; is a variable not set?")
        if not value.replace("\t", " ").isprintable():
            raise InputError(f"--header {name}: its value holds a line break or another character that HTTP forbids")
        if name.lower() in _FRAMING_HEADERS:
            raise InputError(f"--header {name} would change how requests or answers are framed; leave it out")
        headers.append((name, value))
    return tuple(headers)


def parse_extra_body(texts: list[str]) -> dict[str, Any]:
    body: dict[str, Any] = {}
    for text in texts:
        try:
            body |= msgspec.json.decode(text, type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise InputError(f"""--extra-body takes a JSON object, such as '{{"temperature": 0}}': {error}""") from None
    for name, advice in _FIXED_FIELDS.items():
        if name in body:
            raise InputError(f"--extra-body cannot set {name}; {advice}")
    if body.get("stream", True) is not True or body.get("n") not in (None, 1):
        raise InputError("--extra-body cannot change stream or n, since each request is timed as one stream of tokens")
    for name in ANSWER_LENGTH_FIELDS:
        if name in body and not (type(body[name]) is int and 1 <= body[name] <= MAX_TOKENS):
            raise InputError(f"--extra-body: {name} takes a whole number from 1 to {MAX_TOKENS}")
    return body
