"""The `sharded` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from sharded import __version__
from sharded.cli import demo, doctor, info, rechunk, stats

COMMANDS = {"stats": stats, "info": info, "rechunk": rechunk, "demo": demo, "doctor": doctor}
FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sharded", description="Works on array files of any size, in parallel and in bounded memory.")
    parser.add_argument("--version", action="version", version=f"sharded {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        text = module.__doc__ or ""
        module.add_arguments(commands.add_parser(name, help=text.partition("\n")[0], description=text))
    return parser


def _with_negatives_joined(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `--chunks -1,32` for an option."""
    joined: list[str] = []
    for word in words:
        if re.match(r"-\d", word) and joined and re.fullmatch(r"--[\w-]+", joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    text = str(error.args[0] if isinstance(error, KeyError) and error.args else error) or type(error).__name__
    return " ".join(text.partition(" (in the operation at ")[0].split())


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    arguments = _parser().parse_args(_with_negatives_joined(sys.argv[1:] if argv is None else argv))
    try:
        status = COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("sharded: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more at exit
        print("sharded: the output pipe was closed", file=sys.stderr)
        return PIPE_CLOSED
    except Exception as error:
        if os.environ.get("SHARDED_TRACEBACK") == "1":
            raise
        print(f"sharded: {_one_line(error)}", file=sys.stderr)
        return FAILED
    return status
