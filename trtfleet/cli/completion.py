"""`trtfleet completion`: print a script that completes commands and flags in a shell."""

from __future__ import annotations

import argparse
from collections.abc import Iterator


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh"], help="the shell to print it for")
    parser.epilog = (
        "For bash, save it as ~/.local/share/bash-completion/completions/trtfleet. For zsh, save "
        "it as _trtfleet in a folder on your fpath."
    )


def execute(arguments: argparse.Namespace) -> int:
    import shtab

    from trtfleet.cli.main import COMMANDS, build_parser

    parser = build_parser(*COMMANDS)
    for action in _actions(parser):
        name = str(action.metavar)
        if name == "DIR":
            action.complete = shtab.DIRECTORY  # type: ignore[attr-defined]
        elif not action.choices and (not action.option_strings or name[:4] in ("FILE", "PATH")):
            action.complete = shtab.FILE  # type: ignore[attr-defined]
    print(shtab.complete(parser, arguments.shell))
    return 0


def _actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from _actions(inner)
