"""Entry point. Only the chosen command's module is imported, so that quick commands start quickly."""

import argparse
import errno
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn, TextIO

from benchfleet_proto import __version__
from benchfleet_proto.errors import BenchfleetError, InputError
from benchfleet_proto.text import did_you_mean

COMMANDS = {
    "Run jobs": {
        "run": "submit a job file or a command, follow it, and print the results",
        "submit": "submit and return at once",
        "wait": "wait for jobs to end",
        "cancel": "cancel jobs",
        "pause": "keep queued jobs from starting",
        "unpause": "let paused jobs start again",
        "change": "give submitted jobs another priority or max_parallel",
        "retry": "submit finished jobs again",
        "reparse": "read finished jobs' logs again, with today's parsers or new patterns",
        "delete": "remove finished jobs, or only their logs and artifacts, for good",
        "import": "make finished jobs from a folder of old logs",
    },
    "Answer a question": {
        "ab": "run pairs until a change is shown to be worse, better or the same",
        "bisect": "find the commit that changed a metric, or that made a job fail",
        "tune": "search a matrix for the best settings",
    },
    "Look at jobs": {
        "jobs": "list jobs",
        "show": "show a job's attempts, diagnosis and metrics",
        "logs": "print a job's output, exactly",
        "artifacts": "save the files that jobs brought back",
        "why": "explain why a job waits, where it went, and why it was retried or not",
        "events": "follow the cluster's events",
        "subscribe": "print each result once, going on from where the last run stopped",
    },
    "Study results": {
        "results": "print metrics with their repeats grouped, and name stragglers",
        "compare": "test whether results changed, and say what else did",
        "history": "find the night that a number moved, and hold a nightly run to its accepted level",
        "report": "write one HTML file with charts, a timeline and failures",
    },
    "Look after the fleet": {
        "nodes": "list nodes and their GPUs",
        "usage": "add up GPU-hours, and those lost to failures, by owner, name or node",
        "dashboard": "serve a live page of the fleet, the queue, jobs and results",
        "topo": "show the links between a node's GPUs",
        "add": "bring in hosts over ssh, or allocations from Slurm",
        "remove": "take nodes out for good, once their jobs have ended",
        "check": "test each GPU, link and node against its peers and the last check",
        "drain": "give a node or a GPU no new jobs",
        "resume": "lift a drain or a quarantine",
    },
    "Work on files or a URL, with no cluster": {
        "classify": "name the cause of the failure in a log",
        "triage": "sort a folder of logs from a shell-loop sweep",
        "parse": "read the metrics in a benchmark's output",
        "place": "choose GPUs on a saved topology",
        "endpoint": "load-test an OpenAI-compatible server, and plot the results",
    },
    "Run a cluster": {
        "up": "start the private local cluster",
        "down": "stop the private local cluster",
        "install-nats": "install nats-server for this user",
        "init": "write the configuration and credentials of a secured fleet",
        "backup": "save a running cluster's jobs, results and logs in one file",
        "restore": "fill an empty cluster from a backup",
        "doctor": "check a cluster and this host, and say how to mend them",
        "controller": "run the controller",
        "completion": "print a completion script for bash, zsh or fish",
    },
}
_SUMMARIES = {name: summary for group in COMMANDS.values() for name, summary in group.items()}
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF, errno.EAGAIN)


def main(argv: Sequence[str] | None = None) -> int:
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # It was closed, as by `>&-`.
            setattr(sys, name, open(os.devnull, "w", errors="ignore"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except BenchfleetError as error:
        return _fail(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has what it wanted (`| head`).
        _discard(sys.stdout)
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in _WRITE_ERRORS:
            raise
        _discard(sys.stdout)
        return _fail(InputError(f"{error.filename or 'cannot write the output'}: {error.strerror}"))


def _fail(error: BenchfleetError) -> int:
    from benchfleet.text.terminal import say
    from benchfleet_proto.masking import masked

    try:
        for line in masked(f"benchfleet: {error}").split("\n"):
            say(line)
    except OSError:
        _discard(sys.stderr)
    return error.exit_status


def _discard(stream: TextIO) -> None:
    """Send what is left for a broken stream to /dev/null, or Python would complain when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(_overview())
        return 0 if argv else InputError.exit_status
    if argv[0] == "--version":
        print(f"benchfleet {__version__}")
        return 0
    name, arguments = _split_command(argv)
    args = parse_arguments(name, arguments)
    return int(command_module(name).main(args))


def command_module(name: str) -> ModuleType:
    return importlib.import_module(f"benchfleet.cli.commands.{name.replace('-', '_')}")


def parser_of(name: str) -> argparse.ArgumentParser:
    module = command_module(name)
    parser = argparse.ArgumentParser(
        prog=f"benchfleet {name}",
        description=_SUMMARIES[name][0].upper() + _SUMMARIES[name][1:] + ".",
        epilog="examples:\n" + "\n".join(f"  {line}" for line in module.EXAMPLES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.error = lambda message: _usage_error(name, message)  # type: ignore[method-assign]
    module.add_arguments(parser)
    return parser


def parse_arguments(name: str, arguments: list[str]) -> argparse.Namespace:
    parser = parser_of(name)
    arguments = _with_values_attached(parser, arguments)
    if parser.get_default("takes_command") and "--" in arguments:
        # argparse would drop a second `--`, which belongs to the job's command.
        split = arguments.index("--")
        args = parser.parse_intermixed_args(arguments[:split])
        args.command = arguments[split + 1 :]
    elif "--" in arguments:
        args = parser.parse_args(arguments)
    else:
        args = parser.parse_intermixed_args(arguments)
    return args


def _with_values_attached(parser: argparse.ArgumentParser, arguments: list[str]) -> list[str]:
    """Join `--slurm --gres=gpu:8` into one word. argparse would take another program's flag for one of ours."""
    joined: list[str] = []
    for word in arguments:
        if (
            joined
            and joined[-1] in (parser.get_default("take_flags") or ())
            and word not in parser._option_string_actions
        ):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _split_command(argv: list[str]) -> tuple[str, list[str]]:
    """The command's name, and its arguments. Flags that most commands share may also stand before it."""
    position = 0
    while position < len(argv) - 1 and argv[position].partition("=")[0] in ("--server", "--creds", "--json"):
        position += 2 if argv[position] in ("--server", "--creds") else 1
    name = argv[min(position, len(argv) - 1)]
    if name not in _SUMMARIES:
        hint = did_you_mean(name, _SUMMARIES) or "`benchfleet --help` lists them"
        raise InputError(f"there is no command {name!r}; {hint}")
    return name, argv[:position] + argv[position + 1 :]


def _usage_error(name: str, message: str) -> NoReturn:
    raise InputError(f"{message}\nsee `benchfleet {name} --help`")


def _overview() -> str:
    lines = ["usage: benchfleet COMMAND [options]", "", "Run benchmarks on GPU hosts."]
    for title, group in COMMANDS.items():
        lines += ["", f"{title}:", *(f"  {name:<14}{summary}" for name, summary in group.items())]
    lines += ["", "example:", "  benchfleet run -- llama-bench -m model.gguf", "", "Every command has a --help."]
    return "\n".join(lines)
