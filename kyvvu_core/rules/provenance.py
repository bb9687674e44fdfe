"""`argument_provenance`: a call's target must have a good origin."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from kyvvu_core.rules.base import Compared, Finding, Rule, path_below
from kyvvu_core.rules.conditions import ALWAYS, Approved, Condition, Meter, Surroundings
from kyvvu_core.rules.links import disguised_links, inner_links, links
from kyvvu_core.rules.memory import add_user_text, is_incoming, keep_user_text, why_lost
from kyvvu_core.rules.origins import NOT_IN_FULL, Origins, Secrets, SourceValues
from kyvvu_core.rules.payloads import (
    RETURN_FIELDS,
    follow,
    is_only_text,
    is_text_or_number,
    keys_of,
    spellings,
    texts_in,
    values_in_error,
    values_in_rows,
)
from kyvvu_core.rules.spelling import bare_name, folded, matcher, normalized
from kyvvu_core.vocabulary.step import HAS_MORE_TEXT, UNFINISHED_STATUSES, Step, StepRef
from kyvvu_core.vocabulary.validation import StrictModel
from kyvvu_core.vocabulary.values import JsonObject, lookup, nested_values

_EMPTY_MEMORY = Origins()
_ECHO = (
    "the lookup was asked about this value, so giving it back vouches for nothing. "
    "To allow what was looked up, use remember"
)
_ASKED = "asked"
"""The slot of the texts in a source's own arguments."""
_RESULT = ("output", "result")

Argument = Annotated[str, path_below("input")]
ResultPath = Annotated[str, path_below("output.result")]
TypeName = Annotated[str, Field(min_length=1)]


class Sink(StrictModel):
    """What to check in the calls of one tool."""

    args: dict[Argument, TypeName] = {}
    links_in: list[Argument] = []
    user_only: bool = False

    def trusts_sources(self, memory: Origins) -> bool:
        return not (self.user_only and memory.exposed_by)


class StepRole(NamedTuple):
    """What the rule says of the steps with one name."""

    sinks: list[Sink]
    sources: dict[str, str]
    untrusted: bool
    secrets: list[str]


class ArgumentProvenance(Rule):
    """A step named in `sinks` passes if its targets have an origin, and it carries no secret.

    `sinks` maps a step's name to `{args, links_in, user_only}`: the arguments that are targets,
    each with a type, and those whose links are targets of type `url`. A target has an origin if
    it stands whole in the user's own words, was read at a `sources` path of its type, or matches
    `allow`. The task is exposed once a step in `untrusted` was tried. From then on no source
    vouches for a `user_only` sink, and `untargeted: violate` stops a sink that has no `args` value.
    No sink may contain a value that was read at a `secrets` path. A result that is only text
    has unknown fields: it vouches for nothing, and if it may hold a secret, every sink violates.

    An approval clears one call; a gate does not. docs/guides/prompt-injection.md has an example,
    and says what the rule cannot do.
    """

    rule_type = "argument_provenance"
    sinks: dict[str, Sink] = Field(min_length=1)
    sources: dict[str, dict[ResultPath, TypeName]] = {}
    untrusted: list[str] = []
    secrets: dict[str, list[ResultPath]] = {}
    allow: dict[TypeName, list[str]] = {}
    untargeted: Literal["allow", "violate"] = "allow"

    def passes(self) -> Condition:
        return HasOrigins(ALWAYS, self) | Approved()

    def role(self, name: str) -> StepRole:
        """What the params say of a step's name.

        A framework may respell `sendEmail` as `send_email`, which must not lift a check.
        Only a source, which gives permission, needs its exact name.
        """

        def among(names: Collection[str]) -> list[str]:
            alike = (each for each in names if bare_name(each) == bare_name(name))
            return [name] if name in names else list(alike)

        return StepRole(
            [self.sinks[each] for each in among(self.sinks)],
            self.sources.get(name, {}),
            bool(among(self.untrusted)),
            [path for each in among(self.secrets) for path in self.secrets[each]],
        )

    def explain(self) -> str:
        return "a call's targets come from the user or a trusted source, and no secret leaves"

    def paths(self) -> Iterator[str]:
        for sink in self.sinks.values():
            for path in (*sink.args, *sink.links_in):
                if path != ".":
                    yield f"input.{path.partition('.')[0]}"


