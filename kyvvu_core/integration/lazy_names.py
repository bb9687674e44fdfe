"""Lets an integration's package be imported, for its template, without its framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kyvvu_core.vocabulary.errors import missing_extra


def load_on_use(
    package: str, modules: Mapping[str, str], framework: str, extra: str
) -> Callable[[str], Any]:
    """A package's `__getattr__`. `modules` has the module of each of its public names."""

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if find_spec(framework) is None:
            raise missing_extra(package, extra)
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return load
