"""The stored form of an event, and the step that comes back from it.

An entry with a `kind` is a decision. One with an `outcome` finishes the step of its `seq`.
It may be both. With no `seq` it is a note, which no rule sees. Keys with no value are left out.
"""

from __future__ import annotations

import time
from collections.abc import Container, Mapping
from itertools import zip_longest

from kyvvu_core.engine import Plan, PolicyResult
from kyvvu_core.journal.handle import StepHandle
from kyvvu_core.journal.privacy import is_private, output_summary, without_payloads
from kyvvu_core.journal.store import Event
from kyvvu_core.policies.effects import Then, then_of
from kyvvu_core.vocabulary.claims import Claim
from kyvvu_core.vocabulary.labels import PrivateName, public_name
from kyvvu_core.vocabulary.step import NOT_REMEMBERED, Outcome, Step, StepRef
from kyvvu_core.vocabulary.user import public_part
from kyvvu_core.vocabulary.values import JsonObject, Path, lookup

_REGISTRATION_LISTS = ("violated", "shadow_violated")


def decision_entry(handle: StepHandle, full: bool) -> JsonObject:
    step, verdict = handle.step, handle.verdict
    name, properties, withheld = step.step_name, step.properties, list(step.withheld)
    keeps_input = full and not is_private(step, "input")
    if not keeps_input:
        properties = without_payloads(properties, step, withheld, verdict.program)
        if isinstance(name, PrivateName):
            name = name.public
            withheld.append(("step_name",))
    entry: JsonObject = {
        "seq": step.seq,
        "at": step.at,
        "kind": step.kind,
        "verb": step.verb,
        "name": name,
        "properties": properties,
        "policy_set": verdict.program and verdict.program.digest,
    }
    if step.input is not None:
        entry["size"] = step.input_size
        if keeps_input:
            entry["input"] = step.input
            if step.arguments is not None:
                entry["is_tool"] = True
        else:
            withheld.append(("input",))
    if withheld:
        entry["withheld"] = withheld
    if verdict.violated:
        entry["action"], entry["risk_score"] = (
            verdict.effect.action.value,
            verdict.effect.risk_score,
        )
        if verdict.would:
            entry["would"] = verdict.would
        entry["violated"] = [
            _violation(result, cause, verdict.program.shared_names if verdict.program else ())
            for result, cause in zip_longest(verdict.violated, handle.causes)
        ]
    if step.kind == "task.start" and verdict.program and verdict.program.offered.mode == "shadow":
        entry["mode"] = "shadow"
    if handle.claims:
        entry["limits"] = [_claim(each) for each in handle.claims]
    if step.meta:
        entry["meta"] = step.meta
    if step.action_id:
        entry["action_id"] = step.action_id
    if step.approved:
        entry["approved_by"] = handle.approved_by
    # The user comes first, where a query finds it without parsing the entry.
    return entry if step.user is None else {"user": public_part(step.user), **entry}


def _claim(claim: Claim) -> JsonObject:
    """`used` is the total that the step was judged on. The value of `per` is not stored."""
    part: JsonObject = {"policy": claim.terms.policy, "limit": claim.terms.name}
    if claim.failure:
        return {**part, "failure": claim.failure}
    part |= {"count": claim.count, "amount": f"{claim.amount:f}"}
    return part if claim.fits is None else {**part, "used": f"{claim.used:f}"}


def _violation(
    result: PolicyResult, cause: StepRef | None, shared_names: Container[str]
) -> JsonObject:
    violation: JsonObject = {
        "name": result.name,
        "rule_type": result.rule_type,
        "severity": result.severity,
        "violated": True,
        "violation_details": result.violation_details,
    }
    if result.name in shared_names:
        violation["manifest"] = result.manifest_name
    if result.mode == "shadow":
        violation["mode"] = result.mode
    if result.mode == "shadow" or result.then in ("ask", "stop"):
        violation["then"] = result.then
    if cause:
        violation["caused_by"] = {"seq": cause.seq, "step_name": public_name(cause.step_name)}
    return violation


def then_on_record(violation: JsonObject) -> Then:
    """What the policy of a stored violation did, or in shadow mode would have done."""
    return then_of(violation["severity"], violation.get("then"))


