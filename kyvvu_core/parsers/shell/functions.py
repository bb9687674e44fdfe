"""`shell(command)` and `files(arguments)`, as expressions call them."""

from __future__ import annotations

import os
import posixpath
import shlex
from collections.abc import Iterator
from typing import Any

from kyvvu_core.parsers.base import Explained, Parser
from kyvvu_core.parsers.shell.effects import Effects
from kyvvu_core.parsers.shell.files import FileSorter
from kyvvu_core.parsers.shell.programs import Knowledge
from kyvvu_core.parsers.shell.script import ScriptFollower
from kyvvu_core.parsers.shell.table import RISKS, Patterns, Table
from kyvvu_core.parsers.shell.words import UNKNOWN, Unreadable, brace_expanded
from kyvvu_core.vocabulary.step import Context
from kyvvu_core.vocabulary.values import JsonObject


class ShellParser(Parser):
    """`shell(command)` and `shell(command, folder)`. A list is a program with its arguments."""

    fields = ("programs", "reads", "writes", "risks", "unknown", "credential_files", "own_files")
    table_model = Table

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._knowledge = Knowledge(table)

    @classmethod
    def as_addition(cls, written: dict[str, Any]) -> dict[str, Any]:
        """A merge would let `rm: privilege` replace all that the table says of `rm`."""
        return {**written, "programs": None, "added_programs": [written.get("programs") or {}]}

    def parse(self, context: Context, *arguments: Any) -> Explained:
        command, folder = (*arguments, "")[:2]
        effects = Effects(self._knowledge.sorter, context)
        folder = UNKNOWN if folder.startswith(("~", "$")) else folder
        try:
            text = command if isinstance(command, str) else shlex.join(command)
            ScriptFollower(self._knowledge, effects, folder).follow_script(text)
        except Unreadable as cause:
            effects.unknown.insert(0, str(cause))
        answer = effects.answer()
        if effects.unknown:
            return Explained(answer, f"what the command does is unknown, as {effects.unknown[0]}")
        risks = ", ".join(risk for risk in RISKS if risk in effects.risks)
        return Explained(answer, f"the command's risks are {risks}" if risks else None)


class FilesParser(Parser):
    """`files(arguments)`: the files that a tool's arguments name, at any depth, by their sort.

    With `files(arguments, "virtual")`, a path that starts with `/` starts at the project's root.
    """

    fields = ("paths", "outside", "credentials", "ci", "own", "folders")
    choices = ("real", "virtual")
    table_model = Table

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._sorter, self._path_names = FileSorter(table), Patterns(table.path_arguments)

    def parse(self, context: Context, *arguments: Any) -> JsonObject:
        answer: dict[str, list[str]] = {field: [] for field in self.fields}
        for path in self._paths(arguments[0]):
            if "virtual" in arguments[1:]:
                path = path.lstrip("/")
            file = self._sorter.file(path, context)
            if file.inside and file.path != ".":
                file = self._sorter.file(path, context, as_tree=True)
            for field in ("paths", *file.sorts, *([] if file.inside else ["outside"])):
                answer[field].append(file.path)
            if _may_be_folder(file.path, context):
                answer["folders"].append(file.path)
        return dict(answer)

    def _paths(self, value: Any, is_path: bool = False) -> Iterator[str]:
        if isinstance(value, str):
            if is_path and value:
                yield from dict.fromkeys([value, *brace_expanded(value)])
        elif isinstance(value, list):
            for item in value:
                yield from self._paths(item, is_path)
        elif isinstance(value, dict):
            for name, item in _with_folder_joined(value).items():
                yield from self._paths(item, bool(self._path_names.found_in(str(name))))


def _may_be_folder(path: str, context: Context) -> bool:
    """With no disk to look at, any name without an extension may be one."""
    if context.resolve_links and context.project_root:
        return os.path.isdir(os.path.join(context.project_root, path))
    return not posixpath.splitext(path)[1]


def _with_folder_joined(arguments: dict[str, Any]) -> dict[str, Any]:
    """Some tools take a file's folder and its name apart."""
    if isinstance(glob := arguments.get("glob"), str) and glob.startswith("!"):
        return {**arguments, "glob": None}  # It names what is left out.
    for folder, name in (("directory", "filename"), ("path", "glob"), ("repo_path", "files")):
        start, ends = arguments.get(folder), arguments.get(name)
        ends = ends if isinstance(ends, list) else [ends]
        if isinstance(start, str) and ends and all(isinstance(end, str) for end in ends):
            joined = [posixpath.join(start, end) for end in ends]
            return {**arguments, folder: None, name: joined}
    return arguments
