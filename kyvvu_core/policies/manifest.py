"""Manifests to checked policies, whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from hashlib import sha256
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from kyvvu_core.expressions.limits import OverLimit
from kyvvu_core.loading.document import Document, parse, read_bytes
from kyvvu_core.loading.settings import expand_home
from kyvvu_core.parsers.functions import PARSER_FUNCTIONS, Parsers
from kyvvu_core.policies.effects import (
    MODES,
    Mode,
    Then,
    effect_of,
    severity_of,
    then_after_error,
    then_of,
)
from kyvvu_core.policies.entries import Header, PolicyEntry
from kyvvu_core.policies.short_form import Lowering, ShortForm
from kyvvu_core.policies.tools import ManifestTools, alike_text, folding_alike
from kyvvu_core.rules import RULE_TYPES
from kyvvu_core.rules.base import ParamsContext, Rule
from kyvvu_core.rules.conditions import AllOf, AnyOf, Atom, Condition, Meter, Not
from kyvvu_core.rules.selectors import folded_names
from kyvvu_core.vocabulary.behavior import repaired_text
from kyvvu_core.vocabulary.errors import LoadError, PolicyLoadError
from kyvvu_core.vocabulary.step import Context
from kyvvu_core.vocabulary.validation import Problem, closest, problems

BASELINE = ("owasp-agentic-default", "eu-ai-act-minimal")
MAX_PROBLEMS = 200
_SHARED_KEYS = ("define", "remember", "parsers")
_SECTIONS = ("tools", *_SHARED_KEYS)
_SCOPES = ("development", "staging", "production")
_RISK_ORDER = ("minimal", "limited", "high", "unacceptable", "unclassified")


@dataclass(frozen=True, eq=False)
class Policy:
    """A checked policy, with the manifest and the text that it came from."""

    entry: PolicyEntry
    manifest_name: str | None
    written: Mapping[str, Any]
    rule: Rule
    memories: tuple[Meter, ...] = ()
    """The entries of its manifest's `remember`."""
    shared: str = ""
    """A digest of what its manifest says for all its policies, if that is anything."""
    mode: Mode = "enforce"
    """Its own, or else its manifest's. In a client that is in shadow mode, always `shadow`."""

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def rule_type(self) -> str:
        if self.entry.limit:
            return "limit"
        return self.entry.rule_type or ("require" if self.entry.require else "forbid")

    @property
    def severity(self) -> str:
        return self.entry.severity or severity_of(self.entry.then)

    @property
    def then(self) -> Then:
        """What it does about a violation, or in shadow mode would do."""
        return then_of(self.severity, self.entry.then)

    def then_if(self, raised: bool) -> Then:
        """`then`, for a violation that may be an error."""
        return then_after_error(self.then, self.entry.limit is not None) if raised else self.then

    @property
    def limit(self) -> OverLimit | None:
        return self.rule.limit if isinstance(self.rule, ShortForm) else None

    @cached_property
    def condition_digest(self) -> str:
        """Equal for policies that the same steps violate, whatever their names and effects."""
        entry, rule = self.entry, self.rule
        passes = rule.passes_unasked() if isinstance(rule, ShortForm) else rule.passes()
        scope = (entry.risk_classification or "").lower(), entry.environment, entry.agent_id
        text = ascii((_unordered(passes), scope, entry.enforcement_point))
        return sha256(text.encode()).hexdigest()[:16]

    @property
    def blocks(self) -> bool:
        return effect_of(self.severity, self.mode).blocks

    @cached_property
    def fingerprint(self) -> bytes:
        """Changes whenever the policy's text or mode does."""
        text = repr((self.manifest_name, self.written)) + self.shared
        text += "shadow" if self.mode == "shadow" else ""
        return text.encode(errors="backslashreplace")

    def is_for_agent(self, agent_id: str) -> bool:
        named = self.entry.agent_id
        return named is None or repaired_text("agent_id", named) == agent_id

    def applies_to(self, context: Context) -> bool:
        entry = self.entry
        wanted = (entry.risk_classification or "").lower()
        from_rank = _RISK_ORDER.index(wanted) if wanted in _RISK_ORDER[:-1] else 0
        # Where no policy could name the environment, as in `qa`, every policy applies.
        elsewhere = context.environment in _SCOPES and entry.environment != context.environment
        return (
            entry.enabled
            and not (entry.environment and elsewhere)
            and self.is_for_agent(context.agent_id)
            and _RISK_ORDER.index(context.risk_classification) >= from_rank
        )


def _unordered(condition: Condition) -> str:
    """A text that does not depend on the order of its parts, empty parts or a limit's name."""
    if isinstance(condition, (AllOf, AnyOf)):
        sort = type(condition).__name__
        parts = sorted(set(map(_unordered, condition.parts)) - {f"{sort}()"})
        return parts[0] if len(parts) == 1 else f"{sort}({', '.join(parts)})"
    if isinstance(condition, Not):
        return f"Not({_unordered(condition.atom)})"
    if isinstance(condition, OverLimit):
        terms = condition.terms
        return f"Limit({condition.claim_digest}, {terms.max.normalize()}, {terms.window})"
    return condition.digest if isinstance(condition, Atom) else repr(condition)


