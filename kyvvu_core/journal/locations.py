"""Reading `log_location`: one store and any number of sinks."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kyvvu_core.journal.database import Database
from kyvvu_core.loading.settings import absolute_path, home_folder
from kyvvu_core.vocabulary.errors import KyvvuConfigError, NoJournal, missing_extra

_POSTGRES = ("postgresql://", "postgres://")
_SQLITE = (".db", ".sqlite", ".sqlite3")


class Locations(NamedTuple):
    store: str | None
    """None is memory."""
    sinks: list[str]
    is_default: bool = False

    @classmethod
    def read(cls, written: Sequence[str | os.PathLike[str]] | None) -> Locations:
        if written is None:
            try:
                return cls(str(home_folder() / "journal.db"), [], is_default=True)
            except KyvvuConfigError as error:
                raise KyvvuConfigError(f"{error} Or set log_location (KV_LOG_LOCATION).") from None
        stores: list[str] = []
        sinks: list[str] = []
        for part in map(str, written):
            is_path = "://" not in part
            if part == "stdout" or (is_path and part.endswith(".jsonl")):
                sinks.append(part)
            elif (
                part == "none" or part.startswith(_POSTGRES) or (is_path and part.endswith(_SQLITE))
            ):
                stores.append(part)
            elif stores and stores[-1].startswith(_POSTGRES) and is_path:
                stores[-1] += f",{part}"  # The comma was the URL's own, as between two hosts.
            else:
                shown = re.sub(r"(?s)([:=]).*", r"\1...", part)  # It may hold a password.
                raise KyvvuConfigError(
                    f"log_location {shown!r} is not one of: a .db path, a postgresql:// URL, "
                    "none, stdout, a .jsonl path"
                )
        if len(stores) > 1:
            raise KyvvuConfigError("log_location names more than one store")
        return cls(None if stores in ([], ["none"]) else stores[0], list(dict.fromkeys(sinks)))

    @property
    def files(self) -> list[Path]:
        """Those that records are written to."""
        written = [each for each in (self.store, *self.sinks) if each and each != "stdout"]
        return [Path(each) for each in written if not each.startswith(_POSTGRES)]

    def database(self, *, create: bool, full_sync: bool = False) -> Database:
        """The store's database, which connects when it is first used."""
        if self.store is None:
            raise KyvvuConfigError("log_location names no database, so there is nothing to read")
        if not self.store.startswith(_POSTGRES):
            from kyvvu_core.journal.sqlite import SQLite

            return SQLite(Path(absolute_path(self.store)), full_sync, create)
        try:
            from kyvvu_core.journal.postgres import PostgreSQL
        except ImportError as error:
            raise missing_extra("A postgresql:// log_location", "postgres") from error
        return PostgreSQL(self.store, create)

    def inspect(self) -> str:
        """Say where records would go, creating nothing. Raises if they could not."""
        files = [sink for sink in self.sinks if sink != "stdout"]
        shown = "memory"
        if self.store:
            database = self.database(create=False)
            if not database.is_remote:
                files.append(self.store)
            shown = database.shown
            with suppress(NoJournal):
                database.rows("SELECT 1")
        for file in files:
            path = Path(absolute_path(file))
            nearest = next(each for each in (path, *path.parents) if each.exists())
            if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
                raise KyvvuConfigError(f"Cannot write to log_location {file!r}")
        return ", ".join([shown, *self.sinks])
