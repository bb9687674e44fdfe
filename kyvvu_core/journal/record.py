"""The log record: one step with its outcome, as sinks, plugins and `kyvvu log` give it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from functools import lru_cache

from kyvvu_core.journal.store import CLOSING_KINDS
from kyvvu_core.vocabulary.behavior import AAG_VERSION, TASK_BOUNDARY_KINDS
from kyvvu_core.vocabulary.step import unfinished_output
from kyvvu_core.vocabulary.values import JsonObject, deep_merge

_HELD_BACK_FOR_ORDER = 10_000


def log_record(agent_id: str, task_id: str, decision: JsonObject) -> JsonObject:
    """`decision` is the step's entry, with its `outcome` if it has one."""
    get, seq, kind = decision.get, decision["seq"], decision["kind"]
    outcome = get("outcome", {})
    meta: JsonObject = {
        "kyvvu.eval": {
            "action": get("action", "allow"),
            "risk_score": get("risk_score", 0.0),
            "policies": get("violated", []),
            "policy_set": decision["policy_set"],
        }
    }
    if "would" in decision:
        meta["kyvvu.eval"]["would"] = decision["would"]
    if "mode" in decision:
        meta["kyvvu.mode"] = decision["mode"]
    record: JsonObject = {
        "agent_id": agent_id,
        "task_id": task_id,
        "action_id": get("action_id") or f"{task_id}:{seq}",
        "seq": seq,
        "timestamp": timestamp(decision["at"]),
        "kind": kind,
        "verb": decision["verb"],
        "step_name": decision["name"],
        "properties": decision["properties"],
    }
    if not decision["verb"]:
        del record["verb"]
    if not seq:
        del record["seq"], record["action_id"]
    elif kind in TASK_BOUNDARY_KINDS:
        del record["action_id"]
    if kind == "task.start":
        record["aag_version"] = AAG_VERSION
    if "input" in decision:
        record["input"] = decision["input"]
    if "properties" in outcome:
        record["properties"] = deep_merge(decision["properties"], outcome["properties"])
    withheld = [*get("withheld", ()), *outcome.get("withheld", ())]
    if (output := outcome.get("output")) is not None:
        if outcome.get("withheld") and None in output.values():
            output = {key: value for key, value in output.items() if value is not None}
        record["output"] = output
    record["meta"] = meta = {**decision["meta"], **meta} if "meta" in decision else meta
    if "size" in decision or outcome:
        meta["kyvvu.size"] = {"input": get("size", 0), "output": outcome.get("size", 0)}
    if withheld:
        meta["kyvvu.withheld"] = list(dict.fromkeys(map(".".join, withheld)))
    if "not_remembered" in outcome:
        meta["kyvvu.not_remembered"] = outcome["not_remembered"]
    if "limits" in decision:
        meta["kyvvu.limits"] = [
            {key: each[key] for key in ("policy", "used", "failure") if key in each}
            for each in decision["limits"]
        ]
    if "user" in decision:
        meta["kyvvu.user"] = decision["user"]
    if "approved_by" in decision:
        meta["kyvvu.approved_by"] = decision["approved_by"]
    return record


def timestamp(at: float) -> str:
    second, micro = divmod(round(at * 1e6), 1_000_000)
    return f"{_second(second)}.{micro:06}Z"


@lru_cache(maxsize=16)
def _second(second: int) -> str:
    return datetime.fromtimestamp(second, timezone.utc).isoformat()[:19]


def log_records(agent_id: str, task_id: str, entries: Iterable[JsonObject]) -> Iterator[JsonObject]:
    """One record for each step of a task, in the order in which they began.

    A step that is still running has no `output`. One that ran for very long comes out when it
    finished, so that memory stays bounded.
    """
    waiting: deque[JsonObject] = deque()
    in_flight: dict[int, JsonObject] = {}
    passed_over: dict[int, JsonObject] = {}
    for entry in entries:
        if "kind" not in entry:
            in_flight.pop(entry["seq"])["outcome"] = entry["outcome"]
            if entry["seq"] in passed_over:
                waiting.append(passed_over.pop(entry["seq"]))
        else:
            if "outcome" not in entry:
                in_flight[entry["seq"]] = entry
            elif entry["seq"] and entry["kind"] in CLOSING_KINDS:
                for left in in_flight.values():
                    left["outcome"] = {"output": unfinished_output(left["kind"], "abandoned")}
                waiting.extend(passed_over.values())
                passed_over.clear()
            waiting.append(entry)
        while waiting and ("outcome" in waiting[0] or len(waiting) > _HELD_BACK_FOR_ORDER):
            if "outcome" in (first := waiting.popleft()):
                yield log_record(agent_id, task_id, first)
            else:
                passed_over[first["seq"]] = first
    for entry in (*passed_over.values(), *waiting):
        yield log_record(agent_id, task_id, entry)
