"""Printing JSON as it is produced, however much of it there is."""

import sys
from collections.abc import Iterable

from kyvvu_core.journal.sinks import ascii_line
from kyvvu_core.vocabulary.values import JsonObject


def print_lines(values: Iterable[JsonObject]) -> None:
    sys.stdout.writelines(ascii_line(value).decode() for value in values)


def print_array(values: Iterable[JsonObject]) -> None:
    """Streams a JSON array, one value on a line."""
    lead = "["
    for value in values:
        sys.stdout.write(f"{lead}\n{ascii_line(value).decode()[:-1]}")
        lead = ","
    sys.stdout.write("[]\n" if lead == "[" else "\n]\n")
