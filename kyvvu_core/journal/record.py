"""The log record: one finished or blocked step, as sinks and plugins get it."""

from __future__ import annotations

from datetime import datetime, timezone
from itertools import zip_longest

from kyvvu_core.behavior import AAG_VERSION
from kyvvu_core.journal.events import stored_copy
from kyvvu_core.step import Step
from kyvvu_core.values import JsonObject


def log_record(agent_id: str, task_id: str, step: Step, full: bool) -> JsonObject:
    stored = stored_copy(step, full)
    stamp = datetime.fromtimestamp(step.at, timezone.utc).isoformat(timespec="microseconds")
    meta = {**(step.meta or {}), "kyvvu.eval": _evaluation(step)}
    if stored.withheld:
        meta["kyvvu.withheld"] = [".".join(path) for path in stored.withheld]
    if step.input_size or step.output_size:
        meta["kyvvu.size"] = {"input": step.input_size, "output": step.output_size}
    if step.approved and step.approval:
        meta["kyvvu.approved_by"] = step.approval.by
    output = stored.output
    if output is not None and output is not step.output:
        output = {key: value for key, value in output.items() if value is not None}
    record = {
        "agent_id": agent_id,
        "task_id": task_id,
        "action_id": step.action_id_in(task_id),
        "seq": step.seq or None,
        "kind": step.kind,
        "verb": step.verb,
        "step_name": step.step_name,
        "aag_version": AAG_VERSION if step.kind == "task.start" else None,
        "properties": stored.properties,
        "meta": meta,
        "input": stored.input,
        "output": output,
        "timestamp": stamp[:-6] + "Z",
    }
    return {key: value for key, value in record.items() if value is not None}


def _evaluation(step: Step) -> JsonObject:
    verdict = step.verdict
    evaluation: JsonObject = {
        "action": verdict.action.value,
        "risk_score": verdict.risk_score,
        "policies": [
            {
                "name": result.name,
                "rule_type": result.rule_type,
                "severity": result.severity,
                "violated": True,
                "violation_details": result.violation_details,
                **({"caused_by": cause._asdict()} if cause else {}),
            }
            for result, cause in zip_longest(verdict.violated, step.causes)
        ],
    }
    if verdict.program:
        evaluation["policy_set"] = verdict.program.digest
    return evaluation
