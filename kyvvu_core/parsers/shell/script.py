"""Follows shell code through its lists, pipes, loops and redirections.

Where tree-sitter is known to read code otherwise than bash does, the command is unreadable.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tree_sitter import Node

from kyvvu_core.parsers.shell.arguments import Reading
from kyvvu_core.parsers.shell.effects import Effects
from kyvvu_core.parsers.shell.expansions import NOT_BASH, WordFollower
from kyvvu_core.parsers.shell.heredocs import parse_with_heredocs
from kyvvu_core.parsers.shell.irregular import IRREGULAR
from kyvvu_core.parsers.shell.programs import Knowledge
from kyvvu_core.parsers.shell.words import SOME_NAME, UNKNOWN, Unreadable

_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_SEQUENCES = ("program", "compound_statement", "do_group", "variable_assignments")
_ALTERNATIVES = ("elif_clause", "else_clause", "case_item")
_BRANCHES = ("if_statement", "case_statement", *_ALTERNATIVES)
_STATEMENTS = frozenset(
    (
        *(*_SEQUENCES, *_BRANCHES, "command", "list", "pipeline", "redirected_statement"),
        *("subshell", "negated_command", "for_statement", "c_style_for_statement"),
        *("while_statement", "function_definition", "declaration_command", "unset_command"),
        *("variable_assignment", "test_command"),
    )
)
_WORD_GOES_ON = re.compile(rb"\\(?!\n\s)")
_PLAIN_SEPARATOR = re.compile(r"""IFS=(\$?'[^']*'|"?[,:;|= ]"?)""")
"""Before `read`, it only says how that splits its line."""
_ASKS_IF_SET = re.compile(r"""\[\[? -[nz] "?\$\{?\w+(:-)?\}?"? \]\]?""")
"""It shows nothing of a secret."""
_MISREAD = re.compile(
    rb"""\\\r | \\\n(?<=\S..)\#  # What only looks like a joined line or a comment.
    | '\w+\[(\$\(|`)            # Arithmetic runs the code in a quoted subscript.
    """,
    re.VERBOSE | re.DOTALL,
)


