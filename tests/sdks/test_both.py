"""What the OpenAI Agents SDK and Pydantic AI do alike."""

import asyncio

import pytest
from sdk_support import (
    ASK,
    NO_BIG_REFUND,
    NO_REFUND_AFTER_LOOK_UP,
    Model,
    OpenAI,
    PydanticAI,
    call,
    read,
    shop,
    statuses,
)
from support import client, deny_text

from kyvvu_core import Decision, KyvvuBlockedError, KyvvuConfigError, KyvvuError

pytestmark = pytest.mark.parametrize("sdk", [OpenAI, PydanticAI])
NO_SECRET = {**deny_text("input.text", "s3cret"), "kind": "step.message", "verb": "POST"}


def answers(kv):
    found = [each for each in kv.records if each["step_name"] == "approval"]
    return [(each["output"]["decision"], each["properties"]["approval"]["by"]) for each in found]


def test_a_block_ends_the_run(sdk):
    kv, model = client(NO_BIG_REFUND), Model(call("refund", amount="5000"), "Done.")
    with pytest.raises(KyvvuBlockedError, match="No big refund"):
        sdk(kv, model, shop(ran := [])).run()
    assert (ran, len(model.requests)) == ([], 1)


def test_the_model_is_told_of_three_blocks(sdk):
    kv, ran = client(NO_BIG_REFUND), []
    model = Model(call("refund", amount=900), call("refund", amount=90), "Done.")
    assert sdk(kv, model, shop(ran), on_blocked_tool="tell_agent").run() == "Done."
    assert ran == [90] and "No big refund" in model.told[0]

    model = Model(*[call("refund", amount=900) for _ in range(5)])
    with pytest.raises(KyvvuBlockedError):
        sdk(kv, model, shop(ran), on_blocked_tool="tell_agent").run()
    assert (ran, len(model.requests)) == ([90], 4)


@pytest.mark.parametrize("setting", ["on_blocked_tool", "on_ask"])
def test_a_wrong_setting_is_refused(sdk, setting):
    with pytest.raises(KyvvuConfigError, match=f"{setting} must be"):
        sdk(client(), Model(), **{setting: "ignore"})


@pytest.mark.parametrize("kind", ["step.message", "step.model"])
def test_blocked_words_never_reach_the_model(sdk, kind):
    kv, model = client({**deny_text("input.text", "s3cret"), "kind": kind}), Model("Done.")
    with pytest.raises(KyvvuBlockedError):
        sdk(kv, model).run("It is s3cret.")
    assert model.requests == []


def test_a_block_lets_a_running_sibling_finish_and_starts_no_other(sdk):
    kv, ran = client(NO_BIG_REFUND), []

    async def ship(order: str) -> str:
        """Sends an order."""
        while not statuses(kv, "refund"):
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.01)
        ran.append(order)
        return "sent"

    model = Model([call("ship", order="a"), call("refund", amount=900), call("ship", order="b")])
    with pytest.raises(KyvvuBlockedError):
        sdk(kv, model, [ship, *shop(ran)]).run()
    assert (ran, statuses(kv, "ship")) == (["a"], ["success"])


@pytest.mark.parametrize("on_blocked_tool", ["stop", "tell_agent"])
def test_a_block_inside_a_tool_is_not_swallowed(sdk, on_blocked_tool):
    kv, ran = client(NO_BIG_REFUND), []
    refund = kv.step()(shop(ran)[1])

    def settle() -> str:
        """Settles a complaint."""
        return refund(900)

    model = Model(call("settle"), "Done.")
    chat = sdk(kv, model, [settle], on_blocked_tool=on_blocked_tool)
    if on_blocked_tool == "stop":
        with pytest.raises(KyvvuBlockedError):
            chat.run()
    else:
        assert chat.run() == "Done." and "No big refund" in model.told[0]
    assert (ran, statuses(kv, "settle")) == ([], ["failed"])


def test_a_decorated_tool_is_one_step(sdk):
    kv, ran = client(), []
    refund = kv.step("step.resource", "PATCH")(shop(ran)[1])
    sdk(kv, Model(call("refund", amount=9), "Done."), [refund]).run()
    assert [each["verb"] for each in kv.records if each["step_name"] == "refund"] == ["PATCH"]
    assert ran == [9]


def test_a_conversation_keeps_its_history(sdk):
    kv, ran = client(NO_REFUND_AFTER_LOOK_UP, read_only_tools=["look_up"]), []
    chat = sdk(kv, Model(call("look_up", order="a"), "Found.", call("refund", amount=9)), shop(ran))
    chat.remember()
    chat.run("Find it.")
    with pytest.raises(KyvvuBlockedError):
        chat.run("Refund it.")
    sdk(kv, Model(call("refund", amount=8), "Done."), shop(ran)).run()
    assert ran == ["a", 8]


def test_a_run_joins_its_callers_task_and_user(sdk):
    admins = {"name": "Admins", "tool": "refund", "require": "user.role == 'admin'"}
    kv, ran = client(admins), []
    with kv.acting_for({"id": "ada", "role": "admin"}), kv.task():
        kv.add_step("step.model", "plan")
        sdk(kv, Model(call("refund", amount=9), "Done."), shop(ran)).run()
    tasks = {each["task_id"] for each in kv.records if each["step_name"] in ("plan", "refund")}
    assert (ran, len(tasks)) == ([9], 1)


