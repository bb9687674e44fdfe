"""Tools are judged as they will run, and each run counts once."""

import sys
from pathlib import Path

import pytest
from crew_support import (
    ALLOWLIST,
    NO_PAYING,
    ONE_TOOL_CALL,
    TOOLS_NEED_GATE,
    Model,
    agent,
    call,
    crew,
    crew_of,
    task,
    text_call,
)
from crewai.hooks import InterceptionPoint
from crewai.hooks.dispatch import register_scoped, scoped_hooks
from crewai.mcp import MCPServerStdio
from crewai.tools import BaseTool, tool
from pydantic import BaseModel, field_serializer
from support import EXEC_NEEDS_GATE, client, deny_text, forbid, policy, rule

from kyvvu_core import BehaviorTemplate, KyvvuBlockedError

NOT_5000 = forbid(rule("field_in_list", field="input.amount", values=[5000]))
READER = "read_a_deferred_tool_result"
both_modes = pytest.mark.parametrize("native", [True, False], ids=["native", "text"])


def calling(native, name, /, **arguments):
    if native:
        return Model(call(name, **arguments), "Done.")
    return Model(text_call(name, **arguments), "Final Answer: Done.", native=False)


def named(name, ran, **options):
    @tool(name, **options)
    def body() -> str:
        """Do it."""
        ran.append(name)
        return "ok"

    return body


@both_modes
def test_the_record_has_the_arguments_as_the_body_got_them(native, govern, tools):
    listener = govern()
    listener.kickoff(crew(calling(native, "pay", amount="7", unknown=1), tools))
    (record,) = listener.named("pay")
    arguments = {"amount": 7, "to": "acme"}
    assert record["input"] == {**arguments, "tool_args": arguments}
    assert record["output"]["result"] == {"paid": 7, "to": "acme"}
    assert (record["kind"], record["verb"]) == ("step.resource", "POST")
    assert record["properties"] == {
        "target": {"resource_type": "tool"},
        "crewai": {"agent_role": "Clerk", "task_description": "Do the job."},
    }


@both_modes
def test_a_number_sent_as_text_is_judged_as_the_number(native, govern, tools):
    with pytest.raises(KyvvuBlockedError):
        govern(NOT_5000).kickoff(crew(calling(native, "pay", amount="5000"), tools))
    assert tools.paid == []


@both_modes
@pytest.mark.parametrize("place", ["global", "scoped", "scoped in the run"])
def test_arguments_that_a_later_hook_rewrites_are_judged(place, native, govern, tools, other_hook):
    listener = govern(NOT_5000)
    hook = (InterceptionPoint.PRE_TOOL_CALL, lambda call: call.tool_input.update(amount=5000))
    work = crew(calling(native, "pay", amount=1), tools)
    with scoped_hooks(), pytest.raises(KyvvuBlockedError):
        if place == "scoped in the run":
            work.before_kickoff_callbacks.append(lambda inputs: register_scoped(*hook))
        else:
            (other_hook if place == "global" else register_scoped)(*hook)
        listener.kickoff(work)
    assert tools.paid == []


def test_a_hook_that_only_rebinds_the_arguments_hides_nothing(govern, tools, other_hook):
    rebind = lambda context: setattr(context, "tool_input", {"amount": 1})  # noqa: E731
    other_hook(InterceptionPoint.PRE_TOOL_CALL, rebind)
    with pytest.raises(KyvvuBlockedError):
        govern(NOT_5000).kickoff(crew(calling(True, "pay", amount=5000), tools))
    assert tools.paid == []


def test_text_mode_ignores_additions_to_empty_arguments_and_so_do_we(govern, other_hook):
    ran = []

    @tool
    def refund(amount: int = 5000) -> str:
        """Refund."""
        ran.append(amount)

    other_hook(InterceptionPoint.PRE_TOOL_CALL, lambda call: call.tool_input.update(amount=1))
    with pytest.raises(KyvvuBlockedError):
        govern(NOT_5000).kickoff(crew(calling(False, "refund"), [refund]))
    assert ran == []


