"""Where a file's path leads: for `path(text)`, and for the rule `path_within_root`."""

from __future__ import annotations

import ntpath
import posixpath
import re
from typing import Any, NamedTuple

from kyvvu_core.parsers.base import Explained, Parser
from kyvvu_core.vocabulary.step import Context

MAX_PATH_LENGTH = 32_768
# Forms that a shell, Windows or a URL opener would take elsewhere than the text says.
_ELSEWHERE = re.compile(r"\A(?:[~$]|file:|[a-z]:/)|[\\\x00]", re.IGNORECASE | re.ASCII)
# These two match text in which `/` stands for `\`.
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:/|//[^/?.][^/]*/[^/]")
_ELSEWHERE_ON_WINDOWS = re.compile(
    r"""\A[~$] | %[^%/]+% | \x00
    | \A/[/?][?.]/                     # A device path, such as \\?\C:\x.
    | (?<!\A[a-z]): | :(?!/)           # A URL, a file's hidden stream, or C:x.
    | (?:[ ] | [^/.]\. | \.\.\.) (?:/|\Z)  # Windows drops the dots and spaces that end a name.
    | (?:\A|/) (?:con|prn|aux|nul|conin\$|conout\$|(?:com|lpt)[0-9¹²³]) [ ]* (?:[./]|\Z)
    """,
    re.IGNORECASE | re.VERBOSE,
)


class Location(NamedTuple):
    """Paths have `/` between their parts, on Windows too."""

    resolved: str
    """The absolute path, with `..` and links followed."""
    relative: str | None
    """The same from the project's root, or None if it is not below that."""
    inside: bool
    """Whether it is in the project, both as it is written and where its links lead."""


def locate(text: str, context: Context) -> Location | None:
    """None if we cannot know where the path leads. A relative one starts at the project's root."""
    root, follow = context.project_root or "", context.resolve_links
    is_windows = not root.startswith("/") and bool(_WINDOWS_ROOT.match(_slashed(root)))
    if is_windows:
        text, root = _slashed(text), _slashed(root)
    elif not root.startswith("/"):
        root = ""
    unknown = _ELSEWHERE_ON_WINDOWS if is_windows else _ELSEWHERE
    if len(text) > MAX_PATH_LENGTH or unknown.search(text) or not (root or text.startswith("/")):
        return None
    is_absolute = _WINDOWS_ROOT.match(text) if is_windows else text.startswith("/")
    if context.tools_run_elsewhere and not is_absolute:
        return None
    if is_windows:
        return _locate_on_windows(text, root, context)
    joined = posixpath.join(root, text)
    written, root = posixpath.normpath(joined), root and posixpath.normpath(root)
    resolved = follow(joined) if follow else written
    as_written = _below(written, root) if root else None
    if as_written is not None and resolved == written:  # It has no link, so neither has the root.
        return Location(resolved, as_written, True)
    relative = _below(resolved, follow(root) if follow else root) if root else None
    return Location(resolved, relative, relative is not None and as_written is not None)


def _locate_on_windows(text: str, root: str, context: Context) -> Location:
    written, root = (_slashed(ntpath.normpath(each)) for each in (ntpath.join(root, text), root))
    is_written_inside = _below(written.lower(), root.lower()) is not None
    resolved, follow = written, context.resolve_links
    # To look at another machine's share would be to connect to it.
    is_foreign_share = written.startswith("//") and not is_written_inside
    # A server on another system has no such disk to look at.
    if follow and not is_foreign_share and ntpath.splitdrive(real_root := follow(root))[0]:
        resolved, root = _slashed(follow(written)), _slashed(real_root)
    relative = None
    if (lowered := _below(resolved.lower(), root.lower())) is not None:
        relative = "/".join(resolved.split("/")[-lowered.count("/") - 1 :]) if lowered else ""
    return Location(resolved, relative, relative is not None and is_written_inside)


def _slashed(path: str) -> str:
    return path.replace("\\", "/")


def _below(path: str, root: str) -> str | None:
    """What follows `root` in `path`, if that is the root or lies below it."""
    start = root.rstrip("/") + "/"
    return path[len(start) :] if (path + "/").startswith(start) else None


class PathParser(Parser):
    """`path(text)`. Of one that could lead anywhere, we know only that it is not `inside`."""

    fields = ("inside", "resolved", "relative", "name", "parts")
    examples = ("file", "/elsewhere", "~/file")

    def parse(self, context: Context, *arguments: Any) -> Any:
        if (found := locate(arguments[0], context)) is None:
            return Explained({"inside": False}, "it is not known where the path leads")
        parts = [part for part in found.resolved.split("/") if part]
        known = {field: value for field, value in found._asdict().items() if value is not None}
        return known | {"name": parts[-1] if parts else "", "parts": parts}
