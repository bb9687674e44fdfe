"""What every parser has: a table that users can extend, and an answer with known fields."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar

from kyvvu_core.vocabulary.step import Context
from kyvvu_core.vocabulary.validation import StrictModel


class Parser(ABC):
    """One function of expressions. `functions.py` lists them."""

    fields: ClassVar[Collection[str]] = ()
    """The keys of its answer. An expression that reads another is refused at load."""
    choices: ClassVar[Collection[str]] = ()
    """What its second argument may be, if it has one."""
    table_model: ClassVar[type[StrictModel] | None] = None
    """Checks `<function>.yaml` in this folder, and what manifests add. Give each key a default."""

    def __init__(self, table: Any) -> None:
        """`table` is a `table_model`, with all additions, or else None."""
        self.table = table

    @abstractmethod
    def parse(self, context: Context, *arguments: Any) -> Any:
        """The answer, as JSON. Text that cannot be read gets one that calls nothing harmless.

        An exception fails the expression, which violates its policy.
        """
