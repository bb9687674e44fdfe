"""What `kyvvu try` prints: a report for people, or one JSON object."""

import json

from kyvvu_core.cli.terminal import say, width
from kyvvu_core.engine import EvalResult, PolicyResult
from kyvvu_core.policies.effects import Action, effect_of
from kyvvu_core.policies.manifest import BASELINE
from kyvvu_core.policies.source import PolicyStatus
from kyvvu_core.rules.base import Compared
from kyvvu_core.trial.hints import placeholder_hosts
from kyvvu_core.trial.run import JudgedStep, Trial
from kyvvu_core.vocabulary.values import JsonObject, printable, shorten

_INDENT = "    "
_NARROWEST_POLICY_COLUMN = 32
_WIDEST_BEHAVIOUR_COLUMN = 48


def summary(trial: Trial, decisions: list[JudgedStep], manifests: list[str] | None) -> JsonObject:
    status = trial.status
    actions = [decision.result.action for decision in decisions]
    baseline = f"bundled frozen baseline ({', '.join(BASELINE)})"
    return {
        "policy_source": "manifest" if manifests else "baseline",
        "policy_source_detail": ", ".join(manifests or [baseline]),
        "agent_id": trial.context.agent_id,
        "policies_offered": status.policies_offered,
        "policies_enforcing": status.policy_count - len(status.shadow_policies),
        **({"policies_in_shadow": len(status.shadow_policies)} if status.shadow_policies else {}),
        "load_state": status.load_state,
        "warnings": [*placeholder_hosts(trial.policies), *filter(None, [status.shadow_notice])],
        "environment": trial.context.environment,
        "registration": _verdict_json(trial.registration),
        "decisions": [
            {**step.model_dump(include={"step_name", "kind", "verb"}), **_verdict_json(result)}
            for step, result, _ in decisions
        ],
        "counts": {action.value: actions.count(action) for action in Action},
        "blocked": "block" in actions,
    }


def _verdict_json(result: EvalResult) -> JsonObject:
    violated = []
    for policy in result.all_violated:
        entry: JsonObject = {"name": policy.name, "severity": policy.severity}
        if policy.mode == "shadow":
            entry |= {"mode": policy.mode, "then": policy.then}
        if policy.then != "warn":
            if policy.compared:
                entry["compared"] = policy.compared._asdict()
            if policy.findings:
                entry["findings"] = [
                    {"reason": each.reason, **(each.compared._asdict() if each.compared else {})}
                    | ({"values": dict(each.values)} if each.values else {})
                    for each in policy.findings
                ]
            if policy.caused_by:
                entry["caused_by"] = policy.caused_by.step_name
        violated.append(entry)
    would = {"would": result.would} if result.would else {}
    return {"action": result.action, "risk_score": result.risk_score, **would, "violated": violated}


def print_report(trial: Trial, decisions: list[JudgedStep], fields: JsonObject, path: str) -> None:
    say("kyvvu try — enforcement with no account, no API key and no network")
    say()
    _print_setup(trial, fields, path)
    for warning in fields["warnings"]:
        say()
        say(warning, "Warning: ")
    say()
    _print_table(decisions)
    blocked = [index for index, each in enumerate(decisions) if each.result.action == "block"]
    for index in blocked:
        say()
        _print_block(decisions[index])
    first = decisions[blocked[0]] if blocked else None
    if first and first.step.kind != "task.start" and not first.result.verdict.stopped_by:
        say()
        _print_retry(first, *trial.after_a_gate(blocked[0]))


def status_text(status: PolicyStatus) -> str:
    in_shadow = len(status.shadow_policies)
    counts = f"{status.policies_offered} offered, {status.policy_count - in_shadow} enforcing"
    counts += f", {in_shadow} in shadow mode" if in_shadow else ""
    return f"{counts} (state={status.load_state})"


def _print_setup(trial: Trial, fields: JsonObject, path: str) -> None:
    context, per_step = trial.context, len(trial.program.policies)
    at_registration = trial.status.policy_count - per_step
    tools = shorten(", ".join(trial.path.tools), 200) or "none"
    hint = "   (set KV_ENVIRONMENT=development to change)"
    for label, text in [
        ("Policy source", fields["policy_source_detail"]),
        ("Policies", status_text(trial.status)),
        ("", f"{per_step} evaluated per step, {at_registration} at agent registration"),
        ("Agent", f"{context.agent_id}   risk={context.risk_classification}   tools: {tools}"),
        ("Registration", _verdict_text(trial.registration)),
        *(("", _policy_text(policy)) for policy in trial.registration.all_violated),
        ("Environment", context.environment + hint * (context.environment != "development")),
        ("Path", path),
    ]:
        say(text, f"  {label:<16}")


