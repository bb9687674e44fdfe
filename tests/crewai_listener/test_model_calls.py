"""Every call of a model is judged whole, and completed in its true place."""

import asyncio

import pytest
from crew_support import (
    ALLOWLIST,
    NO_PAYING,
    NO_SECRET_SENT,
    Model,
    agent,
    call,
    crew,
    crew_of,
    task,
)
from crewai import BaseLLM
from crewai.hooks import InterceptionPoint
from support import policy

from kyvvu_core import KyvvuBlockedError


def test_forbidden_text_at_the_end_of_a_long_prompt_is_not_sent(govern):
    model = Model("Done.")
    with pytest.raises(KyvvuBlockedError):
        govern(NO_SECRET_SENT).kickoff(crew(model, description="word " * 20_000 + "SECRET"))
    assert model.sent == []


def test_text_parts_of_a_message_are_judged(govern):
    govern(NO_SECRET_SENT)
    model = Model("Done.")
    with pytest.raises(KyvvuBlockedError):
        model.llm.call([{"role": "user", "content": [{"type": "text", "text": "SECRET"}]}])
    assert model.sent == []


def test_an_agent_that_ran_before_the_listener_is_checked(govern):
    model = Model("Done.")
    work = crew(model, description="About {topic}")
    work.kickoff({"topic": "tea"})
    govern(NO_SECRET_SENT)
    with pytest.raises(KyvvuBlockedError):
        work.kickoff({"topic": "SECRET"})
    assert len(model.sent) == 1


@pytest.mark.parametrize("direct", [False, True])
def test_the_prompt_is_judged_as_other_hooks_leave_it(direct, govern, other_hook):
    def swap(context):
        last = context.messages[-1]
        is_secret = "SECRET" in last["content"]
        last["content"] = "redacted" if is_secret else "SECRET"

    govern(NO_SECRET_SENT)
    other_hook(InterceptionPoint.PRE_MODEL_CALL, swap)
    model = Model("Done.")
    ask = model.llm.call if direct else lambda text: crew(model, description=text).kickoff()
    ask("SECRET")
    with pytest.raises(KyvvuBlockedError):
        ask("harmless")
    assert len(model.sent) == 1
    assert not model.was_sent("SECRET")


def test_a_token_budget_stops_the_next_call(govern, tools):
    budget = {"kind": "step.model", "property_path": "usage.total_tokens", "budget": 150}
    model = Model(call("read_page"))
    with pytest.raises(KyvvuBlockedError):
        govern(policy("usage_budget", **budget)).kickoff(crew(model, tools))
    assert len(model.sent) == 2


def test_a_failed_call_is_recorded_as_failed(govern):
    listener = govern()
    listener.kickoff(crew(Model(400, "Done.")))
    statuses = [each["output"]["status"] for each in listener.kinds("step.model")]
    assert statuses == ["failed", "success"]


def test_the_forced_answer_at_max_iter_is_judged(govern, tools):
    govern(policy("execution_max_steps", kind="step.model", max_steps=1))
    model = Model(call("read_page"), "Done.")
    with pytest.raises(KyvvuBlockedError):
        crew_of(task(agent(model, tools, max_iter=1))).kickoff()
    assert len(model.sent) == 1


def test_a_call_with_no_kickoff_is_a_task_of_its_own(govern):
    listener, model = govern(NO_SECRET_SENT), Model("Hello.")
    assert model.llm.call("Hi") == asyncio.run(model.llm.acall("Hi")) == "Hello."
    assert [each["kind"] for each in listener.records] == [
        "task.start",
        "step.model",
        "task.end",
    ] * 2


def test_a_policy_named_rate_limit_is_not_retried(govern, mocker):
    pytest.importorskip("crewai.llms.retry", reason="this CrewAI does not retry")
    govern({**NO_SECRET_SENT, "name": "rate limit"})
    delays = mocker.patch("crewai.llms.retry.get_retry_delay_seconds", return_value=0)
    with pytest.raises(KyvvuBlockedError):
        Model("Hello.").llm.call("SECRET")
    delays.assert_not_called()


def test_a_model_class_of_the_users_is_judged_when_called_directly(govern):
    listener, sent = govern(NO_SECRET_SENT), []

    class Own(BaseLLM):
        def call(self, messages, *args, **kwargs):
            sent.append(messages)
            self._track_token_usage_internal({"prompt_tokens": 3, "completion_tokens": 4})
            return "Hello."

    class Derived(Own):
        def call(self, messages, *args, **kwargs):
            return super().call(messages)

    Derived(model="own").call("Hi")
    with pytest.raises(KyvvuBlockedError):
        Derived(model="own").call("SECRET")
    assert sent == ["Hi"]
    done, _ = listener.named("own")
    assert done["properties"]["usage"]["total_tokens"] == 7


def test_available_functions_are_governed(govern):
    listener, ran = govern(NO_PAYING), []
    functions = {name: lambda amount: ran.append(amount) or "ok" for name in ("pay", "quote")}
    model = Model(call("quote", amount=1), call("pay", amount=2))
    assert model.llm.call("Go", available_functions=functions) == "ok"
    with pytest.raises(KyvvuBlockedError):
        model.llm.call("Go", available_functions=functions)
    assert ran == [1]
    assert listener.names()[1:3] == ["gpt-4o-mini", "quote"]
    assert listener.records[1]["properties"]["usage"]["total_tokens"] == 100


def test_an_agents_plan_is_a_reply_and_no_tool_call(govern):
    listener = govern(ALLOWLIST, settings={"declared_tools": ["pay"]})
    model = Model(call("create_reasoning_plan", plan="Think.", steps=[], ready=True), "Done.")
    assert listener.kickoff(crew_of(task(agent(model, reasoning=True)))).raw == "Done."
    assert listener.kinds("step.resource") == []


def test_another_prompt_sent_from_inside_a_call_is_judged_too(govern):
    govern(NO_SECRET_SENT)
    sent = []

    class Reflecting(BaseLLM):
        def call(self, messages, *args, **kwargs):
            sent.append(messages)
            return self.call("SECRET") if messages == "Hi" else "Hello."

    with pytest.raises(KyvvuBlockedError):
        Reflecting(model="own").call("Hi")
    assert sent == ["Hi"]
