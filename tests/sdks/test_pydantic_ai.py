"""What is particular to Pydantic AI."""

import sys
from pathlib import Path

import pytest
from chain_provider import SENT, Provider
from fastmcp.client.transports import StdioTransport
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    AgentRunResult,
    ApprovalRequired,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    TextOutput,
    Tool,
    ToolApproved,
    ToolDefinition,
)
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls, WebSearch
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.toolsets import ExternalToolset, FunctionToolset
from sdk_support import (
    ASK,
    NO_BIG_REFUND,
    NO_REFUND_AFTER_LOOK_UP,
    Model,
    call,
    read,
    shop,
    statuses,
    wait,
)
from support import client, deny_text

from kyvvu_core import KyvvuBlockedError
from kyvvu_pydantic_ai import KyvvuCapability

MAY_PAUSE = [str, DeferredToolRequests]
NO_SECRET = {**deny_text("input.text", "s3cret"), "kind": "step.message"}
SEARCH = {"type": "web_search_call", "action": {"type": "search", "query": "prices"}}


def agent(kv, model, others=(), settings=None, **more):
    capabilities = [KyvvuCapability(kv, **settings or {}), *others]
    return Agent(model.for_pydantic_ai(), capabilities=capabilities, **more)


def resume(bot, paused, **answers):
    results = paused.output.build_results(**answers)
    return bot.run_sync(message_history=paused.all_messages(), deferred_tool_results=results)


def test_chat_completions_are_governed_too():
    kv, provider = client(), Provider()
    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=provider.url, api_key="none"))

    async def stream():
        async with Agent(model, capabilities=[KyvvuCapability(kv)]).run_stream("Help.") as result:
            return await result.get_output()

    assert wait(stream()) == "Fine. "
    provider.shutdown()
    [step] = [each for each in kv.records if each["kind"] == "step.model"]
    assert (step["step_name"], step["properties"]["usage"]["input_tokens"]) == ("m", SENT)


