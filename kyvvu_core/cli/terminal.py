"""Printing for people and for pipes. What users wrote is shown, never obeyed."""

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NoReturn, TypeVar

import typer

from kyvvu_core.vocabulary.errors import KyvvuError
from kyvvu_core.vocabulary.values import printable

ItemT = TypeVar("ItemT")
CANNOT_RUN = 2
"""The exit code of an error in a command with a `Report`, for which 1 is an answer."""
_EXIT_CODES = {"same": 0, "passed": 0, "different": 1, "failed": 1, "unknown": 3}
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
    fits = whole or len(text) <= room or text.isspace()
    first, *rest = [text] if fits else textwrap.wrap(text, room, break_on_hyphens=False)
    shown = "\n".join([(lead + first).rstrip(), *(" " * len(lead) + line for line in rest)])
    if verdict and not os.environ.get("NO_COLOR"):
        shown = shown.replace(verdict, typer.style(verdict, _COLOURS[verdict], bold=True), 1)
    typer.echo(shown, sys.stdout)


def print_table(
    layout: str, heading: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str
) -> None:
    """The columns of `layout` are fixed, so that each row is printed as soon as it is read."""
    rows = iter(rows)
    if (first := next(rows, None)) is None:
        return say(if_empty)
    for row in chain([heading, first], rows):
        say(layout.format(*row), whole=True)


def time_text(timestamp: str, *, seconds: bool = False) -> str:
    return timestamp[: 19 if seconds else 16].replace("T", " ")


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))


def warn(text: str) -> None:
    typer.echo(f"Warning: {printable(text)}", err=True)


def fail(text: str, code: int = 1) -> NoReturn:
    typer.echo("\n".join(map(printable, f"Error: {text}".split("\n"))), err=True)
    raise typer.Exit(code)


class Report:
    """The answer to a question: text as the work goes on, or else one JSON object at its end."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json

    def say(self, text: str = "", lead: str = "", *, whole: bool = False) -> None:
        if not self.as_json:
            say(text, lead, whole=whole)

    def finish(self, result: str, **details: object) -> NoReturn:
        if self.as_json:
            print_json({"result": result, **details})
        raise typer.Exit(_EXIT_CODES[result])


def with_progress(
    items: Iterable[ItemT], label: str, total: int | None = None, *, prints: bool = False
) -> Iterator[ItemT]:
    """Show a bar on a terminal, unless the work `prints` to that terminal itself."""
    if not sys.stderr.isatty() or (prints and sys.stdout.isatty()):
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        yield from progress.track(items, total, description=label)


@contextmanager
def errors_as_exit(code: int = 1) -> Iterator[None]:
    """Turn an error that the user can mend into a message and an exit code."""
    try:
        yield
    except BrokenPipeError:
        # Python flushes stdout at exit. The code is that of SIGPIPE, as 1 would be a result.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(141) from None
    except (KyvvuError, OSError, UnicodeError) as error:
        fail(str(error), code)