def policies_named(entry: JsonObject) -> list[str]:
    """Those that a step or its agent's registration violated, or that a person was asked about."""
    lists = [lookup(entry, ("meta", "kyvvu.registration", key)) for key in _REGISTRATION_LISTS]
    if not entry["seq"]:
        lists.append(lookup(entry, ("properties", "approval", "policies")))
    names = [str(name) for each in lists if isinstance(each, list) for name in each]
    return names + [each["name"] for each in entry.get("violated", ())]


def outcome_part(handle: StepHandle, full: bool) -> JsonObject:
    step, program = handle.step, handle.verdict.program
    output, late, size, _ = step.outcome or Outcome()
    if output is None:
        return {}
    keeps_output = full and not is_private(step, "output")
    is_whole = keeps_output and ("output",) not in step.withheld
    withheld: list[Path] = [] if is_whole else [("output",)]
    kept = output if keeps_output else output_summary(step.kind, output)
    part: JsonObject = {"output": kept, "size": size, "withheld": withheld}
    if late:
        part["properties"] = (
            late if keeps_output else without_payloads(late, step, withheld, program)
        )
    if handle.claims_after:
        part["limits"] = [_claim(each) for each in handle.claims_after]
    for slot in step.kept:
        if slot.startswith(NOT_REMEMBERED):
            name = slot.removeprefix(NOT_REMEMBERED)
            part.setdefault("not_remembered", {})[name] = step.kept[slot]
    return part


def stored_entry(
    event: Event, handle: StepHandle, plan: Plan, facts: int, full: bool
) -> JsonObject:
    """The entry, with what history tests answered on the values that it withholds."""
    entry: JsonObject
    if event is Event.OUTCOME:
        assert handle.entry
        entry = {"seq": handle.step.seq, "at": time.time()}
        withheld = tuple(handle.entry.get("withheld", ()))
    else:
        entry = decision_entry(handle, full)
        withheld = tuple(entry.get("withheld", ()))
        if answers := plan.answers(facts, withheld, None):
            entry["answers"] = answers
        was_judged = plan.named is not None and handle.verdict.program is plan.program
        if was_judged and (
            checks := plan.check_answers[handle.step.step_name, handle.verdict.facts]
        ):
            entry["checks"] = checks
    if event is not Event.ADMISSION:
        part = entry["outcome"] = outcome_part(handle, full)
        withheld += tuple(part.get("withheld", ()))
        kept = tuple(part.get("output", ())) if ("output",) in withheld else ()
        if answers := plan.answers(facts, withheld, kept):
            part["answers"] = answers
    return entry


def restored(entry: JsonObject, in_flight: Mapping[int, StepHandle]) -> tuple[Event, StepHandle]:
    """The event of an entry, and its step. An outcome is given to its step in `in_flight`."""
    part = entry.get("outcome")
    if "kind" in entry:
        handle = StepHandle(_restored_step(entry), entry=entry)
        event = Event.ADMISSION if part is None else Event.WHOLE if entry["seq"] else Event.NOTE
    else:
        event, handle = Event.OUTCOME, in_flight[entry["seq"]]
    if part is not None:
        withheld = tuple(map(tuple, part.get("withheld", ())))
        step = handle.step.ended(Outcome(part.get("output"), part.get("properties"), 0, withheld))
        handle.step = step._replace(answers=part["answers"]) if "answers" in part else step
    return event, handle


def _restored_step(entry: JsonObject) -> Step:
    get = entry.get
    if "withheld" in entry:
        entry["withheld"] = tuple(map(tuple, entry["withheld"]))
    return Step(
        *(entry["kind"], entry["verb"], entry["name"], entry["properties"], get("input")),
        at=entry["at"],
        input_size=get("size", 0),
        arguments=get("input") if get("is_tool") else None,
        meta=get("meta"),
        action_id=get("action_id"),
        user=get("user"),
        lacks_user="user" in entry,
        answers=get("answers"),
        withheld=get("withheld", ()),
        seq=entry["seq"],
        approved="approved_by" in entry,
    )
