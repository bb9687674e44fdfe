"""The conformance suite for integrations: the checks that Kyvvu's own pass.

Subclass `IntegrationSuite` as a pytest class, with a way to run a `Script` in your framework.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kyvvu_core.client.kyvvu import Kyvvu
from kyvvu_core.engine import KyvvuBlockedError
from kyvvu_core.testing.offline import OfflineKyvvu
from kyvvu_core.vocabulary.values import JsonObject, lookup

ToolCall = tuple[str, JsonObject]


@dataclass(frozen=True)
class Script:
    """What the user asks, and what the model replies.

    The model first asks for each list of `calls` in turn, all the calls of one list in one reply.
    Then it gives `answer`. With each reply, its provider reports `usage`.
    """

    tools: Sequence[Callable[..., Any]] = ()
    calls: Sequence[Sequence[ToolCall]] = ()
    request: str = "Please help me."
    answer: str = "All done."
    usage = {"input_tokens": 11, "output_tokens": 7, "total_tokens": 18}


class Shop:
    """The tools of the checks. `ran` lists each body that was entered."""

    def __init__(self) -> None:
        self.ran: list[ToolCall] = []

        def look_up(customer: str) -> str:
            """Read a customer's record."""
            self.ran.append(("look_up", {"customer": customer}))
            return '{"plan": "gold"}'

        def refund(amount: int, currency: str = "EUR") -> str:
            """Pay money back."""
            self.ran.append(("refund", {"amount": amount, "currency": currency}))
            time.sleep(0.02)  # Long enough for parallel calls to overlap.
            return "paid"

        self.tools: list[Callable[..., Any]] = [look_up, refund]

    def count(self, name: str) -> int:
        return sum(ran == name for ran, _ in self.ran)


_LOOK_UP: ToolCall = ("look_up", {"customer": "c-1"})
_REFUND: ToolCall = ("refund", {"amount": 40})


def _client(*rules: JsonObject) -> OfflineKyvvu:
    about = {"severity": "critical", "enforcement_point": "step_execution"}
    policies = [{"name": f"policy {at}", **about, **rule} for at, rule in enumerate(rules)]
    tools = {"look_up": {"verb": "GET"}, "refund": {"verb": "PATCH"}}
    return OfflineKyvvu(policies=policies, tools=tools, log_payloads="full")


def _rule(rule_type: str, **params: Any) -> JsonObject:
    return {"rule_type": rule_type, "params": params}


def _at_most_refunds(count: int) -> JsonObject:
    return _rule("execution_max_steps", kind="step.resource", verb="PATCH", max_steps=count)


_NO_REFUND_AFTER_LOOK_UP = _rule(
    "tainted_path_block",
    taint_kind="step.resource",
    taint_verb="GET",
    target_kinds=["step.resource"],
    target_verb="PATCH",
)
_NO_SECRET_IN_ANSWER = _rule(
    "not",
    condition=_rule(
        "all_of",
        conditions=[
            _rule("current_is", kind="step.message", verb="POST"),
            _rule("field_matches_regex", field="input.text", pattern=r"\bs3cret"),
        ],
    ),
)


def _records(kv: OfflineKyvvu, kind: str, verb: str | None = None) -> list[JsonObject]:
    records = (step.record for step in kv.path.steps)
    return [each for each in records if (each["kind"], each.get("verb")) == (kind, verb)]


def _expect(found: object, wanted: object, what: str) -> None:
    assert found == wanted, f"{what}: expected {wanted!r}, and found {found!r}"


