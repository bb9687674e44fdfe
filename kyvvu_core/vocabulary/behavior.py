"""The vocabulary: 12 kinds, 4 verbs, 22 valid pairs, and the `Behavior` that carries them."""

from __future__ import annotations

import re
from datetime import datetime, timezone
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kyvvu_core.vocabulary.capture import checked_json, checked_object
from kyvvu_core.vocabulary.errors import KyvvuValidationError
from kyvvu_core.vocabulary.validation import not_one_of
from kyvvu_core.vocabulary.values import JsonObject, shorten

AAG_VERSION = "0.7.0"


class TextEnum(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class ActionKind(TextEnum):
    task_start = "task.start"
    task_end = "task.end"
    task_error = "task.error"
    task_idle = "task.idle"
    step_resource = "step.resource"
    step_message = "step.message"
    step_self = "step.self"
    step_model = "step.model"
    step_credential = "step.credential"
    step_exec = "step.exec"
    step_gate = "step.gate"
    step_unknown = "step.unknown"


class Verb(TextEnum):
    GET = "GET"
    POST = "POST"
    PATCH = "PATCH"
    DELETE = "DELETE"


class Environment(TextEnum):
    development = "development"
    qa = "qa"
    staging = "staging"
    production = "production"


class RiskClassification(TextEnum):
    minimal = "minimal"
    limited = "limited"
    high = "high"
    unacceptable = "unacceptable"
    unclassified = "unclassified"


TASK_BOUNDARY_KINDS = frozenset(
    {ActionKind.task_start, ActionKind.task_end, ActionKind.task_error, ActionKind.task_idle}
)

VERBS_BY_KIND: dict[str, tuple[Verb, ...]] = {
    **dict.fromkeys(ActionKind, ()),
    ActionKind.step_resource: tuple(Verb),
    ActionKind.step_self: tuple(Verb),
    ActionKind.step_credential: tuple(Verb),
    ActionKind.step_message: (Verb.GET, Verb.POST),
}

VALID_COMBINATIONS: frozenset[tuple[ActionKind, Verb | None]] = frozenset(
    (kind, verb) for kind in ActionKind for verb in VERBS_BY_KIND[kind] or (None,)
)

Pair = tuple[str, str | None]
_PLAIN_PAIRS: dict[Pair, Pair] = {
    (kind, verb): (kind.value, verb.value if verb else None) for kind, verb in VALID_COMBINATIONS
}


def checked_pair(kind: Any, verb: Any) -> Pair:
    """The pair as plain strings, if it is one of the 22."""
    try:
        return _PLAIN_PAIRS[kind, verb]
    except (KeyError, TypeError):
        kind, verb = str(kind), None if verb is None else str(verb)
    if kind not in VERBS_BY_KIND:
        raise KyvvuValidationError(not_one_of("kind", kind, ActionKind))
    verbs = ", ".join(VERBS_BY_KIND[kind])
    takes = f"takes one of these verbs: {verbs}" if verbs else "takes no verb (omit it)"
    raise KyvvuValidationError(
        f"Invalid behavior combination: kind={kind!r}, verb={verb!r}. {kind} {takes}."
    )


_ID_CHARACTERS = "characters from A-Z a-z 0-9 . _ : -"
_TASK_ID = (re.compile(r"[A-Za-z0-9._:-]{1,100}"), f"1-100 {_ID_CHARACTERS}")
_NAME = (
    re.compile("[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,255}"),
    "1-255 characters with no control characters",
)
_TEXT_FORMS = {
    "agent_id": (re.compile(r"[A-Za-z0-9._:-]{0,255}"), f"at most 255 {_ID_CHARACTERS}"),
    "task_id": _TASK_ID,
    "meta.parent_task_id": _TASK_ID,
    "action_id": (re.compile(r"[A-Za-z0-9._:-]{1,255}"), f"1-255 {_ID_CHARACTERS}"),
    "aag_version": (re.compile(r"[A-Za-z0-9.+-]{1,64}"), "1-64 characters from A-Z a-z 0-9 . + -"),
    "step_name": _NAME,
    "task": _NAME,  # A task's id, or its conversation's.
}


def checked_text(field: str, value: Any) -> str:
    """`value`, if it has the form that the id or name `field` asks for."""
    pattern, form = _TEXT_FORMS[field]
    if not isinstance(value, str) or not pattern.fullmatch(value):
        raise KyvvuValidationError(f"{field} must be {form}; got {shorten(repr(value))}")
    return str.__str__(value)


@lru_cache(maxsize=1024)
def repaired_text(field: str, value: str) -> str:
    """A valid id or name for text that came from outside. Different texts stay different."""
    pattern = _TEXT_FORMS[field][0]
    if pattern.fullmatch(value):
        return value
    from hashlib import sha256

    readable = "".join(char if pattern.fullmatch(char) else "_" for char in value[:64])
    return f"{readable}-{sha256(value.encode(errors='surrogatepass')).hexdigest()[:24]}"


def checked_meta(meta: Any, kind: str) -> JsonObject:
    checked = checked_object(meta, "meta")
    for key in checked:
        if key.startswith("kyvvu."):
            raise KyvvuValidationError(f"meta key {key!r} is reserved: it begins with 'kyvvu.'")
    if kind == "task.start" and checked.get("parent_task_id") is not None:
        checked_text("meta.parent_task_id", checked["parent_task_id"])
    return checked


def declared_properties(properties: Any) -> JsonObject:
    """Properties that classify a tool. A policy's path could never reach a key with a dot."""
    checked = checked_object(properties, "properties")
    for key in checked:
        if "." in key:
            outer, _, inner = key.partition(".")
            nested = f"{{{outer!r}: {{{inner!r}: ...}}}}"
            raise KyvvuValidationError(f"no policy can read the property {key!r}. Write {nested}")
    return checked


def check_no_payload(kind: str, input: Any, output: Any) -> None:
    if kind in TASK_BOUNDARY_KINDS and (input is not None or output is not None):
        raise KyvvuValidationError(f"{kind} is a boundary, and carries neither input nor output")


class Behavior(BaseModel):
    """One step of an agent, or one boundary of its task."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    agent_id: str
    task_id: str
    kind: ActionKind
    verb: Verb | None = None
    step_name: str
    timestamp: AwareDatetime = Field(default_factory=lambda: datetime.now(timezone.utc))
    action_id: str | None = None
    seq: StrictInt | None = Field(default=None, ge=1)
    aag_version: str | None = None
    properties: JsonObject = Field(default_factory=dict)
    input: JsonObject | None = None
    output: JsonObject | None = None
    meta: JsonObject | None = None

    @field_validator("agent_id", "task_id", "step_name", "action_id", "aag_version", mode="before")
    @classmethod
    def _well_formed(cls, value: Any, info: ValidationInfo) -> Any:
        return value if value is None else checked_text(str(info.field_name), value)

    @field_validator("properties", "input", "output", "meta", mode="before")
    @classmethod
    def _holds_json(cls, value: Any, info: ValidationInfo) -> Any:
        return checked_json(value, str(info.field_name))

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Behavior:
        checked_pair(self.kind, self.verb)
        check_no_payload(self.kind, self.input, self.output)
        if self.aag_version is not None and self.kind is not ActionKind.task_start:
            raise ValueError(f"aag_version belongs on task.start only, not on {self.kind}")
        if self.meta:
            checked_meta(self.meta, self.kind)
        return self
