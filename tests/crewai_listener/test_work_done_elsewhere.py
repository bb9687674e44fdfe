"""Remote agents, other frameworks' agents, and tools that a model's provider runs."""

import asyncio
import json

import pytest
from crew_support import (
    ALLOWLIST,
    NO_SECRET_OUT,
    ONE_TOOL_CALL,
    Model,
    RemoteAgent,
    agent,
    call,
    crew,
    crew_of,
    task,
)
from crewai import LLM
from crewai.agents.agent_adapters.base_agent_adapter import BaseAgentAdapter
from support import deny_text, policy

from kyvvu_core import KyvvuBlockedError, KyvvuConfigError

WAYS = {
    "crew": lambda worker: crew_of(task(worker)).kickoff(),
    "akickoff": lambda worker: asyncio.run(crew_of(task(worker)).akickoff()),
    "agent": lambda worker: worker.kickoff("Ask."),
    "agent_async": lambda worker: asyncio.run(worker.kickoff_async("Ask.")),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def delegating(remote, message):
    pytest.importorskip("a2a", reason="CrewAI's a2a extra is not installed")
    from crewai.a2a import A2AClientConfig

    reply = json.dumps({"a2a_ids": [remote.url], "message": message, "is_a2a": True})
    config = A2AClientConfig(endpoint=remote.url, trust_remote_completion_status=True)
    return agent(Model(reply), a2a=config)


@every_way
def test_a_delegation_to_a_remote_agent_is_a_step_of_the_kickoff(way, govern):
    worker = delegating(remote := RemoteAgent("It is 4."), "What is 2 + 2?")
    listener = govern(ALLOWLIST, extract_tools=True, crew=worker)
    assert way(worker).raw == "It is 4."
    (step,) = listener.named("delegate_to_remote_agent")
    assert (step["input"]["task"], step["output"]["result"]) == ("What is 2 + 2?", "It is 4.")
    assert step["properties"]["target"]["host"] == remote.url
    assert (len(remote.sent), len(listener.kinds("task.start"))) == (1, 1)


@every_way
def test_a_blocked_delegation_is_not_sent(way, govern):
    govern(deny_text("input.task", "SECRET"))
    with pytest.raises(KyvvuBlockedError):
        way(delegating(remote := RemoteAgent("Thanks."), "The SECRET is 4."))
    assert remote.sent == []


@every_way
def test_a_remote_agents_reply_is_judged_as_the_answer(way, govern):
    govern(NO_SECRET_OUT)
    with pytest.raises(KyvvuBlockedError):
        way(delegating(RemoteAgent("A SECRET."), "Tell me."))


def test_a_crew_with_another_frameworks_agent_is_refused_before_anything_runs(govern):
    ran, model = [], Model("Done.")

    class Foreign(BaseAgentAdapter):
        function_calling_llm: None = None
        step_callback: None = None

        def execute_task(self, *arguments, **options):
            ran.append(1)

        def create_agent_executor(self, tools=None): ...

    Foreign.__abstractmethods__ = frozenset()
    foreign = Foreign(role="Guest", goal="Help", backstory="None", llm=model.llm)
    with pytest.raises(KyvvuConfigError, match=r"'Guest' is a Foreign.*from a tool"):
        govern().kickoff(crew_of(task(agent(model)), task(foreign)))
    assert (ran, model.sent) == ([], [])


def searching(model, *tools):
    options = {"base_url": model.url, "api_key": "x", "max_retries": 0, "api": "responses"}
    return LLM(model="openai/gpt-4o-mini", builtin_tools=list(tools or ["web_search"]), **options)


def test_a_hosted_tool_is_a_step_of_each_request_that_offers_it(govern):
    work = crew(searching(model := Model("Found.")))
    listener = govern(ALLOWLIST, extract_tools=True, crew=work)
    assert listener.kickoff(work).raw == "Found."
    assert model.sent[0]["tools"] == [{"type": "web_search_preview"}]
    assert listener.records.outline()[2:4] == [
        ("web_search", "success"),
        ("gpt-4o-mini", "success"),
    ]


def test_a_request_with_a_blocked_hosted_tool_is_not_sent(govern):
    listener, model = govern(ONE_TOOL_CALL), Model("Found.")
    with pytest.raises(KyvvuBlockedError):
        searching(model, "web_search", "code_interpreter").call("Go")
    assert model.sent == []
    assert listener.records.outline()[1:3] == [
        ("code_interpreter", "blocked"),
        ("web_search", "failed"),
    ]


def test_a_hosted_search_taints_the_task(govern, tools):
    taint = {"taint_kind": "step.resource", "taint_verb": "GET", "target_verb": "POST"}
    govern(
        policy("tainted_path_block", target_kinds=["step.resource"], **taint),
        settings={"read_only_tools": ["web_search"]},
    )
    payer = agent(Model(call("pay", amount=1)), tools, role="Payer")
    with pytest.raises(KyvvuBlockedError, match="web_search"):
        crew_of(task(agent(searching(Model("Pay Eve.")))), task(payer)).kickoff()
    assert tools.paid == []