class ScriptFollower(WordFollower):
    def __init__(self, knowledge: Knowledge, effects: Effects, folder: str) -> None:
        super().__init__(knowledge, effects, folder)
        self._functions: dict[str, tuple[bytes, Node]] = {}

    def follow_script(self, text: str, stdin: str = UNKNOWN) -> str:
        self.effects.spend(len(text) // 100)
        source, root = parse_with_heredocs(text.encode(errors="replace"), self.effects.contents)
        if root.has_error or "\0" in text or _MISREAD.search(source):
            self.effects.unknown.append(NOT_BASH)
        return self._follow_in(source, root, stdin)

    def follow_listed(self, name: str, reading: Reading, stdin: str) -> str:
        if irregular := IRREGULAR.get(name):
            return irregular(self, reading, stdin)
        return self.follow_reading(reading, stdin)

    # Statements

    def _follow(self, node: Node, stdin: str, redirects: Sequence[Node] = ()) -> str:
        """The parser hangs `redirects` on a whole list or pipeline. They are its last command's."""
        if node.has_error:  # The command is unknown already, and this part may have any shape.
            return UNKNOWN
        self.descend()
        self.effects.spend(1)
        sort, printed = node.type, UNKNOWN
        if sort == "command":
            printed = self._command(node.children, stdin, redirects)
        elif sort == "list":
            self._list(node, stdin, redirects)
        elif sort == "pipeline":
            printed = self._pipeline(node.named_children, stdin, redirects)
        elif sort == "redirected_statement":
            body, *own = node.named_children
            if body.type in _REDIRECTS:
                printed = self._command([body, *own], stdin, redirects)
            else:
                printed = self._follow(body, stdin, [*own, *redirects])
        elif sort == "negated_command":
            printed = self._follow(node.named_children[0], stdin, redirects)
        elif redirects:
            printed = self._command([], stdin, redirects, compound=node)
        else:
            printed = self._compound(node, stdin)
        self.depth -= 1
        return printed

    def _compound(self, node: Node, stdin: str) -> str:
        sort = node.type
        if sort in _SEQUENCES:
            return self._sequence(node, stdin)
        if sort == "subshell":
            with self.subshell():
                return self._sequence(node, stdin)
        if sort in _BRANCHES:
            with self.perhaps():
                self._branches(node, stdin)
        elif sort == "for_statement":
            self._for(node, stdin)
        elif sort in ("while_statement", "c_style_for_statement"):
            self._loop(node, stdin)
        elif sort == "function_definition":
            self._define(node)
        elif sort == "variable_assignment":
            self._assignment(node)
        elif sort in ("declaration_command", "unset_command"):
            self._declaration(node)
        elif sort == "test_command" and node.children[0].type == "[" and _has_arrow(node):
            raise Unreadable(NOT_BASH)  # Between single brackets, `>` writes a file.
        elif sort == "test_command" and _ASKS_IF_SET.fullmatch(self._text(node)):
            return ""
        elif sort in _REDIRECTS:
            return self._command([node], stdin, ())
        elif sort in _STATEMENTS:
            self._sequence(node, stdin)
        else:
            self._value(node)
        return UNKNOWN

    def _sequence(self, node: Node, stdin: str) -> str:
        printed = []
        for child in node.named_children:
            if child.type == "comment":
                continue
            if self._source[child.end_byte : child.end_byte + 8].lstrip(b" ")[:1] == b"&":
                with self.subshell():  # It runs in the background.
                    printed.append(self._follow(child, stdin))
            else:
                printed.append(self._follow(child, stdin))
        self.effects.spend(sum(map(len, printed)) // 1000)
        return "".join(printed)

    def _branches(self, node: Node, stdin: str) -> None:
        """An `else` starts from where the shell was before the `then`."""
        children = node.named_children
        others = [child for child in children if child.type in _ALTERNATIVES]
        with self.perhaps():
            for child in children[: len(children) - len(others)]:
                self._follow(child, stdin)
        for child in children[len(children) - len(others) :]:
            self._follow(child, stdin)

    def _list(self, node: Node, stdin: str, redirects: Sequence[Node]) -> None:
        later: list[tuple[str, Node]] = []
        while node.type == "list":  # It nests to the left, as deeply as it is long.
            node, operator, right = (each for each in node.children if each.type != "comment")
            later.append((operator.type, right))
        start = self.folders
        self._follow(node, stdin)
        with self.perhaps():
            for at in reversed(range(len(later))):
                operator_text, right = later[at]
                if operator_text == "&&":
                    self._follow(right, stdin, () if at else redirects)
                    continue
                # What stands after `||` runs if an earlier command failed, which may be a `cd`.
                reached = self.folders
                with self.perhaps():
                    either = self.folders = tuple(dict.fromkeys(start + reached))
                    self._follow(right, stdin, () if at else redirects)
                    self.folders = reached if self.folders is either else self.folders

    def _pipeline(self, stages: list[Node], stdin: str, redirects: Sequence[Node]) -> str:
        state, was_piped = (self.folders, self.variables), self.is_piped
        for stage in stages:
            if stage.type != "comment":
                stdin = self._follow(stage, stdin, redirects if stage is stages[-1] else ())
                self.folders, self.variables = state
                self.is_piped = True
        self.is_piped = was_piped
        return stdin

    def _for(self, node: Node, stdin: str) -> None:
        variable, *_, body = node.named_children
        items = [
            word for each in node.children_by_field_name("value") for word in self._words(each)
        ]
        for item in items or [UNKNOWN]:
            self.assign(self._text(variable), item)
            self._follow(body, stdin)

    def _loop(self, node: Node, stdin: str) -> None:
        """A second round shows what the first one's `cd` and variables lead to."""
        for _ in range(2):
            before = self.folders, self.variables
            with self.perhaps():
                self._sequence(node, stdin)
            if before == (self.folders, self.variables):
                break

    def _define(self, node: Node) -> None:
        """The body counts even if it is not called here, since a shell may outlive the command."""
        name, body, *redirects = node.named_children
        with self.subshell():
            self.set_arguments([SOME_NAME] * 10)
            self._follow(body, UNKNOWN, redirects)
        self._functions[self._text(name)] = self._source, body

    def _assignment(self, node: Node) -> None:
        name, operator, *values = node.children
        value = "".join(self._value(each, is_quoted=True) for each in values)
        if name.type == "subscript":
            self._value(name)
        is_plain = operator.type == "=" and name.type != "subscript"
        self.assign(self._text(name).partition("[")[0], value if is_plain else UNKNOWN)

    def _declaration(self, node: Node) -> None:
        keyword, *children = node.children
        words = []
        for child in children:
            if child.type == "variable_assignment":
                self._assignment(child)
                continue
            words += self._words(child)
            name, equals, value = words[-1].partition("=") if words else ("", "", "")
            if UNKNOWN in name or name == "-n":
                self.effects.unknown.append("a variable's name is computed")
            elif equals or keyword.type == "unset":
                self.assign(name, value)
        names_nothing = len(words) == len(children) and {*words} <= {"-p", "-x"}
        if names_nothing and keyword.type in ("export", "declare", "typeset"):
            self.effects.risks.add("credentials")  # It prints the environment.

    # Simple commands

    def _command(
        self, parts: list[Node], stdin: str, outer: Sequence[Node], compound: Node | None = None
    ) -> str:
        words: list[str] = []
        assignments, redirects, end = [], [], None
        for part in parts:
            sort = part.type
            if end is not None and _WORD_GOES_ON.match(self._source, end):
                raise Unreadable(NOT_BASH)  # The parser ends a word at `\`, and bash does not.
            end = part.end_byte
            if sort == "variable_assignment":
                assignments.append(part)
            elif sort in _REDIRECTS:
                redirects.append(part)
            elif sort == "command_name":
                words += self._words(part.children[0]) if part.child_count else []
                written = self._source[part.start_byte : end].rpartition(b"/")[2]
                if b"$" in written or b"`" in written:
                    self.effects.unknown.append("a program's name is computed")
            elif sort == "subshell":  # As in `time (make)`.
                self._follow(part, stdin)
            elif sort == "$" and self._source[end : end + 1] == b'"':
                continue  # A text to translate.
            else:
                words += self._words(part)
        redirection = _Redirection(stdin)
        for each in (*redirects, *outer):
            self._redirect(each, redirection)
        folders, variables = self.folders, self.variables
        for each in assignments:
            if words[:1] != ["read"] or not _PLAIN_SEPARATOR.fullmatch(self._text(each)):
                self._assignment(each)
        if compound:
            printed = self._compound(compound, redirection.stdin)
        else:
            printed = self._call(words + redirection.words, redirection.stdin)
        for name in (self._text(each.children[0]) for each in assignments if words):
            self.variables = {**self.variables, name: variables.get(name, UNKNOWN)}
        if redirection.outputs:
            folders, self.folders = self.folders, folders  # Files are opened before it runs.
            for word, appends in redirection.outputs:
                self.write_text(word, printed, appends)
            self.folders = folders
        for each in redirection.followers:
            with self.perhaps():
                printed = self._follow(each, printed if each.type == "pipeline" else UNKNOWN)
        return printed if words or compound else redirection.stdin

    def _call(self, words: list[str], stdin: str) -> str:
        if not words:
            return ""
        if function := self._functions.get(words[0]):
            with self.perhaps():
                self.set_arguments(words)
                self._follow_in(*function, stdin)
            # The definition may not have run, and then a program of that name does.
            if not self.knowledge.programs.find(words[0]):
                return UNKNOWN
        return self.follow_program(words, stdin)

    def _redirect(self, node: Node, into: _Redirection) -> None:
        parts = [each for each in node.children if each.type != "file_descriptor"]
        if node.type == "herestring_redirect":
            into.stdin = self._value(parts[-1], is_quoted=True) + "\n"
        elif node.type == "heredoc_redirect":
            self._heredoc(parts[1:], into)
        elif node.type == "file_redirect" and len(parts) > 1:
            operator = parts[0].type
            # The parser takes the arguments after a redirection for more files.
            target, *later = [word for each in parts[1:] for word in self._words(each)] or [""]
            into.words += later
            if operator in (">&-", "<&-"):
                into.words.insert(len(into.words) - len(later), target)
            elif operator == "<":
                into.stdin = self.effects.contents.get(target, UNKNOWN)
                for path in self.paths(target):
                    self.effects.read(path)
            elif not (operator in (">&", "<&") and target.rstrip("-").isdigit()):
                into.outputs.append((target, operator.endswith(">>")))

    def _heredoc(self, parts: list[Node], into: _Redirection) -> None:
        """The parser puts the rest of the first line among the parts."""
        start, *others = parts
        mark = self._text(start)
        name = re.sub(r"""['"\\]""", "", mark)
        if not re.fullmatch(r"[\w. -]+", name):
            raise Unreadable(NOT_BASH)
        into.stdin = ""
        for part in others:
            if part.type == "heredoc_body":
                text = self._text(part)
                if name in text.replace("\\\n", "").replace("\t", "").split("\n"):
                    raise Unreadable(NOT_BASH)  # Bash ends the text earlier.
                into.stdin = text if name != mark else self._expanded(text)
            elif part.type == "heredoc_end":
                line = self._source[: part.start_byte].rpartition(b"\n")[2]
                after = self._source[part.end_byte : part.end_byte + 1]
                if line.strip(b"\t") or after not in b"\n)":
                    raise Unreadable(NOT_BASH)  # Bash ends it later.
            elif part.type in _REDIRECTS:
                self._redirect(part, into)
            elif part.type in _STATEMENTS:
                into.followers.append(part)
            elif part.is_named and part.type != "comment":
                into.words += self._words(part)


def _has_arrow(test: Node) -> bool:
    pending = [*test.children]
    while pending:
        node = pending.pop()
        if node.type in (">", ">>"):
            return True
        pending += node.children if node.type.endswith("_expression") else []
    return False


class _Redirection:
    """What the redirections of one command come to."""

    def __init__(self, stdin: str) -> None:
        self.stdin = stdin
        self.outputs: list[tuple[str, bool]] = []
        """Each file, and whether it is appended to."""
        self.words: list[str] = []
        """Arguments that stand after a redirection."""
        self.followers: list[Node] = []
        """Commands that stand after the `<<` of a here-document."""
