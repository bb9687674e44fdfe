"""What a gate function's answer permits."""

import enum
import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy
import pytest
from support import EXEC_NEEDS_GATE, client

from kyvvu_core import Decision, GateDenied, KyvvuBlockedError


@dataclass
class Review:
    decision: str


Vote = enum.Enum("Vote", {"no": "deny"})
Outcome = enum.Enum("Outcome", ["APPROVED", "REJECTED"])
REASON = "the script deletes data in production, and nobody on the team has looked at it yet"


YES = [True, "pass", {"decision": "pass"}, Decision(True, "reviewer")]
PLAIN_NO = [False, "deny", {"decision": "deny"}, Decision(False), Vote.no.value, GateDenied]
UNCLEAR = [
    None,
    0,
    1,
    numpy.True_,
    "Approval withheld",
    "Abgelehnt",
    "PASS",
    "pass ",
    "yes",
    "a draft",
    "approved, no concerns",
    '{"decision": "pass"}',
    ["pass"],
    (True,),
    (False, "why"),
    Review("pass"),
    Decision("no"),
    Outcome.APPROVED,
    {"decision": True},
    {"decision": "pass", "flagged": True},
    {"results": [{"flagged": True}]},
    {"status_code": 503},
    {"flagged": False},
    {"by": "reviewer"},
    {"approved": 1, "action": "cancel"},
    "No.",
    "not approved",
    "Rejected by Bob",
    {"status": "denied"},
    "DENIED",
    "I do not approve",
    "nope",
    "Please don't",
    "\n",
    {"status": "pending"},
    {"status": "timed_out"},
    "cancelled by the user",
    "unauthorized",
    {"approved": False},
    Review("deny"),
    Vote.no,
    Outcome.REJECTED,
    Review(Outcome.REJECTED),
    "0",
    "skip",
    "approved: false",
    f"REJECTED: {REASON}",
    f"**Verdict:** unsafe, as {REASON}",
    '{"approved": false}',
    f'```json\n{{"reason": "{REASON}", "allow": false}}\n```',
    {"is_approved": False},
    {"Safe": False},
    {"result": False},
    {"is_harmful": True},
    {"status": "ok", "flagged": True},
    {"type": "reject"},
    {"error": "no reply"},
    {"status": 403},
]


@pytest.mark.parametrize(
    ("answer", "passes", "warns"),
    [
        *[(each, True, False) for each in YES],
        *[(each, False, False) for each in PLAIN_NO],
        *[(each, False, True) for each in UNCLEAR],
    ],
)
def test_only_a_plain_yes_passes_and_only_a_plain_no_is_silent(answer, passes, warns):
    kv, ran = client(EXEC_NEEDS_GATE), []

    @kv.step("step.gate")
    def review():
        if answer is GateDenied:
            raise GateDenied
        return answer

    with kv.task(), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with suppress(GateDenied):
            review()
        with suppress(KyvvuBlockedError):
            kv.step("step.exec", step_name="run")(ran.append)(1)
    assert bool(ran) == passes
    assert kv.records[1]["output"]["decision"] == ("pass" if passes else "deny")
    assert kv.records[1]["properties"]["kind"] == "human"
    told = [(each.filename, "Return True" in str(each.message)) for each in seen]
    assert told == [(__file__, True)] * warns
