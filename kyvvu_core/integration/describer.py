"""Describes a framework's event as a step, by the template, the tool's class and the hooks."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from kyvvu_core.events.describe import refused_as_too_large
from kyvvu_core.events.template import BehaviorTemplate
from kyvvu_core.events.texts import text_of_arguments
from kyvvu_core.events.tools import Toolbox
from kyvvu_core.integration.user_scope import UserScope
from kyvvu_core.plugins.hooks import Hooks
from kyvvu_core.policies.tools import UNCLASSIFIED, Tool
from kyvvu_core.vocabulary.behavior import (
    TASK_BOUNDARY_KINDS,
    ActionKind,
    Pair,
    checked_meta,
    checked_pair,
    repaired_text,
)
from kyvvu_core.vocabulary.capture import TooLarge, capture, checked_object
from kyvvu_core.vocabulary.errors import KyvvuConfigError, KyvvuError
from kyvvu_core.vocabulary.labels import PrivateName, is_label
from kyvvu_core.vocabulary.resent import Resent, ResentCapture
from kyvvu_core.vocabulary.step import Copied, Step, new_step
from kyvvu_core.vocabulary.values import JsonObject, Path, deep_merge

_NAME = ("step_name",)
_MODEL = "step.model"
_WITH_CONVERSATION = (_MODEL, "step.message")
_valid_name = lru_cache(maxsize=1024)(partial(repaired_text, "step_name"))


Classified = tuple[str, "str | None", str, JsonObject, Copied]
"""A step's kind, verb, name and properties, and what these have from its arguments."""


@dataclass(slots=True)
class Usual:
    """How a function's calls are classified while they have none of the `arguments_read`."""

    listed: Tool | None
    arguments_read: Set[str]
    classified: Classified


@dataclass(slots=True)
class Details:
    """What any call may be given besides its input."""

    event: JsonObject | None = None
    """More for a template to match on."""
    extra_input: Mapping[str, Any] | None = None
    """With this, even if it is empty, the input itself becomes the step's `arguments`."""
    properties: JsonObject | None = None
    is_tool: bool = False
    tool: Tool | None = None
    """How a tool classifies itself, if it does."""
    is_function: bool = False
    """Whether the input is a function's arguments. If it is a model's, they are also its text."""
    pair: Pair = UNCLASSIFIED
    """The kind and verb of a tool that nothing else classifies."""
    meta: JsonObject | None = None
    private: tuple[Path, ...] = ()
    """Paths to keep out of the default journal, such as `("properties", "prompt")`."""
    copied: Copied | None = None
    """What `tool` has from another template."""
    scope: UserScope | None = None
    """Has the user, if that is not the caller's."""
    run_id: object = ""
    """The `step_run_id` that hooks get."""
    id: str | None = None
    """By which `turn.complete` finds the call."""
    continues: int | None = None
    """The `seq` of a paused call, which goes on as the same step."""
    usual: Usual | None = None
    """The describer's own note, for a function whose calls all share these details."""


