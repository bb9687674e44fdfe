"""The options that several commands share, and the journal that `--log-location` names."""

import re
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from kyvvu_core.cli.terminal import warn, with_progress
from kyvvu_core.journal import Locations
from kyvvu_core.journal.reading import JournalReader, StoredTask, TaskFilter
from kyvvu_core.loading.settings import Settings, read_environment

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def manifest_option(help: str, *other_names: str) -> Any:
    return Option("--manifest", "-m", *other_names, help=f"{help} Repeatable.")


def time_option(help: str) -> Any:
    return Option(parser=_time, metavar="WHEN", help=f"{help}: an age such as 30d, or an ISO date.")


def _time(text: str) -> float:
    """Reads an age such as `30d`, or an ISO date or time, which is local without an offset."""
    if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text):
        return time.time() - float(age[1]) * _SECONDS_IN[age[2]]
    try:
        if "-" in text:
            return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        pass
    raise BadParameter("give an age with a unit (90s, 15m, 12h, 30d, 4w), or an ISO date")


AsJson = Annotated[bool, Option("--json", help="Emit JSON instead of a report.")]
Seconds = Annotated[float, Option(min=0.001, help="The time limit of each search.")]
SaveIn = Annotated[Path | None, Option(help="Write each path to this folder, for `kyvvu try`.")]
Agent = Annotated[str | None, Option(help="Only this agent's tasks.")]
Verdict = Annotated[
    Literal["allow", "warn", "block"] | None,
    Option(help="Only tasks with a block, a warning, or neither."),
]
Since = Annotated[float | None, time_option("Only tasks active since")]
Until = Annotated[float | None, time_option("Only tasks started by")]
LogLocation = Annotated[
    str | None,
    Option(help="A .db path or postgresql:// URL. Default: KV_LOG_LOCATION, or ~/.kyvvu."),
]


def locations(log_location: str | None) -> Locations:
    return Locations.read(Settings(read_environment()).several("log_location", log_location))


def open_reader(log_location: str | None) -> JournalReader:
    if not log_location and Settings(read_environment()).get("api_url", None):
        warn(
            "KV_API_URL is set, but this command uses only the journal here, and not the server. "
            "For all that the server has, give its journal as --log-location."
        )
    return JournalReader(locations(log_location).database(create=False))


def read_tasks(
    reader: JournalReader, wanted: TaskFilter, label: str, *, prints: bool = False
) -> Iterator[StoredTask]:
    """With a progress bar, which knows its end if no task is left out."""
    total = reader.count() if wanted._replace(with_pruned=False) == TaskFilter() else None
    return with_progress(reader.tasks(wanted), label, total, prints=prints)
