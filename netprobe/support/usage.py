"""Argument parsing and exit handling for the command lines of both packages."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from netprobe.support.errors import Exit, InputError, nearest_hint
from netprobe.support.redact import Redactor
from netprobe.support.terminal import discard, show
from netprobe.support.version import VERSION


class Parser(argparse.ArgumentParser):
    """An argument parser that raises InputError for wrong arguments, with a hint if one looks like a typo."""

    def __init__(self, prog: str, description: str, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, formatter_class=formatter, allow_abbrev=False, **options)
        self.add_argument("--version", action="version", version=f"fleet-harness {VERSION}")

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: "):
            message += nearest_hint(message.split()[2].partition("=")[0], self._option_string_actions)
        raise InputError(f"{message}\nSee `{self.prog} --help`.")


class CommandParser(Parser):
    """The parser of a subcommand. Unlike argparse's own, it lets options stand between the other arguments."""

    _parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._parsing:  # parse_intermixed_args calls this method itself
            return super().parse_known_args(args, namespace)
        self._parsing = True
        try:
            return self.parse_intermixed_args(args, namespace), []
        finally:
            self._parsing = False


def split_command(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split the arguments at `--` into our own and the user's command."""
    if "--" not in arguments:
        return list(arguments), []
    split = arguments.index("--")
    if split == len(arguments) - 1:
        raise InputError("nothing follows `--`; give the command to run, such as `-- python train.py`")
    return list(arguments[:split]), list(arguments[split + 1 :])


def exit_with(main: Callable[[list[str]], int]) -> NoReturn:
    """Run `main` and exit with its code. Bad input, Ctrl-C and a closed pipe exit without a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        code = main(sys.argv[1:])
        sys.stdout.flush()
    except InputError as error:
        show(f"error: {Redactor(os.environ, inputs=sys.argv).text(str(error))}", sys.stderr)
        code = Exit.BAD_INPUT
    except KeyboardInterrupt:
        code = Exit.INTERRUPTED
    except BrokenPipeError:  # from a command that only prints; those with a verdict use `show`
        discard(sys.stdout)
        code = Exit.DONE
    sys.exit(int(code))
