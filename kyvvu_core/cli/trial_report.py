"""What `kyvvu try` prints: a report for people, or one JSON object."""

from __future__ import annotations

import json

from kyvvu_core.cli.terminal import say, width
from kyvvu_core.engine import Action, EvalResult, PolicyResult
from kyvvu_core.manifest import BASELINE
from kyvvu_core.rules.base import Compared
from kyvvu_core.trial.hints import placeholder_hosts
from kyvvu_core.trial.run import Decision, GateReplay, Trial
from kyvvu_core.values import JsonObject, printable, shorten

_INDENT = "    "
_NARROWEST_POLICY_COLUMN = 32
_WIDEST_BEHAVIOUR_COLUMN = 48


class TrialReport:
    def __init__(
        self,
        trial: Trial,
        decisions: list[Decision],
        manifests: list[str] | None,
        steps: str | None,
    ) -> None:
        self.trial = trial
        self.decisions = decisions
        self.steps = steps
        self.source = "manifest" if manifests else "baseline"
        self.source_detail = ", ".join(manifests or ()) or (
            f"bundled frozen baseline ({', '.join(BASELINE)})"
        )
        self.status = trial.kyvvu.policy_status()
        self.registration = trial.registration()
        actions = [decision.result.action for decision in decisions]
        self.counts = {action.value: actions.count(action) for action in Action}
        self.placeholders = list(placeholder_hosts(trial.policies))
        written = trial.path.agent.risk_classification
        self.unknown_class = written.lower() != trial.kyvvu.risk_classification and (
            f"Risk classification {written!r} is unknown, so the agent runs as unclassified, "
            "and every class restriction binds it."
        )

    def as_json(self) -> JsonObject:
        return {
            "policy_source": self.source,
            "policy_source_detail": self.source_detail,
            "agent_id": self.trial.kyvvu.agent_id,
            "policies_offered": self.status.policies_offered,
            "policies_enforcing": self.status.policy_count,
            "load_state": self.status.load_state,
            "warnings": [*self.placeholders, *filter(None, [self.unknown_class])],
            "environment": self.trial.kyvvu.environment,
            "registration": _verdict_json(self.registration, explained=False),
            "decisions": [
                {
                    **each.step.model_dump(include={"step_name", "kind", "verb"}),
                    **_verdict_json(each.result, explained=True),
                }
                for each in self.decisions
            ],
            "counts": self.counts,
            "blocked": self.counts["block"] > 0,
        }

    def print(self) -> None:
        say("kyvvu try — enforcement with no account, no API key and no network")
        say()
        self._print_setup()
        for warning in self.placeholders:
            say()
            say(warning, "Warning: ")
        say()
        self._print_table()
        for decision in self.decisions:
            if decision.result.action == "block":
                say()
                _print_block(decision)
        if replay := self.trial.replay_after_gate(self.decisions):
            say()
            _print_replay(replay)

    def _print_setup(self) -> None:
        kyvvu, status = self.trial.kyvvu, self.status
        per_step = len(kyvvu.agent.program.policies)
        at_registration = status.policy_count - per_step
        tools = shorten(", ".join(self.trial.path.tools), 200) or "none"
        hint = "   (set KV_ENVIRONMENT=development to change)" * (
            kyvvu.environment != "development"
        )
        counts = f"{status.policies_offered} offered, {status.policy_count} enforcing"
        registration = self.registration
        rows = [
            ("Policy source", self.source_detail),
            ("Policies", f"{counts} (state={status.load_state})"),
            (
                "",
                f"{per_step} evaluated per step, {at_registration} at agent registration",
            ),
            ("Agent", f"{kyvvu.agent_id}   risk={kyvvu.risk_classification}   tools: {tools}"),
            ("Registration", _summary(registration)),
            *(("", _named(policy)) for policy in registration.violated),
            ("Environment", kyvvu.environment + hint),
            ("Path", self.steps or "bundled demo path"),
        ]
        for label, text in rows:
            say(text, f"  {label:<16}")

    def _print_table(self) -> None:
        behaviours = [
            printable(" ".join(filter(None, (each.step.kind, each.step.verb, each.step.step_name))))
            for each in self.decisions
        ]
        digits = len(str(len(behaviours)))
        column = min(max(map(len, ["BEHAVIOUR", *behaviours])), _WIDEST_BEHAVIOUR_COLUMN)
        margin = len(f"{'#':<{digits}}  DECISION  RISK  ")
        beside = width() - margin - column - 2 >= _NARROWEST_POLICY_COLUMN
        header = (
            f"{'BEHAVIOUR':<{column}}  VIOLATED POLICY" if beside else "BEHAVIOUR / VIOLATED POLICY"
        )
        say(header, f"{'#':<{digits}}  DECISION  RISK  ")
        for number, (decision, behaviour) in enumerate(
            zip(self.decisions, behaviours, strict=True), 1
        ):
            result = decision.result
            word = result.action.upper()
            lead = f"{number:<{digits}}  {word:<8}  {result.risk_score:.2f}  "
            policies = [_named(policy) for policy in result.violated]
            if beside and len(behaviour) <= column:
                say("; ".join(policies) or "—", f"{lead}{behaviour:<{column}}  ", verdict=word)
                continue
            say(behaviour, lead, verdict=word)
            for policy in policies:
                say(policy, " " * margin + "- ")


