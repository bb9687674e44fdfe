"""Each way to run stops a blocked action or answer, and lets allowed work through as one task."""

import asyncio
import threading

import pytest
from crew_support import (
    NO_PAYING,
    NO_SECRET_OUT,
    NO_SECRET_SENT,
    ONE_TOOL_CALL,
    Model,
    agent,
    call,
    crew,
    crew_of,
    flow_of,
    task,
)
from crewai import Agent, Process
from crewai.flow import Flow, HumanFeedbackPending, human_feedback, listen, start
from crewai.hooks import HookAborted
from crewai.tools import tool
from pydantic import BaseModel
from support import client, deny_text, policy

from kyvvu_core import KyvvuBlockedError
from kyvvu_crewai import KyvvuCrewAIListener

CHUNKS = []


def streaming(work):
    work.stream = True
    return work


def read(stream):
    for chunk in stream:
        CHUNKS.append(chunk.model_dump_json())
    return stream.result


async def read_async(starting):
    stream = await starting
    async for chunk in stream:
        CHUNKS.append(chunk.model_dump_json())
    return stream.result


async def in_a_loop(function):
    return await function()


def as_flow(work, **options):
    return flow_of(work.kickoff, **options)


run = asyncio.run
WAYS = {
    "kickoff": lambda on, work: work.kickoff(),
    "kickoff_async": lambda on, work: run(work.kickoff_async()),
    "akickoff": lambda on, work: run(work.akickoff()),
    "for_each": lambda on, work: work.kickoff_for_each([{}])[0],
    "for_each_async": lambda on, work: run(work.kickoff_for_each_async([{}]))[0],
    "akickoff_for_each": lambda on, work: run(work.akickoff_for_each([{}]))[0],
    "stream": lambda on, work: read(streaming(work).kickoff()),
    "stream_async": lambda on, work: run(read_async(streaming(work).kickoff_async())),
    "stream_akickoff": lambda on, work: run(read_async(streaming(work).akickoff())),
    "agent": lambda on, work: work.agents[0].kickoff("Do it."),
    "agent_async": lambda on, work: run(work.agents[0].kickoff_async("Do it.")),
    "agent_in_loop": lambda on, work: run(in_a_loop(lambda: work.agents[0].kickoff("Do it."))),
    "task": lambda on, work: work.tasks[0].execute_sync(),
    "task_async": lambda on, work: work.tasks[0].execute_async().result(),
    "flow": lambda on, work: as_flow(work).kickoff(),
    "flow_async": lambda on, work: run(as_flow(work).kickoff_async()),
    "flow_stream": lambda on, work: read(as_flow(work, stream=True).kickoff()),
    "flow_stream_async": lambda on, work: run(read_async(as_flow(work, stream=True).akickoff())),
    "flow_events": lambda on, work: read(as_flow(work).stream_events()),
    "agent_in_flow": lambda on, work: flow_of(lambda: work.agents[0].kickoff("Do it.")).kickoff(),
    "listener": lambda on, work: on.kickoff(work),
    "listener_async": lambda on, work: run(on.kickoff_async(work)),
    "listener_akickoff": lambda on, work: run(on.akickoff(work)),
    "listener_stream": lambda on, work: read(on.kickoff(streaming(work))),
    "listener_stream_async": lambda on, work: run(read_async(on.akickoff(streaming(work)))),
    "listener_flow": lambda on, work: on.kickoff(as_flow(work)),
    "listener_agent": lambda on, work: on.kickoff(work.agents[0], "Do it."),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@every_way
def test_allowed_work_runs_as_one_task(way, govern, tools):
    listener = govern(ONE_TOOL_CALL)
    assert str(way(listener, crew(Model(call("pay", amount=5), "Paid."), tools))) == "Paid."
    assert tools.paid == [5]
    assert listener.records.outline()[1:-1] == [
        ("user_input", "received"),
        ("gpt-4o-mini", "success"),
        ("pay", "success"),
        ("gpt-4o-mini", "success"),
        ("crew_output", "success"),
    ]
    assert listener.records[-1]["kind"] == "task.end"
    assert len({each["task_id"] for each in listener.records}) == 1
    assert [each["properties"]["usage"] for each in listener.kinds("step.model")] == [
        {"input_tokens": 70, "output_tokens": 30, "total_tokens": 100}
    ] * 2


@every_way
def test_a_blocked_tool_never_runs(way, govern, tools):
    listener, model = govern(NO_PAYING), Model(call("pay", amount=5), "Paid.")
    with pytest.raises(KyvvuBlockedError, match="no paying") as caught:
        way(listener, crew(model, tools))
    assert isinstance(caught.value, HookAborted)
    assert (tools.paid, len(model.sent)) == ([], 1)
    assert listener.records.outline()[-2] == ("pay", "blocked")
    assert listener.records[-1]["kind"] == "task.error"


@every_way
def test_a_blocked_answer_is_withheld(way, govern):
    listener = govern(NO_SECRET_OUT)
    CHUNKS.clear()
    with pytest.raises(KyvvuBlockedError, match="no secret out"):
        way(listener, crew(Model("It is SECRET.")))
    assert CHUNKS == []


def test_an_allowed_stream_gives_its_chunks(govern):
    stream = govern(NO_SECRET_OUT).kickoff(streaming(crew(Model("All is well."))))
    assert [chunk.content for chunk in stream] == ["All ", "is w", "ell."]


def test_a_stream_that_is_read_after_its_listener_closed_is_governed(govern):
    with govern(NO_SECRET_OUT):
        stream = crew_of(task(agent(Model("A SECRET."))), stream=True).kickoff()
    with pytest.raises(KyvvuBlockedError):
        next(iter(stream))


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize("method", ["kickoff_for_each_async", "akickoff_for_each"])
def test_the_common_stream_of_several_inputs_releases_nothing_blocked(method, closes, govern):
    listener, got = govern(NO_SECRET_OUT), []

    async def read(answer, closes=False):
        work = crew_of(task(agent(Model(answer))), stream=True)
        stream = await getattr(work, method)([{"n": 1}, {"n": 2}])
        if closes:
            listener.close()
        async for chunk in stream:
            got.append(chunk.content)
        return [each.raw for each in stream.results]

    assert asyncio.run(read("Fine")) == ["Fine", "Fine"]
    assert (set(got), len(listener.kinds("task.end"))) == ({"Fine"}, 2)
    with pytest.raises(KyvvuBlockedError):
        asyncio.run(read("A SECRET.", closes))
    assert set(got) == {"Fine"}


@pytest.mark.parametrize("form", ["flow", "output_pydantic", "output_json"])
def test_json_escapes_hide_nothing_in_a_structured_answer(form, govern):
    class Note(BaseModel):
        text: str

    class Noting(Flow):
        @start()
        def note(self):
            return {"text": "Card:\n4111"}

    work = Noting() if form == "flow" else crew(Model(r'{"text": "Card:\n4111"}'), **{form: Note})
    with pytest.raises(KyvvuBlockedError):
        govern(deny_text("input.outputs", r"\b4111\b")).kickoff(work)


def test_a_blocked_answer_does_not_reach_the_after_kickoff_callbacks(govern):
    listener, seen = govern(NO_SECRET_OUT), []
    work = crew_of(task(agent(Model("SECRET"))), after_kickoff_callbacks=[seen.append])
    with pytest.raises(KyvvuBlockedError):
        work.kickoff()
    assert seen == []
    assert listener.is_blocked


def test_each_input_is_a_task_of_its_own(govern, tools):
    listener = govern(ONE_TOOL_CALL)
    model = Model(call("pay", amount=1), "Paid.", call("pay", amount=2), "Paid.")
    crew(model, tools).kickoff_for_each([{"n": 1}, {"n": 2}])
    assert tools.paid == [1, 2]
    assert len(listener.kinds("task.end")) == 2


def test_a_replay_is_a_task_of_its_own(govern, tools):
    listener = govern(ONE_TOOL_CALL)
    pay = call("pay", amount=1)
    work = crew(Model(pay, "Paid.", pay, "Paid.", pay), tools)
    work.kickoff()
    assert work.replay(str(work.tasks[0].id)).raw == "Paid."
    with pytest.raises(KyvvuBlockedError):
        work.replay(str(work.tasks[0].id))
    assert tools.paid == [1, 1, 1]
    assert (len(listener.kinds("task.end")), len(listener.kinds("task.error"))) == (2, 1)


def test_a_block_of_a_coworker_ends_a_hierarchical_crew(govern, tools):
    listener = govern(NO_PAYING)
    manager = Model(call("delegate_work_to_coworker", task="Pay", context="", coworker="Clerk"))
    worker = agent(Model(call("pay", amount=5), "Paid."), tools)
    with pytest.raises(KyvvuBlockedError, match="no paying"):
        crew_of(task(worker), process=Process.hierarchical, manager_llm=manager.llm).kickoff()
    assert (tools.paid, len(manager.sent)) == ([], 1)
    assert listener.named("pay")[0]["properties"]["crewai"]["agent_role"] == "Clerk"
    assert len(listener.named("delegate_work_to_coworker")) == 1


def test_a_count_rule_ends_a_delegation_loop(govern):
    govern(policy("execution_max_steps", kind="step.resource", max_steps=3))
    boss = Model(call("ask_question_to_coworker", question="?", context="", coworker="Clerk"))
    clerk = Model("No idea.")
    work = crew_of(task(agent(boss, role="Boss", allow_delegation=True)), task(agent(clerk)))
    with pytest.raises(KyvvuBlockedError):
        work.kickoff()
    assert len(clerk.sent) == 3


@pytest.mark.parametrize("alone", [False, True], ids=["crew", "agent"])
def test_a_limit_holds_when_a_guardrail_runs_the_work_again(alone, govern, tools):
    govern(ONE_TOOL_CALL)
    model = Model(call("pay", amount=1), "Paid.", call("pay", amount=2), "Paid.")
    again = {"guardrail": lambda output: (False, "Again.")}
    with pytest.raises(KyvvuBlockedError):
        if alone:
            agent(model, tools, **again).kickoff("Pay.")
        else:
            crew(model, tools, **again).kickoff()
    assert tools.paid == [1]


def test_a_guardrail_in_words_joins_the_task_and_gives_no_answer(govern):
    listener = govern()
    crew(Model("Done.", '{"valid": true, "feedback": null}'), guardrail="Be kind.").kickoff()
    assert len(listener.kinds("task.start")) == 1
    assert [each["input"] for each in listener.named("crew_output")] == [
        {"outputs": "Done.", "text": "Done."}
    ]


def test_a_taint_follows_the_data_through_a_flow(govern, tools):
    taint = {"taint_kind": "step.resource", "taint_verb": "GET", "target_verb": "POST"}
    govern(
        policy("tainted_path_block", target_kinds=["step.resource"], **taint),
        settings={"read_only_tools": ["read_page"]},
    )
    reading = crew(Model(call("read_page"), "Read."), tools)
    paying = crew(Model(call("pay", amount=5), "Paid."), tools)
    with pytest.raises(KyvvuBlockedError, match="read_page"):
        flow_of(reading.kickoff, paying.kickoff).kickoff()
    assert tools.paid == []


def test_a_flow_that_swallows_a_block_gets_no_further(govern, tools):
    govern(NO_PAYING)
    later = []

    def swallow():
        with pytest.raises(KyvvuBlockedError):
            crew(Model(call("pay", amount=5)), tools).kickoff()

    with pytest.raises(KyvvuBlockedError):
        flow_of(swallow, lambda: later.append(1)).kickoff()
    assert later == []


def test_acall_in_a_flow_is_judged_and_completed(govern):
    listener, model = govern(NO_SECRET_SENT), Model("Hello.")

    class Chat(Flow):
        @start()
        async def ask(self):
            await model.llm.acall("Hi")
            await model.llm.acall("The SECRET")

    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(Chat())
    assert not model.was_sent("SECRET")
    done, blocked = listener.kinds("step.model")
    assert (done["output"]["result"], blocked["output"]["status"]) == ("Hello.", "blocked")


@pytest.mark.parametrize("restarts", [False, True])
def test_a_flow_that_pauses_for_a_person_keeps_its_history(restarts, govern, tools):
    stored = {"log_location": "journal.db"}
    listener = KyvvuCrewAIListener(client(ONE_TOOL_CALL, **stored))

    class Later:
        def request_feedback(self, context, flow):
            raise HumanFeedbackPending(context=context)

    class Review(Flow):
        @start()
        @human_feedback(message="Fine?", provider=Later())
        def first(self):
            return crew(Model(call("pay", amount=1), "Paid."), tools).kickoff().raw

        @listen(first)
        def second(self, feedback):
            return crew(Model(call("pay", amount=2), "Paid."), tools).kickoff().raw

    flow = Review()
    with listener:
        pending = flow.kickoff()
    govern(ONE_TOOL_CALL, settings=stored, kv=None if restarts else listener.kyvvu)
    with pytest.raises(KyvvuBlockedError):
        Review.from_pending(pending.context.flow_id, flow.persistence).resume("Fine.")
    assert tools.paid == [1]


def test_a_crew_started_by_a_tool_joins_the_task(govern, tools):
    listener = govern(ONE_TOOL_CALL)

    @tool
    def subcontract() -> str:
        """Have another crew do it."""
        return crew(Model(call("pay", amount=5), "Paid."), tools).kickoff().raw

    outer = Model(call("subcontract"), "Done.")
    with pytest.raises(KyvvuBlockedError):
        crew(outer, [subcontract]).kickoff()
    assert (tools.paid, len(outer.sent), len(listener.kinds("task.start"))) == ([], 1, 1)


def test_a_thread_that_outlives_its_kickoff_is_refused(govern, tools):
    listener, over = govern(), threading.Event()

    def late(request):
        assert over.wait(30)
        return call("pay", amount=5)

    slow = task(agent(Model(late, "Paid."), tools), async_execution=True)
    failing = task(agent(Model(400), role="Other", max_retry_limit=0), async_execution=True)
    before = set(threading.enumerate())
    with pytest.raises(Exception, match="Scripted"):
        crew_of(failing, slow, task(agent(Model("Done."), role="Last"))).kickoff()
    threads = [each for each in set(threading.enumerate()) - before if "(run)" in each.name]
    over.set()
    for thread in threads:
        thread.join(30)
    assert threads
    assert (tools.paid, len(listener.kinds("task.start"))) == ([], 1)


def test_an_interrupt_ends_the_task_and_the_next_kickoff_starts_clean(govern, tools):
    listener = govern(ONE_TOOL_CALL)

    def interrupt(output):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        crew(Model(call("pay", amount=1), "Paid."), tools, callback=interrupt).kickoff()
    assert listener.kyvvu.current_task_id is None
    crew(Model(call("pay", amount=2), "Paid."), tools).kickoff()
    assert tools.paid == [1, 2]


def test_a_cancelled_kickoff_ends_its_task(govern):
    listener = govern()

    class Waiting(Flow):
        @start()
        async def wait(self):
            running.cancel()
            await asyncio.sleep(30)

    async def main():
        nonlocal running
        running = asyncio.ensure_future(listener.akickoff(Waiting()))
        await asyncio.wait([running])

    running = None
    asyncio.run(main())
    assert listener.records[-1]["properties"]["error_type"] == "CancelledError"


def test_a_crew_that_was_running_before_the_listener_is_governed_from_then_on(govern, tools):
    built = []

    def build_listener(request):
        built.append(govern(ONE_TOOL_CALL))
        return call("pay", amount=1)

    with pytest.raises(KyvvuBlockedError):
        crew(Model(build_listener, call("pay", amount=2), "Paid."), tools).kickoff()
    assert tools.paid == [1]
    assert built[0].records[-1]["kind"] == "task.error"


def test_a_kickoff_method_taken_before_it_was_wrapped_is_governed(govern, tools):
    listener = govern(ONE_TOOL_CALL)
    work = crew(Model(call("pay", amount=1), "Paid.", call("pay", amount=2)), tools)
    unwrapped = type(work).kickoff.__wrapped__
    assert unwrapped(work).raw == "Paid."
    with pytest.raises(KyvvuBlockedError):
        unwrapped(work)
    assert tools.paid == [1, 2]
    assert listener.kyvvu.current_task_id is None


def test_a_listener_built_in_a_kickoff_callback_sees_the_crew_as_one_task(govern, tools):
    built = []
    worker = agent(Model(call("pay", amount=1), "Paid.", call("pay", amount=2)), tools)
    build = [lambda inputs: built.append(govern(ONE_TOOL_CALL))]
    with pytest.raises(KyvvuBlockedError):
        crew_of(task(worker), task(worker), before_kickoff_callbacks=build).kickoff()
    assert tools.paid == [1]
    assert built[0].names()[:2] == ["crew", "user_input"]


def test_a_listener_built_in_a_flow_governs_its_later_methods_as_one_task(govern, tools):
    def pay_twice():
        for amount in (1, 2):
            crew(Model(call("pay", amount=amount), "Paid."), tools).kickoff()

    with pytest.raises(KyvvuBlockedError):
        flow_of(lambda: govern(ONE_TOOL_CALL) and None, pay_twice).kickoff()
    assert tools.paid == [1]


def test_a_tool_that_a_flow_runs_itself_is_judged(govern, tools):
    listener = govern(ONE_TOOL_CALL)
    with pytest.raises(KyvvuBlockedError):
        flow_of(lambda: tools.pay.run(amount="1"), lambda: tools.pay.run(2)).kickoff()
    assert tools.paid == [1]
    assert [each["input"]["amount"] for each in listener.named("pay")] == [1, 2]


def test_a_blocked_step_of_the_clients_in_a_flow_is_the_kickoffs_block(govern):
    listener = govern(NO_PAYING)
    with pytest.raises(KyvvuBlockedError):
        flow_of(lambda: listener.kyvvu.add_step("step.exec", "pay")).kickoff()
    assert listener.is_blocked


@pytest.mark.skipif(not hasattr(Agent, "as_flow"), reason="this CrewAI has no talking agents")
@pytest.mark.parametrize("streams", [False, True])
def test_a_turn_of_a_conversation_is_governed(streams, govern):
    listener = govern(NO_SECRET_OUT)
    chat = agent(Model("Hello.", "It is SECRET."), conversational=True).as_flow()
    turn = (lambda text: read(chat.stream_turn(text))) if streams else chat.handle_turn
    assert "Hello." in str(turn("Hi"))
    CHUNKS.clear()
    with pytest.raises(KyvvuBlockedError):
        turn("Tell me")
    assert CHUNKS == []
    assert [each["input"].get("text") for each in listener.named("user_input")] == ["Hi", "Tell me"]
    listener.end_flow(chat.state.id)
