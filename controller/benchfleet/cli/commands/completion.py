"""`benchfleet completion`. The script is made from the commands' own parsers, so it cannot fall behind them."""

import argparse

from benchfleet.cli.main import COMMANDS, command_module
from benchfleet_proto import __version__

EXAMPLES = [
    "benchfleet completion bash > ~/.local/share/bash-completion/completions/benchfleet",
    'benchfleet completion zsh > "${fpath[1]}/_benchfleet"',
    "benchfleet completion fish > ~/.config/fish/completions/benchfleet.fish",
]
_FILE_WORDS = {"FILE", "BASE", "NEW"}
_FOLDER_WORDS = {"DIR"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", type=str.lower, choices=["bash", "zsh", "fish"], help="the shell to print it for")


def main(args: argparse.Namespace) -> int:
    import shtab

    parser = argparse.ArgumentParser(prog="benchfleet")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers()
    for group in COMMANDS.values():
        for name, summary in group.items():
            command = commands.add_parser(name, help=summary)
            command_module(name).add_arguments(command)
            for action in command._actions:
                if action.metavar in _FILE_WORDS | _FOLDER_WORDS:
                    vars(action)["complete"] = shtab.FILE if action.metavar in _FILE_WORDS else shtab.DIRECTORY
    # shtab's script for zsh can be autoloaded or evaluated. People also source it.
    print(shtab.complete(parser, args.shell).replace("context[-1] == eval ]]", "context[-1] == (eval|file) ]]"))
    return 0