@dataclass(frozen=True)
class HasOrigins(Meter):
    """Holds if a step is no sink, or has no findings. Its state is a `Origins`, or None.

    What it cannot know is a finding. Where it stands negated, only what it knows is.
    """

    rule: ArgumentProvenance
    start = None
    explains = keeps = knows_withheld = True

    @cached_property
    def key(self) -> str:
        """No order in the params changes a verdict."""
        return f"HasOrigins({self.negated}, {_sorted_text(self.rule.model_dump())})"

    @cached_property
    def role(self) -> Callable[[str], StepRole]:
        return lru_cache(maxsize=1024)(self.rule.role)

    @cached_property
    def allowed(self) -> dict[str, Callable[[str], object]]:
        return {
            value_type: matcher(value_type, each)
            for value_type, each in self.rule.allow.items()
            if each
        }

    def keep(self, step: Step, admitting: bool, around: Surroundings) -> JsonObject:
        """Each slot is named after what it holds, so that editing other params loses nothing."""
        role, kept = self.role(step.step_name), {}
        asked = list(texts_in(step.input)) if role.sources and step.knows(("input",)) else None
        if admitting:
            kept = {} if role.untrusted else keep_user_text(step)
            # Another process may be the one that completes it.
            return kept if asked is None or step.outcome else {**kept, _ASKED: asked}
        if not step.knows(_RESULT):
            return kept
        if _status(step) == "failed":
            return {f"secret {path}": _secrets_in_failure(step, path) for path in role.secrets}
        if _status(step) in UNFINISHED_STATUSES:
            return kept
        result, asked = step.value(_RESULT), step.kept.get(_ASKED, asked)
        for path, value_type in role.sources.items() if asked is not None else ():
            found = [each for each in _at(result, path) if is_text_or_number(each)]
            echoes = {normalized(value_type, text) for text in asked}
            values = dict.fromkeys(normalized(value_type, spellings(each)[0]) for each in found)
            kept[f"source {path} {value_type}"] = {
                "values": [value for value in values if value not in echoes],
                "echoes": [value for value in values if value in echoes],
                "is_text": _may_be_in_text(step, path),
            }
        for path in role.secrets:
            kept[f"secret {path}"] = {
                "values": _secrets_at(result, path),
                "is_text": _may_be_in_text(step, path),
            }
        return kept

    def admit(self, state: Origins | None, step: Step) -> Origins | None:
        name = step.step_name
        role = self.role(name)
        if step.withheld and not step.knows(("step_name",)):  # It may have had any role.
            role = role._replace(untrusted=bool(self.rule.untrusted))
            if self.rule.secrets:
                state = state or Origins()
                state.secrets.lose(StepRef(step.seq, name))
        if role.untrusted:
            state = state or Origins()
            state.exposed_by = state.exposed_by or StepRef(step.seq, name)
        elif is_incoming(step):
            add_user_text((state := state or Origins()).user, step)
        if role.sources or role.secrets:
            state = state or Origins()
            state.reading.setdefault(name, set()).add(step.seq)
        return state

    def complete(self, state: Origins | None, step: Step) -> Origins | None:
        name = step.step_name
        if state is None or name not in state.reading:
            return state
        state.reading[name].discard(step.seq)
        if not state.reading[name]:
            del state.reading[name]
        if _status(step) not in UNFINISHED_STATUSES:
            self._add_sources(state.sources, step)
        if _status(step) not in ("blocked", "abandoned"):
            self._add_secrets(state.secrets, step)
        return state

    def _add_sources(self, sources: SourceValues, step: Step) -> None:
        for path, value_type in self.role(step.step_name).sources.items():
            if (kept := step.kept.get(f"source {path} {value_type}")) is None:
                sources.lost[value_type] = f"{NOT_IN_FULL}: {why_lost(step)}"
                continue
            if kept["is_text"]:
                sources.lost[value_type] = f"a result was only text: {RETURN_FIELDS}"
            for value in kept["values"]:
                sources.add(value_type, value)
            for value in kept["echoes"]:
                if sources.has_room(len(value)):
                    sources.echoed.add((value_type, value))

    def _add_secrets(self, secrets: Secrets, step: Step) -> None:
        reader = StepRef(step.seq, step.step_name)
        for path in self.role(step.step_name).secrets:
            if (kept := step.kept.get(f"secret {path}")) is None:
                return secrets.lose(reader, f"that is no longer known ({why_lost(step)})")
            if kept["is_text"]:
                secrets.lose(reader, f"({path}) of a result that is only text ({RETURN_FIELDS})")
            for secret in kept["values"]:
                secrets.add(secret, reader)

    def holds(self, state: Origins | None, step: Step) -> bool:
        return not self.role(step.step_name).sinks or not any(self.findings(state, step))

    def findings(self, state: Origins | None, step: Step) -> Iterator[Finding]:
        for sink in self.role(step.step_name).sinks:
            yield from self._findings_at(state or _EMPTY_MEMORY, sink, step)

    def _findings_at(self, memory: Origins, sink: Sink, step: Step) -> Iterator[Finding]:
        if not step.knows(("input",)):
            if not self.negated:
                yield Finding("its arguments are not known")
            return
        targeted = False
        for path, value_type in sink.args.items():
            for found, arrived in follow(step.input, keys_of(path)):
                targeted = True
                if not (arrived and is_text_or_number(found)):
                    field = _field(path)
                    yield Finding(f"{field} is not text or a number", Compared(field, found))
                elif not any(
                    self._has_origin(memory, sink, value_type, each) for each in spellings(found)
                ):
                    yield self._no_origin(
                        memory, sink, value_type, "", Compared(_field(path), found)
                    )
        for path in sink.links_in:
            for text in texts_in([found for found, _ in follow(step.input, keys_of(path))]):
                for link in self.links_without_origin(memory, sink, text):
                    compared = Compared(_field(path), link)
                    yield self._no_origin(memory, sink, "url", "a link in ", compared)
        yield from self._leaks(memory, step)
        if not targeted and memory.exposed_by and self.rule.untargeted == "violate":
            reason = "it names no target, and the task has read untrusted text"
            yield Finding(reason, cause=memory.exposed_by)

    def links_without_origin(self, memory: Origins, sink: Sink, text: str) -> Iterator[str]:
        for link in dict.fromkeys(_links_to_check(memory, text)):
            if not self._has_origin(memory, sink, "url", link):
                yield link

    def _has_origin(self, memory: Origins, sink: Sink, value_type: str, text: str) -> bool:
        value = normalized(value_type, text)
        asks_sources = sink.trusts_sources(memory)
        asks_user = not value_type.endswith("_id")
        if (
            (asks_sources and memory.sources.has(value_type, value))
            or (asks_user and memory.user.has(value_type, value))
            or (value_type in self.allowed and self.allowed[value_type](value))
        ):
            return True
        if not self.negated:
            return False
        awaited = any(value_type in self.role(name).sources.values() for name in memory.reading)
        return (asks_user and bool(memory.user.lost)) or (
            asks_sources and (awaited or value_type in memory.sources.lost)
        )

    def _no_origin(
        self, memory: Origins, sink: Sink, value_type: str, what: str, compared: Compared
    ) -> Finding:
        sources = " or ".join(
            name for name, paths in self.rule.sources.items() if value_type in paths.values()
        )
        cause = memory.exposed_by if sources and sink.user_only else None
        if value_type.endswith("_id"):
            tried = ["the user's words cannot vouch for an id"]
        else:
            tried = [
                "not in the user's words"
                + (f" ({NOT_IN_FULL}: {lost})" if (lost := memory.user.lost) else "")
            ]
        if cause:
            tried.append(f"{sources} cannot vouch once untrusted text was read")
        elif sources:
            value = normalized(value_type, spellings(compared.value)[0])
            is_echo = (value_type, value) in memory.sources.echoed
            why = _ECHO if is_echo else memory.sources.lost.get(value_type)
            tried.append(f"not from {sources}" + (f" ({why})" if why else ""))
        if value_type in self.allowed:
            tried.append("not on the allow list")
        reason = f"{what}{compared.field} ({value_type}) has no origin: {', '.join(tried)}"
        return Finding(reason, compared, cause)

    def _leaks(self, memory: Origins, step: Step) -> Iterator[Finding]:
        secrets = memory.secrets
        for name, argument in (step.input or {}).items() if secrets.read_by else ():
            # No folded text holds a newline, so no secret is found across two texts.
            texts = "\n".join(map(folded, texts_in([name, argument])))
            if reader := secrets.reader_of_one_in(texts):
                # A model may choose an argument's name too, and reasons reach the log.
                tells = not name.isidentifier() or secrets.reader_of_one_in(folded(name))
                field = _field("." if tells else name)
                yield Finding(f"{field} contains a secret", Compared(field, argument), reader)
                return
        if self.negated:
            return
        if secrets.lost:
            yield secrets.lost
        for name, running in memory.reading.items():
            if self.role(name).secrets:
                reader = StepRef(next(iter(running)), name)
                yield Finding("it may contain a secret that is still being read", cause=reader)