def _verdict_json(result: EvalResult, explained: bool) -> JsonObject:
    violated = []
    for policy in result.violated:
        entry: JsonObject = {"name": policy.name, "severity": policy.severity}
        if explained and policy.severity == "critical":
            if policy.compared:
                entry["compared"] = policy.compared._asdict()
            if policy.findings:
                entry["findings"] = [
                    {"reason": each.reason, **(each.compared._asdict() if each.compared else {})}
                    for each in policy.findings
                ]
            if policy.caused_by:
                entry["caused_by"] = policy.caused_by.step_name
        violated.append(entry)
    return {"action": result.action.value, "risk_score": result.risk_score, "violated": violated}


def _summary(result: EvalResult) -> str:
    return f"{result.action.upper()} (risk {result.risk_score:.2f})"


def _named(policy: PolicyResult) -> str:
    return (
        f"{policy.name} ({policy.severity}, {'block' if policy.severity == 'critical' else 'warn'})"
    )


def _compared(compared: Compared, limit: int | None = None) -> str:
    value = json.dumps(compared.value, ensure_ascii=False)
    return f"{compared.field} = {shorten(value, limit) if limit else value}"


def _print_block(decision: Decision) -> None:
    result = decision.result
    blocking = [policy for policy in result.violated if policy.severity == "critical"]
    values = dict.fromkeys(_compared(each.compared, 60) for each in blocking if each.compared)
    headline = f"{decision.step.step_name} was stopped before it ran (risk {result.risk_score:.2f})"
    say(f"{headline}: {'; '.join(values)}" if values else headline, "BLOCKED — ", verdict="BLOCKED")
    for policy in blocking:
        say(f"{policy.name} ({policy.severity})", _INDENT)
        say(f"It {policy.violation_details}.", _INDENT + "  ")
        for compared in filter(None, [f.compared for f in policy.findings] or [policy.compared]):
            say(f"Compared: {_compared(compared)}", _INDENT + "  ", whole=True)
        if policy.caused_by:
            say(f"Caused by the earlier step {policy.caused_by.step_name}.", _INDENT + "  ")


def _print_replay(replay: GateReplay) -> None:
    name, retried = replay.blocked.step.step_name, replay.retried
    word = retried.action.upper()
    say("The same step, after an approval gate")
    if replay.gate.action == "block":
        say("blocked   step.gate human_approval: the policies refuse the gate itself", _INDENT)
    else:
        say('recorded  step.gate human_approval  output.decision = "pass"', _INDENT)
    say(f"{name} is now {_summary(retried)}", _INDENT, verdict=word)
    if retried.action == "allow":
        say("Same step, same policies, different path.", _INDENT)
        say("A gate only counts when it carries a result.", _INDENT)
        return
    blocks = retried.action == "block"
    change = "did not change the verdict" if blocks else "did not clear every policy"
    say(f"The gate {change}: {name} is still {word}.", _INDENT)
    for policy in retried.violated:
        if (policy.severity == "critical") == blocks:
            say(
                f"Policy {policy.name} {'blocks' if blocks else 'warns on'} it, and an approval "
                "gate is not one of its clearing conditions.",
                _INDENT,
            )
    if replay.blocked.result.approvable:
        say("A person's approval of this very call would clear the block.", _INDENT)
