"""The form of `shell.yaml`, and looking things up in it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import product
from typing import Annotated, Any, Literal, get_args

import re2
from pydantic import AfterValidator, BeforeValidator, model_validator

from kyvvu_core.vocabulary.validation import StrictModel, not_one_of

Risk = Literal["destroy", "publish", "network", "privilege", "credentials", "outside", "ci"]
RISKS: tuple[str, ...] = get_args(Risk)
RUNNING_ROLES = ("command", "program", "script_file")
"""The words after an argument with such a role belong to what it runs."""
ROLES = (
    *"text data list read write remove move into discard branch folder".split(),
    *"pattern package setting variable script code".split(),
    *RUNNING_ROLES,
)
QUIET_RE2 = re2.Options()
QUIET_RE2.log_errors = False


def _role(word: str) -> str:
    if word not in ROLES:
        raise ValueError(not_one_of("role", word, ROLES))
    return word


def _operands(text: str) -> str:
    if text.count("*") != 1:
        raise ValueError("put * after exactly one role, which takes the other operands: text read*")
    for word in text.split():
        _role(word.removesuffix("*"))
    return text


def _risks(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _risk(word: str) -> str:
    if word not in (known := (*RISKS, "unknown", "none")):
        raise ValueError(not_one_of("risk", word, known))
    return word


def _program_names(key: str) -> str:
    names = [name for part in key.split() for name in part.split("|")]
    if not names or not all(names) or "/" in key.split()[0]:
        raise ValueError(f"write names with no folder, and no space around |; got {key!r}")
    return key


def _option_names(key: str) -> str:
    if not all(name.startswith("-") and " " not in name for name in key.split("|")):
        raise ValueError(f"write options with their dashes, as in -r|--recursive; got {key!r}")
    return key


def _pattern(text: str) -> str:
    try:
        re2.compile(text, QUIET_RE2)
    except re2.error as error:
        raise ValueError(f"RE2 rejects it: {error.args[0].decode(errors='replace')}") from None
    return text


def _file_pattern(text: str) -> str:
    if not text.strip("/") or text.startswith(("~", "/", "./")) or "**" in text or "\\" in text:
        raise ValueError(f"write the end of a path, as in .kube/config or .ssh/; got {text!r}")
    return text


ProgramNames = Annotated[str, AfterValidator(_program_names)]
OptionNames = Annotated[str, AfterValidator(_option_names)]
Pattern = Annotated[str, AfterValidator(_pattern)]
FilePatterns = list[Annotated[str, AfterValidator(_file_pattern)]]


class Behaviour(StrictModel):
    """What a program does with its arguments. `shell.yaml` explains each key."""

    risk: Annotated[list[Annotated[str, AfterValidator(_risk)]], BeforeValidator(_risks)] = []
    operands: Annotated[str, AfterValidator(_operands)] | None = None
    writes: str | None = None
    prints: Literal["names", "name", "lines", "input", "root", "elsewhere", "temporary"] | None = (
        None
    )
    searches: Literal["grep", "egrep", "rg", "git", "ack"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_risks(cls, written: Any) -> Any:
        return {"risk": written} if isinstance(written, (str, list)) else written


class Entry(Behaviour):
    options: dict[OptionNames, Annotated[str, AfterValidator(_role)]] = {}
    leading_options: dict[OptionNames, Annotated[str, AfterValidator(_role)]] = {}
    with_option: dict[OptionNames, Behaviour] = {}
    with_argument: dict[Pattern, Behaviour] = {}
    with_line: dict[Pattern, Behaviour] = {}
    alone: Behaviour | None = None


class Files(StrictModel):
    credentials: FilePatterns = []
    not_credentials: FilePatterns = []
    ci: FilePatterns = []
    own: FilePatterns = []


class Variables(StrictModel):
    secret: list[Pattern] = []
    commands: list[str] = []
    unknown: list[str] = []


class Table(StrictModel):
    programs: dict[ProgramNames, Entry] = {}
    added_programs: list[dict[ProgramNames, Entry]] = []
    """The `programs` of each manifest. They apply after those above."""
    project_programs: Entry | None = None
    settings: list[Pattern] = []
    code: dict[Pattern, Behaviour] = {}
    variables: Variables | None = None
    files: Files | None = None
    temporary_folders: list[str] = []
    path_arguments: list[Pattern] = []


class Patterns:
    """Several RE2 patterns, all looked for in one pass."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._set = re2.Set.SearchSet(QUIET_RE2)
        for pattern in patterns:
            self._set.Add(pattern)
        self._set.Compile()

    def found_in(self, text: str) -> list[int]:
        """The positions of those that match."""
        return self._set.Match(text.encode(errors="replace")) or []


