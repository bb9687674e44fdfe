"""State that CrewAI restores comes with the history of the task that made it, or is refused."""

import asyncio
from pathlib import Path

import pytest
from crew_support import Model, agent, call, crew_of, task
from crewai import Agent, CheckpointConfig, Crew
from crewai.context import ExecutionContext, apply_execution_context
from crewai.events import crewai_event_bus
from crewai.flow import Flow, listen, start
from crewai.flow.persistence import SQLiteFlowPersistence, persist
from crewai.hooks import InterceptionPoint
from crewai.tools import BaseTool
from support import client, policy

from kyvvu_core import KyvvuBlockedError
from kyvvu_crewai import CrewAborted, KyvvuCrewAIListener

NO_WRITE_AFTER_A_READ = policy(
    "tainted_path_block",
    taint_kind="step.resource",
    taint_verb="GET",
    target_kinds=["step.resource"],
    target_verb="POST",
)
tainted = lambda: pytest.raises(KyvvuBlockedError, match="read_payroll")  # noqa: E731
refused = lambda: pytest.raises(CrewAborted, match=r"would be (lost|judged without)")  # noqa: E731
published = []


class ReadPayroll(BaseTool):
    name: str = "read_payroll"
    description: str = "Read."

    def _run(self):
        return "4200"


class Publish(BaseTool):
    name: str = "publish"
    description: str = "Publish."

    def _run(self):
        published.append(1)
        return "Published."


@pytest.fixture
def restart():
    """Closes the listener, and opens one of a new client on the same journal."""
    opened = []

    def open_one(*policies, journal="journal.db"):
        for listener in opened:
            listener.close()
        policies = policies or [NO_WRITE_AFTER_A_READ]
        kv = client(*policies, log_location=journal, read_only_tools=["read_payroll"])
        opened.append(KyvvuCrewAIListener(kv))
        return opened[-1]

    published.clear()
    return open_one


class Report(Flow):
    """Reads on its first run. Later it publishes, unless it is told to wait."""

    @start()
    def work(self):
        if "payroll" not in self.state:
            self.state["payroll"] = ReadPayroll().run()
        elif not self.state.pop("waits", False):
            Publish().run()


@pytest.fixture(params=["class", "method"])
def saved(request):
    """Makes flows that save their state."""
    store = SQLiteFlowPersistence("flows.db")

    @persist(store)
    class ByClass(Flow):
        @start()
        def work(self):
            Report.work(self)

    class ByMethod(Flow):
        @persist(store)
        @start()
        def work(self):
            Report.work(self)

    return ByClass if request.param == "class" else lambda: ByMethod(persistence=store)


def first_run(make):
    (flow := make()).kickoff()
    return flow.state["id"]


RESTORES = {
    "id": lambda flow, id: flow.kickoff({"id": id}),
    "async": lambda flow, id: asyncio.run(flow.kickoff_async({"id": id})),
    "stream": lambda flow, id: list(flow.stream_events({"id": id})),
    "fork": lambda flow, id: flow.kickoff(restore_from_state_id=id),
    "named fork": lambda flow, id: flow.kickoff({"id": "new"}, restore_from_state_id=id),
}
every_restore = pytest.mark.parametrize("restore", RESTORES.values(), ids=RESTORES)


@every_restore
def test_a_restored_flow_keeps_its_taint_in_another_process(restore, saved, restart):
    restart()
    id = first_run(saved)
    restart()
    for _ in range(2):  # A block does not free the state of its history.
        with tainted():
            restore(saved(), id)
    assert published == []


def test_a_fork_that_is_restored_by_its_own_id_keeps_the_taint(saved, restart):
    restart()
    (fork := saved()).kickoff({"waits": True}, restore_from_state_id=first_run(saved))
    restart()
    with tainted():
        saved().kickoff({"id": fork.state["id"]})


def test_an_id_that_a_hook_supplies_sheds_nothing(saved, restart, other_hook):
    restart()
    id = first_run(saved)
    other_hook(InterceptionPoint.INPUT, lambda context: {"id": id})
    with refused():
        saved().kickoff()
    assert published == []


def test_flows_with_different_ids_share_nothing(saved, restart):
    restart()
    saved().kickoff({"id": "ann"})
    saved().kickoff({"id": "bob", "payroll": "made up"})
    assert published == [1]


def test_a_gate_does_not_last_into_the_next_run(restart):
    listener = restart(policy("step_requires_gate", target_kinds=["step.resource"]))

    @persist(SQLiteFlowPersistence("flows.db"))
    class Gated(Flow):
        @start()
        def work(self):
            if self.state.pop("approves", False):
                listener.gate("review", decision="pass")
            Publish().run()

    Gated().kickoff({"id": "a", "approves": True})
    with pytest.raises(KyvvuBlockedError):
        Gated().kickoff({"id": "a"})
    assert published == [1]


@every_restore
@pytest.mark.parametrize("loss", ["other journal", "ended", "in a task that ended"])
def test_state_whose_history_is_gone_is_refused(loss, restore, saved, restart):
    listener = restart()
    if loss == "in a task that ended":
        with listener.kyvvu.task():
            id = first_run(saved)
    else:
        id = first_run(saved)
    if loss == "ended":
        listener.end_flow(id)
        assert listener.kyvvu.records[-1]["kind"] == "task.end"
    elif loss == "other journal":
        listener = restart(journal="other.db")
    with refused():
        restore(saved(), id)
    assert published == []


