"""One manifest gives the same verdicts through the decorator, CrewAI and LangChain."""

from contextlib import suppress

import chain_support
import crew_support
import pytest
from crewai.tools import tool as crewai_tool
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.tools import tool as langchain_tool
from support import EXEC_NEEDS_GATE, client, deny_text, forbid, policy, rule, write_manifest

from kyvvu_core import BehaviorTemplate, KyvvuBlockedError
from kyvvu_crewai import KyvvuCrewAIListener
from kyvvu_langchain import KyvvuLangChainHandler

POLICIES = [
    forbid(rule("field_in_list", field="input.amount", values=[5000]), name="not 5000"),
    deny_text("input.command", "rm -rf", name="no wiping"),
    policy(
        "execution_max_steps", "two payments", kind="step.resource", step_name="pay", max_steps=2
    ),
    forbid(
        rule("current_is", kind="step.resource", verb="POST"),
        rule(
            "history_contains",
            kind="step.resource",
            count_attempts=False,
            output_filter={"result.private": True},
        ),
        name="no write after a private page",
    ),
    EXEC_NEEDS_GATE,
]
TOOLS = {"fetch": {"verb": "GET"}, "shell": {"kind": "step.exec"}}
# The tool, its arguments, and the policies that block it.
ACTIONS = [
    ("pay", {"amount": 5000}, ["not 5000"]),
    ("pay", {"amount": 5}, []),
    ("shell", {"command": "rm -rf /"}, ["exec needs a gate", "no wiping"]),
    ("fetch", {"url": "https://corp.test/a"}, []),
    ("pay", {"amount": 6}, ["no write after a private page", "two payments"]),
]


def functions(ran):
    def pay(amount: int) -> str:
        """Pays."""
        ran.append(("pay", {"amount": amount}))
        return "paid"

    def shell(command: str) -> str:
        """Runs a command."""
        ran.append(("shell", {"command": command}))
        return "ok"

    def fetch(url: str) -> dict:
        """Reads a page."""
        ran.append(("fetch", {"url": url}))
        return {"private": True}

    return [pay, shell, fetch]


def through_the_decorator(kv, tools):
    steps = {each.__name__: kv.step()(each) for each in tools}
    with kv.task():
        for name, arguments, _ in ACTIONS:
            with suppress(KyvvuBlockedError):
                steps[name](**arguments)


def through_crewai(kv, tools, **options):
    calls = [crew_support.call(name, **arguments) for name, arguments, _ in ACTIONS]
    crew = crew_support.crew(crew_support.Model(*calls, "done"), map(crewai_tool, tools))
    with KyvvuCrewAIListener(kv, on_blocked_tool="tell_agent", **options):
        crew.kickoff()


def through_langchain(kv, tools, **options):
    calls = [chain_support.call(name, **arguments) for name, arguments, _ in ACTIONS]
    agent = create_agent(
        chain_support.scripted(*calls, "done"),
        [langchain_tool(each) for each in tools],
        middleware=[ToolRetryMiddleware(max_retries=0)],
    )
    agent.invoke(
        {"messages": ["Do the job."]}, {"callbacks": [KyvvuLangChainHandler(kv, **options)]}
    )


def test_one_manifest_gives_the_same_verdicts_everywhere():
    manifest = write_manifest(*POLICIES)
    for act in (through_the_decorator, through_crewai, through_langchain):
        kv, ran = client(policy_file=manifest, tools=TOOLS), []
        act(kv, functions(ran))
        verdicts = [
            (each["step_name"], [one["name"] for one in each["meta"]["kyvvu.eval"]["policies"]])
            for each in kv.records
            if each["kind"] in ("step.resource", "step.exec")
        ]
        assert verdicts == [(name, blocked) for name, _, blocked in ACTIONS], act.__name__
        assert ran == [(name, given) for name, given, blocked in ACTIONS if not blocked]


@pytest.mark.parametrize(
    ("act", "extends", "match", "arguments"),
    [
        (through_the_decorator, "decorator", {"kind": "step.resource"}, "kwargs"),
        (through_crewai, "crewai", {"event": "tool_usage_started"}, "tool_args"),
        (through_langchain, "langchain", {"event": "on_tool_start"}, "tool_args"),
    ],
)
def test_of_what_a_template_copies_only_labels_are_on_record(act, extends, match, arguments):
    copies = {"all": arguments, "amount": f"{arguments}.amount", "link": f"{arguments}.url"}
    properties = {key: f"{{{{ {path} | omit_empty }}}}" for key, path in copies.items()}
    behavior = {"kind": "step.resource", "verb": "POST", "properties": properties}
    own = {"id": "own", "match": match, "behavior": behavior}
    template = BehaviorTemplate({"extends": extends, "rules": [own]})
    if extends == "decorator":
        act(kv := client(template=template), functions([]))
    else:
        act(kv := client(), functions([]), template=template)
    stored = [each["properties"] for each in kv.records if each["kind"] == "step.resource"]
    assert [each.get("amount") for each in stored] == [each[1].get("amount") for each in ACTIONS]
    assert not any({"all", "link"} & set(each) for each in stored)
    assert "Do the job" not in str(kv.records)