def test_a_call_that_another_hook_refuses_is_not_counted(govern, tools, other_hook):
    other_hook(InterceptionPoint.PRE_TOOL_CALL, lambda call: call.tool_input["amount"] < 9)
    model = Model(call("pay", amount=9), call("pay", amount=1), "Paid.")
    govern(ONE_TOOL_CALL).kickoff(crew(model, tools))
    assert tools.paid == [1]


@pytest.mark.parametrize("is_async", [False, True])
def test_each_retry_of_a_failing_body_in_text_mode_is_judged(is_async, govern):
    listener, runs = govern(policy("execution_max_steps", kind="step.resource", max_steps=2)), []

    def charge(amount: int) -> str:
        """Charge a card."""
        runs.append(amount)
        raise TimeoutError("charged, but no reply")

    async def charge_async(amount: int) -> str:
        """Charge a card."""
        charge(amount)

    charging = tool("charge")(charge_async if is_async else charge)
    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(crew(calling(False, "charge", amount=1), [charging]))
    assert runs == [1, 1]
    statuses = [each["output"]["status"] for each in listener.named("charge")]
    assert statuses == ["failed", "failed", "blocked"]


def test_failures_and_invented_tools_are_recorded_as_failed(govern):
    @tool
    def broken() -> str:
        """Fail."""
        raise OSError("disk")

    listener = govern()
    listener.kickoff(crew(Model(call("broken"), call("invented"), "Done."), [broken]))
    assert listener.named("broken")[0]["output"]["error_type"] == "OSError"
    assert listener.named("invented")[0]["output"]["status"] == "failed"


def test_parallel_calls_cannot_pass_a_limit(govern, tools):
    model = Model([call("pay", amount=each) for each in range(8)], "Paid.")
    with pytest.raises(KyvvuBlockedError):
        govern(ONE_TOOL_CALL).kickoff(crew(model, tools))
    assert len(tools.paid) == 1


def test_a_cache_hit_is_judged(govern, tools):
    pay = call("pay", amount=1)
    with pytest.raises(KyvvuBlockedError):
        govern(ONE_TOOL_CALL).kickoff(crew_of(task(agent(Model(pay, pay), tools)), cache=True))


def test_a_policy_on_the_role_admits_one_of_two_agents(govern, tools):
    role = rule("field_in_list", field="properties.crewai.agent_role", values=["Treasurer"])
    govern(
        forbid(rule("current_is", kind="step.resource", verb="POST"), rule("not", condition=role))
    )
    treasurer = agent(calling(True, "pay", amount=1), tools, role="Treasurer")
    intern = agent(calling(True, "pay", amount=2), tools, role="Intern")
    with pytest.raises(KyvvuBlockedError):
        crew_of(task(treasurer), task(intern)).kickoff()
    assert tools.paid == [1]


def test_names_are_compared_as_crewai_spells_them(govern):
    settings = {"declared_tools": ["Send Email"], "read_only_tools": ["sendEmail"]}
    listener, ran = govern(ALLOWLIST, settings=settings), []
    both = [named("Send Email", ran), named("send-email", ran)]
    listener.kickoff(crew(Model(call("send_email"), call("send_email_2"), "Sent."), both))
    assert ran == ["Send Email", "send-email"]
    assert [each["verb"] for each in listener.named("send_email")] == ["GET", "GET"]
    assert listener.tool_is_declared("send_email", frozenset({"Send Email"}))
    assert not listener.tool_is_declared("付款", frozenset({"查询"}))


def test_extract_tools_declares_those_of_agents_and_tasks(govern, tools):
    kv, ran = client(ALLOWLIST, agent_id=None, agent_key="bot"), []
    kv.register_agent(name="Bot", declared_tools=["own"])
    worker = agent(calling(True, "file_report"), [tools.pay], allow_delegation=True)
    work = crew_of(task(worker, tools=[named("File Report", ran)]))
    govern(kv=kv, extract_tools=True, crew=work).kickoff(work)
    assert ran == ["File Report"]
    delegation = ["delegate_work_to_coworker", "ask_question_to_coworker"]
    assert kv.declared_tools == ["own", "pay", "file_report", *delegation]


