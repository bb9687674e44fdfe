"""The few programs whose arguments are too irregular for the table."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable
from itertools import pairwise, takewhile

from kyvvu_core.parsers.shell.arguments import Reading
from kyvvu_core.parsers.shell.programs import ProgramFollower
from kyvvu_core.parsers.shell.words import BREAK, SOME_NAME, UNKNOWN, with_c_escapes

_FIND_RUNS = ("-exec", "-execdir", "-ok", "-okdir")
_FIND_NAMES = ("-name", "-iname", "-path", "-ipath", "-wholename")


def _pwd(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    return shell.working_folder()


def _cd(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    target = reading.arguments[0][1] if reading.arguments else shell.variables["HOME"]
    before = shell.folders
    if target == "-":
        target = shell.variables.get("OLDPWD", UNKNOWN)
    # A shell's `cd ..` goes back along the path as it is written, whatever links are in it.
    shell.folders = tuple(
        UNKNOWN if UNKNOWN in path else posixpath.normpath(path) for path in shell.paths(target)
    )
    shell.assign("OLDPWD", shell.effects.absolute(before[0]) if len(before) == 1 else UNKNOWN)
    return ""


def _popd(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    shell.folders = (shell.variables.get("OLDPWD", UNKNOWN),)
    shell.assign("OLDPWD", UNKNOWN)
    return ""


def _dirname(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    word = reading.words[0] if len(reading.words) == 1 else UNKNOWN
    return UNKNOWN if UNKNOWN in word else posixpath.dirname(word.rstrip("/") or "/") or "."


def _realpath(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    is_plain = len(reading.words) == 1 and not reading.flags
    return posixpath.join(shell.working_folder(), reading.words[0]) if is_plain else UNKNOWN


def _echo(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    has_options = bool(reading.words) and re.fullmatch("-[neE]+", reading.words[0]) is not None
    text = " ".join(reading.words[has_options:])
    return (with_c_escapes(text) if has_options and "e" in reading.words[0] else text) + "\n"


def _printf(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    form, *values = reading.words or [""]
    if form == "-v" and values:
        shell.assign(values[0], UNKNOWN)
    if form in ("%s", r"%s\n"):
        return "".join(with_c_escapes(form).replace("%s", each) for each in values)
    return UNKNOWN if "%" in form or values else with_c_escapes(form)


def _read(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    names = [word for _, word in reading.arguments]
    for name in names:
        shell.assign(name, stdin if SOME_NAME in stdin and len(names) == 1 else UNKNOWN)
    return ""


def _shift(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    shell.set_arguments([])
    return ""


def _eval(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    return shell.follow_inner_script(" ".join(reading.words))


def _ln(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    *targets, link = [word for _, word in reading.arguments] or [""]
    shell.follow_reading(reading, stdin)
    for path in map(shell.effects.absolute, shell.paths(link)):
        for target in targets:
            is_symbolic = not reading.flags.isdisjoint(("-s", "--symbolic"))
            start = posixpath.dirname(path) if is_symbolic else shell.working_folder()
            if not is_symbolic:  # No later look at the disk can tell where it leads.
                shell.effects.write(posixpath.join(start, target), is_listed=False)
            inner = f"{path}/{posixpath.basename(target)}"
            shell.effects.links[inner] = posixpath.join(path, target)
            if link not in (".", "..") and not link.endswith("/"):
                shell.effects.links[path] = posixpath.join(start, target)
    return ""


def _tee(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    for _, word in reading.arguments:
        shell.write_text(word, stdin, appends=bool(reading.flags))
    return stdin


def _dd(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    for key, _, word in (each.partition("=") for each in reading.words):
        if key in ("if", "of"):
            word = shell.effects.with_home(word)
            shell.touch("read" if key == "if" else "write", word, reading)
    return UNKNOWN


def _xargs(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    command = [word for role, word in reading.arguments if role == "command"] + reading.rest
    marks = [word for role, word in reading.arguments if role == "data"]
    if not reading.flags.isdisjoint(("-a", "--arg-file", "-d", "--delimiter")):
        stdin = stdin if SOME_NAME in stdin and "-d" in reading.flags else UNKNOWN
    for word in (word for role, word in reading.arguments if role == "read"):
        shell.touch("read", word, reading)
    # It takes quotes and backslashes in its input as a shell does.
    items = [UNKNOWN] if re.search(r"""['"\\]""", stdin) else stdin.replace(BREAK, " ").split()
    if not command:
        return stdin
    shell.is_piped = False  # What it starts gets no input.
    if marks or not reading.flags.isdisjoint(("-i", "--replace")):
        lines = items if SOME_NAME in stdin or UNKNOWN in items else stdin.splitlines()
        return _follow_for_each(shell, command, marks[0] if marks else "{}", lines)
    return shell.follow_program(command + items, UNKNOWN)


def _follow_for_each(
    shell: ProgramFollower, command: list[str], mark: str, items: list[str]
) -> str:
    printed = []
    for item in items or [UNKNOWN]:
        shell.effects.spend(sum(len(word) + word.count(mark) * len(item) for word in command) // 50)
        with shell.subshell():
            words = [word.replace(mark, item) for word in command]
            printed.append(shell.follow_program(words, UNKNOWN))
    return BREAK.join(printed)


def _find(shell: ProgramFollower, reading: Reading, stdin: str) -> str:
    words = [word for word in reading.words if word not in ("-H", "-L", "-P", "-E", "--")]
    count = next((at for at, word in enumerate(words) if word[:1] in "-(!"), len(words))
    starts, tests = words[:count] or ["."], words[count:]
    if any(word[:1] == UNKNOWN and before[:1] != "-" for before, word in pairwise(words)):
        shell.effects.unknown.append("an action of find is computed")
    names = [
        posixpath.basename(tests[at + 1])
        for at, word in enumerate(tests[:-1])
        if word in _FIND_NAMES
        and tests[at - 1 : at] not in (["!"], ["-not"])
        and "-prune" not in tests[at + 2 : at + 3]
    ]
    shell.effects.spend(len(starts) * len(names))
    ends = [f"{SOME_NAME}/{name}" for name in names] or [SOME_NAME]
    found = [f"{start}/{end}" for start in starts for end in ends]
    pending, printed = iter(tests), []
    for word in pending:
        if word == "-delete":
            for each in found:
                shell.touch("remove", each, reading)
        elif word.startswith(("-fprint", "-fls")):
            shell.touch("write", next(pending, ""), reading)
        elif word in _FIND_RUNS:
            command = list(takewhile(lambda each: each not in (";", "+"), pending))
            printed.append(_follow_for_each(shell, command or [UNKNOWN], "{}", found))
    return UNKNOWN if "-printf" in tests else BREAK.join(found + printed)


IRREGULAR: dict[str, Callable[[ProgramFollower, Reading, str], str]] = {
    "cd": _cd,
    "dd": _dd,
    "dirname": _dirname,
    "echo": _echo,
    "eval": _eval,
    "find": _find,
    "ln": _ln,
    "popd": _popd,
    "printf": _printf,
    "pushd": _cd,
    "pwd": _pwd,
    "read": _read,
    "realpath": _realpath,
    "set": _shift,
    "shift": _shift,
    "tee": _tee,
    "xargs": _xargs,
}
