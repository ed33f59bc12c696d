"""The secrets that a job's own commands, variables and parameters hold."""

import re
import shlex
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

from benchfleet_proto.secrecy import (
    MASK,
    decoded,
    encoded,
    find_secrets,
    is_named_secret,
    is_secret_argument,
    may_be_secret,
    mentions_secret,
)
from benchfleet_proto.spec import JobSpec, Param, Params, param_text, steps_with_setup
from benchfleet_proto.substitution import substitute, substitute_arguments

_SHELL_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_SHELL_WORD = re.compile(r"""(?:'[^']*+'|"(?:\\.|[^"\\])*+"|\\.|[^\s;|&<>()'"\\]++)++|[;|&<>()\n]""", re.DOTALL)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----([^-]{16,})")
_NEXT_SETTING = re.compile(r",\w+=")
_HEADER_FLAG = "--header"
_ONLY_A_VARIABLE = re.compile(r"(?:\w+ )?\$(?:[A-Z_]+\d*|[{(].*)")
_ENDS_A_COMMAND = frozenset(";|&\n")


@lru_cache(maxsize=4096)
def _mentions_secret(text: str) -> bool:
    return _HEADER_FLAG in text or mentions_secret(text)


def secrets_of_job(spec: JobSpec, params: Params, inherited: Mapping[str, str] = {}) -> set[str]:
    """The secret values in a job. Placeholders are filled in first, so `--api-key ${k}` makes a secret of `k`.

    `inherited` are the node's variables, which a string command can expand too.
    """
    if not any(map(_mentions_secret, _texts_of(spec, params))):
        return set()
    found = secrets_in_values(params) | secrets_in_command(substitute_arguments(spec.wrapper, params))
    keys = {key: param_text(value) for key, value in params.items()}
    for step in steps_with_setup(spec):
        env = {name: substitute(value, params) for name, value in (spec.env | step.env).items()}
        if isinstance(step.command, str):
            found |= _secrets_in_script(step.command, ChainMap(env, keys, dict(inherited)))
        else:
            found |= secrets_in_command(substitute_arguments(step.command, params))
        found |= secrets_in_values(env) | secrets_in_command(substitute(step.ready or "", params))
    return found


def secrets_in_values(values: Mapping[str, Param]) -> set[str]:
    """The secrets among the values of variables or parameters."""
    found = set()
    for name, value in values.items():
        texts = list(map(param_text, value if isinstance(value, list) else [value]))
        found |= secrets_in_command(texts) | {text for text in texts if is_named_secret(name, text)}
    return found


def secrets_in_command(command: str | Sequence[str]) -> set[str]:
    if isinstance(command, str):
        return _secrets_in_script(command, {})
    found = {value for flag, value in pairwise(command) if is_secret_argument(flag, value)}
    found.update(_header_secrets(command))
    for word in filter(_mentions_secret, command):
        found.update(key.strip() for key in _PRIVATE_KEY.findall(word))
        data = encoded(word)
        found.update(decoded(data[start:end]) for start, end in find_secrets(data))
        # No shell splits an argument, so all that follows the sign is its value.
        name, _, value = word.partition("=")
        if not re.search(r"\s", word) and is_named_secret(name, value := _NEXT_SETTING.split(value)[0]):
            found.add(value)
    return found


def _header_secrets(words: Sequence[str]) -> Iterator[str]:
    """The values of `benchfleet endpoint --header`, whatever their names. Other programs' headers are often settings.

    A value such as `1` cannot be masked wherever it is printed, so it counts only together with its name.
    """
    is_endpoint = False
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        is_endpoint = word == "endpoint" or (is_endpoint and word not in _ENDS_A_COMMAND)
        if is_endpoint and (before == _HEADER_FLAG or word.startswith(f"{_HEADER_FLAG}=")):
            header = word.removeprefix(f"{_HEADER_FLAG}=")
            value = header.split(":", 1)[-1].strip()
            if not value and may_be_secret(after):  # the quotes were forgotten
                yield after
            if value and MASK not in value and not _ONLY_A_VARIABLE.fullmatch(value):
                yield value if may_be_secret(value) else header
                yield from filter(may_be_secret, value.split()[1:])
        elif _HEADER_FLAG in word and len(inner := _SHELL_WORD.findall(word)) > 1:  # a script, as for `sh -c`
            yield from _header_secrets(list(map(_unquoted, inner)))


def _secrets_in_script(script: str, variables: Mapping[str, str]) -> set[str]:
    """The secrets in a shell script, each as typed and as the program gets it. Its own variables are filled in."""
    script = _expanded(script.replace("\\\n", " "), variables)
    if not _mentions_secret(script):
        return set()
    assignments = (_unquoted(word).partition("=") for word in _SHELL_WORD.findall(script) if "=" in word)
    script = _expanded(script, {name: value for name, _, value in assignments})
    typed = _SHELL_WORD.findall(script)
    words = list(map(_unquoted, typed))
    found = secrets_in_command([f"{script} "]) | secrets_in_command(words)
    return found | {text.strip("'\"") for text, word in zip(typed, words, strict=True) if word in found}


def _unquoted(word: str) -> str:
    return "".join(shlex.split(word)) if re.search(r"""['"\\]""", word) else word


def _texts_of(spec: JobSpec, params: Params) -> Iterator[str]:
    yield from _names_and_values(params)
    yield from _names_and_values(spec.env)
    yield from spec.wrapper
    for step in steps_with_setup(spec):
        yield from [step.command] if isinstance(step.command, str) else step.command
        yield from _names_and_values(step.env)
        yield step.ready or ""


def _names_and_values(values: Mapping[str, Param]) -> Iterable[str]:
    return [*values, *map(param_text, values.values())] if values else ()


def _expanded(script: str, variables: Mapping[str, str]) -> str:
    return _SHELL_VARIABLE.sub(lambda match: variables.get(match[1] or match[2], match[0]), script)