class ByPattern:
    """Behaviours, each of which applies where its pattern is found."""

    def __init__(self, groups: Iterable[dict[str, Behaviour]]) -> None:
        self._pairs = [pair for group in groups for pair in group.items()]
        self._patterns = Patterns(pattern for pattern, _ in self._pairs)

    def found_in(self, texts: list[str]) -> list[Behaviour]:
        if not self._pairs:
            return []
        matched = {at for text in texts for at in self._patterns.found_in(text)}
        return [self._pairs[at][1] for at in sorted(matched)]


class Program:
    """A program or a subcommand, with all that the table's entries say of it."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.entries: list[Entry] = []
        self.subcommands: dict[str, Program] = {}

    @cached_property
    def options(self) -> dict[str, str]:
        """The role of each option's value."""
        written = (each for entry in self.entries for each in entry.options.items())
        return {name: role for names, role in written for name in names.split("|")}

    @cached_property
    def all_options(self) -> dict[str, str]:
        """With those that only stand before a subcommand."""
        written = (each for entry in self.entries for each in entry.leading_options.items())
        return self.options | {name: role for names, role in written for name in names.split("|")}

    @cached_property
    def with_option(self) -> list[tuple[list[str], Behaviour]]:
        written = (each for entry in self.entries for each in entry.with_option.items())
        return [(names.split("|"), behaviour) for names, behaviour in written]

    @cached_property
    def _with_argument(self) -> ByPattern:
        return ByPattern(entry.with_argument for entry in self.entries)

    @cached_property
    def _with_line(self) -> ByPattern:
        return ByPattern(entry.with_line for entry in self.entries)

    @cached_property
    def has_risky_options(self) -> bool:
        return any(each.risk for _, each in self.with_option)

    @cached_property
    def operands_up_to_program(self) -> int | None:
        """How many operands it has, if the last names what it runs: 2 for `timeout 5 make`."""
        written = [entry.operands for entry in self.entries if entry.operands]
        roles = written[-1].replace("*", "").split() if written else []
        return len(roles) if roles and roles[-1] in RUNNING_ROLES else None

    def behaviours(self, flags: set[str], arguments: list[str], is_alone: bool) -> list[Behaviour]:
        """Those that apply to one call, each of which overrules the earlier ones."""
        found: list[Behaviour] = [*self.entries]
        if is_alone:
            found += [entry.alone for entry in self.entries if entry.alone]
        found += self._with_argument.found_in(arguments)
        for names, behaviour in self.with_option if flags else ():
            if not flags.isdisjoint(names) or _is_abbreviated(flags, names, behaviour):
                found.append(behaviour)
        return found + self._with_line.found_in([" ".join(arguments)])


def _is_abbreviated(flags: set[str], names: list[str], behaviour: Behaviour) -> bool:
    """Many programs take `--rec` for `--recursive`. Not all do, so it never lifts a risk."""
    return "none" not in behaviour.risk and any(
        name.startswith(flag) for flag in flags if len(flag) > 2 for name in names
    )


_VERSION = re.compile(r"-?[0-9.]{0,12}(\.exe|\.cmd)?(@[\w.^~-]{1,30})?\Z")


class Programs:
    """The table's programs by name."""

    def __init__(self, table: Table) -> None:
        self._all, self.of_project = Program(), Program()
        self.of_project.entries.append(table.project_programs or Entry())
        groups = (table.programs, *table.added_programs)
        for key, entry in (each for group in groups for each in group.items()):
            for names in product(*(part.split("|") for part in key.split())):
                program = self._all
                for name in names:
                    program = program.subcommands.setdefault(name, Program(name))
                program.entries.append(entry)

    def find(self, name: str) -> Program | None:
        """`python3.12` and `Python.exe` are `python`, unless they are listed themselves."""
        known = self._all.subcommands
        return known.get(name) or known.get(_VERSION.sub("", name[:200].lower(), count=1))
