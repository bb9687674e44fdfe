"""What a manifest may say, as models that check it."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from kyvvu_core.policies.effects import Mode
from kyvvu_core.policies.tools import Tool
from kyvvu_core.rules.agent import any_case
from kyvvu_core.rules.compounds import RuleUse
from kyvvu_core.rules.selectors import NotEmpty, Selectors, one_or_more
from kyvvu_core.vocabulary.validation import StrictModel, closest, either
from kyvvu_core.vocabulary.values import JsonObject

_Text = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v)]


def as_code(value: Any) -> Any:
    """YAML reads `require: false` and `value: 1` as values, but they are expressions too."""
    return str(value).lower() if type(value) in (bool, int, float) else value


Code = Annotated[str, BeforeValidator(as_code)]
_Key = Annotated[Code | list[Code], either("an expression, or a list of them")]
_WINDOW = "^[1-9][0-9]{0,5}[smhdw]$"
_Group = Annotated[str, NotEmpty]


def _checked_window(text: Any) -> Any:
    if not (isinstance(text, str) and re.fullmatch(_WINDOW, text)):
        raise ValueError(
            f"window {text!r} must be a whole number of up to 6 digits and a unit, "
            "as in 90s, 15m, 12h, 1d or 4w"
        )
    return text


class LimitEntry(StrictModel):
    """A policy's `limit` as it is written."""

    max: Annotated[int | float, either("a number"), Field(ge=0, lt=10**30)]
    sum: Code | None = None
    sum_after: Code | None = None
    per: _Key | None = None
    window: Annotated[str, Field(pattern=_WINDOW), BeforeValidator(_checked_window)] | None = None
    scope: Literal["agent", "task", "all"] = "agent"

    @model_validator(mode="after")
    def _has_one_amount(self) -> LimitEntry:
        if self.sum is not None and self.sum_after is not None:
            raise ValueError("give sum or sum_after, not both.")
        return self


class PolicyEntry(RuleUse, Selectors):
    """A policy as it is written."""

    name: _Text = Field(min_length=1)
    rule_type: str | None = None  # type: ignore[assignment]
    when: Code | None = None
    require: Annotated[list[Code], NotEmpty, one_or_more] | None = None
    limit: LimitEntry | None = None
    then: Literal["block", "ask", "warn", "stop"] | None = None
    mode: Mode | None = None
    approvers: Annotated[list[_Group], NotEmpty, one_or_more] | None = None
    severity: Annotated[Literal["low", "medium", "high", "critical"], any_case] | None = None
    enforcement_point: Literal["step_execution", "agent_registration"] = "step_execution"
    risk_classification: str | None = None
    enabled: bool = True
    environment: Literal["development", "staging", "production"] | None = None
    agent_id: _Text | None = None
    description: str | None = None
    id: Any = None
    user_id: Any = None
    manifest_id: Any = None
    manifest_name: Any = None

    @model_validator(mode="after")
    def _says_one_thing(self) -> PolicyEntry:
        at_registration = self.enforcement_point == "agent_registration"
        judges_by = [each for each in (self.rule_type, self.require, self.limit) if each]
        says_nothing = not (judges_by or self.when or self.has_selectors)
        mistakes = {
            "missing required key 'rule_type': params belong to one.": (
                "params" in self.model_fields_set and not self.rule_type
            ),
            "missing required key 'rule_type', or a tool, kind, verb, when, require or limit.": (
                says_nothing
            ),
            "missing required key 'severity' or 'then', which a rule_type needs.": (
                self.rule_type and not (self.severity or self.then)
            ),
            "give require or rule_type, not both.": self.require and self.rule_type,
            "give only one of limit, require and rule_type.": len(judges_by) > 1,
            "a limit is for steps, not for agent_registration.": at_registration and self.limit,
            "give then or severity, not both.": self.then and self.severity,
            "approvers need then: ask.": self.approvers and self.then != "ask",
            "tool, kind, verb and then: ask or stop are for steps, not for agent_registration.": (
                at_registration and (self.has_selectors or self.then in ("ask", "stop"))
            ),
        }
        if mistake := next((text for text, is_made in mistakes.items() if is_made), None):
            raise ValueError(mistake)
        return self


class RememberEntry(Selectors):
    """One way in which a name under `remember` gets its values."""

    when: Code | None = None
    each: Code | None = None
    key: _Key | None = None
    value: Code | None = None
    first: bool = False


def _manifest_mode(written: Any) -> Any:
    """The key is free for notes, as other top-level keys are, unless it is nearly `shadow`."""
    text = str(written).lower()
    return text if text.startswith("shadow") or closest(text, ["shadow"], 0.7) else "enforce"


class Header(StrictModel):
    """A manifest, apart from what each of its policies says."""

    model_config = ConfigDict(extra="ignore")
    name: str
    policies: list[Any]
    mode: Annotated[Mode, BeforeValidator(_manifest_mode)] = "enforce"
    tools: dict[Annotated[str, NotEmpty], Tool] = {}
    parsers: dict[str, JsonObject] = {}
    define: JsonObject = {}
    remember: dict[str, Annotated[list[RememberEntry], NotEmpty, one_or_more]] = {}