def _print_table(decisions: list[JudgedStep]) -> None:
    behaviours = [
        printable(" ".join(filter(None, (step.kind, step.verb, step.step_name))))
        for step, _, _ in decisions
    ]
    digits = len(str(len(behaviours)))
    column = min(max(map(len, ["BEHAVIOUR", *behaviours])), _WIDEST_BEHAVIOUR_COLUMN)
    margin = f"{'#':<{digits}}  DECISION  RISK  "
    beside = width() - len(margin) - column - 2 >= _NARROWEST_POLICY_COLUMN
    say("VIOLATED POLICY", margin + ("BEHAVIOUR".ljust(column + 2) if beside else "BEHAVIOUR / "))
    for index, behaviour in enumerate(behaviours):
        result = decisions[index].result
        word = result.action.upper()
        lead = f"{index + 1:<{digits}}  {word:<8}  {result.risk_score:.2f}  "
        policies = list(map(_policy_text, result.all_violated))
        if beside and len(behaviour) <= column:
            say("; ".join(policies) or "—", f"{lead}{behaviour:<{column}}  ", verdict=word)
            continue
        say(behaviour, lead, verdict=word)
        for policy in policies:
            say(policy, " " * len(margin) + "- ")


def _verdict_text(result: EvalResult) -> str:
    return f"{result.action.upper()} (risk {result.risk_score:.2f})"


def _policy_text(policy: PolicyResult) -> str:
    if policy.mode == "shadow":
        return f"{policy.name} (shadow, would {policy.then})"
    return f"{policy.name} ({policy.severity}, {effect_of(policy.severity).action})"


def _compared(compared: Compared, limit: int | None = None) -> str:
    value = json.dumps(compared.value, ensure_ascii=False)
    return f"{compared.field} = {shorten(value, limit) if limit else value}"


def _print_block(decision: JudgedStep) -> None:
    result = decision.result
    blocking = result.blocking
    values = dict.fromkeys(_compared(each.compared, 60) for each in blocking if each.compared)
    headline = f"{decision.step.step_name} was stopped before it ran (risk {result.risk_score:.2f})"
    say(f"{headline}: {'; '.join(values)}" if values else headline, "BLOCKED — ", verdict="BLOCKED")
    for policy in blocking:
        say(f"{policy.name} ({policy.severity})", _INDENT)
        lead = "Because" if policy.rule_type == "refusal" else "It"
        say(f"{lead} {policy.violation_details}.", _INDENT + "  ")
        if policy.description:
            say(policy.description, _INDENT + "  ")
        behind = [one for each in policy.findings for one in each.values or [each.compared]]
        for compared in filter(None, behind or [policy.compared]):
            say(f"Compared: {_compared(compared)}", _INDENT + "  ", whole=True)
        if policy.caused_by:
            say(f"Caused by the earlier step {policy.caused_by.step_name}.", _INDENT + "  ")


def _print_retry(blocked: JudgedStep, gate: EvalResult, retried: EvalResult) -> None:
    name, word = blocked.step.step_name, retried.action.upper()
    say("The same step, after an approval gate")
    if gate.action == "block":
        say("blocked   step.gate human_approval: the policies refuse the gate itself", _INDENT)
    else:
        say('recorded  step.gate human_approval  output.decision = "pass"', _INDENT)
        say('properties.kind = "human": record it only for the yes of a person', _INDENT + " " * 10)
    say(f"{name} is now {_verdict_text(retried)}", _INDENT, verdict=word)
    if retried.action == "allow":
        say("Same step, same policies, different path.", _INDENT)
        say("A gate only counts when it carries a result.", _INDENT)
        return
    blocks = retried.action == "block"
    change = "did not change the verdict" if blocks else "did not clear every policy"
    say(f"The gate {change}: {name} is still {word}.", _INDENT)
    for policy in retried.violated:
        if policy.blocks == blocks:
            say(
                f"Policy {policy.name} {'blocks' if blocks else 'warns on'} it, and an approval "
                "gate is not one of its clearing conditions.",
                _INDENT,
            )
    if blocked.result.approvable:
        say("A person's approval of this very call would clear the block.", _INDENT)
