"""Works out the text of a word: its quotes, variables and the commands inside it."""

from __future__ import annotations

import re
from abc import abstractmethod

from tree_sitter import Node

from kyvvu_core.parsers.shell.programs import ProgramFollower
from kyvvu_core.parsers.shell.syntax import parse
from kyvvu_core.parsers.shell.words import (
    BREAK,
    SOME_NAME,
    UNKNOWN,
    Unreadable,
    brace_expanded,
    split,
    unescaped,
    with_c_escapes,
)

NOT_BASH = "it cannot be read as bash"
_SPECIAL_IN_WORD = re.compile(r"[\\`$~\n]")
_HIDDEN_CODE = re.compile(r"\\.|(`|\$\(|\n)", re.DOTALL)
_IN_HEREDOC = re.compile(r"\\.|`(?:[^`\\]|\\.)*`|\$[({]|\$\w+", re.DOTALL)
_C_STRING = re.compile(r"\$'([^'\\]|\\.)*'", re.DOTALL)
_NUMBERS = ("$", "?", "!", "#", "RANDOM", "UID", "PPID", "SECONDS", "LINENO")


class WordFollower(ProgramFollower):
    _source = b""
    """The code that the nodes now being followed were parsed from."""

    @abstractmethod
    def _sequence(self, node: Node, stdin: str) -> str:
        """Follow each of the node's children in turn."""

    def _follow_in(self, source: bytes, node: Node, stdin: str) -> str:
        outer, self._source = self._source, source
        printed = self._sequence(node, stdin)
        self._source = outer
        return printed

    def _text(self, node: Node) -> str:
        return self._source[node.start_byte : node.end_byte].decode(errors="replace")

    def _words(self, node: Node) -> list[str]:
        value = self._value(node)
        parts = node.children if "{" in value and node.type == "concatenation" else ()
        if not parts or not any(each.type == "word" and "{" in self._text(each) for each in parts):
            return split(value)
        values = brace_expanded(value)
        self.effects.spend(len(values))
        return [word for each in values for word in split(self.effects.with_home(each))]

    def _value(self, node: Node, is_quoted: bool = False) -> str:
        """The text that a word stands for. Commands inside it are followed."""
        sort = node.type
        if sort == "raw_string":
            return self._text(node)[1:-1]
        if not node.child_count:
            return self._leaf(node)
        self.descend()
        if sort == "string":
            value = self._string(node)
        elif sort in ("concatenation", "translated_string"):
            parts = node.children if sort == "concatenation" else node.named_children
            value = "".join([self._value(each, is_quoted) for each in parts])
        elif sort in ("simple_expansion", "expansion", "command_substitution"):
            value = self._substitution(node) if sort[0] == "c" else self._variable(node)
            if not is_quoted:
                value = re.sub(r"\s+", BREAK, value) if value else ""
        elif sort == "process_substitution":
            value = f"/dev/fd/{len(self.effects.contents) + 60}"
            with self.subshell():
                self.effects.contents[value] = self._sequence(node, UNKNOWN)
        else:
            self._sequence(node, UNKNOWN)
            value = {"arithmetic_expansion": "0", "brace_expression": SOME_NAME}.get(sort, UNKNOWN)
        self.effects.spend(1 + len(value) // 100)
        self.depth -= 1
        return value

    def _leaf(self, node: Node) -> str:
        text = self._text(node)
        if not _SPECIAL_IN_WORD.search(text):
            return text
        if node.type == "ansi_c_string":
            if not _C_STRING.fullmatch(text):
                raise Unreadable(NOT_BASH)  # The parser went past its end.
            return with_c_escapes(text[2:-1])
        if any(_HIDDEN_CODE.findall(text)):
            raise Unreadable(NOT_BASH)  # The parser took code, or the next line, for a word.
        before = self._source[max(node.start_byte - 1, 0) : node.start_byte]
        if text.startswith("~") and before in b" \t\n=<>;&|(":
            user, slash, rest = text[1:].partition("/")
            return (UNKNOWN if user else self.variables["HOME"]) + slash + unescaped(rest)
        return unescaped(text)

    def _string(self, node: Node) -> str:
        """The parser's own pieces of plain text lack the line breaks, so the source is used."""
        pieces, at = [], node.start_byte + 1
        at += self._source[at - 1 : node.end_byte].find(b'"')
        for child in node.named_children:
            if child.type != "string_content":
                # Its node may begin with the spaces before it.
                start = child.end_byte - len(
                    self._source[child.start_byte : child.end_byte].lstrip()
                )
                pieces += [self._quoted_text(at, start), self._value(child, is_quoted=True)]
                at = child.end_byte
        return "".join([*pieces, self._quoted_text(at, node.end_byte - 1)])

    def _quoted_text(self, start: int, end: int) -> str:
        text = self._source[start:end].decode(errors="replace")
        if ("`" in text or "$(" in text) and {"`", "$("} & {*_HIDDEN_CODE.findall(text)}:
            raise Unreadable(NOT_BASH)
        return unescaped(text, in_quotes=True)

    def _substitution(self, node: Node) -> str:
        text = self._text(node).lstrip()
        with self.subshell():
            if not text.startswith("`"):
                return self._sequence(node, UNKNOWN).rstrip("\n")
            if "`" in _HIDDEN_CODE.findall(text[1:-1]):
                raise Unreadable(NOT_BASH)  # The parser took two of them for one.
            return self.follow_script(re.sub(r"\\([`$\\])", r"\1", text[1:-1])).rstrip("\n")

    def _variable(self, node: Node) -> str:
        text = self._text(node).lstrip()
        name, operation = re.findall(r"\$\{?(\w+|.?)(.*?)\}?\Z", text, re.DOTALL)[0]
        if operation:
            self._sequence(node, UNKNOWN)
        hides_code = "'" in operation and ("$(" in operation or "`" in operation)
        is_indirect = name == "!" and operation
        if hides_code or is_indirect or operation.lstrip(":").startswith(("=", "@P")):
            self.effects.unknown.append("a variable's value is computed")
        if operation.lstrip(":").startswith("+"):  # It only asks whether the variable is set.
            return UNKNOWN
        value = self._named(name)
        if not operation or (operation.startswith((":-", ":?")) and value):
            return value
        # Without its ending, as in `${file%.txt}`, a name stays in its folder.
        if re.fullmatch(r"%%?\.[\w*]+", operation) and "." in value.rpartition("/")[2][1:]:
            return value.rpartition(".")[0]
        return UNKNOWN

    def _named(self, name: str) -> str:
        if name in self.variables:
            return self.variables[name]
        if self.knowledge.secret_names.found_in(name):
            self.effects.risks.add("credentials")
        return self.working_folder() if name == "PWD" else "0" if name in _NUMBERS else UNKNOWN

    def _expanded(self, text: str) -> str:
        """A here-document's text. The parser misses some expansions in it, so each is parsed."""
        pieces, at = [], 0
        while found := _IN_HEREDOC.search(text, at):
            pieces.append(text[at : found.start()])
            at = found.end()
            if found[0].startswith("\\"):
                pieces.append(found[0] if found[0] == '\\"' else unescaped(found[0], True))
                continue
            while True:  # Until it reaches the bracket that closes it.
                source = f'x="{text[found.start() : at]}"'.encode(errors="replace")
                self.effects.spend(5 + len(source) // 10)
                if not (root := parse(source)).has_error:
                    break
                if not (at := text.find(")" if found[0] == "$(" else "}", at) + 1):
                    raise Unreadable(NOT_BASH)
            with self.subshell():
                self._follow_in(source, root, UNKNOWN)
                pieces.append(self.variables.get("x", UNKNOWN))
        return "".join([*pieces, text[at:]])
