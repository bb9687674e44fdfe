"""A search reads a credential file that it does not name only if it would print a line of it.

So a project with a `.env` can still be searched, for whatever is not in that file.
"""

from __future__ import annotations

import glob
import os
import posixpath
import re

import re2

from kyvvu_core.parsers.shell.arguments import Reading
from kyvvu_core.parsers.shell.effects import Effects
from kyvvu_core.parsers.shell.table import QUIET_RE2
from kyvvu_core.parsers.shell.walk import Filter, Walk, text_of
from kyvvu_core.parsers.shell.words import SOME_NAME, UNKNOWN, WILDCARD, brace_expanded

_NO_LINES = {"-l", "-c", "-q", "--files-with-matches", "--files", "--count", "--quiet"}
_ANY_LINE = {"-v", "-f", "-z", "--invert-match", "--file", "--null-data", "--passthru"}
_RECURSIVE = {"-r", "-R", "-d", "--recursive", "--dereference-recursive", "--directories"}
_CODE_TYPES = {*"py python js ts go rust java kotlin swift c cpp ruby php css html md sql".split()}
_SIGN = re.compile(r"\\.|[(){}|+?]")


def follow_search(effects: Effects, reading: Reading, folder: str, is_piped: bool) -> None:
    """For a program that prints what it reads. One that is no search, as `cat`, prints it all."""
    style, flags = reading.searches, reading.flags
    if style and (flags & _NO_LINES or (style != "rg" and "-L" in flags)):
        return
    here = effects.absolute(folder)
    for word in _operands(reading, here, is_piped):
        start, some_name, end = posixpath.join(here, word).partition(SOME_NAME)
        if some_name and start == "/":  # As under `$(go env GOROOT)`: no folder to look in.
            continue
        if some_name:  # Another program lists them, and we do not know which it leaves out.
            name = posixpath.basename(some_name + end).replace(SOME_NAME, "*")
            walk = Walk(effects, [Filter(name, True, here, ("file",))], only_kept=True)
        elif style:
            walk = _walk(effects, reading, here)
        else:
            continue
        for each in glob.iglob(start) if WILDCARD.search(word) else [start]:
            effects.count_searched_file()
            for path in walk.credential_files(os.path.realpath(each).replace("\\", "/")):
                if _prints_a_line(reading, text_of(path)):
                    if some_name:
                        effects.risks.add("credentials")
                    else:
                        effects.read(path)
                    break


def _operands(reading: Reading, here: str, is_piped: bool) -> list[str]:
    words = [word for role, word in reading.arguments if role in ("read", "data")]
    for _, value in reading.options:
        if value in words:
            words.remove(value)
    if reading.searches == "git":  # The others are revisions and globs.
        return [word for word in words if os.path.exists(posixpath.join(here, word))] or ["."]
    if reading.searches in ("grep", "egrep"):
        return words or (["."] if reading.flags & _RECURSIVE else [])
    return words or (["."] if reading.searches and not is_piped else [])


def _walk(effects: Effects, reading: Reading, here: str) -> Walk:
    style, flags, filters = reading.searches, reading.flags, []
    for option, value in reading.options:
        for each in brace_expanded(value):
            if option in ("-g", "--glob", "--iglob") and style == "rg":
                keeps = not each.startswith("!")
                is_unsure = keeps and option == "--iglob"
                filters.append(Filter("*" if is_unsure else each.removeprefix("!"), keeps, here))
            elif option in ("--include", "--exclude"):
                filters.append(Filter(each, option == "--include", here, ("file",)))
            elif option == "--exclude-dir":
                filters.append(Filter(each, False, here, ("folder",)))
    kept = [each.keeps for each in filters if "file" in each.sorts]
    if style == "git":
        words = [word for role, word in reading.arguments if role == "data"]
        if words and all(re.fullmatch(r"\*\.\w+", word) for word in words):
            return Walk(effects, [Filter(word, True, here) for word in words], only_kept=True)
        return Walk(effects, [], skips_ignored=not flags & {"--no-index", "--no-exclude-standard"})
    if style != "rg":
        follows_links = bool(flags & {"-R", "--dereference-recursive"})
        return Walk(effects, filters, any(kept[:1]), follows_links=follows_links)
    types = {value for option, value in reading.options if option in ("-t", "--type")}
    return Walk(
        effects,
        filters,
        only_kept=any(kept) or bool(types and types <= _CODE_TYPES),
        skips_hidden=not (types or flags & {"-u", "-.", "--hidden", "--unrestricted"}),
        skips_ignored=not any(each.startswith(("-u", "--unr", "--no-ignore")) for each in flags),
        follows_links=bool(flags & {"-L", "--follow"}),
    )


def _prints_a_line(reading: Reading, text: str) -> bool:
    """A pattern that we cannot read may match anything."""
    flags = reading.flags
    patterns = [word for role, word in reading.arguments if role == "pattern"]
    if not text or not reading.searches or flags & _ANY_LINE or UNKNOWN in "".join(patterns):
        return bool(text)
    is_basic = reading.searches in ("grep", "git") and not (
        flags & {"-E", "-P", "--extended-regexp", "--perl-regexp"}
    )
    modes = "ms" if flags & {"-U", "--multiline"} else "m"
    if flags & {"-i", "-S", "--ignore-case", "--smart-case"} or reading.searches == "ack":
        modes += "i"
    for pattern in (line for each in patterns for line in each.split("\n")):
        forms = [re2.escape(pattern)]
        if not flags & {"-F", "--fixed-strings"}:
            forms.append(_as_re2(pattern, is_basic))
        for form in forms:
            try:
                if re2.search(f"(?{modes}){form}", text, QUIET_RE2):
                    return True
            except re2.error as error:
                if not error.args[0].startswith(b"missing )"):  # No program takes that.
                    return True
    return False


def _as_re2(pattern: str, is_basic: bool) -> str:
    """In grep's basic patterns, `\\|` is what `|` is elsewhere, and the other way round."""

    def sign(found: re.Match[str]) -> str:
        if found[0] in (r"\<", r"\>"):
            return r"\b"
        if is_basic and found[0][-1] in "(){}|+?":
            return found[0][1:] or "\\" + found[0]
        return found[0]

    return _SIGN.sub(sign, pattern).replace("{,", "{0,")
