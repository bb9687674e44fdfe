"""`BehaviorTemplate`: ordered rules that turn a framework's event into a behaviour."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Final

from pydantic import ValidationError

from kyvvu_core.events.placeholders import compile_value, has_placeholder, misspelling
from kyvvu_core.loading.document import Document, parse, read_bytes
from kyvvu_core.vocabulary.behavior import (
    VERBS_BY_KIND,
    ActionKind,
    Verb,
    checked_pair,
    checked_text,
    declared_properties,
)
from kyvvu_core.vocabulary.capture import checked_json
from kyvvu_core.vocabulary.errors import KyvvuValidationError, LoadError, TemplateError
from kyvvu_core.vocabulary.validation import (
    Place,
    Problem,
    StrictModel,
    did_you_mean,
    not_one_of,
    problems,
)
from kyvvu_core.vocabulary.values import JsonObject, lookup

BUNDLED_TEMPLATES = {
    "decorator": "kyvvu_core.templates",
    "crewai": "kyvvu_crewai.templates",
    "langchain": "kyvvu_langchain.templates",
}
MAX_EXTENDS = 50
_LABEL_KEYS = ("event", "kind", "verb", "name")
_REMEMBERED_LABELS = 4096


class _DefaultTemplate:
    def __repr__(self) -> str:
        return "default_template"


default_template: Final = _DefaultTemplate()


class _Behavior(StrictModel):
    kind: str
    verb: str | None = None
    step_name: str | None = None
    properties: JsonObject = {}
    output: Any = None


class _RuleEntry(StrictModel):
    id: str | int
    match: JsonObject
    behavior: _Behavior
    description: str | None = None


class TemplateFile(StrictModel):
    rules: list[_RuleEntry]
    name: str = "unnamed"
    version: Any = ""
    description: str | None = None
    extends: str | None = None


class _Rule:
    """A compiled rule. Tests on the event's labels are kept apart, as they repeat."""

    def __init__(self, written: JsonObject, place: Place, found: list[Problem]) -> None:
        self.written = written
        match = dict(written["match"])
        self.name_pattern = None
        if "name_pattern" in match:
            try:
                self.name_pattern = re.compile(match.pop("name_pattern"), re.IGNORECASE)
            except (re.error, TypeError) as error:
                found.append(
                    Problem((*place, "match", "name_pattern"), f"bad name_pattern: {error}.")
                )
        self.labels: list[tuple[tuple[str, ...], Any]] = [
            ((key,), match[key]) for key in match if key in _LABEL_KEYS
        ]
        self.values = [
            (tuple(key.split(".")), match[key]) for key in match if key not in _LABEL_KEYS
        ]
        found += [Problem((*place, "match", key), text) for key, text in _match_mistakes(match)]
        behavior = written["behavior"]
        try:
            _check_behavior(behavior)
        except KyvvuValidationError as error:
            found.append(Problem((*place, "behavior"), str(error)))
        self.fill = compile_value(behavior, (*place, "behavior"), found)

    def fits_labels(self, context: JsonObject) -> bool:
        name = context.get("name")
        if self.name_pattern and not (isinstance(name, str) and self.name_pattern.search(name)):
            return False
        return _all_equal(self.labels, context)


def _all_equal(wanted: list[tuple[tuple[str, ...], Any]], context: JsonObject) -> bool:
    for path, value in wanted:
        found = lookup(context, path)
        if isinstance(found, (ActionKind, Verb)):
            found = found.value
        if type(found) is not type(value) or found != value:
            return False
    return True


def _match_mistakes(match: JsonObject) -> list[tuple[str, str]]:
    found = [(key, mistake) for key in match if (mistake := misspelling(key))]
    for key, choices in (("kind", ActionKind), ("verb", Verb)):
        if match.get(key) not in (None, *choices):
            found.append((key, not_one_of(key, match[key], choices)))
    for key in ("event", "name"):
        if isinstance(match.get(key), (list, dict)):
            found.append((key, f"{key} takes one value: write one rule each, or use name_pattern."))
    return found


def _check_behavior(behavior: JsonObject) -> None:
    kind, verb, name = behavior["kind"], behavior.get("verb"), behavior.get("step_name")
    if has_placeholder(kind):
        if not has_placeholder(verb) and verb not in (None, *Verb):
            raise KyvvuValidationError(not_one_of("verb", verb, Verb))
    else:
        any_verb = next(iter(VERBS_BY_KIND.get(kind, ())), None)
        checked_pair(kind, any_verb if has_placeholder(verb) else verb)
    if name is not None and not has_placeholder(name):
        checked_text("step_name", name)
    declared_properties(behavior.get("properties") or {})


