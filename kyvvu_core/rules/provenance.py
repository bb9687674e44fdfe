"""`argument_provenance`: a call's target must have a good origin."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from kyvvu_core.rules.base import Compared, Finding, Rule, below
from kyvvu_core.rules.conditions import ALWAYS, Approved, Condition, Meter
from kyvvu_core.rules.links import disguised_links, inner_links, links
from kyvvu_core.rules.payloads import UNKNOWN, is_value, reach, result_of, texts_in
from kyvvu_core.rules.recall import Recall
from kyvvu_core.rules.spelling import bare_name, matcher, normal, plain
from kyvvu_core.vocabulary.step import UNFINISHED_STATUSES, Step, StepRef
from kyvvu_core.vocabulary.validation import StrictModel
from kyvvu_core.vocabulary.values import lookup, nested_values

_NOTHING = Recall()


Argument = Annotated[str, below("input")]
ResultPath = Annotated[str, below("output.result")]
TypeName = Annotated[str, Field(min_length=1)]


class Sink(StrictModel):
    args: dict[Argument, TypeName] = {}
    links_in: list[Argument] = []
    user_only: bool = False


class Role(NamedTuple):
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
    No sink may contain a value that was read at a `secrets` path.

    An approval clears one call; a gate does not. [Prompt injection](prompt-injection.md) has the
    details, and what the rule cannot do.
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

    def role(self, name: str) -> Role:
        """A framework may respell `sendEmail` as `send_email`, which must not lift a check.

        Only a source, which gives permission, needs its exact name.
        """

        def among(names: Collection[str]) -> list[str]:
            alike = (each for each in names if bare_name(each) == bare_name(name))
            return [name] if name in names else list(alike)

        return Role(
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
    """Its state is None, and then one `Recall` that grows in place.

    What it cannot know is a finding. Where it stands negated, only what it knows is.
    """

    rule: ArgumentProvenance
    start = None
    explains = True

    @cached_property
    def key(self) -> str:
        """No order in the params changes a verdict."""
        return f"HasOrigins({self.negated}, {_sorted_text(self.rule.model_dump())})"

    @cached_property
    def role(self) -> Callable[[str], Role]:
        return lru_cache(maxsize=1024)(self.rule.role)

    @cached_property
    def allowed(self) -> dict[str, Callable[[str], object]]:
        return {sort: matcher(sort, each) for sort, each in self.rule.allow.items() if each}

    def admit(self, state: Recall | None, step: Step) -> Recall | None:
        name = step.step_name
        role = self.role(name)
        if role.untrusted:
            state = state or Recall()
            state.exposed_by = state.exposed_by or StepRef(step.seq, name)
        elif step.pair == ("step.message", "GET") and _status(step) != "blocked":
            state = state or Recall()
            if not step.knows(("input", "text")):
                state.user.lost = True
            elif text := _own_words(step):
                state.user.add(text)
        if role.sources or role.secrets:
            state = state or Recall()
            state.reading.setdefault(name, set()).add(step.seq)
        return state

    def complete(self, state: Recall | None, step: Step) -> Recall | None:
        name = step.step_name
        if state is None or name not in state.reading:
            return state
        state.reading[name].discard(step.seq)
        if not state.reading[name]:
            del state.reading[name]
        if _status(step) not in UNFINISHED_STATUSES:
            result = result_of(step)
            self._keep_sources(state, step, result)
            self._keep_secrets(state, step, result)
        return state

    def _keep_sources(self, state: Recall, step: Step, result: Any) -> None:
        for path, sort in self.role(step.step_name).sources.items():
            if result is UNKNOWN or not step.knows(("input",)):
                state.vouched.lost.add(sort)
                continue
            echoes = {normal(sort, text) for text in texts_in(step.input)}
            for found, arrived in reach(result, path):
                if arrived and is_value(found):
                    value = normal(sort, str(found))
                    if value not in echoes:
                        state.vouched.add(sort, value)

    def _keep_secrets(self, state: Recall, step: Step, result: Any) -> None:
        for path in self.role(step.step_name).secrets:
            reader = StepRef(step.seq, step.step_name)
            if result is UNKNOWN:
                state.secrets.lost = state.secrets.lost or reader
                return
            reached = [found for found, arrived in reach(result, path) if arrived]
            for secret in filter(is_value, nested_values(reached)):
                state.secrets.add(plain(str(secret)), reader)

    def holds(self, state: Recall | None, step: Step) -> bool:
        return not self.role(step.step_name).sinks or not any(self.findings(state, step))

    def findings(self, state: Recall | None, step: Step) -> Iterator[Finding]:
        for sink in self.role(step.step_name).sinks:
            yield from self._faults(state or _NOTHING, sink, step)

    def _faults(self, recall: Recall, sink: Sink, step: Step) -> Iterator[Finding]:
        if not step.knows(("input",)):
            if not self.negated:
                yield Finding("its arguments are not known")
            return
        targeted = False
        for path, sort in sink.args.items():
            for found, arrived in reach(step.input, path):
                targeted = True
                if not (arrived and is_value(found)):
                    field = _field(path)
                    yield Finding(f"{field} is not text or a number", Compared(field, found))
                elif not self._has_origin(recall, sink, sort, str(found)):
                    yield self._no_origin(recall, sink, sort, "", Compared(_field(path), found))
        for path in sink.links_in:
            for text in texts_in([found for found, _ in reach(step.input, path)]):
                for link in dict.fromkeys(_links_to_check(recall, text)):
                    if not self._has_origin(recall, sink, "url", link):
                        compared = Compared(_field(path), link)
                        yield self._no_origin(recall, sink, "url", "a link in ", compared)
        yield from self._leaks(recall, step)
        if not targeted and recall.exposed_by and self.rule.untargeted == "violate":
            reason = "it names no target, and the task has read untrusted text"
            yield Finding(reason, cause=recall.exposed_by)

    def _has_origin(self, recall: Recall, sink: Sink, sort: str, text: str) -> bool:
        value, vouched = normal(sort, text), recall.vouched
        asks_sources = not (sink.user_only and recall.exposed_by)
        asks_user = not sort.endswith("_id")
        if (
            (asks_sources and vouched.has(sort, value))
            or (asks_user and recall.user.has(sort, value))
            or (sort in self.allowed and self.allowed[sort](value))
        ):
            return True
        if not self.negated:
            return False
        awaited = any(sort in self.role(name).sources.values() for name in recall.reading)
        return (asks_user and recall.user.lost) or (
            asks_sources and (awaited or sort in vouched.lost)
        )

    def _no_origin(
        self, recall: Recall, sink: Sink, sort: str, what: str, compared: Compared
    ) -> Finding:
        sources = " or ".join(
            name for name, paths in self.rule.sources.items() if sort in paths.values()
        )
        cause = recall.exposed_by if sources and sink.user_only else None
        in_part = " (no longer known in full)"
        if sort.endswith("_id"):
            tried = ["the user's words cannot vouch for an id"]
        else:
            tried = ["not in the user's words" + in_part * recall.user.lost]
        if cause:
            tried.append(f"{sources} cannot vouch once untrusted text was read")
        elif sources:
            tried.append(f"not from {sources}" + in_part * (sort in recall.vouched.lost))
        if sort in self.allowed:
            tried.append("not on the allow list")
        reason = f"{what}{compared.field} ({sort}) has no origin: {', '.join(tried)}"
        return Finding(reason, compared, cause)

    def _leaks(self, recall: Recall, step: Step) -> Iterator[Finding]:
        secrets = recall.secrets
        for name, argument in (step.input or {}).items() if secrets.read_by else ():
            # No plain text holds a newline, so no secret is found across two texts.
            texts = "\n".join(map(plain, texts_in([name, argument])))
            if reader := secrets.reader_of_one_in(texts):
                # A model may choose an argument's name too, and reasons reach the log.
                tells = not name.isidentifier() or secrets.reader_of_one_in(plain(name))
                field = _field("." if tells else name)
                yield Finding(f"{field} contains a secret", Compared(field, argument), reader)
                return
        if self.negated:
            return
        if secrets.lost:
            yield Finding("it may contain a secret that is no longer known", cause=secrets.lost)
        for name, running in recall.reading.items():
            if self.role(name).secrets:
                reader = StepRef(next(iter(running)), name)
                yield Finding("it may contain a secret that is still being read", cause=reader)


def _links_to_check(recall: Recall, text: str) -> Iterator[str]:
    """A link that was given whole may hold others. One that a `*` allows must not hide any."""
    for link in links(text):
        yield link
        value = normal("url", link)
        if not (recall.user.has("url", value) or recall.vouched.has("url", value)):
            yield from inner_links(link)
    yield from disguised_links(text)


def _field(path: str) -> str:
    return "input" if path == "." else f"input.{path}"


def _own_words(step: Step) -> str:
    """A tool may be classified as a message, but a model wrote its arguments."""
    text = step.value(("input", "text"))
    return text if isinstance(text, str) and step.arguments is None else ""


def _status(step: Step) -> Any:
    return lookup(step.output, ("status",))


def _sorted_text(value: Any) -> str:
    if isinstance(value, dict):
        items = (f"{key!r}: {_sorted_text(each)}" for key, each in value.items())
        return f"{{{', '.join(sorted(items))}}}"
    return repr(sorted(set(value)) if isinstance(value, list) else value)
