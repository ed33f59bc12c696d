"""The arguments that `run` and `submit` share: what to run, and the flags that override a job file."""

import argparse
import os
import re
import shlex

from benchfleet_proto.errors import InputError

# Values stay text here. The job file's reader checks them, so that a flag and its key take the same spellings.
_VALUE_FLAGS = {
    "name": ("NAME", "the job's name (default: the file's stem, or the program's name)"),
    "gpus": ("N", "how many GPUs on each node, or '${key}' to take it from the matrix"),
    "vram": ("SIZE", "the least memory on each GPU, such as 40GiB"),
    "timeout": ("TIME", "the longest that an attempt may run, such as 90 or 1h30m"),
    "queue_timeout": ("TIME", "the longest that a job may wait to start"),
    "max_attempts": ("N", "how many attempts a job may use (default: 3)"),
    "priority": ("N", "higher goes first (default: 0)"),
    "repeat": ("N", "run each cell this many times"),
}
_SWITCHES = {
    "exclusive": "let nothing else run on the node",
    "on_drained": "also use drained nodes and GPUs",
}


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] FILE\n       %(prog)s [options] -- COMMAND [ARGUMENT ...]"
    # Any number, so that a command without its -- gets advice rather than "unrecognized arguments".
    parser.add_argument("file", nargs="*", metavar="FILE", help="a job file: .toml, .yaml, .yml or .json")
    group = parser.add_argument_group("options that override the file")
    for key, (metavar, text) in _VALUE_FLAGS.items():
        group.add_argument(f"--{key.replace('_', '-')}", metavar=metavar, help=text)
    for flag, metavar, text in (
        ("--env", "K=V", "set a variable for the job"),
        ("--set", "KEY=A,B", r"add or replace an axis of the matrix (\, is a comma inside a value)"),
        ("--on", "NODE", "run only on these nodes: names or patterns, separated by commas"),
    ):
        group.add_argument(flag, action="append", metavar=metavar, help=f"{text}; may be repeated")
    for key, text in _SWITCHES.items():
        group.add_argument(f"--{key.replace('_', '-')}", action="store_true", default=None, help=text)
    parser.set_defaults(takes_command=True, command=None)


def job_from_arguments(args: argparse.Namespace) -> tuple[str | list[str], dict[str, object]]:
    """The `source` and the `overrides` for `load_job`."""
    overrides: dict[str, object] = {key: getattr(args, key) for key in (*_VALUE_FLAGS, *_SWITCHES)}
    if args.env:
        overrides["env"] = dict(assignment("--env", text, "NAME=VALUE") for text in args.env)
    if args.set:
        overrides["set"] = _axes(args.set)
    if args.on:
        overrides["on"] = [node for text in args.on for node in text.split(",")]
    return _source(args.file or [], args.command), {key: value for key, value in overrides.items() if value is not None}


def _source(words: list[str], command: list[str] | None) -> str | list[str]:
    from benchfleet.jobfile.formats import job_suffix

    if command is not None:
        if words:
            raise InputError(f"give a job file or a command after --, not both; {words[0]!r} stands before the --")
        if not command:
            raise InputError("nothing follows --; name the program to run, as in: -- llama-bench -m model.gguf")
        return command
    if not words:
        raise InputError("nothing to run; give a job file, or -- and a command, as in: -- llama-bench -m model.gguf")
    if job_suffix(words[0]) is None:
        if os.path.isdir(words[0]):
            raise InputError(f"{words[0]!r} is a folder; name a job file (.toml, .yaml, .yml or .json) in it")
        raise InputError(
            f"{words[0]!r} is not a job file (.toml, .yaml, .yml or .json)\n"
            f"to run a command, put -- before it: -- {shlex.join(words)}"
        )
    if len(words) > 1:
        raise InputError(f"give one job file at a time; {words[1]!r} follows {words[0]!r}")
    return words[0]


def assignment(flag: str, text: str, form: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{flag}: expected {form}, not {text!r}")
    return key.strip(), value


def _axes(assignments: list[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for text in assignments:
        key, listed = assignment("--set", text, "KEY=A,B")
        values = [value.replace("\\,", ",").strip() for value in re.split(r"(?<!\\),", listed)]
        if "" in values:
            # Most often an unset shell variable or a stray comma, which would run a job that nobody meant.
            raise InputError(f"--set {key}: a value is empty in {text!r}; write KEY=A,B")
        axes.setdefault(key, []).extend(values)
    return axes
