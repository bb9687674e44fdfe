"""What the commands that read a journal share: where it is, which tasks, and progress."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated, TypeVar

import typer

from kyvvu_core.journal import Locations
from kyvvu_core.journal.reading import JournalReader
from kyvvu_core.loading.settings import Settings, read_environment
from kyvvu_core.vocabulary.behavior import TextEnum

ItemT = TypeVar("ItemT")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class VerdictName(TextEnum):
    allow = "allow"
    warn = "warn"
    block = "block"


def moment(text: str) -> float:
    """An age such as `30d`, or an ISO date or time, which is local unless it has an offset."""
    if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text):
        return time.time() - float(age[1]) * _UNITS[age[2]]
    try:
        if "-" in text:
            return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        pass
    raise typer.BadParameter("give an age with a unit (90s, 15m, 12h, 30d, 4w), or an ISO date")


def time_option(help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        parser=moment, metavar="WHEN", help=f"{help}: an age such as 30d, or an ISO date."
    )
    return option


LogLocation = Annotated[
    str | None,
    typer.Option(help="A .db path or postgresql:// URL. Default: KV_LOG_LOCATION, or ~/.kyvvu."),
]
Agent = Annotated[str | None, typer.Option(help="Only this agent's tasks.")]
Verdict = Annotated[
    VerdictName | None, typer.Option(help="Only tasks with a block, a warning, or neither.")
]
Since = Annotated[float | None, time_option("Only tasks active since")]
Until = Annotated[float | None, time_option("Only tasks started by")]


def locations(log_location: str | None) -> Locations:
    return Locations.read(Settings(read_environment()).several("log_location", log_location))


def open_reader(log_location: str | None) -> JournalReader:
    return JournalReader(locations(log_location).database(create=False))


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
