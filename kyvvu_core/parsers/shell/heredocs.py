"""Takes quoted here-documents out of a command before it is parsed.

Agents write most files this way. The parser fails on `<<'EOF' 2>&1 | tail`, and ends a text at any
line that only begins with its mark.
"""

from __future__ import annotations

import re

from tree_sitter import Node

from kyvvu_core.parsers.shell.syntax import parse

# The rest of its line must have nothing that could go on in the next one.
_FIRST_LINE = re.compile(
    rb"""<<(?<!<<<)(?<!\$\(cat <<) ?(['"])(\w+)\1(?=[ \n])"""
    rb"""((?:[^\n'"`\\({[#<]|(?<!\$)'[^'\n]*'|"[^\n"`\\({[]*"){0,300}\n)"""
)
_MAX_DEPTH = 20
_MAX_HEREDOCS = 100
_FIRST_DESCRIPTOR = 10**10
"""No process has one this high, so a command cannot open it itself."""


def parse_with_heredocs(source: bytes, contents: dict[str, str]) -> tuple[bytes, Node]:
    """Each `<<'EOF'` becomes `< file`, and its text goes into `contents` under that file's name.

    Returns the code that was parsed, and its tree. That is `source` itself if any `<<` turns out
    to stand inside something else, such as a quoted text.
    """
    code, at = bytearray(), 0
    starts: list[int] = []
    while line := _FIRST_LINE.search(source, at):
        end = re.compile(b"^%s$" % line[2], re.MULTILINE).search(source, line.end())
        if end is None or len(starts) == _MAX_HEREDOCS:
            break
        file = f"/dev/fd/{_FIRST_DESCRIPTOR + len(contents)}"
        contents[file] = source[line.end() : end.start()].decode(errors="replace")
        code += source[at : line.start()]
        starts.append(len(code))
        code += b"< " + file.encode() + line[3]
        at = end.end() + 1
    if starts:
        shorter = bytes(code) + source[at:]
        root = parse(shorter)
        if not root.has_error and all(_is_plain_redirection(root, start) for start in starts):
            return shorter, root
    return source, parse(source)


def _is_plain_redirection(root: Node, start: int) -> bool:
    node = root.descendant_for_byte_range(start, start + 1)
    sorts: list[str] = []
    while node and len(sorts) < _MAX_DEPTH:
        sorts.append(node.type)
        node = node.parent
    is_nested = any(sort.endswith(("substitution", "heredoc_redirect")) for sort in sorts)
    return sorts[:2] == ["<", "file_redirect"] and node is None and not is_nested
