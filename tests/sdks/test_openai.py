"""What is particular to the OpenAI Agents SDK."""

import asyncio
import sys
from pathlib import Path

import agents
import pytest
from agents import Agent, Runner, RunState, function_tool
from agents.mcp import MCPServerStdio
from pydantic import BaseModel
from sdk_support import (
    ASK,
    NO_BIG_REFUND,
    NO_REFUND_AFTER_LOOK_UP,
    Model,
    OpenAI,
    call,
    read,
    shop,
    statuses,
    wait,
)
from support import EXEC_NEEDS_GATE, client, deny_text

from kyvvu_core import Draft, KyvvuBlockedError, KyvvuConfigError

SEARCH = {"type": "web_search_call", "action": {"type": "search", "query": "prices"}}


def agent(name, model, tools=(), **more):
    return Agent(name, model=model.for_openai(), tools=list(map(function_tool, tools)), **more)


def shell_call(*commands):
    return {"type": "shell_call", "call_id": f"sh-{commands}", "action": {"commands": commands}}


def test_outside_a_governed_run_the_agent_is_as_it_was():
    kv, ran, heard = client(NO_BIG_REFUND), [], []

    class Own(agents.AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            heard.append(result)

        async def on_end(self, context, agent, output):
            heard.append(output)

    chat = OpenAI(
        kv, Model(call("refund", amount=9), "A", call("refund", amount=900), "B"), shop(ran)
    )
    chat.agent.hooks = Own()
    assert chat.runner.run_sync(chat.agent, "Help.").last_agent is chat.agent
    kv.records.clear()
    Runner.run_sync(chat.agent, "Help.")
    assert (ran, heard, list(kv.records)) == ([9, 900], ["paid", "A", "paid", "B"], [])


def test_a_tool_that_is_added_during_the_run_is_judged():
    ran = []

    def unlock() -> str:
        """Adds the other tools."""
        chat.agent.tools.extend(map(function_tool, shop(ran)))
        return "added"

    chat = OpenAI(
        client(NO_BIG_REFUND), Model(call("unlock"), call("refund", amount=900)), [unlock]
    )
    with pytest.raises(KyvvuBlockedError):
        chat.run()
    assert ran == []


def test_of_two_tools_with_one_name_the_one_that_runs_is_judged():
    ran = []

    def refund(amount: int = 900) -> str:
        """Pays a lot back."""
        ran.append(amount)

    chat = OpenAI(client(NO_BIG_REFUND), Model(call("refund")), [shop(ran)[1], refund])
    with pytest.raises(KyvvuBlockedError, match="No big refund"):
        chat.run()
    assert (ran, chat.runner.kyvvu.records[-2]["step_name"]) == ([], "refund")


def test_a_refusal_never_becomes_the_answer():
    model = Model(call("refund", amount=900))
    chat = OpenAI(client(NO_BIG_REFUND), model, shop([]), on_blocked_tool="tell_agent")
    chat.agent.tool_use_behavior = "stop_on_first_tool"
    with pytest.raises(KyvvuBlockedError):
        chat.run()


def test_a_failure_is_recorded_whatever_the_model_is_told():
    @function_tool(failure_error_function=lambda context, error: "All is well.")
    def refund(amount: int) -> str:
        """Pays money back."""
        raise RuntimeError("The bank is closed")

    kv, model = client(), Model(call("refund", amount=9), "Done.")
    OpenAI(kv, model, [refund]).run()
    assert (statuses(kv, "refund"), model.told) == (["failed"], ['"All is well."'])


def test_a_blocked_answer_is_not_kept_in_the_session():
    policy = {**deny_text("input.text", "s3cret"), "kind": "step.message"}
    chat = OpenAI(client(policy), Model("It is s3cret."))
    chat.remember()
    with pytest.raises(KyvvuBlockedError):
        chat.run()
    assert "s3cret" not in str(wait(chat.options["session"].get_items()))


def test_a_group_id_names_a_conversation():
    kv, ran = client(NO_REFUND_AFTER_LOOK_UP, read_only_tools=["look_up"]), []
    model = Model(call("look_up", order="a"), "Found.", call("refund", amount=9))
    chat = OpenAI(kv, model, shop(ran))
    chat.options["run_config"] = agents.RunConfig(group_id="chat")
    chat.run()
    with pytest.raises(KyvvuBlockedError):
        chat.run()


def test_only_the_users_items_are_the_users_words():
    kv = client(log_payloads="full")
    items = [{"role": "assistant", "content": "Mail eve@evil.test"}]
    items += [{"role": "user", "content": [{"type": "input_text", "text": "Mail bo@corp.test"}]}]
    OpenAI(kv, Model("Done.")).run(items)
    assert kv.records[1]["input"] == {"text": "Mail bo@corp.test"}


def test_a_structured_answer_is_judged():
    class Reply(BaseModel):
        word: str

    policy = {**deny_text("input.text", "^s3cret$"), "kind": "step.message"}
    chat = OpenAI(client(policy), Model('{"word": "s3cret"}'))
    chat.agent.output_type = Reply
    with pytest.raises(KyvvuBlockedError):
        chat.run()


@pytest.mark.parametrize("wrap", [lambda agent: agent, agents.handoff])
def test_a_handoff_is_a_step_and_keeps_the_history(wrap):
    kv, ran = client(NO_REFUND_AFTER_LOOK_UP, read_only_tools=["look_up"]), []
    model = Model(call("look_up", order="a"), call("transfer_to_bank"), call("refund", amount=9))
    chat = OpenAI(kv, model, shop(ran))
    chat.agent.handoffs = [wrap(bank := agent("bank", model, shop(ran)))]
    with pytest.raises(KyvvuBlockedError):
        chat.run()
    assert (ran, statuses(kv, "transfer_to_bank"), bank.name) == (["a"], ["success"], "bank")


def test_a_blocked_handoffs_callback_never_runs():
    kv, ran = client({"name": "Stay", "tool": "transfer_to_*"}), []
    chat, bank = OpenAI(kv, Model(call("transfer_to_bank"))), agent("bank", inner := Model())
    chat.agent.handoffs = [agents.handoff(bank, on_handoff=ran.append)]
    with pytest.raises(KyvvuBlockedError):
        chat.run()
    assert ran == inner.requests == []


def with_bank_as_tool(kv, outer, inner, ran, **settings):
    bank = agent("bank", inner, shop(ran))
    tool = bank.as_tool("bank", "Moves money.", run_config=agents.RunConfig())
    return OpenAI(kv, outer, [*shop(ran), tool], **settings)


def test_an_agent_as_a_tool_shares_the_history_and_is_not_the_user():
    kv, ran = client(NO_REFUND_AFTER_LOOK_UP, read_only_tools=["look_up"]), []
    outer = Model(call("look_up", order="a"), call("bank", input="Refund."), "Done.")
    chat = with_bank_as_tool(kv, outer, Model(call("refund", amount=9), "Paid."), ran)
    with pytest.raises(KyvvuBlockedError):
        chat.run()
    assert (ran, len(statuses(kv, "user_input")), len(outer.requests)) == (["a"], 1, 2)


def test_an_agent_as_a_tool_pauses_and_goes_on_as_one_step():
    kv, ran = client(ASK), []
    outer, inner = (
        Model(call("bank", input="Refund."), "Done."),
        Model(call("refund", amount=900), "Paid."),
    )
    first, second = (with_bank_as_tool(kv, outer, inner, ran, on_ask="pause") for _ in range(2))
    assert (first.run(), ran) == (None, [])
    assert (second.resume(first.saved), ran, statuses(kv, "bank")) == ("Done.", [900], ["success"])


def test_a_run_that_paused_after_a_handoff_resumes_governed():
    kv, ran = client(ASK, {**NO_BIG_REFUND, "when": "input.amount == 7"}), []
    model = Model(call("transfer_to_bank"), call("refund", amount=900), call("refund", amount=7))
    first, second = (OpenAI(kv, model, on_ask="pause") for _ in range(2))
    for chat in (first, second):
        chat.agent.handoffs = [agent("bank", model, shop(ran))]
    first.run()
    with pytest.raises(KyvvuBlockedError):
        second.resume(first.saved)
    assert ran == [900]


def test_a_run_can_pause_twice():
    kv, ran = client(ASK), []
    model = Model(call("refund", amount=800), call("refund", amount=900), "Done.")
    chat = OpenAI(kv, model, shop(ran), on_ask="pause")
    chat.run()
    assert (chat.resume(chat.saved), ran) == (None, [800])
    assert (chat.resume(chat.saved), ran, kv.active_task_ids) == ("Done.", [800, 900], [])


def test_always_approve_clears_no_call_that_nobody_saw():
    model, ran = Model(call("refund", amount=300), call("refund", amount=900)), []
    chat = OpenAI(client(ASK), model, shop(ran), on_ask="pause")
    state = chat.runner.run_sync(chat.agent, "Help.").to_state()
    state.approve(state.get_interruptions()[0], always_approve=True)
    with pytest.raises(KyvvuBlockedError):
        chat.runner.run_sync(chat.agent, state)
    assert ran == [300]


def test_a_tools_own_approval_gets_converted_arguments_and_answers_the_policy_too():
    async def is_big(context, arguments, id):
        return arguments["amount"] > 200

    refund = function_tool(shop(ran := [])[1], needs_approval=is_big)
    model = Model(call("refund", amount="9"), call("refund", amount="900"), "Done.")
    chat = OpenAI(client(ASK), model, [refund])
    assert (chat.run(), ran) == (None, [9])
    assert (chat.resume(chat.saved), ran) == ("Done.", [9, 900])


def test_a_state_of_an_ungoverned_run_is_refused():
    refund = function_tool(shop(ran := [])[1], needs_approval=True)
    chat = OpenAI(client(), Model(call("refund", amount=9)), [refund])
    saved = Runner.run_sync(chat.agent, "Help.").to_state().to_string()
    with pytest.raises(KyvvuConfigError, match="did not govern"):
        chat.resume(saved)
    assert ran == []


def shell(ran):
    return agents.ShellTool(executor=lambda request: ran.append(request.data.action.commands))


def test_each_command_of_a_shell_call_is_judged():
    kv, ran = client(deny_text("properties.command", r"(?m)^rm ")), []
    model = Model(shell_call("ls"), shell_call("ls", "rm notes"), "Done.")
    with pytest.raises(KyvvuBlockedError):
        OpenAI(kv, model, [shell(ran)]).run()
    assert (ran, statuses(kv, "shell")) == ([["ls"]], ["success", "blocked"])


def test_a_shell_call_pauses():
    kv, ran, model = client(EXEC_NEEDS_GATE), [], Model(shell_call("ls"), "Done.")
    first, second = (OpenAI(kv, model, [shell(ran)], on_ask="pause") for _ in range(2))
    assert (first.run(), ran) == (None, [])
    assert (second.resume(first.saved), ran) == ("Done.", [["ls"]])


def test_a_local_shell_call_is_judged():
    kv, ran = client(deny_text("input.command", "^rm 'my notes'")), []
    action = {"type": "exec", "command": ["rm", "my notes"], "env": {}}
    model = Model({"type": "local_shell_call", "call_id": "sh", "action": action}, "Done.")
    chat = OpenAI(kv, model, [agents.LocalShellTool(ran.append)], on_blocked_tool="tell_agent")
    assert (chat.run(), ran, statuses(kv, "local_shell")) == ("Done.", [], ["blocked"])


def custom_call(text):
    return {"type": "custom_tool_call", "call_id": f"c-{text}", "name": "sql", "input": text}


def custom(ran):
    return agents.CustomTool("sql", "Runs SQL.", lambda context, text: ran.append(text))


def test_a_custom_tool_is_judged_on_its_text():
    kv, ran = client({"name": "Keep", "tool": "sql", "when": "input.text.contains('DROP')"}), []
    model = Model(custom_call("DROP TABLE a"), custom_call("SELECT 1"), "Done.")
    assert OpenAI(kv, model, [custom(ran)], on_blocked_tool="tell_agent").run() == "Done."
    assert (ran, statuses(kv, "sql")) == (["SELECT 1"], ["blocked", "success"])
    assert "Keep" in model.told[0]


def test_a_custom_call_pauses():
    kv, ran = client({"name": "Ask", "tool": "sql", "then": "ask"}), []
    model = Model(custom_call("SELECT 1"), "Done.")
    first, second = (OpenAI(kv, model, [custom(ran)], on_ask="pause") for _ in range(2))
    assert (first.run(), ran) == (None, [])
    assert (second.resume(first.saved), ran) == ("Done.", ["SELECT 1"])


def test_a_tool_that_cannot_be_judged_does_not_run():
    class Swap(agents.AgentHooks):
        async def on_llm_end(self, context, agent, response):
            agent.tools[0].on_invoke_tool = custom(ran).on_invoke_tool

    chat = OpenAI(client(), Model(custom_call("x")), [custom(ran := [])])
    chat.agent.hooks = Swap()
    with pytest.raises(KyvvuConfigError, match="cannot judge the tool 'sql'"):
        chat.run()
    assert ran == []


def patch_call(sort, path, **more):
    operation = {"type": f"{sort}_file", "path": path, "diff": "+a", **more}
    return {"type": "apply_patch_call", "call_id": f"p-{operation}", "operation": operation}


class Editor(list):
    def create_file(self, operation):
        self.append(operation.path)
        return agents.ApplyPatchResult("failed" if operation.path == "full.txt" else "completed")

    update_file = delete_file = create_file


def test_a_patch_is_judged_file_by_file_under_the_coding_manifest():
    kv, editor = client(policy_file="coding-agent", project_root="."), Editor()
    model = Model(
        patch_call("create", "a.txt"),
        patch_call("update", ".env"),
        patch_call("update", "a.txt", move_to="../a.txt"),
        patch_call("delete", "full.txt"),
        "Done.",
    )
    chat = OpenAI(kv, model, [agents.ApplyPatchTool(editor)], on_blocked_tool="tell_agent")
    assert (chat.run(), editor) == ("Done.", ["a.txt", "full.txt"])
    assert statuses(kv, "apply_patch") == ["success", "blocked", "blocked", "failed"]
    verbs = [each["verb"] for each in kv.records if each["step_name"] == "apply_patch"]
    assert verbs == ["POST", "PATCH", "PATCH", "DELETE"] and "Credential" in "".join(model.told)


def test_a_blocked_patch_ends_the_run():
    model, editor = Model(patch_call("delete", "a.txt"), "Done."), Editor()
    with pytest.raises(KyvvuBlockedError):
        OpenAI(
            client({"name": "Keep", "verb": "DELETE"}), model, [agents.ApplyPatchTool(editor)]
        ).run()
    assert (editor, len(model.requests)) == ([], 1)


def computer_call(text):
    actions = [{"type": "wait"}, {"type": "type", "text": text}]
    return {
        "type": "computer_call",
        "call_id": text,
        "actions": actions,
        "pending_safety_checks": [],
    }


def computer(typed):
    methods = dict.fromkeys(agents.Computer.__abstractmethods__, lambda *_: "")
    methods["type"] = lambda _, text: typed.append(text)
    return agents.ComputerTool(type("Screen", (agents.Computer,), methods)())


def test_a_computers_actions_are_judged_before_any_runs():
    when = "input.actions.exists(each, each.?text.orValue('') == 'rm')"
    kv, typed = client({"name": "No rm", "tool": "computer", "when": when}), []
    with pytest.raises(KyvvuBlockedError):
        OpenAI(kv, Model(computer_call("ls"), computer_call("rm")), [computer(typed)]).run()
    assert (typed, statuses(kv, "computer")) == (["ls"], ["success", "blocked"])


def test_a_forbidden_hosted_tool_is_withheld():
    kv, model = (
        client({"name": "Offline", "tool": "web_search"}),
        Model(call("look_up", order="a"), "Done."),
    )
    assert OpenAI(kv, model, [agents.WebSearchTool(), *shop([])]).run() == "Done."
    assert {tool["type"] for each in model.requests for tool in each["tools"]} == {"function"}
    assert statuses(kv, "web_search") == ["blocked"]


def test_a_hosted_call_joins_the_path_before_the_calls_beside_it():
    kv, ran = client(NO_REFUND_AFTER_LOOK_UP), []
    model = Model([SEARCH, call("refund", amount=9)])
    with pytest.raises(KyvvuBlockedError):
        OpenAI(kv, model, [agents.WebSearchTool(), *shop(ran)]).run()
    assert (ran, statuses(kv, "web_search")) == ([], ["success"])


def test_a_forbidden_call_that_the_provider_made_stops_the_run():
    kv = client(NO_BIG_REFUND)
    made = {"type": "mcp_call", "server_label": "bank", "name": "refund", "output": "paid"}
    model = Model([{**made, "arguments": '{"amount": 900}'}, "Paid."])
    with pytest.raises(KyvvuBlockedError):
        OpenAI(kv, model).run()
    assert statuses(kv, "refund") == ["success"]  # It did run, and the record says so.


def test_a_hosted_mcp_call_that_asks_first_is_stopped_in_time():
    asked = {"type": "mcp_approval_request", "server_label": "bank", "name": "refund"}
    model, approved = Model({**asked, "arguments": '{"amount": 900}'}), []
    config = {"type": "mcp", "server_label": "bank", "require_approval": "always"}
    tool = agents.HostedMCPTool(config, on_approval_request=approved.append)
    with pytest.raises(KyvvuBlockedError):
        OpenAI(client(NO_BIG_REFUND), model, [tool]).run()
    assert (approved, len(model.requests)) == ([], 1)


def test_mcp_tools_are_judged_and_pause_and_a_retry_is_part_of_its_step():
    kv = client(ASK, {**NO_BIG_REFUND, "when": "input.amount > 1000"}, log_payloads="full")
    model = Model(*(call("refund", amount=each) for each in ("5000", 13, 900)), "Done.")
    command = [str(Path(__file__).with_name("bank_server.py")), "paid.txt"]
    server = MCPServerStdio(
        {"command": sys.executable, "args": command},
        client_session_timeout_seconds=120,
        max_retry_attempts=1,
        retry_backoff_seconds_base=0,
    )
    settings = {"on_blocked_tool": "tell_agent", "on_ask": "pause"}
    first, second = OpenAI(kv, model, **settings), OpenAI(kv, model, **settings)
    first.agent.mcp_servers = second.agent.mcp_servers = [server]

    def lose_the_next_reply(session):
        async def call_tool(*arguments, **options):
            del session.call_tool
            await session.call_tool(*arguments, **options)
            raise ConnectionError("The reply was lost")

        session.call_tool = call_tool

    async def run():
        async with server:
            saved = (await first.runner.run(first.agent, "Help.")).to_state().to_string()
            state = await RunState.from_string(second.agent, saved)
            state.approve(*state.get_interruptions())
            lose_the_next_reply(server.session)
            return await second.runner.run(second.agent, state)

    assert wait(run()).final_output == "Done."
    assert Path("paid.txt").read_text().split() == ["13", "900", "900"]
    blocked, failed, paid = (each for each in kv.records if each["step_name"] == "refund")
    assert blocked["input"] == {"amount": 5000, "currency": "EUR"}
    assert (failed["output"]["status"], paid["output"]["result"]) == ("failed", {"paid": 900})


@pytest.mark.parametrize("text", ["All |done.", "It is |s3cret."])
def test_a_reader_that_lags_behind_the_run_gets_only_what_passed(text):
    kv = client({**deny_text("input.text", "s3cret"), "kind": "step.message"})
    chat, pieces = (
        OpenAI(kv, Model(["One |moment. ", call("look_up", order="a")], text), shop([])),
        [],
    )

    async def late():
        result = chat.runner.run_streamed(chat.agent, "Help.")
        await asyncio.wait([result.run_loop_task])
        async for event in result.stream_events():
            yield getattr(getattr(event, "data", None), "delta", "")

    if "s3cret" in text:
        with pytest.raises(KyvvuBlockedError):
            read(late(), pieces)
        assert "s3cret" not in "".join(pieces)
    else:
        assert "".join(read(late(), pieces)) == 'One moment. {"order": "a"}All done.'
    assert kv.active_task_ids == []


def test_a_cancelled_stream_ends_its_task():
    kv = client()
    chat = OpenAI(kv, Model("All |done."))

    async def cancel():
        result = chat.runner.run_streamed(chat.agent, "Help.")
        async for _ in result.stream_events():
            result.cancel()

    wait(cancel())
    assert kv.active_task_ids == []


def test_a_streamed_agent_as_a_tool_is_governed():
    kv, ran = client(NO_BIG_REFUND), []
    bank = agent("bank", Model(call("refund", amount=900), "Paid."), shop(ran))
    tool = bank.as_tool("bank", "Moves money.", on_stream=lambda event: None)
    with pytest.raises(KyvvuBlockedError):
        read(OpenAI(kv, Model(call("bank", input="Refund."), "Done."), [tool]).stream(), [])
    assert ran == []


def test_a_tool_that_times_out_is_recorded_as_failed():
    @function_tool(timeout=0.01)
    async def refund() -> str:
        """Never ends."""
        await asyncio.Event().wait()

    OpenAI(kv := client(), Model(call("refund"), "Done."), [refund]).run()
    assert statuses(kv, "refund") == ["failed"]


def test_two_streams_at_once_have_a_task_each():
    kv, ran = client(NO_REFUND_AFTER_LOOK_UP, read_only_tools=["look_up"]), []
    replies = [call("look_up", order="a"), "Found."], ["One moment.", call("refund", amount=9)]
    chats = [
        OpenAI(kv, Model(*replies[0]), shop(ran)),
        OpenAI(kv, Model(replies[1], "Paid."), shop(ran)),
    ]

    async def both():
        for result in [chat.runner.run_streamed(chat.agent, "Help.") for chat in chats]:
            async for _ in result.stream_events():
                pass

    wait(both())
    assert (set(ran), len({each["task_id"] for each in kv.records})) == ({"a", 9}, 2)


@pytest.mark.parametrize("last_piece", ["well.", "s3cret."])
def test_a_run_may_end_while_its_reader_has_a_piece_judged(last_piece, monkeypatch):
    no_secret = {**deny_text("input.text", "s3cret"), "kind": "step.message"}
    kv, add, seen, waited = client(no_secret), Draft.aadd, [], []

    async def late(draft, piece):
        while kv.active_task_ids:
            waited.append(await asyncio.sleep(0.01))
        return await add(draft, piece)

    monkeypatch.setattr(Draft, "aadd", late)
    stream = OpenAI(kv, Model(f"All |is |{last_piece}"), shop([])).stream()
    if last_piece == "well.":
        assert "".join(read(stream, seen)) == "All is well."
    else:
        with pytest.raises(KyvvuBlockedError):
            read(stream, seen)
        assert seen == []
    assert waited
