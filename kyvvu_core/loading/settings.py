"""Settings come from arguments, then the environment, then `.env` in the working directory."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any

from kyvvu_core.vocabulary.errors import KyvvuConfigError
from kyvvu_core.vocabulary.validation import closest, not_one_of

_SETTING_LINE = re.compile(r"^[^#=\n]*?\bKV_", re.IGNORECASE | re.MULTILINE)
"""A line that means to give a setting, whatever stands before the name."""


def home_folder() -> Path:
    """The folder for all that Kyvvu keeps on disk by default."""
    return Path(expand_home("~/.kyvvu"))


def expand_home(path: str | os.PathLike[str]) -> str:
    expanded = os.path.expanduser(path)
    if expanded.startswith(("~/", f"~{os.sep}")) or expanded == "~":
        raise KyvvuConfigError(f"Cannot find {expanded}: this user has no home folder. Set HOME.")
    return expanded


def absolute_path(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(expand_home(path))


def read_environment() -> dict[str, str]:
    """The `KV_*` variables. An empty one counts as not set."""
    found = {**_read_dotenv(), **{key: value for key, value in os.environ.items() if value}}
    return {key: value for key, value in found.items() if key.startswith("KV_") and value}


def has_dotenv() -> bool:
    """A folder of that name is a virtual environment."""
    return os.path.exists(".env") and not os.path.isdir(".env")


_read_once = cache(Path.read_text)


def _read_dotenv() -> dict[str, str | None]:
    if not has_dotenv():
        return {}
    from dotenv import dotenv_values

    path = Path(".env").absolute()
    # A secret manager's pipe may give its text only once, and a second client needs it too.
    read = _read_once if path.is_fifo() else Path.read_text
    try:
        text = read(path, encoding="utf-8-sig")
    except OSError as error:
        raise KyvvuConfigError(f"Cannot read .env: {error.strerror}") from None
    except UnicodeDecodeError:
        raise KyvvuConfigError("Cannot read .env: it is not UTF-8. Save it as UTF-8.") from None
    values = {key.upper(): value for key, value in dotenv_values(stream=StringIO(text)).items()}
    _refuse_lost_settings(text, values)
    return values


def _refuse_lost_settings(text: str, values: Mapping[str, str | None]) -> None:
    """python-dotenv skips a line that it cannot read, which could be the one with the policies."""
    from dotenv.parser import parse_stream

    if "\0" in text:
        raise KyvvuConfigError(".env holds NUL characters, as UTF-16 does. Save it as UTF-8.")
    has_policies = False
    for key, value, (written, line), _ in parse_stream(StringIO(text)):
        name = (key or "").upper()
        if not (meant := _SETTING_LINE.search(written)):
            continue
        line += written.count("\n", 0, meant.end())
        if value is None or (not name.startswith("KV_") and _SETTING_LINE.match(name)):
            problem = "Cannot read a KV_ setting: write it as NAME=value."
        elif name != "KV_POLICY_FILE" or not value:
            continue
        elif has_policies:
            problem = f"{name} is given twice. Name all the manifests on one line, with commas."
        elif not values[name]:
            problem = f"{name} comes to nothing: check the variables that it uses."
        else:
            has_policies = True
            continue
        raise KyvvuConfigError(f"{problem} [.env:{line}]")


class Settings:
    """Looks a setting up by its argument's name, and checks it."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._known: set[str] = set()

    def refuse_misspelt(self) -> None:
        """After all look-ups. Other products use `KV_` too, so only near misses are refused."""
        for variable in self._environ.keys() - self._known:
            longer = [known for known in self._known if known.startswith(variable)]
            if meant := closest(variable, self._known, 0.9) or closest(variable, longer, 0):
                raise KyvvuConfigError(f"{variable} is not a setting. Did you mean {meant}?")

    def get(self, name: str, argument: Any) -> Any:
        self._known.add(f"KV_{name.upper()}")
        return self._environ.get(f"KV_{name.upper()}") if argument is None else argument

    def _label(self, name: str, argument: Any) -> str:
        return f"KV_{name.upper()}" if argument is None else name

    def choice(self, name: str, argument: Any, choices: Iterable[str], default: str) -> str:
        value = self.get(name, argument)
        return default if value is None else one_of(self._label(name, argument), value, choices)

    def log_fully(self, payloads: Any = None, sync: Any = None) -> tuple[bool, bool]:
        """Whether `log_payloads` and `log_sync` are `full`."""
        return (
            self.choice("log_payloads", payloads, ("metadata_only", "full"), "") == "full",
            self.choice("log_sync", sync, ("normal", "full"), "") == "full",
        )

    def seconds(self, name: str, argument: Any, default: float) -> float:
        value = self.get(name, argument)
        try:
            if 0 <= (number := default if value is None else float(value)) < math.inf:
                return number
        except (TypeError, ValueError):
            pass
        raise KyvvuConfigError(f"{self._label(name, argument)} must be seconds; got {value!r}")

    def several(self, name: str, argument: Any) -> list[Any] | None:
        """A list, one path, or text separated by commas."""
        value = self.get(name, argument)
        if isinstance(value, str):
            return [part.strip() for part in value.split(",") if part.strip()]
        if value is None:
            return None
        found = list(value) if isinstance(value, Iterable) else [value]
        if not all(isinstance(item, (str, os.PathLike)) for item in found):
            raise KyvvuConfigError(f"{name} must be text, a path, or a list of them; got {value!r}")
        return found


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    known = [str(choice) for choice in choices]
    if (text := str(value).lower()) not in known:
        raise KyvvuConfigError(not_one_of(name, value, known))
    return text