@dataclass(frozen=True)
class Describer:
    """The fields after `hooks` are the `KyvvuRunner` attributes of the same names."""

    template: BehaviorTemplate
    toolbox: Toolbox
    callers_scope: Callable[[], UserScope | None]
    hooks: Hooks
    boundary_contexts: Mapping[ActionKind, Sequence[JsonObject]]
    arguments_key: str
    arguments_alias: str | None
    unmatched_pair: Pair | None

    def step(
        self,
        event: JsonObject,
        input: Mapping[str, Any] | None,
        details: Details,
        resent: Resent | None = None,
    ) -> Step:
        """`event` has the default `kind`, `verb` and `name`, and is changed in place.

        `resent` is that of its task.
        """
        listed = self.toolbox.find(event["name"]) if details.is_tool else None
        copy, arguments, size, too_large = None, None, 0, None
        try:
            if input is not None:
                kind = (listed and listed.kind) or event["kind"]
                walk = ResentCapture(resent) if resent and kind in _WITH_CONVERSATION else None
                copy, size = capture(input, walk)
                is_model = details.is_function and kind == _MODEL
                if is_model and (text := text_of_arguments(copy, walk)) is not None:
                    arguments, (text, text_size) = copy, capture(text)
                    copy, size = {**copy, "text": text}, size + text_size
                event[self.arguments_key] = copy
            if details.extra_input is not None:
                arguments, (extra, extra_size) = copy, capture(details.extra_input)
                copy, size = {**(copy or {}), **extra}, size + extra_size
                event[self.arguments_key] = copy
                if details.is_tool and self.arguments_alias:
                    event[self.arguments_alias] = copy[self.arguments_alias] = arguments
            usual = details.usual
            if usual and usual.listed == listed and usual.arguments_read.isdisjoint(copy or ()):
                kind, verb, name, properties, copied = usual.classified
            else:
                kind, verb, name, properties, copied = self._classified(event, details, listed)
        except TooLarge as error:
            too_large = error
            kind, verb, name = event["kind"], event["verb"], _valid_name(event["name"])
            properties, copied = details.properties or {}, details.copied or {}
        meta, private, now = details.meta or None, details.private, time.time()
        step = new_step(
            kind, verb, name, properties, copy, now, size, arguments, meta, private, copied
        )
        if (scope := details.scope or self.callers_scope()) and scope.user is not None:
            step = scope.fill(step)
        if too_large:
            return refused_as_too_large(step, too_large)
        if self.hooks.describes:
            return self.hooks.with_properties(step, event, details.run_id)
        return step

    def usual(self, event: JsonObject, details: Details) -> Usual | None:
        """That of a function with this event. None if a hook or the template sees all arguments."""
        event, listed = {**event, self.arguments_key: {}}, self.toolbox.find(event["name"])
        try:
            classified = self._classified(event, details, listed)
        except KyvvuError:
            return None  # With its arguments, a call may still be described.
        paths = [path.split(".") for path in self.template.paths_read(event)]
        if self.hooks.describes or [self.arguments_key] in paths:
            return None
        return Usual(
            listed, {path[1] for path in paths if path[0] == self.arguments_key}, classified
        )

    def _classified(self, event: JsonObject, details: Details, listed: Tool | None) -> Classified:
        """A tool's classification wins over the template."""
        default, name, tools = (event["kind"], event["verb"]), event["name"], self.toolbox
        given, is_tool, own = details.properties, details.is_tool, details.tool
        copied = dict(details.copied) if details.copied else {}
        is_classified = is_tool and (own or listed or name in tools.read_only)
        if is_classified:
            said = [tool for tool in (own, listed) if tool]
            event["kind"], event["verb"] = tools.pair(name, default, said)
        if matched := self.template.match(event, copied):
            pair = matched["kind"], matched.get("verb") or None
            step_name, properties = matched.get("step_name"), matched.get("properties") or {}
        else:
            is_boundary = default[0] in TASK_BOUNDARY_KINDS
            pair = default if is_boundary else self.unmatched_pair or default
            step_name, properties = None, {}
        if given:
            properties = deep_merge(properties, given)
        if is_classified:
            pair = tools.pair(name, checked_pair(*pair), said)
            for tool in said:
                properties = deep_merge(properties, tool.properties)
        if pair != default:
            if default[0] in TASK_BOUNDARY_KINDS or pair[0] in TASK_BOUNDARY_KINDS:
                raise KyvvuConfigError(f"The template turns {default[0]} {name!r} into {pair[0]}")
            default = checked_pair(*pair)
        if default[0] == "step.gate":
            properties = {"kind": "human", **properties}
        step_name = _valid_name(str(step_name or name))
        if _NAME in copied and not is_label(copied.pop(_NAME)):
            step_name = PrivateName(step_name)
            step_name.public = _valid_name(name)
        return (*default, step_name, properties, copied)

    def boundary(
        self,
        kind: str,
        event: JsonObject | None = None,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
        scope: UserScope | None = None,
    ) -> Step:
        """`event` is laid over the runner's first event for that kind of boundary."""
        usual = next(iter(self.boundary_contexts.get(ActionKind(kind), ())), {})
        event = {**usual, **(event or {}), "kind": kind, "verb": None}
        event["name"] = event.get("name") or kind
        details = Details(
            properties=None if properties is None else checked_object(properties, "properties"),
            meta=None if meta is None else checked_meta(meta, kind),
            scope=scope,
        )
        return self.step(event, None, details)
