"""Finds the templates that come with the core and with each installed integration."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from pathlib import Path

from kyvvu_core.loading.document import parse, read_bytes

CORE_TEMPLATES = {"decorator": "kyvvu_core.templates"}


@cache
def template_packages() -> dict[str, str]:
    """Each template's package. Integrations name theirs in the entry points `kyvvu.templates`."""
    from importlib.metadata import entry_points

    return CORE_TEMPLATES | {
        each.name: each.value for each in entry_points(group="kyvvu.templates")
    }


def template_path(name: str, package: str | None = None) -> Path:
    """No integration imports its framework for this."""
    package = package or CORE_TEMPLATES.get(name) or template_packages()[name]
    return Path(import_module(package).__path__[0], f"{name}.yaml")


@cache
def installed_context_keys() -> frozenset[str]:
    """All the keys that these templates list under `context`."""
    documents = (parse(read_bytes(template_path(name)), name) for name in template_packages())
    return frozenset(key for document in documents for key in document.data.get("context", ()))
