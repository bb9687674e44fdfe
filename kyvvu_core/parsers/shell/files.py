"""What sort of file a path names: a credential, CI's, the agent's own, or one outside."""

from __future__ import annotations

import posixpath
import re
from fnmatch import fnmatchcase
from itertools import product
from typing import NamedTuple

from kyvvu_core.parsers.paths import locate
from kyvvu_core.parsers.shell.table import Files, Patterns, Table
from kyvvu_core.parsers.shell.words import SOME_NAME, WILDCARD
from kyvvu_core.vocabulary.step import Context

MAX_PATH_LENGTH = 4_096
_MAX_NAME_LENGTH = 255
_MAX_SPELLINGS = 16


class File(NamedTuple):
    path: str
    """From the project's root if it is inside, and else absolute. Links are followed."""
    inside: bool
    sorts: set[str]
    """Of `credentials`, `ci` and `own`."""


class FileSorter:
    def __init__(self, table: Table) -> None:
        self._temporary = table.temporary_folders
        by_sort: dict[str, list[str]] = dict(table.files or Files())
        listed = [(sort, pattern) for sort, patterns in by_sort.items() for pattern in patterns]
        self._sorts = [sort for sort, _ in listed]
        self._patterns = Patterns(_as_regex(pattern) for _, pattern in listed)
        parts = {part for _, pattern in listed for part in pattern.lower().split("/")}
        self._plain_names = sorted(part for part in parts if part and "*" not in part)
        self._own_folders = {each.split("/")[0] for each in by_sort["own"] if "/" in each}

    def file(self, text: str, context: Context, as_tree: bool = False) -> File:
        """With `as_tree`, a folder is also the agent's own if it holds one of its files."""
        found = locate(text, context)
        if found is None:
            return File(text, False, self.sorts_by_name(text[-MAX_PATH_LENGTH:].replace("\\", "/")))
        path = found.relative or "." if found.inside else found.resolved
        sorts = self.sorts_by_name(path)
        # A link is judged by its own name too, since `.env` often leads to a file of another.
        written = posixpath.normpath(text).removeprefix(f"{context.project_root}/")
        if written != path and written != context.project_root:
            sorts |= self.sorts_by_name(written)
        if any(_is_hit(own.lower(), found.resolved.lower(), as_tree) for own in context.own_files):
            sorts.add("own")
        if as_tree and posixpath.basename(path).lower() in self._own_folders:
            sorts.add("own")
        return File(path, found.inside, sorts)

    def sorts_by_name(self, path: str) -> set[str]:
        sorts: set[str] = set()
        for spelling in self._spellings(path) if WILDCARD.search(path) else (path,):
            found = {self._sorts[at] for at in self._patterns.found_in(spelling)}
            sorts |= (
                found - {"credentials", "not_credentials"} if "not_credentials" in found else found
            )
        return sorts

    def _spellings(self, path: str) -> list[str]:
        """The path, and the listed names that its wildcards aim at: `.e*` does, and `*` not."""
        choices, count = [], 1
        for part in path.lower().replace(SOME_NAME, "*").split("/"):
            names = [part]
            letters = len(WILDCARD.sub("", part.rpartition(".")[0] or part))
            is_aimed = WILDCARD.search(part) and (part.startswith(".") or letters > 1)
            if is_aimed and count <= _MAX_SPELLINGS:
                names += [name for name in self._plain_names if matches(name, part)]
                names.append(part.replace("*", ""))
            choices.append(names)
            count *= len(names)
        return list(map("/".join, product(*choices)))

    def is_temporary(self, path: str, context: Context) -> bool:
        """What lies beside a project that is itself in a temporary folder does not count."""
        for folder in self._temporary:
            if (path + "/").startswith(folder + "/"):
                top = path[len(folder) + 1 :].partition("/")[0]
                return not (context.project_root or "").startswith(f"{folder}/{top}/")
        return False


def _as_regex(pattern: str) -> str:
    """A name also starts after the marks in `HEAD:.env`, `@.env` and `file=.env`."""
    name = re.escape(pattern.rstrip("/")).replace(r"\*", "[^/]*")
    return f"(?i)(^|[/:@=]){name}{'(/|$)' if pattern.endswith('/') else '$'}"


def matches(name: str, glob: str) -> bool:
    """As in the shell, only a dot matches the dot that hides a file."""
    is_hidden = name.startswith(".") and not glob.startswith(".")
    return not is_hidden and len(glob) <= _MAX_NAME_LENGTH and fnmatchcase(name, glob)


def _is_hit(own: str, path: str, as_tree: bool) -> bool:
    """Whether a change to `path` changes the file `own`, or those that SQLite keeps beside it."""
    if path in (own, f"{own}-wal", f"{own}-shm", f"{own}-journal") or path.startswith(own + "/"):
        return True
    if not (as_tree or WILDCARD.search(path)):
        return False
    names, globs = own.split("/"), path.rstrip("/").split("/")
    if len(globs) > len(names) or (len(globs) < len(names) and not as_tree):
        return False
    pairs = zip(names, globs, strict=False)
    return all(
        name == glob or (WILDCARD.search(glob) and matches(name, glob)) for name, glob in pairs
    )