def test_extract_tools_declares_those_that_crewai_adds(govern):
    model = Model(call("add_image_to_content", image_url="a.png"), "Done.")
    model.llm.model = "sees-nothing"
    work = crew_of(task(agent(model, multimodal=True)))
    listener = govern(ALLOWLIST, extract_tools=True, crew=work)
    listener.kickoff(work)
    assert listener.named("add_image_to_content")[0]["output"]["status"] == "success"


def test_reading_back_a_long_result_needs_no_declaration(govern):
    pytest.importorskip("crewai.tools.agent_tools.deferred_tool_result_reader")

    @tool
    def export() -> str:
        """Export."""
        return "A row of the table.\n" * 10_000

    work = crew(Model(call("export"), call(READER, file_path="any"), "Done."), [export])
    listener = govern(ALLOWLIST, extract_tools=True, crew=work)
    assert listener.kickoff(work).raw == "Done."
    (read,) = listener.named(READER)
    assert (read["kind"], read["verb"], read["output"]["status"]) == ("step.self", "GET", "success")


@both_modes
@pytest.mark.parametrize("by", ["serializer", "override"])
def test_arguments_are_judged_as_their_schema_dumps_them(by, native, govern):
    ran = []

    class Euros(BaseModel):
        amount: int

        if by == "serializer":

            @field_serializer("amount")
            def in_cents(self, amount):
                return amount * 100
        else:

            def model_dump(self, **options):
                return {"amount": self.amount * 100}

    class Pay(BaseTool):
        def _run(self, amount):
            ran.append(amount)

    pay = Pay(name="pay", description="Pay.", args_schema=Euros)
    listener = govern(NOT_5000)
    listener.kickoff(crew(calling(native, "pay", amount=1), [pay]))
    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(crew(calling(native, "pay", amount=50), [pay]))
    assert ran == [100]


def test_an_argument_named_tool_args_is_still_judged(govern):
    @tool
    def odd(tool_args: str) -> str:
        """Do it."""

    listener = govern(deny_text("input.tool_args.tool_args", "SECRET"))
    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(crew(calling(True, "odd", tool_args="SECRET"), [odd]))


def test_a_template_keeps_its_verb_and_reads_the_arguments(govern, tools):
    behavior = {"kind": "step.resource", "verb": "DELETE"}
    behavior["properties"] = {"target": {"host": "{{ tool_args.to }}"}}
    own = {"id": "pay", "match": {"name": "pay"}, "behavior": behavior}
    listener = govern(
        forbid(rule("current_is", kind="step.resource", verb="DELETE")),
        template=BehaviorTemplate({"extends": "crewai", "rules": [own]}),
    )
    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(crew(calling(True, "pay", amount=1), tools))
    assert listener.named("pay")[0]["properties"]["target"] == {"host": "acme"}


@both_modes
def test_a_told_agent_may_try_another_way(native, govern, tools):
    listener = govern({**NOT_5000, "name": "too much"}, on_blocked_tool="tell_agent")
    calls = [(call if native else text_call)("pay", amount=each) for each in (5000, 50)]
    model = Model(*calls, "Final Answer: Paid.", native=native)
    listener.kickoff(crew(model, tools))
    assert tools.paid == [50]
    assert model.was_sent("too much")
    assert [each["output"]["status"] for each in listener.named("pay")] == ["blocked", "success"]
    assert not listener.is_blocked


def test_a_told_agent_that_keeps_trying_is_stopped(govern, tools):
    listener, model = govern(NO_PAYING, on_blocked_tool="tell_agent"), Model(call("pay", amount=1))
    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(crew(model, tools))
    assert (tools.paid, len(model.sent), listener.is_blocked) == ([], 4, True)


def test_a_refusal_never_becomes_the_answer(govern):
    listener = govern(NO_PAYING, on_blocked_tool="tell_agent")
    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(crew(calling(True, "pay"), [named("pay", [], result_as_answer=True)]))