def test_the_caller_may_accept_the_loss(saved, restart):
    id = first_run(saved)
    with restart().without_history():
        saved().kickoff({"id": id})
    saved().kickoff({"id": id})
    assert published == [1, 1]


def test_a_callers_task_may_restore_only_its_own_state(saved, restart):
    kv = restart().kyvvu
    elsewhere = first_run(saved)
    with kv.task(), refused():
        saved().kickoff({"id": elsewhere})
    with kv.task(), tainted():
        saved().kickoff({"id": first_run(saved)})
    assert published == []


def test_a_flow_object_that_runs_again_sheds_nothing(saved, restart):
    kv = restart().kyvvu
    for flow, outcome in ((saved(), tainted), (Report(), refused)):
        flow.kickoff()
        with outcome():
            flow.kickoff()
    with kv.task(), tainted():
        (flow := Report()).kickoff()
        flow.kickoff()
    assert published == []


def test_a_flow_object_that_holds_only_its_inputs_may_run_again(restart):
    class Greeting(Flow):
        @start()
        def greet(self):
            return f"Hello, {self.state['name']}."

    listener, flow = restart(), Greeting()
    assert [flow.kickoff({"name": name}) for name in "AB"] == ["Hello, A.", "Hello, B."]
    assert listener.kyvvu.active_task_ids == []


@pytest.fixture(autouse=True)
def _checkpoints_are_written_at_once(monkeypatch):
    """CrewAI writes them in the background, where the next step can get in the way."""
    emit = crewai_event_bus.emit

    def emit_and_wait(source, event):
        handled = emit(source, event)
        if handled and event.type in ("task_completed", "method_execution_finished"):
            handled.result(30)
        return handled

    monkeypatch.setattr(crewai_event_bus, "emit", emit_and_wait)
    yield
    # Restoring leaves the checkpoint's context in this thread.
    crewai_event_bus.reset_runtime_state()
    apply_execution_context(ExecutionContext())


def first_checkpoint():
    (found,) = Path("checkpoints").rglob("*_p-none.json")  # The one with no parent.
    return CheckpointConfig(restore_from=found)


def checkpointing(event):
    return {"checkpoint": CheckpointConfig(location="checkpoints", on_events=[event])}


class TwoSteps(Flow):
    @start()
    def read(self):
        return ReadPayroll().run()

    @listen(read)
    def publish(self, payroll):
        return Publish().run()


def two_tasks(**options):
    reader = agent(Model(call("read_payroll"), "It is 4200."), [ReadPayroll()])
    writer = agent(Model(call("publish")), [Publish()], role="Writer")
    return crew_of(task(reader), task(writer, "Publish it."), **options)


CHECKPOINTED = {
    "flow": (TwoSteps, TwoSteps, "method_execution_finished"),
    "crew": (Crew, two_tasks, "task_completed"),
}


@pytest.mark.parametrize("way", ["from_checkpoint", "fork", "kickoff", "other journal"])
@pytest.mark.parametrize(("cls", "make", "event"), CHECKPOINTED.values(), ids=CHECKPOINTED)
def test_a_checkpoint_keeps_its_history(cls, make, event, way, restart):
    restart()
    with tainted():
        make(**checkpointing(event)).kickoff()
    restart(journal="other.db" if way == "other journal" else "journal.db")
    with refused() if way == "other journal" else tainted():
        if way in ("from_checkpoint", "fork"):
            getattr(cls, way)(first_checkpoint()).kickoff()
        else:
            make().kickoff(from_checkpoint=first_checkpoint())
    assert published == []


def test_a_refused_checkpoint_is_refused_again(restart):
    TwoSteps(**checkpointing("method_execution_finished")).kickoff()
    restart()
    restored = TwoSteps.from_checkpoint(first_checkpoint())
    for _ in range(2):
        with refused():
            restored.kickoff()


def test_an_agent_that_is_restored_without_its_crew_is_refused(restart):
    restart()
    model = Model(call("read_payroll"), "It is 4200.")
    task(agent(model, [ReadPayroll()], **checkpointing("task_completed"))).execute_sync()
    with refused():
        Agent.from_checkpoint(first_checkpoint()).kickoff("Go on.")


def test_a_replay_that_restores_earlier_outputs_needs_their_task(restart):
    listener = restart(policy("execution_max_steps", kind="step.resource", max_steps=2))
    reader = agent(Model(call("read_payroll"), "It is 4200."), [ReadPayroll()])
    replies = [call("publish"), "Done."] * 3
    work = crew_of(task(reader), task(agent(Model(*replies), [Publish()], "Writer"), "Go."))
    replay = lambda: work.replay(str(work.tasks[1].id))  # noqa: E731
    with listener.kyvvu.task(), pytest.raises(KyvvuBlockedError):
        work.kickoff()
        replay()
    with refused():
        replay()
    assert published == [1]


@pytest.mark.skipif(not hasattr(Agent, "as_flow"), reason="this CrewAI has no talking agents")
def test_a_conversation_is_one_task(restart):
    restart()
    model = Model(call("read_payroll"), "It is 4200.", call("publish"))
    chat = agent(model, [ReadPayroll(), Publish()], conversational=True).as_flow()
    chat.handle_turn("Read it.")
    with tainted():
        chat.handle_turn("Publish it.")
    assert published == []
