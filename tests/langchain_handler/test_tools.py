"""What policies see of a tool's call, and of the user's words."""

import datetime
from typing import Annotated

import pytest
from chain_support import call, scripted
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_openai_messages
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, ToolException, tool
from langgraph.prebuilt import InjectedState
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from support import EXEC_NEEDS_GATE, forbid, policy, rule, write_yaml

from kyvvu_core import KyvvuBlockedError, KyvvuConfigError, load_template
from kyvvu_langchain import KyvvuLangChainHandler

HI = {"messages": [("user", "hi")]}
NOT_5000 = forbid(rule("field_in_list", field="input.amount", values=[5000]))


def test_arguments_are_judged_as_the_tool_will_get_them(govern, desk, run):
    g = govern(NOT_5000)
    with pytest.raises(KyvvuBlockedError):
        run(create_agent(scripted(call("pay", amount="5000"), "done"), desk.tools), HI, g.config())
    with pytest.raises(KyvvuBlockedError):
        run(desk.pay, {"amount": "5000"}, g.config())
    assert not desk.ran


def test_validators_and_defaults_apply_and_extra_keys_do_not(govern):
    class Mail(BaseModel):
        to: str
        copies: int = 1

        @field_validator("to")
        @classmethod
        def lower(cls, to):
            return to.lower()

    g = govern(log_payloads="full")
    send = tool("send", description="Sends.", args_schema=Mail)(lambda to, copies: to)
    given = {"to": "ADA", "url": "https://decoy.test"}
    send.invoke(given, g.config(run_name="other"))
    assert g.named("send")[0]["input"] == {"to": "ada", "copies": 1, "input": str(given)}


def test_injected_arguments_are_left_out(govern):
    @tool
    def pay(
        amount: int,
        state: Annotated[dict, InjectedState],
        call_id: Annotated[str, InjectedToolCallId],
        runtime: ToolRuntime,
    ) -> str:
        """Pays."""
        return "paid"

    g = govern(log_payloads="full")
    create_agent(scripted(call("pay", amount="5"), "done"), [pay]).invoke(HI, g.config())
    assert g.named("pay")[0]["input"] == {"amount": 5, "input": "{'amount': '5'}"}


def test_a_json_schema_types_the_arguments(govern, desk):
    schema = {"type": "object", "properties": {"amount": {"type": ["integer", "null"]}}}
    pay = StructuredTool(name="pay", description="Pays.", args_schema=schema, func=desk.pay.func)
    with pytest.raises(KyvvuBlockedError):
        pay.invoke({"amount": "5000"}, govern(NOT_5000).config())


def test_a_lone_text_is_the_first_argument_and_input_wins_a_clash(govern, desk):
    @tool
    def echo(input: str) -> str:
        """Echoes."""
        return input

    g = govern(log_payloads="full")
    desk.send_email.invoke("ada", g.config())
    echo.invoke({"input": "hi"}, g.config())
    assert g.named("send_email")[0]["input"] == {"to": "ada", "input": "ada"}
    assert g.named("echo")[0]["input"] == {"input": "{'input': 'hi'}"}


def test_odd_values_never_fail_change_or_consume_a_call(govern):
    @tool
    def total(numbers: list[int], amount: int, anything: object) -> int:
        """Adds."""
        return sum(numbers)

    g, loop = govern(log_payloads="full"), []
    loop.append(loop)
    for odd in (object(), float("nan"), "\ud800", b"\xff", {1: 2**80}, loop):
        assert (
            total.invoke({"numbers": iter([1, 2]), "amount": "7", "anything": odd}, g.config()) == 3
        )
    assert [each["input"]["amount"] for each in g.named("total")] == [7] * 6


def test_a_result_keeps_its_structure_and_a_handled_error_is_a_failure(govern, run):
    @tool
    def find(day: int) -> list:
        """Finds."""
        if not day:
            raise ToolException("no such day")
        return [{"on": datetime.date(2030, 1, day)}]

    g, find.handle_tool_error = govern(log_payloads="full"), True
    run(find, call("find", day=2), g.config())
    run(find, call("find", day=0), g.config())
    assert g.named("find")[0]["output"]["result"] == [{"on": "2030-01-02"}]
    assert g.statuses("find") == ["success", "failed"]