class IntegrationSuite(ABC):
    @abstractmethod
    def run_agent(self, kv: Kyvvu, script: Script) -> str:
        """Run an agent with a scripted model under `kv`, as a new conversation. Give its answer.

        A block may raise or be told to the model. This is also called from inside a tool, for a
        sub-agent, and from two threads at once.
        """

    def stream_agent(self, kv: Kyvvu, script: Script) -> Iterator[str]:
        """The same, giving the answer as its reader gets it. Override this if you can stream."""
        yield self.run_agent(kv, script)

    def _run(self, kv: OfflineKyvvu, script: Script) -> str | None:
        with suppress(KyvvuBlockedError):
            return self.run_agent(kv, script)
        return None

    def test_a_blocked_body_never_runs(self) -> None:
        kv, shop = _client(_NO_REFUND_AFTER_LOOK_UP), Shop()
        self._run(kv, Script(shop.tools, [[_LOOK_UP], [_REFUND]]))
        _expect(shop.ran, [_LOOK_UP], "the bodies that ran")
        kv.path.assert_blocked("refund")

    def test_arguments_are_judged_as_the_tool_gets_them(self) -> None:
        kv, shop = _client(_at_most_refunds(1)), Shop()
        self.run_agent(kv, Script(shop.tools, [[("refund", {"amount": "40"})]]))
        [(_, received)], [record] = shop.ran, _records(kv, "step.resource", "PATCH")
        _expect({name: record["input"].get(name) for name in received}, received, "the arguments")

    def test_a_failing_tool_is_recorded_as_failed(self) -> None:
        def refund(amount: int) -> str:
            """Pay money back."""
            raise RuntimeError("The bank is closed")

        kv = _client(_NO_SECRET_IN_ANSWER)
        with suppress(Exception):
            self.run_agent(kv, Script([refund], [[_REFUND]]))
        statuses = {each["output"]["status"] for each in _records(kv, "step.resource", "PATCH")}
        _expect(statuses, {"failed"}, "the tool's status")
        _expect(kv.active_task_ids, [], "the open tasks")

    def test_parallel_calls_share_a_limit(self) -> None:
        kv, shop = _client(_at_most_refunds(2)), Shop()
        self._run(kv, Script(shop.tools, [[("refund", {"amount": each}) for each in range(5)]]))
        assert 1 <= shop.count("refund") <= 2, f"the limit was 2, and these ran: {shop.ran}"
        kv.path.assert_blocked("refund")

    def test_a_sub_agent_shares_the_history(self) -> None:
        kv, shop = _client(_NO_REFUND_AFTER_LOOK_UP), Shop()

        def delegate(job: str) -> str:
            """Hand a job to another agent."""
            return self.run_agent(kv, Script(shop.tools, [[_REFUND]], request=job))

        calls = [[_LOOK_UP], [("delegate", {"job": "Refund c-1."})]]
        self._run(kv, Script([*shop.tools, delegate], calls))
        _expect(shop.ran, [_LOOK_UP], "the bodies that ran")
        kv.path.assert_blocked("refund")
        heard = [lookup(each, ("input", "text")) for each in _records(kv, "step.message", "GET")]
        assert "Refund c-1." not in heard, "a model's words to a sub-agent counted as the user's"

    def test_concurrent_conversations_do_not_share_a_history(self) -> None:
        kv, shop, both = _client(_NO_REFUND_AFTER_LOOK_UP), Shop(), threading.Barrier(2, timeout=60)

        def meet() -> str:
            """Wait for the other conversation."""
            return str(both.wait())

        tools, wait = [*shop.tools, meet], [("meet", dict[str, Any]())]
        scripts = [Script(tools, [[_LOOK_UP], wait, [_REFUND]]), Script(tools, [wait, [_REFUND]])]
        with ThreadPoolExecutor(2) as pool:
            _, answer = pool.map(lambda script: self._run(kv, script), scripts)
        _expect((shop.count("refund"), answer), (1, "All done."), "the untainted refund and answer")
        _expect(len({step.record["task_id"] for step in kv.path.steps}), 2, "the number of tasks")

    def test_a_blocked_answer_is_withheld(self) -> None:
        kv = _client(_NO_SECRET_IN_ANSWER)
        answer = self._run(kv, Script(answer="The word is s3cret, so keep it."))
        assert "s3cret" not in (answer or ""), "the caller got a blocked answer"
        statuses = [each["output"]["status"] for each in _records(kv, "step.message", "POST")]
        _expect(statuses, ["blocked"], "the answer's status")

    def test_a_blocked_answer_is_withheld_from_a_stream(self) -> None:
        kv, pieces = _client(_NO_SECRET_IN_ANSWER), list[str]()
        _expect("".join(self.stream_agent(kv, Script())), "All done.", "an allowed stream")
        with suppress(KyvvuBlockedError):
            for piece in self.stream_agent(kv, Script(answer="The word is s3cret, so keep it.")):
                pieces += [piece]
        assert "s3cret" not in "".join(pieces), f"the reader got a blocked answer: {pieces}"
        *_, last = _records(kv, "step.message", "POST")
        _expect(last["output"]["status"], "blocked", "the answer's status")

    def test_nothing_is_left_in_flight(self) -> None:
        kv, shop = _client(_at_most_refunds(1)), Shop()
        for calls in ([[_LOOK_UP, _REFUND]], [[_REFUND], [("refund", {"amount": 41})]]):
            self._run(kv, Script(shop.tools, calls))
        _expect(kv.active_task_ids, [], "the open tasks")
        statuses = {lookup(step.record, ("output", "status")) for step in kv.path.steps}
        assert "abandoned" not in statuses, f"a step had no outcome:\n{kv.path}"

    def test_policies_find_everything_at_the_common_paths(self) -> None:
        kv, shop = _client(_NO_SECRET_IN_ANSWER), Shop()
        script = Script(shop.tools, [[_LOOK_UP]])
        _expect(self.run_agent(kv, script), script.answer, "the answer")
        [incoming], [answer] = (_records(kv, "step.message", verb) for verb in ("GET", "POST"))
        [tool], models = _records(kv, "step.resource", "GET"), _records(kv, "step.model")
        _expect(incoming["input"].get("text"), script.request, "the incoming input.text")
        _expect(answer["input"].get("text"), script.answer, "the answer's input.text")
        _expect(tool["input"].get("customer"), "c-1", "the tool's input.customer")
        _expect(tool["output"].get("result"), {"plan": "gold"}, "the tool's output.result")
        usage = [each["properties"].get("usage") for each in models]
        _expect(usage, [script.usage] * 2, "each model call's properties.usage")
        sent = models[-1]["input"].get("text", "")
        missing = [text for text in (script.request, "c-1", "gold") if text not in sent]
        _expect(missing, [], "what the last model call's input.text lacks")
