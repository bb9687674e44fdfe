"""An offline client for users' own tests, with assertions on what it recorded."""

from __future__ import annotations

from typing import Any, NamedTuple

from kyvvu_core.client.kyvvu import Kyvvu, Location
from kyvvu_core.vocabulary.values import JsonObject

__tracebackhide__ = True
"""A failed assertion points at the user's test, and not here."""


class RecordedStep(NamedTuple):
    step_name: str
    action: str
    violated: tuple[str, ...]
    record: JsonObject

    @property
    def would(self) -> str | None:
        """What the policies in shadow mode would have done."""
        would: str | None = self.record["meta"]["kyvvu.eval"].get("would")
        return would

    def __str__(self) -> str:
        pair = " ".join(filter(None, (self.record["kind"], self.record.get("verb"))))
        because = f": {'; '.join(self.violated)}" if self.violated else ""
        would = f" (would {self.would})" if self.would else ""
        return f"{self.action:<5}  {pair} {self.step_name}{would}{because}"


class RecordedPath:
    """The finished and blocked steps, in that order. A failed assertion shows them all."""

    def __init__(self) -> None:
        self.steps: list[RecordedStep] = []

    def on_record(self, record: JsonObject) -> None:
        verdict = record["meta"]["kyvvu.eval"]
        violated = tuple(policy["name"] for policy in verdict["policies"])
        self.steps.append(RecordedStep(record["step_name"], verdict["action"], violated, record))

    def assert_ran(self, *step_names: str) -> None:
        """These steps were let through, in this order. Others may lie between."""
        ran = (step.step_name for step in self.steps if step.action != "block")
        self._require(
            all(name in ran for name in step_names), f"{', then '.join(step_names)} to run"
        )

    def assert_never_ran(self, step_name: str) -> None:
        actions = {step.action for step in self.steps if step.step_name == step_name}
        self._require(actions <= {"block"}, f"{step_name} never to run")

    def assert_blocked(self, step_name: str, by: str | None = None) -> None:
        """A step of this name was blocked, and if `by` is given, it violated that policy."""
        self._require_one(step_name, "block", by)

    def assert_warned(self, step_name: str, by: str | None = None) -> None:
        self._require_one(step_name, "warn", by)

    def assert_no_violations(self) -> None:
        self._require(bool(self.steps), "at least one step on record")
        self._require(not any(step.violated for step in self.steps), "no violation")

    def _require_one(self, step_name: str, action: str, by: str | None) -> None:
        found = any(
            (step.step_name, step.action) == (step_name, action) and by in (None, *step.violated)
            for step in self.steps
        )
        self._require(found, f"a {action} on {step_name}" + (f" by {by!r}" if by else ""))

    def _require(self, holds: bool, wanted: str) -> None:
        if not holds:
            raise AssertionError(f"Expected {wanted}. The path was:\n{self}")

    def __str__(self) -> str:
        lines = [f"  {number}. {step}" for number, step in enumerate(self.steps, 1)]
        return "\n".join(lines) or "  (empty)"


class OfflineKyvvu(Kyvvu):
    """A client that reads no setting and writes nothing. `settings` are those of `Kyvvu`."""

    def __init__(self, *manifests: Location, **settings: Any) -> None:
        self.path = RecordedPath()
        if manifests:
            settings["policy_file"] = manifests
        if "agent_key" not in settings:
            settings.setdefault("agent_id", "test-agent")
        settings["plugins"] = [*settings.get("plugins", ()), self.path]
        super().__init__(**{"log_location": "none", "isolated": True, **settings})