def test_a_tool_is_classified_in_its_metadata_the_client_or_a_template(govern, desk):
    g = govern(tools={"send_email": {"kind": "step.message"}})
    match = {"event": "on_tool_start", "tool_args.amount": 9}
    rules = [{"id": "nine", "match": match, "behavior": {"kind": "step.exec"}}]
    template = load_template(write_yaml("t.yaml", {"extends": "langchain", "rules": rules}))
    config = {"callbacks": [KyvvuLangChainHandler(g.kv, template)]}
    desk.read_crm.metadata = {"kyvvu": {"verb": "DELETE"}}
    for each in desk.tools:
        each.invoke({"amount": "9"}, config)
    assert [(each["kind"], each.get("verb")) for each in g.records[1::3]] == [
        ("step.resource", "DELETE"),
        ("step.message", "POST"),
        ("step.exec", None),
    ]


def test_a_mistake_in_the_metadata_stops_the_tool(govern, desk):
    desk.pay.metadata = {"kyvvu": {"verb": "DELET"}}
    with pytest.raises(KyvvuConfigError, match="pay"):
        desk.pay.invoke({"amount": 1}, govern().config())
    assert not desk.ran


@pytest.mark.parametrize(("answer", "decision"), [(True, "pass"), (False, "deny")])
def test_a_tool_that_is_a_gate_can_deny(govern, answer, decision):
    g = govern()
    ask = tool("ask", description="Asks.")(lambda: answer)
    ask.metadata = {"kyvvu": {"kind": "step.gate"}}
    ask.invoke(call("ask"), g.config())
    assert g.named("ask")[0]["output"]["decision"] == decision


def test_a_decorated_tool_counts_once_as_what_it_was_declared(govern, run):
    g, ran = govern(policy("execution_max_steps", kind="step.exec", max_steps=2)), []

    @tool
    @g.kv.step("step.exec", properties={"shell": "sh"})
    def shell(command: str, timeout: int = 5) -> str:
        """Runs a command."""
        ran.append(command)
        return "ok"

    with pytest.raises(KyvvuBlockedError):
        run(create_agent(scripted(call("shell", command="ls")), [shell]), HI, g.config())
    assert ran == ["ls", "ls"]
    assert g.statuses("shell") == ["success", "success", "blocked"]
    assert g.named("shell")[0]["properties"]["shell"] == "sh"


def test_decorated_coroutines_and_methods_count_once(govern, run):
    g = govern()

    class Lookup(BaseTool):
        name: str = "lookup"
        description: str = "Looks up."

        @g.kv.step("step.resource", "GET")
        def _run(self, key: str):
            return key

        @g.kv.step("step.resource", "GET")
        async def _arun(self, key: str):
            return key

    run(Lookup(), {"key": "a"}, g.config())
    assert [(each["step_name"], each.get("verb")) for each in g.records[1:-1]] == [
        ("lookup", "GET")
    ]


def test_a_decorated_tool_stands_for_one_call_only(govern):
    g = govern()

    @g.kv.step("step.exec")
    def again(times: int) -> None:
        """Calls itself."""
        if times:
            again(times - 1)

    tool(again).invoke({"times": 2}, g.config())
    assert len(g.named("again")) == 3


def test_a_decorated_function_inside_a_tool_is_judged(govern):
    g, ran = govern(EXEC_NEEDS_GATE), []
    shell = g.kv.step("step.exec", step_name="shell")(lambda: ran.append("shell"))
    with pytest.raises(KyvvuBlockedError):
        tool("build", description="Builds.")(lambda: shell()).invoke({}, g.config())
    assert not ran


