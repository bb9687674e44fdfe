"""`approvers`: only a member's yes clears a policy."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from chain_support import Desk, call, scripted
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from markupsafe import Markup
from server_support import eventually, serving
from support import client, kyvvu, write_manifest

from kyvvu_core import Decision, Kyvvu, KyvvuBlockedError, KyvvuValidationError
from kyvvu_core.approvals.terminal import _question
from kyvvu_langchain import KyvvuLangChainHandler, ask_by_interrupt

LARGE = {"name": "large", "tool": "pay", "when": "input.amount > 200", "then": "ask"}
MANAGERS = {**LARGE, "approvers": ["managers", "owners"]}
LEGAL = {**LARGE, "name": "huge", "when": "input.amount > 5000", "approvers": "legal"}


def pay(kv, amount):
    with kv.acting_for({"id": "alice"}), kv.task():
        return kv.step(step_name="pay")(lambda amount: "paid")(amount)


@pytest.mark.parametrize(
    ("amount", "groups"), [(1500, "managers"), (1500, ["x", "owners"]), (9000, {"owners", "legal"})]
)
def test_a_members_yes_clears_it_and_is_on_record(amount, groups):
    yes = Decision(True, "dana", groups=groups)
    kv = client(
        MANAGERS, LEGAL, approver=lambda _: yes, log_location="journal.db", log_payloads="full"
    )
    assert pay(kv, amount) == "paid"
    [answer] = (each for each in kv.records if each["step_name"] == "approval")
    assert answer["properties"]["approval"]["groups"] == list(yes.groups)
    manifest = write_manifest(MANAGERS, LEGAL)
    replayed = kyvvu("replay", "-m", manifest, "--log-location", "journal.db")
    assert replayed.exit_code == 0, replayed.output


@pytest.mark.parametrize(
    ("amount", "answer", "needed"),
    [
        (1500, True, "managers or owners would"),
        (1500, Decision(True, "managers"), "managers or owners would"),
        (1500, Decision(True, groups="not-managers"), "managers or owners would"),
        (9000, Decision(True, groups="managers"), "legal, and of managers or owners would"),
    ],
)
def test_any_other_answer_leaves_a_block_that_names_the_group(amount, answer, needed):
    with pytest.raises(KyvvuBlockedError, match=f"a member of {needed}"):
        pay(client(MANAGERS, LEGAL, approver=lambda _: answer), amount)


def test_a_members_no_leaves_the_block_and_says_whose_it_was():
    kv = client(MANAGERS, approver=lambda _: Decision(False, "dana", groups="managers"))
    with pytest.raises(KyvvuBlockedError, match=r"managers or owners approves .* Denied by dana"):
        pay(kv, 1500)


@pytest.mark.parametrize("groups", [{"managers": False}, [1], True])
def test_groups_must_be_names(groups):
    with pytest.raises(KyvvuValidationError, match="groups must be a name"):
        Decision(True, groups=groups)


def test_an_approver_sees_the_user_the_groups_and_the_values():
    asked = []
    with pytest.raises(KyvvuBlockedError):
        pay(client(MANAGERS, approver=asked.append), 1500)
    [policy] = (shown := asked[0].as_json())["policies"]
    assert (shown["user_id"], policy["approvers"]) == ("alice", ["managers", "owners"])
    assert policy["findings"][0]["values"] == [{"field": "input.amount", "value": 1500}]
    at_terminal = "\n".join(_question(asked[0]))
    for text in ("for alice", "input.amount is 1500", "Only a member of managers or owners"):
        assert text in at_terminal


@pytest.mark.parametrize("groups", [None, "clerks", {"managers": 0}, "managers", ["managers"]])
@pytest.mark.parametrize("by_middleware", [False, True])
def test_a_resume_value_may_carry_groups(groups, by_middleware):
    kv, desk = client(MANAGERS, approver=None if by_middleware else ask_by_interrupt), Desk()
    graph = create_agent(
        scripted(call("pay", amount=1500), "Done."),
        desk.tools,
        middleware=[HumanInTheLoopMiddleware({"pay": True})] * by_middleware,
        checkpointer=InMemorySaver(),
    )
    config = {"callbacks": [KyvvuLangChainHandler(kv)], "configurable": {"thread_id": "t"}}
    graph.invoke({"messages": ["Go."]}, config)
    yes = {"approved": True, "groups": groups}
    if by_middleware:
        yes = {"decisions": [{"type": "approve", "groups": groups}]}
    if groups in ("managers", ["managers"]):
        graph.invoke(Command(resume=yes), config)
        assert desk.ran == ["pay 1500"]
    else:
        with pytest.raises(KyvvuBlockedError, match="a member of managers"):
            graph.invoke(Command(resume=yes), config)
        assert desk.ran == []


def test_only_an_approvers_key_has_groups():
    where = ("--log-location", "journal.db")
    refused = kyvvu("keys", "create", "bot", "--role", "agent", "--group", "managers", *where)
    assert refused.exit_code != 0
    kyvvu("keys", "create", "dana", "--role", "approver", "--group", "b", "--group", "a", *where)
    assert kyvvu("keys", "list", *where).stdout.endswith("dana (a, b)\n")


def test_in_the_inbox_only_a_member_can_answer(store, tmp_path):
    with serving(store, "-m", tmp_path / write_manifest(MANAGERS)) as server:
        clerk = server.caller("carl", key=server.key("carl", "approver", ["clerks"]))
        manager = server.caller("dana", key=server.key("dana", "approver", ["managers"]))

        def answer():
            [request] = eventually(clerk.pending)
            for approved in (True, False):
                refusal = clerk.answer(request["id"], approved, 403)["detail"]
                assert refusal.startswith("Only a member of managers or owners can answer")
            for person in (clerk, manager):
                person.post("/signin", data={"key": person.key}, headers={"Origin": server.url})
                card = person.get("/inbox").text
                assert "input.amount is 1500" in Markup(card).striptags()
                assert ("Approve once" in card) == (person is manager)
                assert ("Your key is in clerks" in card) == (person is clerk)
            assert manager.answer(request["id"])["groups"] == ["managers"]

        bot = server.caller("rest")
        bot.context["user"] = {"id": "alice"}
        payment = bot.step(bot.start("t"), "step.exec", "pay", input={"amount": 1500})
        approval_id = bot.evaluate(payment, ask=True)["approval_id"]
        answer()
        bot.context["user"] = {"id": "mallory"}
        bot.evaluate(payment, 409, approval_id=approval_id)
        bot.context["user"] = {"id": "alice"}
        assert bot.evaluate(payment, approval_id=approval_id)["action"] == "allow"

        kv = Kyvvu(
            server.url,
            server.key("python"),
            agent_id="python",
            approver="inbox",
            approval_timeout_seconds=20,
        )
        with ThreadPoolExecutor(1) as pool:
            paying = pool.submit(pay, kv, 1500)
            answer()
            assert paying.result() == "paid"
        assert kv.flush(10)
    assert kyvvu("log", "list", "--user", "alice", "--log-location", store).stdout.count("\n") == 3