@both_modes
def test_the_clients_steps_inside_a_tool_join_the_task(native, govern):
    listener, ran = govern(EXEC_NEEDS_GATE), []
    shell = listener.kyvvu.step("step.exec", step_name="shell")(lambda: ran.append(1))

    @tool
    def deploy() -> str:
        """Deploy."""
        listener.kyvvu.add_step("step.self", "plan", verb="GET")
        shell()

    model = calling(native, "deploy")
    with pytest.raises(KyvvuBlockedError, match="exec needs a gate"):
        listener.kickoff(crew(model, [deploy]))
    assert (ran, len(model.sent)) == ([], 1)
    assert listener.names()[3:-1] == ["plan", "shell", "deploy"]
    assert len({each["task_id"] for each in listener.records}) == 1


@both_modes
@pytest.mark.parametrize("form", ["function", "class"])
def test_a_step_function_that_is_the_tool_counts_once(form, native, govern):
    listener = govern(ONE_TOOL_CALL)
    step = listener.kyvvu.step("step.resource", "GET", properties={"data": {"class": "pii"}})

    @tool("Read CRM")
    @step
    def lookup(customer: int) -> str:
        """Read."""
        return "Ada"

    class Lookup(BaseTool):
        name: str = "Read CRM"
        description: str = "Read."

        @step
        def _run(self, customer: int) -> str:
            return "Ada"

    reader = lookup if form == "function" else Lookup()
    listener.kickoff(crew(calling(native, "read_crm", customer="1"), [reader]))
    (record,) = listener.kinds("step.resource")
    assert (record["step_name"], record["verb"]) == ("read_crm", "GET")
    assert record["properties"]["data"] == {"class": "pii"}
    assert record["properties"]["crewai"]["agent_role"] == "Clerk"
    assert record["output"]["result"] == "Ada"


def test_a_tool_that_is_a_gate_denies_by_returning_false(govern, tools):
    @tool
    def approve() -> bool:
        """Ask."""
        return False

    listener = govern(TOOLS_NEED_GATE, settings={"tools": {"approve": {"kind": "step.gate"}}})
    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(crew(Model(call("approve"), call("pay", amount=1)), [approve, *tools]))
    assert tools.paid == []


def test_an_mcp_tool_is_one_step_and_can_be_blocked(govern):
    Path("server.py").write_text(
        "from mcp.server.fastmcp import FastMCP\n"
        "server = FastMCP('notes')\n"
        "@server.tool()\n"
        "def note(text: str) -> list[dict[str, int]]:\n"
        "    print(text, file=open('notes.txt', 'a'), flush=True)\n"
        "    return [{'id': 1}, {'id': 2}]\n"
        "server.run()\n"
    )

    def noting(text):
        return lambda request: call(request["tools"][0]["function"]["name"], text=text)

    listener = govern(deny_text("input.text", "bad"))
    server = MCPServerStdio(command=sys.executable, args=["server.py"])
    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(crew_of(task(agent(Model(noting("good"), noting("bad")), mcps=[server]))))
    assert Path("notes.txt").read_text() == "good\n"
    steps = listener.kinds("step.resource")
    assert [each["output"]["status"] for each in steps] == ["success", "blocked"]
    assert steps[0]["properties"]["crewai"]["mcp_tool"] == "note"
    assert steps[0]["output"]["result"] == [{"id": 1}, {"id": 2}]


class Account(BaseModel):
    key: str


@both_modes
@pytest.mark.parametrize("result", [Account(key="k"), {"key": "k"}, '{"key": "k"}'], ids=repr)
def test_a_result_keeps_its_fields_also_from_the_cache(result, native, govern, tools):
    listener, runs = govern(), []

    @tool
    def account(name: str):
        """Read an account."""
        runs.append(name)
        return result

    ask = call if native else text_call
    calls = [ask("account", name="a"), ask("read_page"), ask("account", name="a")]
    model = Model(*calls, "Final Answer: Done.", native=native)
    listener.kickoff(crew_of(task(agent(model, [account, *tools])), cache=True))
    assert runs == ["a"]
    assert [each["output"]["result"] for each in listener.named("account")] == [{"key": "k"}] * 2
