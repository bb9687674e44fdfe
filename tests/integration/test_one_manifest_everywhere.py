"""The shop manifest gives the same verdicts in every framework, and through MCP."""

import re
from contextlib import suppress

import chain_support
import crew_support
import mcp_support
import pytest
import sdk_support
from crewai.tools import tool as crewai_tool
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.tools import tool as langchain_tool
from support import ROOT, client, write_yaml

from kyvvu_core import Decision, KyvvuBlockedError
from kyvvu_core.testing import Script
from kyvvu_crewai import KyvvuCrewAIListener
from kyvvu_langchain import KyvvuLangChainHandler

MANAGER = "Refunds over 200 need a manager"
LOOKED_UP = "Refund only an order that was looked up, and at most its total"
TWICE, THREE = "Never refund an order twice", "Three refunds a customer a day"
DAILY, ADMINS = "At most 5,000 dollars a day", "Only administrators delete accounts"
REPEATS = "Stop an agent that repeats itself"
ANN, BOB = {"id": "ann", "role": "customer"}, {"id": "bob", "role": "customer"}
ADA = {"id": "ada", "role": "admin"}


def look_up(order, *blocked_by):
    return "get_order", {"order_id": order}, list(blocked_by)


def refund(order, amount, *blocked_by):
    return "refund", {"order_id": order, "amount": amount}, list(blocked_by)


# Each is a task: its user, and its calls with the policies that block them. Every order's total
# is 4,000, and the manager says yes to all but 666.
TASKS = [
    (ANN, [refund("o-1", 10, LOOKED_UP), look_up("o-1"), refund("o-1", 666, MANAGER)]),
    (ANN, [look_up("o-1"), refund("o-1", 3000), refund("o-1", 5, TWICE)]),
    (ANN, [look_up("o-2"), refund("o-2", 10), look_up("o-3"), refund("o-3", 10)]),
    (ANN, [look_up("o-4"), refund("o-4", 10, THREE), ("delete_account", {}, [ADMINS])]),
    (BOB, [look_up("o-4"), refund("o-4", 1900), look_up("o-5"), refund("o-5", 100, DAILY)]),
    (ADA, [("delete_account", {}, [])]),
    (BOB, [look_up("o-6"), look_up("o-6"), look_up("o-6"), look_up("o-6", REPEATS)]),
]


def first_manifest(page):
    return re.search("```yaml\n(.*?)```", page.read_text(), re.S)[1]


def specified_manifest():
    """The one at the top of the specification, word for word."""
    if not (page := ROOT.parent / "shared" / "spec" / "policies.md").exists():
        pytest.skip(f"{page} is not here")
    return write_yaml("shop.yaml", first_manifest(page))


def shop_manifest():
    """The one that the manual's guides use."""
    return write_yaml("shop.yaml", (ROOT / "docs" / "examples" / "shop.yaml").read_text())


def shop(ran):
    def get_order(order_id: str) -> dict:
        """Looks an order up."""
        ran.append("get_order")
        return {"order_id": order_id, "total": 4000}

    def refund(order_id: str, amount: int) -> str:
        """Refunds an order."""
        ran.append("refund")
        return "paid"

    def delete_account() -> str:
        """Deletes the account."""
        ran.append("delete_account")
        return "deleted"

    return [get_order, refund, delete_account]


def decorator(kv, tools, calls):
    steps = {each.__name__: kv.step()(each) for each in tools}
    with kv.task():
        for name, arguments in calls:
            with suppress(KyvvuBlockedError):
                steps[name](**arguments)


def crewai(kv, tools, calls):
    model = crew_support.Model(*(crew_support.call(name, **each) for name, each in calls), "done")
    tools = list(map(crewai_tool, tools))
    with KyvvuCrewAIListener(kv, on_blocked_tool="tell_agent"):
        crew_support.crew(model, tools).kickoff()


def langchain(kv, tools, calls):
    agent = create_agent(
        chain_support.scripted(*(chain_support.call(name, **each) for name, each in calls), "done"),
        list(map(langchain_tool, tools)),
        middleware=[ToolRetryMiddleware(max_retries=0)],
    )
    agent.invoke({"messages": ["Help."]}, {"callbacks": [KyvvuLangChainHandler(kv)]})


def mcp(kv, tools, calls):
    mcp_support.run_agent(kv, Script(tools, [[each] for each in calls]))


def openai_agents(kv, tools, calls, sdk=sdk_support.OpenAI):
    model = sdk_support.Model(*(sdk_support.call(name, **each) for name, each in calls), "done")
    sdk(kv, model, tools, on_blocked_tool="tell_agent").run()


def pydantic_ai(kv, tools, calls):
    openai_agents(kv, tools, calls, sdk_support.PydanticAI)


everywhere = pytest.mark.parametrize(
    "act", [decorator, crewai, langchain, mcp, openai_agents, pydantic_ai]
)


@everywhere
@pytest.mark.parametrize("manifest", [shop_manifest, specified_manifest])
def test_the_same_verdicts(act, manifest):
    def manager(request):
        return Decision(request.arguments["amount"] != 666, "dana", groups="managers")

    kv = client(policy_file=manifest(), approver=manager)
    for user, calls in TASKS:
        kv.records.clear()
        is_stopped = calls[-1][2] == [REPEATS]
        with kv.acting_for(user), suppress(KyvvuBlockedError if is_stopped else ()):
            act(kv, shop(ran := []), [(name, arguments) for name, arguments, _ in calls])
        steps = [each["meta"] for each in kv.records if each["kind"] == "step.resource"]
        verdicts = [[one["name"] for one in each["kyvvu.eval"]["policies"]] for each in steps]
        assert verdicts == [blocked_by for _, _, blocked_by in calls]
        assert ran == [name for name, _, blocked_by in calls if not blocked_by]


@everywhere
def test_in_shadow_mode_every_call_runs_and_nobody_is_asked(act):
    kv = client(policy_file=shop_manifest(), approver=pytest.fail, mode="shadow")
    calls = [refund("o-1", 666), ("delete_account", {}, []), *[look_up("o-1")] * 5]
    with kv.acting_for(ANN):
        act(kv, shop(ran := []), [(name, arguments) for name, arguments, _ in calls])
    assert ran == [name for name, _, _ in calls]
    steps = [each["meta"]["kyvvu.eval"] for each in kv.records if each["kind"] == "step.resource"]
    assert [each.get("would") for each in steps] == ["block"] * 2 + [None] * 3 + ["stop"] * 2
    assert {each["action"] for each in steps} == {"allow"}


@everywhere
def test_nothing_runs_after_the_agent_is_stopped(act):
    def get_order(order_id: str) -> str:
        """Looks an order up, while an operator stops the agent."""
        kv.stop()
        return "found"

    kv = client(mode="shadow")
    with suppress(KyvvuBlockedError):
        act(kv, [get_order, *shop(ran := [])[1:]], [look_up("o-1")[:2], refund("o-1", 5)[:2]])
    assert kv.policy_status().stopped and ran == []
