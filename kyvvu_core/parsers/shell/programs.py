"""Follows one simple command: a program with its arguments, and the programs that it starts."""

from __future__ import annotations

import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from kyvvu_core.parsers.shell.arguments import Reading, read_arguments
from kyvvu_core.parsers.shell.code import files_in, without_quoted_code
from kyvvu_core.parsers.shell.effects import Effects
from kyvvu_core.parsers.shell.files import FileSorter
from kyvvu_core.parsers.shell.searches import follow_search
from kyvvu_core.parsers.shell.table import ByPattern, Patterns, Program, Programs, Table, Variables
from kyvvu_core.parsers.shell.words import BREAK, SOME_NAME, UNKNOWN, WILDCARD, Unreadable

MAX_DEPTH = 48
_MAX_FOLDERS = 8
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_LOOKS_LIKE_A_FILE = re.compile(
    r"^[.:]|[*?]|/$|\.[A-Za-z]\w*$(?<!\.x)"  # But `4.2.x` is a branch.
    r"|(^|/)([A-Z][a-z]+file|README|LICENSE|CHANGELOG)$|^(src|lib|tests)(/|$)"
)
_MANY_FILES = re.compile(rf"{SOME_NAME}|\*\*|(^|/)[.?]*\*[.?*]*$")
_LOCAL_PACKAGE = re.compile(r"[./]|file:|[^:]*\.(whl|tgz|tar\.gz)$")
_SHELL_SCRIPT = re.compile(r"(?!#!)|#!.{0,40}sh\b")


