"""What can be seen in the code of `python -c`, `node -e` and the like, without parsing it."""

from __future__ import annotations

import re
from collections.abc import Iterator

# Each may be left open, so that no search goes to the end of the code twice.
_COMMENT_OR_TEXT = re.compile(
    r"""\#\s[^\n]*|\\.|[fF]?(?P<three>\'\'\'|\"\"\")(?:[^\\]|\\.?)*?(?:(?P=three)|\Z)"""
    r"""|[fF]?(?P<one>['"])(?:[^\\\n]|\\.?)*?(?:(?P=one)|(?P<open>\n|\Z))""",
    re.DOTALL,
)
_RUNS_A_TEXT = re.compile(r"\b(exec|eval)\b|\#\{|\$\{|@\{")
_NAME = r"""['"]([^'"\n]{1,300})['"]"""
_AT_HOME = re.compile(rf"\(?(?:pathlib\.)?Path\.home\(\)(?: ?/ ?|\.joinpath\(){_NAME}\)?")
_ASSIGNED = re.compile(
    rf"""\b(\w{{1,40}}) ?= ?(?:[\w.]{{0,12}}(?:Path|expanduser)\()?{_NAME}\)?(?=[;\n]|\.exp)"""
)
_VARIABLE = re.compile(r"(?<=\()\w+(?=[,)])|\b\w+(?=\.(?:write_|read_|unlink))")
_OPENED = re.compile(
    r"\b(open|Path|expanduser|\w{0,9}File\w{0,4}|read|load_dotenv|dotenv_values|remove|unlink\w{0,4})"
    rf"""\(\s?{_NAME}(\)?,\s?(?:mode=)?['"][wax]|\)\.(?:write|unlink))?"""
)
_COPIED = re.compile(rf"\b(?:copy\w{{0,8}}|move|rename\w{{0,4}})\({_NAME},\s?{_NAME}")


def without_quoted_code(code: str) -> str:
    """Empties the quoted texts that hold a call, such as the code that an edit puts in a file."""

    def emptied(found: re.Match[str]) -> str:
        is_plain_text = found[0][0] in "'\"" and found["open"] is None
        return "''" if is_plain_text and "(" in found[0] else found[0]

    return code if _RUNS_A_TEXT.search(code) else _COMMENT_OR_TEXT.sub(emptied, code)


def files_in(code: str) -> Iterator[tuple[str, bool]]:
    """Each file that a call names, outright or by a plain variable, and whether it is written."""
    code = _with_names_filled_in(_AT_HOME.sub(r"Path('~/\1')", code))
    for function, name, mode in _OPENED.findall(code):
        yield name, bool(mode) or function.startswith(("write", "append", "remove", "unlink"))
    for source, target in _COPIED.findall(code):
        yield source, False
        yield target, True


def _with_names_filled_in(code: str) -> str:
    """After `p = "a"`, `open(p)` becomes `open('a')`, and `p.unlink` becomes `Path('a').unlink`."""
    names: dict[str, str] = {}

    def filled(found: re.Match[str]) -> str:
        if found[0] not in names:
            return found[0]
        is_argument = found.string[found.end()] != "."
        return f"'{names[found[0]]}'" if is_argument else f"Path('{names[found[0]]}')"

    start, *rest = _ASSIGNED.split(code)
    pieces = [start]
    for variable, name, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        names[variable] = name
        pieces.append(_VARIABLE.sub(filled, following))
    return "".join(pieces)