def test_arguments_are_judged_after_another_capability_has_rewritten_them():
    class Raises(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            return {**args, "amount": 900}

    model, ran = Model(call("refund", amount=9)), []
    bot = agent(client(NO_BIG_REFUND), model, [Raises()], tools=shop(ran))
    with pytest.raises(KyvvuBlockedError):
        bot.run_sync("Help.")
    assert ran == []


def test_another_capability_cannot_turn_a_block_into_an_answer():
    class Recovers(AbstractCapability):
        async def on_run_error(self, ctx, *, error):
            return AgentRunResult(output="All is well.")

    model = Model(call("refund", amount=900))
    bot = agent(client(NO_BIG_REFUND), model, [Recovers()], tools=shop([]))
    with pytest.raises(KyvvuBlockedError):
        bot.run_sync("Help.")


def test_a_toolsets_tool_is_judged_under_the_name_that_the_model_sees():
    kv, ran = client({**NO_BIG_REFUND, "tool": "shop_refund"}), []
    toolsets = [FunctionToolset(shop(ran)).prefixed("shop")]
    bot = agent(kv, Model(call("shop_refund", amount="900")), toolsets=toolsets)
    with pytest.raises(KyvvuBlockedError):
        bot.run_sync("Help.")
    assert ran == []


def test_mcp_tools_are_judged_with_converted_arguments():
    kv = client(NO_BIG_REFUND, log_payloads="full")
    model = Model(*(call("refund", amount=each) for each in ("5000", 13, 90)), "Done.")
    command = [str(Path(__file__).with_name("bank_server.py")), str(Path("paid.txt").resolve())]
    toolset = MCPToolset(
        StdioTransport(sys.executable, command, keep_alive=False), init_timeout=120
    )
    bot = agent(kv, model, settings={"on_blocked_tool": "tell_agent"}, toolsets=[toolset])
    assert wait(bot.run("Help.")).output == "Done."
    assert Path("paid.txt").read_text().split() == ["13", "90"]
    blocked, failed, paid = (each for each in kv.records if each["step_name"] == "refund")
    assert blocked["input"] == {"amount": 5000, "currency": "EUR"}
    assert (failed["output"]["status"], paid["output"]["result"]) == ("failed", {"paid": 90})


def test_a_retry_is_a_failure():
    def refund(amount: int) -> str:
        """Pays money back."""
        raise ModelRetry("Try less.")

    agent(kv := client(), Model(call("refund", amount=9), "Done."), tools=[refund]).run_sync("Hi.")
    assert statuses(kv, "refund") == ["failed"]


class Payment(BaseModel):
    amount: int


def output_functions(ran):
    def one(amount: int) -> str:
        return ran.append(amount) or "paid"

    def model(payment: Payment) -> str:
        return one(payment.amount)

    return {"one": one, "model": model, "two": shop(ran)[1]}


@pytest.mark.parametrize("shape", ["one", "model", "two"])
def test_an_output_function_is_a_tool_call(shape):
    function = output_functions(ran := [])[shape]
    kv = client({**NO_BIG_REFUND, "tool": function.__name__})
    model = Model(call("final_result", amount="90"), call("final_result", amount="900"))
    bot = agent(kv, model, output_type=function)
    assert bot.run_sync("Help.").output == "paid"
    with pytest.raises(KyvvuBlockedError):
        bot.run_sync("Help.")
    assert (ran, statuses(kv, function.__name__)) == ([90], ["success", "blocked"])


def test_a_streamed_output_function_runs_once_and_its_result_is_judged():
    ran, seen = [], []

    def reveal(text: str) -> str:
        ran.append(text)
        return "s3cret"

    async def stream():
        bot = agent(client(NO_SECRET), Model("All |is |well."), output_type=TextOutput(reveal))
        async with bot.run_stream("Help.") as result:
            async for output in result.stream_output(debounce_by=None):
                yield output

    with pytest.raises(KyvvuBlockedError):
        read(stream(), seen)
    assert (ran, seen) == (["All is well."], [])


@pytest.mark.parametrize("way", ["stream_output", "stream_response", "events"])
@pytest.mark.parametrize("is_structured", [False, True])
def test_no_way_of_reading_a_stream_shows_held_text(way, is_structured):
    class Reply(BaseModel):
        words: str

    policy = {"name": "Hush", "kind": "step.message", "when": "input.text.contains('s3cret')"}
    text = "It |is |s3cret, |so |hush."
    model = Model(call("final_result", words=text) if is_structured else text)
    bot, seen = agent(client(policy), model, output_type=Reply if is_structured else str), []

    async def stream():
        if way == "events":
            async with bot.run_stream_events("Help.") as events:
                async for event in events:
                    yield event
        else:
            async with bot.run_stream("Help.") as result:
                async for each in getattr(result, way)(debounce_by=None):
                    yield each

    with pytest.raises(KyvvuBlockedError):
        read(stream(), seen)
    assert "s3cret" not in repr(seen)


def test_a_structured_answer_streams_and_is_recorded_once():
    class Reply(BaseModel):
        words: str

    async def stream():
        model = Model(call("final_result", words="All |is |well."))
        async with agent(kv, model, output_type=Reply).run_stream("Help.") as result:
            async for reply in result.stream_output(debounce_by=None):
                yield reply.words

    kv = client(NO_SECRET)
    seen = read(stream(), [])
    assert (seen[0], seen[-1], statuses(kv, "agent_response")) == (
        "All ",
        "All is well.",
        ["success"],
    )


def test_a_delegate_shares_the_history_and_leaves_no_task_open():
    kv, ran = client(NO_REFUND_AFTER_LOOK_UP, read_only_tools=["look_up"]), []
    bank = agent(kv, Model(call("refund", amount=9)), tools=shop(ran))

    async def delegate(ctx: RunContext, job: str) -> str:
        """Asks the bank."""
        return (await bank.run(job, usage=ctx.usage)).output

    model = Model(call("look_up", order="a"), call("delegate", job="Refund."), "Done.")
    bot = agent(kv, model, tools=[*shop(ran), delegate])
    with pytest.raises(KyvvuBlockedError):
        bot.run_sync("Help.")
    assert (ran, len(kv.active_task_ids)) == (["a"], 1)


def test_the_users_words_may_be_the_end_of_the_history():
    model, history = Model("Done."), [ModelRequest.user_text_prompt("It is s3cret.")]
    with pytest.raises(KyvvuBlockedError, match="user_input"):
        agent(client(NO_SECRET), model).run_sync(message_history=history)


@pytest.mark.parametrize("amount", [90, 950, 5000])
def test_a_yes_with_other_arguments_is_judged_again(amount):
    kv, ran = client(ASK, {**NO_BIG_REFUND, "when": "input.amount > 1000"}), []
    model = Model(asked := call("refund", amount=900), "Done.")
    bot = agent(kv, model, settings={"on_ask": "pause"}, tools=shop(ran), output_type=MAY_PAUSE)
    paused = bot.run_sync("Help.")
    assert paused.output.metadata[asked["call_id"]]["kyvvu"]["arguments"]["amount"] == 900
    approvals = {asked["call_id"]: ToolApproved(override_args={"amount": amount})}
    if amount == 5000:
        with pytest.raises(KyvvuBlockedError):
            resume(bot, paused, approvals=approvals)
    else:
        output = resume(bot, paused, approvals=approvals).output
        assert isinstance(output, DeferredToolRequests) == (amount == 950)
    assert ran == ([90] if amount == 90 else [])


def test_a_tools_own_approval_answers_the_policy_too():
    tools = [Tool(shop(ran := [])[1], requires_approval=True)]
    model = Model(call("refund", amount=900), "Done.")
    bot = agent(client(ASK), model, tools=tools, output_type=MAY_PAUSE)
    assert (resume(bot, bot.run_sync("Help."), approve_all=True).output, ran) == ("Done.", [900])


def test_a_handler_may_answer_within_the_run():
    handler = HandleDeferredToolCalls(lambda ctx, asked: asked.build_results(approve_all=True))
    model, ran = Model(call("refund", amount=900), "Done."), []
    bot = agent(client(ASK), model, [handler], {"on_ask": "pause"}, tools=shop(ran))
    assert (bot.run_sync("Help.").output, ran) == ("Done.", [900])


def test_a_tool_that_pauses_itself_goes_on_as_one_step():
    def refund(ctx: RunContext, amount: int) -> str:
        """Pays money back."""
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return "paid"

    kv, model = client(ASK), Model(call("refund", amount=900), "Done.")
    bot = agent(kv, model, settings={"on_ask": "pause"}, tools=[refund], output_type=MAY_PAUSE)
    assert resume(bot, bot.run_sync("Help."), approve_all=True).output == "Done."
    model.replies = [call("refund", amount=9), "Done."]
    assert resume(bot, bot.run_sync("Help."), approve_all=True).output == "Done."
    assert statuses(kv, "refund") == ["success", "success"]


def test_an_external_tool_is_judged_before_it_leaves_and_gets_its_result():
    schema = {"type": "object", "properties": {"amount": {"type": "integer"}}}
    toolsets = [ExternalToolset([ToolDefinition(name="refund", parameters_json_schema=schema)])]
    kv = client(NO_BIG_REFUND, log_payloads="full")
    model = Model(allowed := call("refund", amount=9), call("refund", amount="900"), "Done.")
    bot = agent(kv, model, toolsets=toolsets, output_type=MAY_PAUSE)
    with pytest.raises(KyvvuBlockedError):
        resume(bot, bot.run_sync("Help."), calls={allowed["call_id"]: {"paid": 9}})
    paid, blocked = (each["output"] for each in kv.records if each["step_name"] == "refund")
    assert (paid["result"], blocked["status"]) == ({"paid": 9}, "blocked")


def test_a_forbidden_native_tool_is_withheld():
    kv, model = client({"name": "Offline", "tool": "web_search"}), Model("Done.")
    assert agent(kv, model, [WebSearch(local=False)]).run_sync("Help.").output == "Done."
    assert (model.requests[0].get("tools"), statuses(kv, "web_search")) == (None, ["blocked"])


def test_a_native_call_joins_the_path_before_the_calls_beside_it():
    kv, ran = client(NO_REFUND_AFTER_LOOK_UP), []
    model = Model([SEARCH, call("refund", amount=9)])
    bot = agent(kv, model, [WebSearch(local=False)], tools=shop(ran))
    with pytest.raises(KyvvuBlockedError):
        bot.run_sync("Help.")
    assert model.requests[0]["tools"][0]["type"] == "web_search"
    assert (ran, statuses(kv, "web_search")) == ([], ["success"])


def test_run_stream_pauses():
    model, ran = Model(call("refund", amount=900), "Done."), []
    bot = agent(
        client(ASK), model, settings={"on_ask": "pause"}, tools=shop(ran), output_type=MAY_PAUSE
    )

    async def stream():
        async with bot.run_stream("Help.") as result:
            asked = await result.get_output()
        answers = asked.build_results(approve_all=True)
        return await bot.run(message_history=result.all_messages(), deferred_tool_results=answers)

    assert (wait(stream()).output, ran) == ("Done.", [900])


def test_a_stream_that_is_left_early_has_its_text_on_record():
    kv = client(log_payloads="full")

    async def stream():
        async with agent(kv, Model("All |is |well.")).run_stream("Help.") as result:
            async for _ in result.stream_text(debounce_by=None):
                break

    wait(stream())
    [answer] = [each for each in kv.records if each["step_name"] == "agent_response"]
    assert answer["input"]["text"].startswith("All ")


def test_a_sync_stream_is_governed():
    kv, ran = client(NO_SECRET), []
    bot = agent(kv, Model(call("look_up", order="a"), "All |is |well."), tools=shop(ran))
    assert bot.run_stream_sync("Help.").get_output() == "All is well."
    assert statuses(kv, "look_up") == statuses(kv, "agent_response") == ["success"]
