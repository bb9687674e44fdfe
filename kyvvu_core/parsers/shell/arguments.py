"""Sorts a program's arguments into subcommands, options and operands, as the table says."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from kyvvu_core.parsers.shell.table import RUNNING_ROLES, Program
from kyvvu_core.parsers.shell.words import UNKNOWN

_HELP = (["--help"], ["--version"])


class Reading(NamedTuple):
    """What one call's arguments mean."""

    words: list[str]
    risks: set[str]
    arguments: list[tuple[str, str]]
    """Each operand and each option's value, after its role."""
    rest: list[str]
    """The arguments of what it runs."""
    flags: set[str]
    prints: str | None
    input_role: str | None
    """Set for an interpreter that is given nothing to run, and so runs its input."""
    searches: str | None = None
    options: tuple[tuple[str, str], ...] = ()
    """Each option that has a value, with that value."""


class _Scan:
    """One pass over the words. It stops at the name of another program that would run."""

    def __init__(self, program: Program, words: list[str]) -> None:
        self.program, self.options = program, program.all_options
        inherited = program.options
        self.flags: set[str] = set()
        self.values: list[tuple[str, str]] = []
        self.given: list[tuple[str, str]] = []
        self.operands: list[str] = []
        self.pending = words[::-1]
        self.own_words = words
        """Those after the subcommand."""
        takes_options, takes_subcommand, follows_option = True, True, False
        while self.pending and not self._has_reached_program():
            word = self.pending.pop()
            is_option = takes_options and word.startswith("-") and word != "-"
            if word == "--" and takes_options:
                takes_options = False
                self.flags.add(word)
            elif is_option:
                follows_option = self._option(word)
            elif takes_subcommand and word in self.program.subcommands:
                self.program = self.program.subcommands[word]
                self.options = inherited = inherited | self.program.options
                self.operands, self.own_words = [], self.pending[::-1]
            elif word or self.program.name != "sed":  # On macOS, `sed -i ''` keeps no backup.
                self.operands.append(word)
                # It may be the value of an option that the table does not list.
                takes_subcommand &= follows_option or word.startswith("+")
            follows_option &= is_option

    def _has_reached_program(self) -> bool:
        if self.values and self.values[-1][0] in RUNNING_ROLES:
            return True
        return len(self.operands) == self.program.operands_up_to_program

    def _option(self, word: str) -> bool:
        """Returns whether it took no value."""
        name, equals, value = word.partition("=")
        if word.startswith("--") or name in self.options:
            self.flags.add(name)
            if name in self.options:
                self._value(name, value if equals else None)
            return not equals and name not in self.options
        self.flags.add(name)
        for at, letter in enumerate(word[1:], 2):
            self.flags.add(f"-{letter}")
            if f"-{letter}" in self.options:
                self._value(f"-{letter}", word[at:] or None)
                return False
        return True

    def _value(self, option: str, attached: str | None) -> None:
        if attached is not None or self.pending:
            value = self.pending.pop() if attached is None else attached
            self.values.append((self.options[option], value))
            self.given.append((option, value))


def read_arguments(program: Program, words: list[str]) -> Reading:
    scan = _Scan(program, words)
    program, operands, rest = scan.program, scan.operands, scan.pending[::-1]
    if scan.own_words in _HELP:
        return Reading(words, set(), [], [], scan.flags, None, None)
    risks: set[str] = set()
    roles, prints, searches = "text*", None, None
    own_words = scan.own_words[: len(scan.own_words) - len(rest)]
    behaviours = program.behaviours(scan.flags, own_words, is_alone=not operands)
    for behaviour in behaviours:
        risks = set() if "none" in behaviour.risk else risks.union(behaviour.risk)
        roles, prints = behaviour.operands or roles, behaviour.prints or prints
        searches = behaviour.searches or searches
    # A computed word could be any subcommand or option.
    may_be_risky = program.subcommands or program.has_risky_options
    if not program.entries or (may_be_risky and any(each[:1] == UNKNOWN for each in operands)):
        risks.add("unknown")
    if scan.values and any(role in ("pattern", "read") for role, _ in scan.values):
        roles = roles.removeprefix("pattern ")  # An option gave it.
    if rest and roles.endswith(("read*", "write*")):  # As in `perl -i`, nothing is started.
        operands, rest = operands + rest, []
    arguments = [*scan.values, *zip(_roles(roles, len(operands)), operands, strict=False)]
    arguments += [("write", each.writes) for each in behaviours if each.writes]
    is_given_code = any(role in (*RUNNING_ROLES, "script", "code") for role, _ in arguments)
    runs_input = roles in ("program*", "script_file*") and not is_given_code
    input_role = roles.removesuffix("*") if runs_input else None
    given = tuple(scan.given)
    return Reading(words, risks, arguments, rest, scan.flags, prints, input_role, searches, given)


def _roles(written: str, count: int) -> list[str]:
    before, many, after = _parts(written)
    return [*before, *[many] * (count - len(before) - len(after)), *after]


@cache
def _parts(written: str) -> tuple[list[str], str, list[str]]:
    start, _, end = written.partition("*")
    *before, many = start.split()
    return before, many, end.split()
