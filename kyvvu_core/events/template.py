"""`BehaviorTemplate`: ordered rules that turn a framework's event into a behaviour."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Set
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Final

from pydantic import ValidationError

from kyvvu_core.events.built_in import CORE_TEMPLATES, template_packages, template_path
from kyvvu_core.events.placeholders import (
    NAMING_KEYS,
    Compiler,
    has_placeholder,
    misspelling,
    paths_read,
)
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
from kyvvu_core.vocabulary.step import Copied
from kyvvu_core.vocabulary.validation import (
    Place,
    Problem,
    StrictModel,
    did_you_mean,
    either,
    not_one_of,
    problems,
)
from kyvvu_core.vocabulary.values import JsonObject, lookup

MAX_EXTENDS = 50
_REMEMBERED_EVENTS = 4096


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
    id: Annotated[str | int, either("text or an integer")]
    match: JsonObject
    behavior: _Behavior
    description: str | None = None


class TemplateFile(StrictModel):
    rules: list[_RuleEntry]
    name: str = "unnamed"
    version: Any = ""
    description: str | None = None
    extends: str | None = None
    context: list[str] = []


class _Rule:
    """A compiled rule. Its tests on the `NAMING_KEYS` are kept apart, as their answers repeat."""

    def __init__(self, written: JsonObject, place: Place, compiler: Compiler) -> None:
        self.written = written
        match, behavior, found = dict(written["match"]), written["behavior"], compiler.problems
        self.name_pattern = None
        if "name_pattern" in match:
            try:
                self.name_pattern = re.compile(match.pop("name_pattern"), re.IGNORECASE)
            except (re.error, TypeError) as error:
                text = f"bad name_pattern: {error}."
                found.append(Problem((*place, "match", "name_pattern"), text))
        self.names = {key: value for key, value in match.items() if key in NAMING_KEYS}
        self.values = {key: value for key, value in match.items() if key not in NAMING_KEYS}
        for key, text in _match_mistakes(match, compiler.context_keys):
            found.append(Problem((*place, "match", key), text))
        try:
            _check_behavior(behavior)
        except KyvvuValidationError as error:
            found.append(Problem((*place, "behavior"), str(error)))
        self.fill = compiler.compile(behavior, (*place, "behavior"), ())

    def fits_names(self, context: JsonObject) -> bool:
        name = context.get("name")
        if self.name_pattern and not (isinstance(name, str) and self.name_pattern.search(name)):
            return False
        return _all_equal(self.names, context)


def _all_equal(wanted: JsonObject, context: JsonObject) -> bool:
    for path, value in wanted.items():
        found = lookup(context, tuple(path.split(".")))
        if isinstance(found, (ActionKind, Verb)):
            found = found.value
        if type(found) is not type(value) or found != value:
            return False
    return True


def _match_mistakes(match: JsonObject, context_keys: Set[str]) -> list[tuple[str, str]]:
    found = [(key, mistake) for key in match if (mistake := misspelling(key, context_keys))]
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

    def __init__(
        self, data: Mapping[str, Any] | Document, _children: tuple[Path, ...] = ()
    ) -> None:
        document = data if isinstance(data, Document) else Document(data)
        shown = document.source or lookup(document.data, ("name",)) or "unnamed"
        title = f"Template is invalid and was not loaded: {shown}"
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
        base = _extended(header.extends, _children, found) if header.extends else None
        self._context_keys: set[str] = {*header.context, *(base._context_keys if base else ())}
        compiler = Compiler(self._context_keys, found)
        own: dict[str, _Rule] = {}
        for index, rule in enumerate(written["rules"]):
            if str(rule["id"]) in own:
                found.append(Problem(("rules", index, "id"), "duplicate rule id."))
            own[str(rule["id"])] = _Rule(rule, ("rules", index), compiler)
        if found:
            raise TemplateError(title, _reported(document, found))
        self._rules: list[_Rule] = list(own.values())
        if base:
            self._rules += [rule for rule in base._rules if str(rule.written["id"]) not in own]
        self._candidates: dict[tuple[Any, ...], list[_Rule]] = {}

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], _children: tuple[Path, ...] = ()
    ) -> BehaviorTemplate:
        source = os.fspath(path)
        try:
            document = parse(read_bytes(path), source)
        except LoadError as error:
            raise TemplateError(f"Template was not loaded: {source}", error.errors) from None
        return cls(document, (*_children, Path(path).resolve()))

    @property
    def rules(self) -> list[JsonObject]:
        return [rule.written for rule in self._rules]

    def match(self, context: JsonObject, copied: Copied | None = None) -> JsonObject | None:
        """The filled-in `behavior` of the first rule that matches, or None.

        What it takes from the call's arguments is also added to `copied`.
        """
        get = context.get
        names = (get("event"), get("kind"), get("verb"), get("name"))
        candidates = self._candidates.get(names)
        if candidates is None:
            if len(self._candidates) >= _REMEMBERED_EVENTS:
                self._candidates.clear()
            candidates = [rule for rule in self._rules if rule.fits_names(context)]
            self._candidates[names] = candidates
        for rule in candidates:
            if not rule.values or _all_equal(rule.values, context):
                filled: JsonObject = rule.fill(context, {} if copied is None else copied)
                return filled
        return None

    def paths_read(self, context: JsonObject) -> set[str]:
        """All that `match` may read of a context with these names, besides the names."""
        rules = [rule for rule in self._rules if rule.fits_names(context)]
        return {
            path for rule in rules for path in (*rule.values, *paths_read(rule.written["behavior"]))
        }


load_template = BehaviorTemplate.from_path


def _reported(document: Document, found: list[Problem]) -> list[str]:
    return [document.report(problem, "rules", "id") for problem in found]


def _extended(
    base: str, children: tuple[Path, ...], found: list[Problem]
) -> BehaviorTemplate | None:
    """The template that `extends` names. `children` are the files that have led to it."""
    if base in CORE_TEMPLATES or base in template_packages():
        return built_in_template(base)
    path = ((children[-1].parent if children else Path()) / base).resolve()
    if path in children:
        text = f"extends {base!r}, which extends this template."
    elif len(children) >= MAX_EXTENDS:
        text = f"more than {MAX_EXTENDS} templates extend each other."
    elif not path.is_file():
        text = f"extends {base!r}, which is neither a file nor one of: "
        text += f"{', '.join(template_packages())}.{did_you_mean(base, template_packages())}"
    else:
        return BehaviorTemplate.from_path(path, children)
    found.append(Problem(("extends",), text))
    return None


@cache
def built_in_template(name: str, package: str | None = None) -> BehaviorTemplate:
    return BehaviorTemplate.from_path(template_path(name, package))