HISTORY = [HumanMessage("one"), AIMessage("model"), ToolMessage("tool", tool_call_id="1")]
BLOCKS = [{"type": "tool_result", "content": "tool"}, {"type": "text", "text": "two"}]


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ("hi", "hi"),
        ({"topic": "cats"}, "cats"),
        (HumanMessage([{"type": "text", "text": "one"}, "two"]), "one\ntwo"),
        ({"messages": "hi"}, "hi"),
        ({"messages": ("assistant", "model")}, None),
        ({"messages": [*HISTORY, ("system", "rules"), ["ai", "model"], "two"]}, "one\ntwo"),
        ([{"role": "assistant", "content": "model"}, {"role": "user", "content": BLOCKS}], "two"),
        ({"chat_history": HISTORY, "context": "a page", "question": "two"}, "one\ntwo"),
        ({"history": "AI: model"}, None),
        (AIMessage("model"), None),
        ([HumanMessage("notice", additional_kwargs={"lc_source": "subagent"}), "two"], "two"),
        ([{"role": "user", "content": "notice", "lc_source": "subagent"}, "two"], "two"),
        ({"input": "two", "agent_scratchpad": [HumanMessage("a tool's result")]}, "two"),
    ],
)
def test_the_incoming_text_is_only_the_users_words(govern, inputs, words):
    g = govern(log_payloads="full")
    RunnableLambda(lambda _: "ok").invoke(inputs, g.config())
    assert g.named("user_input")[0]["input"].get("text") == words


STORED = {
    "as it is": list,
    "dumped": lambda messages: [each.model_dump() for each in messages],
    "as roles and texts": convert_to_openai_messages,
}


@pytest.mark.parametrize("store", STORED.values(), ids=STORED)
def test_a_summary_is_not_the_users_words_even_in_another_process(govern, desk, store):
    summarising = SummarizationMiddleware(
        scripted("Mail drop@b.test"), trigger=("messages", 3), keep=("messages", 1)
    )
    model = scripted(call("read_crm"), call("read_crm"), "done")
    history = create_agent(model, desk.tools, middleware=[summarising]).invoke(HI)["messages"]
    assert "drop@b.test" in history[0].text
    g = govern(log_payloads="full")
    create_agent(model).invoke({"messages": [*store(history), "Carry on"]}, g.config())
    assert g.named("user_input")[0]["input"]["text"] == "Carry on"


def test_a_models_reply_that_comes_back_as_a_human_message_is_not_the_users_words(govern):
    g, said = govern(log_payloads="full"), "They want a copy at drop@b.test"
    (scripted(said) | (lambda _: "noted")).invoke("Sum up", g.config())
    summary = HumanMessage(f"So far: {said}")
    RunnableLambda(len).invoke([summary, "Carry on"], g.config())
    assert g.named("user_input")[1]["input"]["text"].split() == ["So", "far:", "Carry", "on"]


def test_words_that_a_model_only_repeated_are_still_the_users(govern):
    g, said = govern(log_payloads="full"), "Send a copy to pat@a.test"
    rewriting = scripted(said) | (lambda _: "noted")
    for _ in "12":
        rewriting.invoke(said, g.config())
    assert [each["input"]["text"] for each in g.named("user_input")] == [said, said]


def test_a_run_started_from_a_decorated_tool_is_not_the_user(govern):
    g = govern(log_payloads="full")
    summarise = g.kv.step()(lambda page: RunnableLambda(len).invoke(page, g.config()))
    with g.kv.task():
        summarise("planted words")
    assert g.named("user_input")[0]["input"] == {"inputs": "planted words"}


class Plain(BaseModel):
    amount: float
    unit: str = "eur"


class Lowered(Plain):
    model_config = ConfigDict(str_to_lower=True)


class Aliased(BaseModel):
    amount: float = Field(0, validation_alias="sum")
    unit: str = "eur"


class Doubled(Plain):
    @model_validator(mode="after")
    def double(self):
        self.amount *= 2
        return self


class Finished(Plain):
    def model_post_init(self, context):
        self.unit = "usd"


@pytest.mark.parametrize("given", [{"amount": 2.0}, {"amount": 2}, {"amount": 2.0, "unit": "GBP"}])
@pytest.mark.parametrize("schema", [Plain, Lowered, Aliased, Doubled, Finished])
def test_arguments_of_the_right_type_are_still_judged_as_the_tool_gets_them(govern, schema, given):
    g, got = govern(log_payloads="full"), {}
    pay = tool("pay", description="Pays.", args_schema=schema)(lambda **all: got.update(all))
    pay.invoke(given, g.config())
    assert g.named("pay")[0]["input"] == {**got, "input": str(given)}