class BehaviorTemplate:
    """The first rule that matches wins. Every mistake is refused here, not in mid-run."""

    def __init__(self, data: Mapping[str, Any] | Document, _parents: tuple[Path, ...] = ()) -> None:
        document = data if isinstance(data, Document) else Document(data)
        title = f"Template is invalid and was not loaded: {document.source or _name_of(document)}"
        if not isinstance(document.data, Mapping):
            problem = Problem((), "a template must be a mapping with a 'rules' list.")
            raise TemplateError(title, [document.report(problem)])
        try:
            written = checked_json(document.data, "template")
            header = TemplateFile.model_validate(written)
        except KyvvuValidationError as error:
            raise TemplateError(title, [str(error)]) from None
        except ValidationError as error:
            raise TemplateError(title, _reported(document, problems(error))) from None
        self.name = header.name
        self.version = str(header.version)

        found: list[Problem] = []
        own: dict[str, _Rule] = {}
        for index, rule in enumerate(written["rules"]):
            if str(rule["id"]) in own:
                found.append(Problem(("rules", index, "id"), "duplicate rule id."))
            own[str(rule["id"])] = _Rule(rule, ("rules", index), found)
        inherited = _inherited(header.extends, _parents, found) if header.extends else []
        if found:
            raise TemplateError(title, _reported(document, found))
        self._rules: list[_Rule] = list(own.values())
        self._rules += [rule for rule in inherited if str(rule.written["id"]) not in own]
        self._candidates: dict[tuple[Any, ...], list[_Rule]] = {}

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], _parents: tuple[Path, ...] = ()
    ) -> BehaviorTemplate:
        source = os.fspath(path)
        try:
            document = parse(read_bytes(path), source)
        except LoadError as error:
            raise TemplateError(f"Template was not loaded: {source}", error.errors) from None
        return cls(document, (*_parents, Path(path).resolve()))

    @property
    def rules(self) -> list[JsonObject]:
        return [rule.written for rule in self._rules]

    def match(self, context: JsonObject) -> JsonObject | None:
        """The filled-in `behavior` of the first rule that matches, or None."""
        get = context.get
        labels = (get("event"), get("kind"), get("verb"), get("name"))
        candidates = self._candidates.get(labels)
        if candidates is None:
            if len(self._candidates) >= _REMEMBERED_LABELS:
                self._candidates.clear()
            candidates = [rule for rule in self._rules if rule.fits_labels(context)]
            self._candidates[labels] = candidates
        for rule in candidates:
            if not rule.values or _all_equal(rule.values, context):
                filled: JsonObject = rule.fill(context)
                return filled
        return None


load_template = BehaviorTemplate.from_path


def _name_of(document: Document) -> str:
    return str(lookup(document.data, ("name",)) or "unnamed")


def _reported(document: Document, found: list[Problem]) -> list[str]:
    return [document.report(problem, "rules", "id") for problem in found]


def _inherited(base: str, parents: tuple[Path, ...], found: list[Problem]) -> list[_Rule]:
    if base in BUNDLED_TEMPLATES:
        return bundled_template(base)._rules
    path = ((parents[-1].parent if parents else Path()) / base).resolve()
    if path in parents:
        found.append(Problem(("extends",), f"extends {base!r}, which extends this template."))
    elif len(parents) >= MAX_EXTENDS:
        found.append(Problem(("extends",), f"more than {MAX_EXTENDS} templates extend each other."))
    elif not path.is_file():
        names = BUNDLED_TEMPLATES
        text = f"extends {base!r}, which is neither a file nor one of: {', '.join(names)}."
        found.append(Problem(("extends",), text + did_you_mean(base, names)))
    else:
        return BehaviorTemplate.from_path(path, parents)._rules
    return []


def template_path(name: str, package: str | None = None) -> Path:
    """Where a package keeps a template. No integration imports its framework for this."""
    return Path(import_module(package or BUNDLED_TEMPLATES[name]).__path__[0], f"{name}.yaml")


@cache
def bundled_template(name: str, package: str | None = None) -> BehaviorTemplate:
    return BehaviorTemplate.from_path(template_path(name, package))
