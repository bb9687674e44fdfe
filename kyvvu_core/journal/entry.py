"""The stored form of an event, and the step that comes back from it.

An entry with a `kind` is a decision. One with an `outcome` finishes the step of its `seq`.
It may be both. With no `seq` it is a note, which no rule sees. Keys with no value are left out.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import zip_longest

from kyvvu_core.engine import Plan
from kyvvu_core.journal.privacy import kept_output, without_payloads
from kyvvu_core.journal.store import Event
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject


def decision_entry(step: Step, full: bool) -> JsonObject:
    verdict, withheld = step.verdict, list(step.withheld)
    keeps_input = full and "input" not in step.private
    entry: JsonObject = {
        "seq": step.seq,
        "at": step.at,
        "kind": step.kind,
        "verb": step.verb,
        "name": step.step_name,
        "properties": step.properties
        if keeps_input
        else without_payloads(step.properties, withheld),
        "policy_set": verdict.program and verdict.program.digest,
    }
    if step.input is not None:
        entry["size"] = step.input_size
        if keeps_input:
            entry["input"] = step.input
        else:
            withheld.append(("input",))
    if withheld:
        entry["withheld"] = withheld
    if verdict.risk_score:
        entry["action"], entry["risk_score"] = verdict.action.value, verdict.risk_score
        entry["violated"] = [
            {
                "name": result.name,
                "rule_type": result.rule_type,
                "severity": result.severity,
                "violated": True,
                "violation_details": result.violation_details,
                **({"caused_by": cause._asdict()} if cause else {}),
            }
            for result, cause in zip_longest(verdict.violated, step.causes)
        ]
    if step.meta:
        entry["meta"] = step.meta
    if step.action_id:
        entry["action_id"] = step.action_id
    if step.approved and step.approval:
        entry["approved_by"] = step.approval.by
    return entry


def outcome_part(step: Step, full: bool) -> JsonObject:
    output = step.output
    if output is None:
        return {}
    keeps_output = full and "output" not in step.private
    kept, withheld = kept_output(step.kind, output, keeps_output)
    if ("output",) in step.withheld:
        withheld = [("output",)]
    part = {"output": kept, "size": step.output_size, "withheld": withheld}
    if late := step.late_properties:
        part["properties"] = late if keeps_output else without_payloads(late, withheld)
    return part


def stored_entry(event: Event, step: Step, plan: Plan, facts: int, full: bool) -> JsonObject:
    """The entry, with what history tests answered on the values that it withholds."""
    entry: JsonObject
    if event is Event.OUTCOME:
        assert step.decision
        entry, withheld = {"seq": step.seq}, tuple(step.decision.get("withheld", ()))
    else:
        entry = decision_entry(step, full)
        withheld = tuple(entry.get("withheld", ()))
        if answers := plan.answers(facts, withheld, None):
            entry["answers"] = answers
    if event is not Event.ADMISSION:
        part = entry["outcome"] = outcome_part(step, full)
        withheld += tuple(part.get("withheld", ()))
        kept = tuple(part.get("output", ())) if ("output",) in withheld else ()
        if answers := plan.answers(facts, withheld, kept):
            part["answers"] = answers
    return entry


def restored(entry: JsonObject, flying: Mapping[int, Step]) -> tuple[Event, Step]:
    outcome = entry.get("outcome")
    if "kind" in entry:
        pair = (entry["kind"], entry["verb"])
        step = Step(pair, entry["name"], entry["properties"], entry.get("input"), entry["at"])
        step.seq, step.decision = entry["seq"], entry
        step.action_id, step.meta = entry.get("action_id"), entry.get("meta")
        step.approved, step.answers = "approved_by" in entry, entry.get("answers")
        if "withheld" in entry:
            step.withheld = entry["withheld"] = tuple(map(tuple, entry["withheld"]))
        event = Event.ADMISSION if outcome is None else Event.WHOLE if step.seq else Event.NOTE
    else:
        event, step = Event.OUTCOME, flying[entry["seq"]]
    if outcome:
        step.output, step.late_properties = outcome["output"], outcome.get("properties")
        step.withheld += tuple(map(tuple, outcome["withheld"]))
        step.answers = outcome.get("answers") or step.answers
    return event, step