def test_a_stream_stops_before_the_denied_text(sdk):
    kv, pieces = client(NO_SECRET), []
    with pytest.raises(KyvvuBlockedError):
        read(sdk(kv, Model("It |is |s3|cret|, so hush.")).stream(), pieces)
    assert "It is s3".startswith("".join(pieces))
    assert statuses(kv, "agent_response") == ["blocked"]


@pytest.mark.parametrize("text", ["It |is |fine.", "It |is |s3cret."])
def test_a_stream_is_held_for_an_expression(sdk, text):
    policy = {"name": "Hush", "kind": "step.message", "when": "input.text.endsWith('s3cret.')"}
    kv, pieces = client(policy), []
    stream = sdk(kv, Model(call("look_up", order="a"), text), shop([])).stream()
    if "fine" in text:
        assert "".join(read(stream, pieces)) == "It is fine."
        assert statuses(kv, "agent_response") == ["success"]
    else:
        with pytest.raises(KyvvuBlockedError):
            read(stream, pieces)
        assert pieces == []


def test_a_blocked_tool_ends_a_stream(sdk):
    chat = sdk(client(NO_BIG_REFUND), Model(call("refund", amount=900), "Done."), shop(ran := []))
    with pytest.raises(KyvvuBlockedError):
        read(chat.stream(), (pieces := []))
    assert ran == pieces == []


def test_the_clients_approver_is_asked(sdk):
    kv = client(ASK, approver=lambda request: Decision(request.arguments["amount"] < 500, "dana"))
    model = Model(call("refund", amount=300), call("refund", amount=600))
    with pytest.raises(KyvvuBlockedError):
        sdk(kv, model, shop(ran := [])).run()
    assert (ran, answers(kv)) == ([300], [("pass", "dana"), ("deny", "dana")])


def paused(sdk, kv, ran, *later):
    model = Model([call("refund", amount=9), call("refund", amount=900)], *later)
    chat = sdk(kv, model, shop(ran), on_ask="pause")
    assert (chat.run(), ran) == (None, [9])
    return chat


def test_a_yes_clears_the_paused_call_once(sdk):
    kv, ran = client(ASK), []
    chat = paused(sdk, kv, ran, "Done.")
    saved = chat.saved
    assert chat.resume(saved, by="dana") == "Done."
    assert (ran, answers(kv)) == ([9, 900], [("pass", "dana")])
    assert len({each["task_id"] for each in kv.records}) == 1
    try:
        assert chat.resume(saved, by="dana") is None  # It asks again,
    except KyvvuError as error:
        assert "ended" in str(error)  # or its task is over.
    assert ran == [9, 900]


def test_a_no_goes_on_record_and_the_run_goes_on(sdk):
    kv, ran = client(ASK), []
    chat = paused(sdk, kv, ran, "Sorry.")
    assert chat.resume(chat.saved, approved=False) == "Sorry."
    assert (ran, answers(kv)) == ([9], [("deny", "whoever resumed the run")])


@pytest.mark.parametrize("groups", [[], ["clerks"], ["managers"]])
def test_only_a_members_yes_counts(sdk, groups):
    kv, ran = client({**ASK, "approvers": "managers"}), []
    chat = paused(sdk, kv, ran, "Done.")
    if groups == ["managers"]:
        assert (chat.resume(chat.saved, by="dana", groups=groups), ran) == ("Done.", [9, 900])
    else:
        with pytest.raises(KyvvuBlockedError):
            chat.resume(chat.saved, by="dana", groups=groups)
        assert ran == [9]


def test_nobody_is_asked_about_what_no_approval_clears(sdk):
    chat = sdk(
        client(ASK, NO_BIG_REFUND), Model(call("refund", amount=900)), shop([]), on_ask="pause"
    )
    with pytest.raises(KyvvuBlockedError):
        chat.run()


def test_a_stream_pauses_too(sdk):
    kv, ran = client(ASK), []
    chat = sdk(kv, Model(call("refund", amount=900), "Done."), shop(ran), on_ask="pause")
    if sdk is OpenAI:
        read(chat.stream(), [])
    else:
        chat._output(chat.agent.run_sync("Help.", event_stream_handler=drain))
    assert (chat.resume(chat.saved), ran) == ("Done.", [900])


async def drain(context, events):
    async for _ in events:
        pass


def test_then_stop_ends_a_run_that_is_told_of_blocks(sdk):
    kv, model = (
        client({**NO_BIG_REFUND, "then": "stop"}),
        Model(call("refund", amount=900), "Done."),
    )
    with pytest.raises(KyvvuBlockedError):
        sdk(kv, model, shop([]), on_blocked_tool="tell_agent").run()
    assert len(model.requests) == 1


def test_shadow_mode_neither_blocks_nor_pauses_nor_holds(sdk):
    kv, ran = client(ASK, NO_SECRET, mode="shadow"), []
    model = Model(call("refund", amount=900), "It is |s3cret.")
    pieces = read(sdk(kv, model, shop(ran), on_ask="pause").stream(), [])
    assert (ran, "".join(pieces)) == ([900], "It is s3cret.")


def test_a_stream_and_a_pause_in_each_store(sdk, store):
    kv, ran = client(ASK, NO_SECRET, log_location=store), []
    chat = paused(sdk, kv, ran, "Done.")
    assert (chat.resume(chat.saved), ran) == ("Done.", [9, 900])
    chat = sdk(kv, Model(call("look_up", order="a"), "All |is |well."), shop(ran))
    assert "".join(read(chat.stream(), [])) == "All is well."
