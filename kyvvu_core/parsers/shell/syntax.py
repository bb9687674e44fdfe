"""Parses shell code with tree-sitter, within limits that keep that quick."""

from __future__ import annotations

from itertools import count

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from kyvvu_core.parsers.shell.words import Unreadable

MAX_BYTES = 2**17
# The parser takes quadratic time on a very long pipeline, and on some text that makes it go back.
_MAX_PIPES = 2_000
_MAX_READS = 4_000
_PIECE = 512
_BASH = Language(tree_sitter_bash.language())
_idle: list[Parser] = []
"""A parser is slow to make, and serves one thread at a time."""


def parse(source: bytes) -> Node:
    """The root of its tree, which may have errors."""
    if len(source) > MAX_BYTES or source.count(b"|") > _MAX_PIPES:
        raise Unreadable("it is too long to follow")
    reads = count()

    def read(at: int, _: object) -> bytes:
        if next(reads) > _MAX_READS:
            return b""
        end = at + _PIECE
        while end < len(source) and source[end] & 0xC0 == 0x80:  # Inside a character.
            end += 1
        return source[at:end]

    try:
        parser = _idle.pop()
    except IndexError:
        parser = Parser(_BASH)
    tree = parser.parse(source) if len(source) <= _PIECE else parser.parse(read)
    _idle.append(parser)
    if next(reads) > _MAX_READS:
        raise Unreadable("it is too long to follow")
    return tree.root_node
