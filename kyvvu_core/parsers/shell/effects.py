"""Collects what a command would do, as it is followed."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from kyvvu_core.parsers.paths import locate
from kyvvu_core.parsers.shell.files import MAX_PATH_LENGTH, File, FileSorter, matches
from kyvvu_core.parsers.shell.table import RISKS
from kyvvu_core.parsers.shell.words import SOME_NAME, UNKNOWN, WILDCARD, Unreadable, shown
from kyvvu_core.vocabulary.step import Context
from kyvvu_core.vocabulary.values import JsonObject

MAX_WORK = 20_000
"""About one for each word. Loops and variables could otherwise make a short command endless."""
MAX_SEARCHED_FILES = 200_000
_WORK_OF_A_PATH = 10
_STREAMS = ("/dev/null", "/dev/stdout", "/dev/stderr", "/dev/stdin", "/dev/tty", "/dev/zero")


class Effects:
    """Each path that it is given is absolute, or starts at the project's root."""

    def __init__(self, sorter: FileSorter, context: Context) -> None:
        if not context.project_root:
            context = replace(context, project_root="/<project>", resolve_links=None)
        self.sorter, self.context = sorter, context
        # Only a live run is on the machine where the command would be.
        self.home = os.path.expanduser("~").replace("\\", "/") if context.resolve_links else "/~"
        self.root = (context.project_root or "").replace("\\", "/")
        self.programs: list[list[str]] = []
        self.risks: set[str] = set()
        self.unknown: list[str] = []
        """Why we cannot know all that it does."""
        self.links: dict[str, str] = {}
        """Those that the command itself makes, and so are not on the disk yet."""
        self.contents: dict[str, str] = {}
        """What it writes into files, in case it then runs them."""
        self._reads: list[File] = []
        self._writes: list[File] = []
        self._mentions: list[File] = []
        self._own: list[File] = []
        self._work = self._searched = 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise Unreadable("it is too long to follow")

    def count_searched_file(self) -> None:
        self._searched += 1
        if self._searched > MAX_SEARCHED_FILES:
            raise Unreadable("it searches too many files")

    def read(self, path: str) -> None:
        if file := self._file(path):
            self._reads.append(file)
            if not file.inside and (self.home + "/").startswith(file.path.rstrip("/*") + "/"):
                self.risks.add("credentials")  # The whole home folder has them all.

    def mention(self, word: str) -> None:
        """For an argument that may or may not name a file that is read."""
        if len(word) < MAX_PATH_LENGTH and "credentials" in self.sorter.sorts_by_name(word):
            self._mentions.append(File(word, False, {"credentials"}))

    def write(self, path: str, as_tree: bool = False, is_listed: bool = True) -> None:
        if not (file := self._file(path, as_tree)):
            return
        (self._writes if is_listed else self._mentions).append(file)
        if "own" in file.sorts:
            self._own.append(file)
        if SOME_NAME in path and self._may_be_own(file.path):
            self.risks.add("ci")
        if not self.is_local(file):
            self.risks.add("outside")
        if "own" in file.sorts or ("ci" in file.sorts and not self._is_temporary(file)):
            self.risks.add("ci")

    def is_local(self, file: File) -> bool:
        return file.inside or self._is_temporary(file)

    def exists(self, path: str) -> bool:
        found = locate(path, self.context) if self.context.resolve_links else None
        return found is not None and os.path.lexists(found.resolved)

    def _is_temporary(self, file: File) -> bool:
        if file.inside or (file.path + "/").startswith(self.home + "/"):
            return False
        return self.sorter.is_temporary(file.path, self.context)

    def _may_be_own(self, path: str) -> bool:
        glob = shown(posixpath.join(self.root, path)).replace("*/", "*")
        return any(fnmatchcase(own, glob) for own in self.context.own_files)

    def _file(self, path: str, as_tree: bool = False) -> File | None:
        self.spend(_WORK_OF_A_PATH + path.count("/") + len(self.links))
        if len(path) > MAX_PATH_LENGTH:
            raise Unreadable("a path is too long")
        if path.startswith("/dev/"):
            if path in _STREAMS or path.removeprefix("/dev/fd/").isdigit():
                return None
            if path.startswith(("/dev/tcp/", "/dev/udp/")):
                self.risks.add("network")
                return None
        for link, target in reversed(self.links.items()):
            if (self.absolute(path) + "/").startswith(link + "/"):
                path = target + self.absolute(path)[len(link) :]
        if UNKNOWN in path:
            self.unknown.append("a file's name is computed")
            return File(path, True, self.sorter.sorts_by_name(path))
        file = self.sorter.file(path, self.context, as_tree)
        if self.context.resolve_links and file.inside and WILDCARD.search(path):
            file.sorts.update(self._sorts_on_disk(file.path))
        return file

    def _sorts_on_disk(self, path: str) -> Iterator[str]:
        """Those of the files that a wildcard in the last part of `path` stands for now."""
        folder, glob = posixpath.split(self.absolute(path))
        with suppress(OSError, ValueError), os.scandir(folder) as entries:
            for entry in entries:
                self.spend(1)
                if not matches(entry.name, glob):
                    continue
                if entry.is_symlink():
                    self.spend(_WORK_OF_A_PATH)
                    yield from self.sorter.file(entry.path, self.context).sorts
                else:
                    yield from self.sorter.sorts_by_name(entry.name)

    def with_home(self, path: str) -> str:
        return self.home + path[1:] if path.startswith("~/") else path

    def absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.root, path))

    def answer(self) -> JsonObject:
        files = (*self._reads, *self._writes, *self._mentions)
        credentials = _paths([file for file in files if "credentials" in file.sorts])
        if credentials:
            self.risks.add("credentials")
        return {
            "programs": [
                {"name": shown(name), "args": [shown(each) for each in arguments]}
                for name, *arguments in self.programs
            ],
            "reads": _paths(self._reads),
            "writes": _paths(self._writes),
            # What we cannot know may do anything, so no test of `risks` takes it for harmless.
            "risks": [risk for risk in RISKS if self.unknown or risk in self.risks],
            "unknown": self.unknown[0] if self.unknown else None,
            "credential_files": credentials,
            "own_files": _paths(self._own),
        }


def _paths(files: list[File]) -> list[str]:
    return list(dict.fromkeys([shown(file.path) for file in files]))