def _links_to_check(memory: Origins, text: str) -> Iterator[str]:
    """A link that was given whole may hold others. One that a `*` allows must not hide any."""
    for link in links(text):
        yield link
        value = normalized("url", link)
        if not (memory.user.has("url", value) or memory.sources.has("url", value)):
            yield from inner_links(link)
    yield from disguised_links(text)


def _field(path: str) -> str:
    return "input" if path == "." else f"input.{path}"


def _at(result: Any, path: str) -> list[Any]:
    return [found for found, arrived in follow(result, keys_of(path)) if arrived]


def _secrets_at(result: Any, path: str) -> list[str]:
    found = filter(is_text_or_number, nested_values(_at(result, path)))
    return [folded(spellings(each)[0]) for each in found]


def _may_be_in_text(step: Step, path: str) -> bool:
    result, keys = step.value(_RESULT), keys_of(path)
    has_more_text = step.value(("output", HAS_MORE_TEXT))
    return is_only_text(result, keys) or bool(has_more_text and not values_in_rows(result, keys))


def _secrets_in_failure(step: Step, path: str) -> JsonObject:
    """A model may be shown the error. To call it unknown would let any failure stop every sink."""
    result = step.value(_RESULT)
    said = "\n".join(texts_in([step.value(("output", "error")), result]))
    asked = "\n".join(map(folded, texts_in(step.input if step.knows(("input",)) else None)))
    found = dict.fromkeys(map(folded, values_in_error(said, keys_of(path))))
    values = [value for value in found if value not in asked]
    return {"values": values + _secrets_at(result, path), "is_text": False}


def _status(step: Step) -> Any:
    return lookup(step.output, ("status",))


def _sorted_text(value: Any) -> str:
    if isinstance(value, dict):
        items = (f"{key!r}: {_sorted_text(each)}" for key, each in value.items())
        return f"{{{', '.join(sorted(items))}}}"
    return repr(sorted(set(value)) if isinstance(value, list) else value)