class Knowledge:
    """The table, made ready for looking up."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.programs, self.sorter = Programs(table), FileSorter(table)
        self.variables = table.variables or Variables()

    @cached_property
    def secret_names(self) -> Patterns:
        return Patterns(self.variables.secret)

    @cached_property
    def settings(self) -> Patterns:
        return Patterns(self.table.settings)

    @cached_property
    def code(self) -> ByPattern:
        return ByPattern([self.table.code])


class ProgramFollower(ABC):
    """Each method that follows something returns what that would print, as far as we know."""

    def __init__(self, knowledge: Knowledge, effects: Effects, folder: str) -> None:
        self.knowledge, self.effects = knowledge, effects
        self.folders: tuple[str, ...] = (folder,)
        """Where the shell may be. There are several after a `cd` that may not have run."""
        self.variables = {"HOME": effects.home, "TMPDIR": "/tmp"}
        self.depth = 0
        self.is_piped = False

    @abstractmethod
    def follow_script(self, text: str, stdin: str = UNKNOWN) -> str:
        """Follow text that is run as shell code."""

    @abstractmethod
    def follow_listed(self, name: str, reading: Reading, stdin: str) -> str:
        """Follow a program that is in the table."""

    def descend(self) -> None:
        """The caller takes one from `depth` when it is done."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise Unreadable("it is nested too deeply")

    @contextmanager
    def subshell(self) -> Iterator[None]:
        """For code whose `cd` and variables do not outlast it."""
        folders, variables = self.folders, self.variables
        yield
        self.folders, self.variables = folders, variables

    @contextmanager
    def perhaps(self) -> Iterator[None]:
        """For code that may not run. Afterwards, the shell is as it was or as the code left it."""
        folders, variables = self.folders, self.variables
        yield
        if self.folders is not folders:
            either = tuple(dict.fromkeys(folders + self.folders))
            self.folders = either if len(either) <= _MAX_FOLDERS else (UNKNOWN,)
        if self.variables is not variables:
            self.variables = {
                name: value if variables.get(name) == value else UNKNOWN
                for name, value in self.variables.items()
            }

    def assign(self, name: str, value: str) -> None:
        self.effects.spend(len(self.variables) // 20)
        self.variables = {**self.variables, name: value}  # A copy, for those who go back.
        if name in self.knowledge.variables.commands:
            self.follow_inner_script(value)
        elif name in self.knowledge.variables.unknown and value:
            self.effects.unknown.append("a variable changes what programs do")

    def paths(self, word: str) -> list[str]:
        """Where a word leads, from each folder that the shell may be in."""
        return [posixpath.join(folder, word) for folder in self.folders]

    def follow_program(self, words: list[str], stdin: str, is_local: bool = False) -> str:
        """With `is_local`, a name that the table lacks is taken for the project's own code."""
        self.descend()
        self.effects.spend(len(words))
        name, arguments = words[0].rpartition("/")[2], words[1:]
        program = self.knowledge.programs.find(name)
        if program or not is_local:
            self.effects.programs.append([name, *arguments])
        if UNKNOWN in words[0] or (name != "[" and WILDCARD.search(name)):
            self.effects.unknown.append("a program's name is computed")
        if "/" in words[0] and not is_local:
            self._follow_written_script(words[0], arguments)
        if program is None:
            printed = self._follow_unlisted(words, is_local)
        else:
            reading = read_arguments(program, arguments)
            self._add_risks(reading.risks)
            printed = self.follow_listed(program.name, reading, stdin)
        self.depth -= 1
        return printed

    def _follow_unlisted(self, words: list[str], is_local: bool) -> str:
        effects = self.effects
        if "/" in words[0] and not is_local:
            files = (effects.sorter.file(path, effects.context) for path in self.paths(words[0]))
            is_local = all(map(effects.is_local, files))
        if not is_local:
            effects.unknown.append("a program is not in the table")
        own: Program = self.knowledge.programs.of_project
        for behaviour in own.behaviours(set(), [posixpath.basename(words[0])], is_alone=False):
            self._add_risks(set(behaviour.risk))
        for word in words[1:]:
            effects.mention(word)
        return UNKNOWN

    def _add_risks(self, risks: set[str]) -> None:
        self.effects.risks |= risks
        if "unknown" in risks:
            self.effects.unknown.append("the table does not say what these arguments do")

    def follow_reading(self, reading: Reading, stdin: str) -> str:
        folders, printed, has_own_folder = self.folders, None, False
        for role, word in reading.arguments:
            if role == "folder":
                self.folders, has_own_folder = tuple(self.paths(word)), True
        for role, word in reading.arguments:
            if role in ("command", "program", "script_file"):
                printed = self._follow_started(role, [word, *reading.rest], stdin)
            elif role == "script":
                printed = self.follow_inner_script(word, reading.rest)
            elif role == "code":
                self._follow_code(word)
            elif role == "package" and not _LOCAL_PACKAGE.match(word):
                self.effects.risks.add("network")
            elif role == "setting" and (UNKNOWN in word or self.knowledge.settings.found_in(word)):
                self.effects.unknown.append("a setting changes what the program does")
            elif role == "variable" and self.knowledge.secret_names.found_in(word):
                self.effects.risks.add("credentials")
            elif role not in ("text", "pattern"):
                self.touch(role, word, reading)
        if self.effects.context.resolve_links and (
            reading.searches or reading.prints in ("input", "lines")
        ):
            for folder in self.folders:
                follow_search(self.effects, reading, folder, self.is_piped)
        if reading.input_role:
            printed = self._follow_given(reading.input_role, stdin)
        printed = self._printed(reading, stdin) if printed is None else printed
        if has_own_folder:
            self.folders = folders
        return printed

    def touch(self, role: str, word: str, reading: Reading) -> None:
        effects = self.effects
        if role == "data" and not (reading.searches and word.startswith("!")):
            effects.mention(word)
        elif role == "list" and word.startswith(effects.home):
            effects.mention(f"{word.rstrip('/')}/{SOME_NAME}")
        for path in self.paths(word) if word not in ("", "-") else ():
            if role == "read":
                effects.read(path)
            elif role == "write":
                effects.write(path)
            elif role == "remove":
                effects.write(path, as_tree=True)
                if _MANY_FILES.search(word):
                    effects.risks.add("destroy")
            elif role == "move":
                effects.write(path, as_tree=True)
            elif role == "into":
                # We cannot tell a folder from a file, so both readings are judged.
                effects.write(path)
                for source in (each for its, each in reading.arguments if its in ("read", "move")):
                    name = posixpath.basename(source.rstrip("/"))
                    if name not in (".", "..") and path != "/dev/null":
                        effects.write(f"{path}/{name}", as_tree=True, is_listed=False)
            elif role == "discard" or (role == "branch" and self._is_file(word, path)):
                effects.risks.add("destroy")
                effects.write(path)

    def _is_file(self, word: str, path: str) -> bool:
        return bool(_LOOKS_LIKE_A_FILE.search(word[-300:])) or self.effects.exists(path)

    def _printed(self, reading: Reading, stdin: str) -> str:
        if reading.prints is None:
            return UNKNOWN
        files = [word for role, word in reading.arguments if role in ("read", "list")]
        if reading.prints == "input":
            return UNKNOWN if files else stdin
        if reading.prints in ("lines", "names") and not files and SOME_NAME in stdin:
            return stdin
        if reading.prints == "names":
            return BREAK.join([*files, *(f"{each}/{SOME_NAME}" for each in files or ["."])])
        known = {
            "name": SOME_NAME,
            "root": self.effects.root,
            "elsewhere": f"/{SOME_NAME}/{SOME_NAME}",
            "temporary": "/tmp/tmp.XXXXXX",
        }
        return known.get(reading.prints, UNKNOWN)

    def _follow_started(self, role: str, words: list[str], stdin: str) -> str:
        if role == "command":
            with self.perhaps():  # `command cd` moves the shell, and `env cd` does not.
                while words and (assignment := _ASSIGNMENT.match(words[0])):
                    self.assign(*assignment.groups())
                    words = words[1:]
                return self.follow_program(words, stdin) if words else UNKNOWN
        if words[0] in ("-", "/dev/stdin"):
            return self._follow_given(role, stdin)
        if "." in words[0] or "/" in words[0]:
            for path in self.paths(words[0]):
                self.effects.read(path)
        if role == "script_file" or words[0].startswith("/dev/fd/"):
            self._follow_written_script(words[0], words[1:])
        return self.follow_program(words, stdin, is_local=True)

    def _follow_given(self, role: str, stdin: str) -> str:
        """An interpreter runs what comes in."""
        if role == "script_file":
            return self.follow_inner_script(stdin)
        self._follow_code(stdin)
        return UNKNOWN

    def _follow_written_script(self, word: str, arguments: list[str]) -> None:
        for path in self.paths(word) if self.effects.contents else ():
            text = self.effects.contents.get(self.effects.absolute(path))
            if text is not None and _SHELL_SCRIPT.match(text):
                self.follow_inner_script(text, [word, *arguments])

    def follow_inner_script(self, text: str, arguments: list[str] | None = None) -> str:
        if UNKNOWN in text:
            self.effects.unknown.append("it runs text that is computed")
        with self.perhaps():  # `eval` and `source` change this shell, and `sh -c` does not.
            self.set_arguments(arguments or [])
            return self.follow_script(text)

    def set_arguments(self, words: list[str]) -> None:
        """Give values to `$0`, `$1` and so on, and to `$@`."""
        numbered = {str(at): words[at] if at < len(words) else UNKNOWN for at in range(10)}
        self.variables = {**self.variables, **numbered, "@": BREAK.join(words[1:]) or UNKNOWN}

    def _follow_code(self, code: str) -> None:
        """Code in another language is not parsed. Only what the table lists is noticed."""
        self.effects.spend(len(code) // 100)
        if not code.strip(UNKNOWN + "\n ") and code:
            self.effects.unknown.append("it runs text that is computed")
        code = without_quoted_code(code)
        for behaviour in self.knowledge.code.found_in([code]):
            self._add_risks(set(behaviour.risk))
        for name, is_written in files_in(code):
            if is_written:
                for path in self.paths(self.effects.with_home(name)):
                    self.effects.write(path)
            else:
                self.effects.mention(self.effects.with_home(name))

    def working_folder(self) -> str:
        return self.effects.absolute(self.folders[0]) if len(self.folders) == 1 else UNKNOWN

    def write_text(self, word: str, text: str, appends: bool) -> None:
        for path in self.paths(word):
            self.effects.write(path)
            key = self.effects.absolute(path)
            before = self.effects.contents.get(key, "") if appends else ""
            self.effects.spend(len(before) // 1000)
            self.effects.contents[key] = before + text
