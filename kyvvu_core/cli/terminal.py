"""Printing for people and for pipes. What users wrote is shown, never obeyed."""

from __future__ import annotations

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer

from kyvvu_core.vocabulary.errors import KyvvuError
from kyvvu_core.vocabulary.values import printable

AsJson = Annotated[bool, typer.Option("--json", help="Emit JSON instead of a report.")]
CANNOT_RUN = 2
EXIT_CODES = {"same": 0, "passed": 0, "different": 1, "failed": 1, "unknown": 3}
"""Of the commands that answer a question, for which 1 is an answer and not an error."""
_COLOURS = {"ALLOW": "green", "WARN": "yellow", "BLOCK": "red", "BLOCKED": "red"}


def width() -> int:
    """The terminal's width. A pipe has none, so its lines stay whole for grep."""
    if sys.stdout.isatty() or "COLUMNS" in os.environ:
        return max(shutil.get_terminal_size().columns, 40)
    return sys.maxsize


def say(text: str = "", lead: str = "", *, verdict: str = "", whole: bool = False) -> None:
    """Print `text` after `lead`, wrapped unless `whole`. The word `verdict` gets its colour."""
    lead, text = printable(lead), printable(text)
    room = max(width() - len(lead), 20)
    first, *rest = (
        [text] if whole or len(text) <= room else textwrap.wrap(text, room, break_on_hyphens=False)
    )
    shown = "\n".join([(lead + first).rstrip(), *(" " * len(lead) + line for line in rest)])
    if verdict and not os.environ.get("NO_COLOR"):
        shown = shown.replace(verdict, typer.style(verdict, _COLOURS[verdict], bold=True), 1)
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(shown.encode(encoding, "replace").decode(encoding))


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))


def warn(text: str) -> None:
    typer.echo(f"Warning: {printable(text)}", err=True)


def fail(text: str, code: int = 1) -> NoReturn:
    typer.echo("\n".join(map(printable, f"Error: {text}".split("\n"))), err=True)
    raise typer.Exit(code)


@contextmanager
def errors_as_exit(code: int = 1) -> Iterator[None]:
    """Turn an error that the user can mend into a message and an exit code."""
    try:
        yield
    except BrokenPipeError:
        # Python flushes stdout at exit. The code is that of SIGPIPE, as 1 would be a result.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(141) from None
    except (KyvvuError, OSError) as error:
        fail(str(error), code)
