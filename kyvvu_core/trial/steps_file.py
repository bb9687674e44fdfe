"""A steps file: an agent, and the path that it takes."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal, TypeVar

from pydantic import AwareDatetime, Field, ValidationError, field_validator, model_validator

from kyvvu_core.loading.document import Document, load
from kyvvu_core.policies.effects import Then
from kyvvu_core.policies.tools import UNCLASSIFIED
from kyvvu_core.rules.base import JsonValue, Kind
from kyvvu_core.vocabulary.behavior import check_no_payload, checked_pair, checked_text
from kyvvu_core.vocabulary.capture import checked_json
from kyvvu_core.vocabulary.errors import LoadError
from kyvvu_core.vocabulary.user import User
from kyvvu_core.vocabulary.validation import Problem, StrictModel, problems
from kyvvu_core.vocabulary.values import JsonObject

ModelT = TypeVar("ModelT", bound=StrictModel)


class TrialAgent(StrictModel):
    agent_id: str = "local-agent"
    risk_classification: str = "minimal"
    allowed_tools: list[str] | None = None
    declared_tools: list[str] | None = None
    project_root: str | None = None
    agent_key: JsonValue = None
    name: JsonValue = None
    description: JsonValue = None
    purpose: JsonValue = None
    owner_id: JsonValue = None
    maintainer_id: JsonValue = None
    environment: JsonValue = None
    metadata: JsonValue = None

    @model_validator(mode="after")
    def _is_consistent(self) -> TrialAgent:
        checked_text("agent_id", self.agent_id)
        if not self.agent_id:
            raise ValueError("agent_id must not be empty")
        if None not in (self.allowed_tools, self.declared_tools):
            raise ValueError("allowed_tools and declared_tools are one list: give only one")
        return self

    @property
    def tools(self) -> list[str] | None:
        return self.declared_tools if self.allowed_tools is None else self.allowed_tools


class TrialStep(StrictModel):
    step_name: str
    kind: Kind = UNCLASSIFIED[0]
    verb: str | None = None
    properties: JsonObject = Field(default_factory=dict)
    input: JsonObject | None = None
    output: JsonObject | None = None
    user: User = None
    timestamp: AwareDatetime | None = Field(default=None, strict=False)
    expect: Literal["allow", "warn", "block"] | None = None
    would: Literal[Then, "allow"] | None = None
    violates: list[str] | None = None
    approvable: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_a_tool_by_default(cls, data: Any) -> Any:
        is_plain = isinstance(data, dict) and not data.get("kind") and not data.get("verb")
        return {**data, "verb": UNCLASSIFIED[1]} if is_plain else data

    @field_validator("timestamp")
    @classmethod
    def _is_in_range(cls, moment: datetime) -> datetime:
        if not 1 < moment.year < 9999:
            raise ValueError("timestamp must lie in the years 2 to 9998")
        return moment

    @model_validator(mode="after")
    def _is_a_behavior(self) -> TrialStep:
        checked_pair(self.kind, self.verb)
        checked_text("step_name", self.step_name)
        check_no_payload(self.kind, self.input, self.output)
        for name in ("properties", "input", "output"):
            checked_json(getattr(self, name), name)
        return self


class Circumstances(StrictModel):
    agent: TrialAgent = Field(default_factory=TrialAgent)
    environment: Literal["development", "qa", "staging", "production"] | None = None
    user: User = None


class StepsFile(Circumstances):
    steps: list[TrialStep] = Field(min_length=1)

    @property
    def tools(self) -> list[str]:
        """Left out, they are every step's name, which is what registration would have declared."""
        if self.agent.tools is None:
            return list(dict.fromkeys(step.step_name for step in self.steps))
        return self.agent.tools

    @property
    def agent_record(self) -> JsonObject:
        record = self.agent.model_dump(exclude={"allowed_tools", "project_root"})
        # As a client does, which takes the class in any letter case.
        risk = self.agent.risk_classification.lower()
        return {**record, "risk_classification": risk, "declared_tools": self.agent.tools}


def load_steps(path: str | os.PathLike[str]) -> StepsFile:
    return load_file(path, "Steps", lambda data: StepsFile)[0]


def load_file(
    path: str | os.PathLike[str], sort: str, model_for: Callable[[Any], type[ModelT]]
) -> tuple[ModelT, Document]:
    summary = f"{sort} file is invalid and was not loaded: {path}"
    document = load(path, summary)
    model = model_for(document.data)
    items, label = ("steps", "step_name") if "steps" in model.model_fields else ("paths", "name")
    if not isinstance(document.data, dict):
        problem = Problem((), f"a {sort.lower()} file must be a mapping with a {items!r} list.")
        raise LoadError(summary, [document.report(problem)])
    try:
        return model.model_validate(document.data), document
    except ValidationError as error:
        reports = [document.report(problem, items, label) for problem in problems(error)]
        raise LoadError(summary, reports) from None