class PolicySet(list[Policy]):
    """Policies that were loaded together, with the `tools` of their manifests."""

    def __init__(self, policies: Iterable[Policy] = ()) -> None:
        super().__init__(policies)
        self.tools: ManifestTools = (
            policies.tools if isinstance(policies, PolicySet) else ManifestTools()
        )
        self.tables: str = policies.tables if isinstance(policies, PolicySet) else ""
        """A digest of what their manifests add to the parsers' tables, if that is anything."""
        self.mode: Mode = policies.mode if isinstance(policies, PolicySet) else "enforce"
        """That of the whole client."""
        self.empty: list[str] = policies.empty if isinstance(policies, PolicySet) else []
        """The manifests that add nothing."""

    def in_mode(self, mode: str) -> PolicySet:
        """The set as a client in that mode has it. `enforce` leaves each policy its own mode."""
        if mode != "shadow":
            return self
        shadowed = PolicySet(self)
        shadowed[:] = [replace(policy, mode="shadow") for policy in self]
        shadowed.mode = "shadow"
        return shadowed


def policies_digest(policies: Iterable[Policy]) -> str:
    loaded = PolicySet(policies)
    texts = [policy.fingerprint for policy in loaded]
    texts += [loaded.tables.encode()] if loaded.tables else []
    texts += [
        ascii((name, tool.model_dump())).encode() for name, tool in loaded.tools.by_name.items()
    ]
    return sha256(b"\n".join(sorted(texts))).hexdigest()[:16]


class ManifestText(NamedTuple):
    """A manifest's bytes, or why its file could not be read."""

    source: str
    content: bytes
    unreadable: str | None = None


