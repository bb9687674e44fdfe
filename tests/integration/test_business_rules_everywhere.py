"""A manifest with `tools`, `remember`, `user` and `approvers` gives the same verdicts anywhere."""

import json
from contextlib import suppress

import chain_support
import crew_support
import pytest
from crewai.tools import tool as crewai_tool
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.tools import tool as langchain_tool
from server_support import serving
from support import client, kyvvu, write_yaml

from kyvvu_core import Decision, KyvvuBlockedError
from kyvvu_crewai import KyvvuCrewAIListener
from kyvvu_langchain import KyvvuLangChainHandler

MANIFEST = """
name: bookshop
tools:
  find_sale: {verb: GET}
remember:
  sale: {tool: find_sale, key: result.number}
policies:
  - {name: large, tool: pay_back, when: input.amount > 200, then: ask, approvers: managers}
  - {name: huge, tool: pay_back, when: input.amount > 800, then: ask, approvers: owners}
  - {name: sold, tool: pay_back, require: input.amount <= sale(input.number).price}
  - {name: admins, tool: close_account, require: user.role == "admin"}
  - {name: staff, verb: POST, kind: step.resource, require: has(user.role)}
"""
CLERK, ADMIN = {"id": "carl", "role": "clerk"}, {"id": "ada", "role": "admin"}
# A user, and for each of their calls the policies that block it. A manager says yes when asked.
TURNS = [
    (
        CLERK,
        [
            ("pay_back", {"number": "s1", "amount": 10}, ["sold"]),
            ("find_sale", {"number": "s1"}, []),
            ("pay_back", {"number": "s1", "amount": 300}, []),
            ("pay_back", {"number": "s1", "amount": 850}, ["huge", "large"]),
            ("close_account", {}, ["admins"]),
        ],
    ),
    (ADMIN, [("close_account", {}, [])]),
    (None, [("find_sale", {"number": "s1"}, []), ("close_account", {}, ["admins", "staff"])]),
]


def shop(ran):
    def find_sale(number: str) -> dict:
        """Looks a sale up."""
        ran.append("find_sale")
        return {"number": number, "price": 900}

    def pay_back(number: str, amount: int) -> str:
        """Refunds a sale."""
        ran.append("pay_back")
        return "paid"

    def close_account() -> str:
        """Closes the account."""
        ran.append("close_account")
        return "closed"

    return {each.__name__: each for each in (find_sale, pay_back, close_account)}


def decorator(kv, tools, calls):
    with kv.task():
        for name, arguments, _ in calls:
            with suppress(KyvvuBlockedError):
                kv.step()(tools[name])(**arguments)


def crewai(kv, tools, calls):
    replies = [crew_support.call(name, **arguments) for name, arguments, _ in calls]
    model, tools = crew_support.Model(*replies, "done"), map(crewai_tool, tools.values())
    with KyvvuCrewAIListener(kv, on_blocked_tool="tell_agent"):
        crew_support.crew(model, tools).kickoff()


def langchain(kv, tools, calls):
    replies = [chain_support.call(name, **arguments) for name, arguments, _ in calls]
    agent = create_agent(
        chain_support.scripted(*replies, "done"),
        [langchain_tool(each) for each in tools.values()],
        middleware=[ToolRetryMiddleware(max_retries=0)],
    )
    agent.invoke({"messages": ["Help."]}, {"callbacks": [KyvvuLangChainHandler(kv)]})


@pytest.mark.parametrize("act", [decorator, crewai, langchain])
def test_in_python(act):
    manifest, yes = write_yaml("m.yaml", MANIFEST), Decision(True, "dana", groups="managers")
    kv = client(policy_file=manifest, approver=lambda request: yes)
    for user, calls in TURNS:
        kv.records.clear()
        with kv.acting_for(user):
            act(kv, shop(ran := []), calls)
        steps = [each["meta"] for each in kv.records if each["kind"] == "step.resource"]
        verdicts = [[one["name"] for one in each["kyvvu.eval"]["policies"]] for each in steps]
        assert verdicts == [blocked for _, _, blocked in calls]
        assert ran == [name for name, _, blocked in calls if not blocked]


@pytest.mark.parametrize("act", [decorator, crewai, langchain])
def test_in_shadow_mode_every_call_runs_and_nobody_is_asked(act):
    asked = []
    kv = client(policy_file=write_yaml("m.yaml", MANIFEST), approver=asked.append, mode="shadow")
    user, calls = TURNS[0]
    with kv.acting_for(user):
        act(kv, shop(ran := []), calls)
    assert (ran, asked) == ([name for name, _, _ in calls], [])
    steps = [each["meta"]["kyvvu.eval"] for each in kv.records if each["kind"] == "step.resource"]
    assert [each.get("would") for each in steps] == ["block", None, "ask", "ask", "block"]


def test_shadow_mode_on_a_server_and_for_its_clients(tmp_path):
    manifest = tmp_path / write_yaml("m.yaml", f"{MANIFEST}mode: shadow")
    with serving(tmp_path / "j.db", "-m", manifest) as server:
        assert "shadow mode is on" in server.said
        bot, viewer = server.caller("bot"), server.caller("vera", "viewer")
        assert bot.get("/health").json()["mode"] == "shadow"
        closing = bot.step(bot.start("rest"), "step.resource", "close_account", verb="POST")
        verdict = bot.evaluate(closing, ask=True)
        assert (verdict["action"], verdict["blocked"], verdict["would"]) == (
            "allow",
            False,
            "block",
        )
        assert {each["mode"] for each in verdict["policies"] if each["violated"]} == {"shadow"}

        link = {"api_url": server.url, "api_key": server.key("tester")}
        kv = client(mode="shadow", log_location=tmp_path / "own.db", **link)
        with kv.task("linked"):
            assert kv.step()(shop([])["close_account"])() == "closed"
        assert kv.flush(30)

        found = kyvvu("report", "--json", "--agent", "tester", "--log-location", server.store)
        assert len(json.loads(found.stdout)["never_fired"]) == 3

        viewer.post("/signin", data={"key": viewer.key})
        for path, words in [
            ("/", "What shadow policies would have done"),
            ("/in-force", "On this server, shadow mode is on"),
            ("/task?agent=bot&id=rest", "would block"),
            ("/task?agent=tester&id=linked", "client in shadow mode"),
        ]:
            assert words in viewer.get(path).text


def test_over_rest(tmp_path):
    with serving(tmp_path / "j.db", "-m", tmp_path / write_yaml("m.yaml", MANIFEST)) as server:
        bot, tools = server.caller("bot"), shop([])
        manager = server.caller("dana", key=server.key("dana", "approver", ["managers"]))
        task = bot.start("one-task-for-all")
        for user, calls in TURNS:
            bot.context["user"] = user
            for name, arguments, blocked in calls:
                step = bot.step(task, "step.resource", name, verb="POST", input=arguments)
                verdict = bot.evaluate(step, ask=True)
                if asked := verdict["approval_id"]:
                    manager.answer(asked, status=403 if blocked else 200)
                    verdict = verdict if blocked else bot.evaluate(step, approval_id=asked)
                assert [each["name"] for each in verdict["policies"] if each["violated"]] == blocked
                if not blocked:
                    output = {"status": "success", "result": tools[name](**arguments)}
                    bot.record(step, action_id=verdict["action_id"], output=output)

        bot.context["user"] = ADMIN
        closing = bot.step(task, "step.resource", "close_account", verb="POST")
        assert bot.run(closing)["action"] == "allow"
        assert bot.record(closing, output={"status": "success"})["blocked"]  # It names nobody.
