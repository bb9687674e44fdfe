"""What every parser has: a table that users can extend, and an answer with known fields."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

from kyvvu_core.vocabulary.step import Context
from kyvvu_core.vocabulary.validation import StrictModel


class Explained(NamedTuple):
    """An answer, with a note for the block's message. That holds no value of the step."""

    answer: Any
    note: str | None


class Parser(ABC):
    """One function of expressions. `functions.py` lists them."""

    fields: ClassVar[Collection[str]] = ()
    """The keys of its answer. An expression that reads another is refused at load."""
    choices: ClassVar[Collection[str]] = ()
    """What its second argument may be, if it has one."""
    table_model: ClassVar[type[StrictModel] | None] = None
    """Checks `<function>.yaml` in this folder, and what manifests add. Give each key a default."""
    examples: ClassVar[tuple[str, ...]] = ()
    """First arguments with unlike answers, which `check` and `diff` try."""
    reads_secrets: ClassVar[bool] = False
    """True if a block must not show the values of an expression that calls it."""

    def __init__(self, table: Any) -> None:
        """`table` is a `table_model`, with all additions, or else None."""
        self.table = table

    @classmethod
    def as_addition(cls, written: dict[str, Any]) -> dict[str, Any]:
        """What a manifest says, in the form in which it is merged into the table."""
        return written

    @abstractmethod
    def parse(self, context: Context, *arguments: Any) -> Any:
        """The answer, as JSON or `Explained`. It calls nothing harmless that it cannot read.

        Leave out a field that is unknown, since null would pass `!=`. To read that field fails the
        expression, as an exception here does, and so violates its policy.
        """