@cache
def bundled_manifests() -> dict[str, Path]:
    folder = Path(import_module("kyvvu_core.manifests").__path__[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def manifest_path(source: str | os.PathLike[str]) -> Path:
    """The bundled manifest of that name, or else the file. `./name` always means the file."""
    bundled = bundled_manifests().get(source) if isinstance(source, str) else None
    return bundled or Path(expand_home(source)).absolute()


def read_manifest(source: str, path: Path) -> ManifestText:
    try:
        return ManifestText(source, read_bytes(path))
    except OSError as error:
        meant = closest(source, bundled_manifests(), 0.8)
        hint = f" Did you mean the bundled {meant!r}?" if meant else ""
        problem = f"cannot read the file: {error.strerror}.{hint} [{source}]"
        return ManifestText(source, b"", problem)


def load_manifests(
    sources: Iterable[str | os.PathLike[str]], rule_types: Mapping[str, type[Rule]] = RULE_TYPES
) -> PolicySet:
    """The policies of these files or bundled manifests."""
    texts = [read_manifest(os.fspath(source), manifest_path(source)) for source in sources]
    return load_policies(texts, (), rule_types)


def load_policies(
    manifests: Iterable[ManifestText] = (),
    listed: Sequence[Any] = (),
    rule_types: Mapping[str, type[Rule]] = RULE_TYPES,
) -> PolicySet:
    """The policies of these manifests and dictionaries. The error lists every problem."""
    loader = _Loader(rule_types)
    broken = []
    for manifest in manifests:
        before = len(loader.errors)
        loader.add_manifest(manifest)
        if len(loader.errors) > before:
            broken.append(manifest.source)
    if not isinstance(listed, (list, tuple)):
        loader.errors.append(f"policies must be a list of mappings, not {type(listed).__name__}.")
    else:
        loader.add_policies(Document({"policies": listed}), None, None)
    if loader.errors:
        summary = f"Manifest is invalid and was not loaded: {', '.join(broken)}"
        raise PolicyLoadError(
            summary if broken else "Policies are invalid and were not loaded", loader.errors
        )
    loader.policies.tables = loader.parsers["shadow"].digest(PARSER_FUNCTIONS)
    loader.hold_back_shadow_tools()
    return loader.policies


def _ignored_by_mistake(manifest: Mapping[str, Any]) -> Iterator[Problem]:
    """Other top-level keys are free for anchors and notes, but these were meant to act."""
    for key in manifest:
        if key not in Header.model_fields and (meant := closest(key, _SECTIONS, 0.82)):
            yield Problem((key,), f"unknown key {key!r}. Did you mean {meant!r}?")


class _Loader:
    def __init__(self, rule_types: Mapping[str, type[Rule]]) -> None:
        self.rule_types = rule_types
        self.policies = PolicySet()
        self.parsers = {mode: Parsers() for mode in MODES}
        """By a manifest's mode. What one in shadow mode adds to a table is not for the others."""
        self.errors: list[str] = []
        self.names: set[tuple[str | None, str]] = set()
        self.limit_ids: set[str] = set()
        self.classified_in: dict[str, str | None] = {}
        """The file that classified each tool, by its folded name."""
        self.headers: list[Header] = []

    def add_manifest(self, manifest: ManifestText) -> None:
        if manifest.unreadable:
            self.errors.append(manifest.unreadable)
            return
        try:
            document = parse(manifest.content, manifest.source)
        except LoadError as error:
            self.errors += error.errors
            return
        if not isinstance(document.data, dict):
            problem = Problem((), "a manifest must be a mapping with 'name' and 'policies'.")
            self.errors.append(document.report(problem))
            return
        self.errors += map(document.report, _ignored_by_mistake(document.data))
        if not any(map(document.data.get, ("policies", *_SECTIONS))):
            self.policies.empty.append(manifest.source)
        header = None
        try:
            header = Header.model_validate(document.data)
        except ValidationError as error:
            found = problems(error)
            self.errors += [document.report(problem) for problem in found]
            if any(problem.place[0] in _SHARED_KEYS for problem in found):
                return  # Its policies' expressions would only fail for want of those names.
        if header:
            self.headers.append(header)
            self.add_tools(document, header)
            for name, addition in header.parsers.items():
                self.errors += map(document.report, self.parsers["shadow"].extend(name, addition))
                if header.mode == "enforce":
                    self.parsers["enforce"].extend(name, addition)
        if isinstance(document.data.get("policies"), list):
            self.add_policies(document, str(document.data.get("name")), header)

    def add_tools(self, document: Document, header: Header) -> None:
        tools, alike = self.policies.tools, {b: a for a, b in folding_alike(header.tools)}
        for name, tool in header.tools.items():
            earlier, mistake = tools.find(name), None
            if name in alike:
                mistake = alike_text(alike[name], name)
            elif earlier and earlier.model_dump() != tool.model_dump():
                other = next(filter(None, map(self.classified_in.get, folded_names(name))))
                mistake = f"{other} classifies the tool {name!r} differently."
            if mistake:
                self.errors.append(document.report(Problem(("tools", name), mistake)))
            tools.add(name, tool)
            self.classified_in |= dict.fromkeys(folded_names(name), document.source)
        for entry in chain.from_iterable(header.remember.values()):
            tools.selected.update(entry.tool or ())

    def hold_back_shadow_tools(self) -> None:
        """All policies see a step as one kind and verb, and those that enforce come first."""
        enforcing = {
            policy.manifest_name
            for policy in self.policies
            if policy.mode == "enforce"
            and policy.entry.enabled
            and policy.entry.enforcement_point == "step_execution"
        }
        in_shadow = [h for h in self.headers if h.mode == "shadow" and h.name not in enforcing]
        others = (header for header in self.headers if header not in in_shadow)
        settled = {form for each in others for name in each.tools for form in folded_names(name)}
        for header in in_shadow if enforcing else ():
            for name in header.tools:
                if settled.isdisjoint(folded_names(name)):
                    self.policies.tools.hold_back(name)

    def add_policies(
        self, document: Document, manifest_name: str | None, header: Header | None
    ) -> None:
        default_mode = header.mode if header else "enforce"
        lowering = Lowering(header, manifest_name, self.parsers[default_mode])
        self.errors += [document.report(problem) for problem in lowering.problems]
        memories = tuple(chain.from_iterable(lowering.memories.entries.values()))
        said = {key: document.data[key] for key in _SHARED_KEYS if document.data.get(key)}
        shared = sha256(ascii(said).encode()).hexdigest() if said else ""
        for index, written in enumerate(document.data["policies"]):
            if len(self.errors) >= MAX_PROBLEMS:
                self.errors.append(f"Stopped at policies[{index}]: too many problems to list.")
                return
            name = written.get("name") if isinstance(written, dict) else None
            found = lowering.problems = []
            if entry := self.checked_entry(written, index, found):
                self.policies.tools.selected.update(entry.tool or ())
                rule = lowering.rule(entry, ("policies", index))
                mode = entry.mode or default_mode
                self.policies.append(
                    Policy(entry, manifest_name, written, rule, memories, shared, mode)
                )
                if entry.limit and entry.id is not None:
                    if str(entry.id) in self.limit_ids:
                        mistake = "another limit has this id, and they would share their counts."
                        found.append(Problem(("policies", index, "id"), mistake))
                    self.limit_ids.add(str(entry.id))
            if name is not None and (manifest_name, str(name)) in self.names:
                found.append(Problem(("policies", index, "name"), "duplicate policy name."))
            self.names.add((manifest_name, str(name)))
            self.errors += [document.report(problem, "policies", "name") for problem in found]

    def checked_entry(self, written: Any, index: int, found: list[Problem]) -> PolicyEntry | None:
        point = written.get("enforcement_point") if isinstance(written, dict) else None
        loading = ParamsContext(self.rule_types, point == "agent_registration")
        try:
            return PolicyEntry.model_validate(written, context=loading)
        except ValidationError as error:
            found += problems(error, ("policies", index))
            return None
