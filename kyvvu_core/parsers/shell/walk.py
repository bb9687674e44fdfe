"""Finds the credential files that a search through a folder would open."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from kyvvu_core.parsers.shell.effects import Effects
from kyvvu_core.parsers.shell.words import UNKNOWN, Unreadable

MAX_FILE_BYTES = 16 * 2**20


class Filter(NamedTuple):
    """A line of a `.gitignore`, or an option such as `--include`. The last that fits decides."""

    glob: str
    keeps: bool
    base: str
    """The folder at which a glob with a `/` starts."""
    sorts: tuple[str, ...] = ("file", "folder")

    def fits(self, path: str, sort: str) -> bool:
        """In doubt a filter keeps a file, and does not drop it."""
        if sort not in self.sorts or (self.glob.endswith("/") and sort == "file"):
            return False
        if UNKNOWN in self.glob:
            return self.keeps
        glob = self.glob.rstrip("/").removeprefix("**/").replace("[^", "[!")
        if "/" not in glob or (self.keeps and "**" in glob):
            return fnmatchcase(path.rpartition("/")[2], glob.rpartition("/")[2])
        names, globs = path.removeprefix(self.base + "/").split("/"), glob.lstrip("/").split("/")
        return len(names) == len(globs) and all(map(fnmatchcase, names, globs))


@dataclass
class Walk:
    effects: Effects
    options: list[Filter]
    only_kept: bool = False
    """Whether a file that no option fits is left out."""
    skips_hidden: bool = False
    skips_ignored: bool = False
    follows_links: bool = False

    def credential_files(self, start: str) -> Iterator[str]:
        ignored: list[Filter] | None = None
        for parent in reversed(Path(start).parents):
            ignored = self._ignored_in(parent.as_posix(), ignored)
        pending = [(start, ignored)]
        while pending:
            folder, ignored = pending.pop()
            ignored = self._ignored_in(folder, ignored)
            for entry in _entries(folder):
                self.effects.count_searched_file()
                path = f"{folder.rstrip('/')}/{entry.name}"
                is_link = entry.is_symlink()
                if os.path.isdir(path) if is_link else entry.is_dir():
                    if (self.follows_links or not is_link) and self._opens(path, "folder", ignored):
                        pending.append((path, ignored))
                elif self._is_credential(path, is_link) and self._opens(path, "file", ignored):
                    yield path

    def _is_credential(self, path: str, is_link: bool) -> bool:
        sorter, context = self.effects.sorter, self.effects.context
        if is_link or self.follows_links:
            return "credentials" in sorter.file(path, context).sorts
        return "credentials" in sorter.sorts_by_name(path.removeprefix(self.effects.root + "/"))

    def _opens(self, path: str, sort: str, ignored: list[Filter] | None) -> bool:
        for filters in (self.options, ignored or []):
            if last := next((each for each in filters[::-1] if each.fits(path, sort)), None):
                return last.keeps
            if self.only_kept and sort == "file":
                return False
        return not (self.skips_hidden and os.path.basename(path).startswith("."))

    def _ignored_in(self, folder: str, above: list[Filter] | None) -> list[Filter] | None:
        """None outside a repository, where a `.gitignore` counts for nothing."""
        if self.skips_ignored and os.path.exists(f"{folder}/.git"):
            above = [Filter(".git", False, folder)]
        if above is None:
            return None
        files = [f"{folder}/{name}" for name in (".gitignore", ".ignore", ".rgignore")]
        lines = [line.rstrip() for file in files for line in text_of(file).splitlines()]
        globs = [line for line in lines if line and not line.startswith("#")]
        return above + [Filter(each.removeprefix("!"), each[0] == "!", folder) for each in globs]


def text_of(path: str) -> str:
    """Empty unless it is a plain file that we may read. With no NULs, UTF-16 reads as ASCII."""
    with suppress(OSError):
        if os.path.isfile(path):
            if os.path.getsize(path) > MAX_FILE_BYTES:
                raise Unreadable("it searches a credential file that is too large")
            return Path(path).read_bytes().replace(b"\0", b"").decode("utf-8-sig", "ignore")
    return ""


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        return list(entries)
    return []
