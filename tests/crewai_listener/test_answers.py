"""A blocked answer reaches no file and no callback, and a callback's gate still counts."""

import asyncio
import os
from contextlib import nullcontext
from pathlib import Path

import crewai
import pytest
from crew_support import NO_SECRET_OUT, Model, agent, call, crew, crew_of, flow_of, task
from crewai import Task
from crewai.flow import Flow, HumanFeedbackPending, human_feedback, listen, start
from crewai.hooks import InterceptionPoint
from crewai.tasks.conditional_task import ConditionalTask
from packaging.version import Version
from support import forbid, policy, rule

from kyvvu_core import KyvvuBlockedError

ANSWERS = {"target_kinds": ["step.message"], "target_verb": "POST"}
AFTER_A_GATE = {"required_kind": "step.gate", **ANSWERS}
NEEDS_GATE = policy("step_requires_gate", **ANSWERS)
GATE_POLICIES = {
    "any": NEEDS_GATE,
    "guardrail": policy("step_requires_gate", gate_kind="guardrail", **ANSWERS),
    "predecessor": policy("step_requires_predecessor", **AFTER_A_GATE),
    "fresh": policy("step_directly_preceded_by", **AFTER_A_GATE),
    "dedicated": policy("step_requires_dedicated_predecessor", **AFTER_A_GATE),
    "for some text": forbid(
        rule("field_matches_regex", field="input.outputs", pattern="SECRET"),
        rule("not", condition=rule("step_requires_gate", **ANSWERS)),
    ),
}
WAYS = {
    "kickoff": lambda work: work.kickoff(),
    "akickoff": lambda work: asyncio.run(work.akickoff()),
    "for_each": lambda work: work.kickoff_for_each([{}])[0],
    "task": lambda work: work.tasks[0].execute_sync(),
    "task_async": lambda work: work.tasks[0].execute_async().result(),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
REPORT = Path("report.txt")
needs_artifacts = pytest.mark.skipif(
    "artifact" not in Task.model_fields, reason="this CrewAI has no artifacts"
)


def reporting(answer, **options):
    return crew(Model(answer), output_file=REPORT.name, **options)


@every_way
def test_a_blocked_answer_reaches_no_file_and_no_callback(way, govern):
    listener, seen = govern(NO_SECRET_OUT, NEEDS_GATE), []
    REPORT.write_text("Last week's.")
    with pytest.raises(KyvvuBlockedError, match="no secret out"):
        way(reporting("A SECRET.", callback=lambda output: seen.append(output)))
    assert (seen, REPORT.read_text()) == ([], "Last week's.")
    assert [each["output"]["status"] for each in listener.named("crew_output")] == ["blocked"]


def test_an_answer_that_a_taint_blocks_reaches_no_callback_of_the_crew(govern, tools):
    govern(policy("tainted_path_block", taint_kind="step.resource", **ANSWERS))
    seen, worker = [], agent(Model(call("read_page"), "Read."), tools)
    with pytest.raises(KyvvuBlockedError):
        crew_of(task(worker), task_callback=lambda output: seen.append(output)).kickoff()
    assert seen == []


def test_a_blocked_answer_is_not_in_the_crews_log_or_its_store_for_replay(govern):
    govern(NO_SECRET_OUT)
    work = crew_of(task(agent(Model("Fine.", "A SECRET."))), output_log_file="log.txt")
    work.kickoff()
    assert [each["output"]["raw"] for each in work._task_output_handler.load()] == ["Fine."]
    with pytest.raises(KyvvuBlockedError):
        work.kickoff()
    assert work._task_output_handler.load() == []
    assert "Fine." in (log := Path("log.txt").read_text()) and "SECRET" not in log


@every_way
@pytest.mark.skipif(
    Version(crewai.__version__) < Version("1.15.44"), reason="this CrewAI may call back first"
)
def test_a_callback_finds_an_allowed_answer_in_its_file(way, govern):
    listener, seen = govern(NO_SECRET_OUT), []
    way(reporting("Fine.", callback=lambda _: seen.append(REPORT.read_text())))
    assert (seen, len(listener.named("crew_output"))) == (["Fine."], 1)


@pytest.mark.parametrize("wanted", GATE_POLICIES.values(), ids=GATE_POLICIES)
@pytest.mark.parametrize("decision", ["pass", "deny"])
def test_the_file_waits_for_a_callbacks_gate(decision, wanted, govern):
    listener, was_written = govern(wanted), []

    def review(output):
        was_written.append(REPORT.exists())
        listener.gate("review", kind="guardrail", decision=decision)

    work = reporting("A SECRET.", callback=review)
    if decision == "pass":
        assert work.kickoff().raw == REPORT.read_text() == "A SECRET."
        assert len(work._task_output_handler.load()) == 1
    else:
        with pytest.raises(KyvvuBlockedError):
            work.kickoff()
        assert not REPORT.exists()
    assert was_written == [False]


@pytest.mark.parametrize("approves", [True, False])
def test_a_person_is_asked_once_and_before_the_file_is_written(approves, govern):
    was_written = []
    approver = lambda request: was_written.append(REPORT.exists()) or approves  # noqa: E731
    listener = govern(NEEDS_GATE, settings={"approver": approver})
    work = reporting("Done.")
    with nullcontext() if approves else pytest.raises(KyvvuBlockedError):
        work.kickoff()
    assert (was_written, REPORT.exists()) == ([False], approves)
    assert len(listener.named("crew_output")) == 1


def test_an_earlier_tasks_output_is_not_the_answer(govern):
    govern(NO_SECRET_OUT)
    worker = agent(Model("A SECRET.", "Redacted."))
    assert crew_of(task(worker, output_file=REPORT.name), task(worker)).kickoff().raw == "Redacted."
    assert REPORT.read_text() == "A SECRET."


@pytest.mark.parametrize("by_listener", [False, True])
def test_a_crew_in_a_flow_delivers_no_blocked_answer(by_listener, govern):
    listener, seen = govern(NO_SECRET_OUT), []
    work = reporting("A SECRET.", callback=(callback := lambda output: seen.append(output)))
    with pytest.raises(KyvvuBlockedError):
        flow_of(lambda: listener.kickoff(work) if by_listener else work.kickoff()).kickoff()
    assert (REPORT.exists(), seen, work.tasks[0].callback) == (False, [], callback)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_crews_output_that_the_flow_redacts_is_delivered_at_the_end(is_async, govern, caplog):
    govern(NO_SECRET_OUT)
    seen = []

    async def own_callback(output):
        seen.append(REPORT.read_text())

    saving = task(agent(Model("A SECRET.")), output_file=REPORT.name, callback=own_callback)
    work = crew_of(saving, task_callback=lambda output: seen.append("crew"))
    flow = flow_of(work.kickoff, lambda: f"Redacted, after {len(seen)} callbacks.")
    answer = asyncio.run(flow.kickoff_async()) if is_async else flow.kickoff()
    assert (answer, seen) == ("Redacted, after 0 callbacks.", ["A SECRET.", "crew"])
    assert "output_file waits" in caplog.text


def test_an_allowed_output_of_a_crew_is_there_for_the_flows_next_method(govern):
    govern(NO_SECRET_OUT)
    assert flow_of(reporting("Fine.").kickoff, REPORT.read_text).kickoff() == "Fine."


def test_a_draft_that_lacks_only_a_gate_is_written_when_the_flow_pauses_for_review(govern):
    listener = govern(NEEDS_GATE)

    class Later:
        def request_feedback(self, context, flow):
            raise HumanFeedbackPending(context=context)

    class Review(Flow):
        @start()
        @human_feedback(message="Fine?", provider=Later())
        def draft(self):
            return reporting("A draft.").kickoff().raw

        @listen(draft)
        def approve(self, feedback):
            listener.gate("review", decision="pass")
            return REPORT.read_text()

    pending = (flow := Review()).kickoff()
    resumed = Review.from_pending(pending.context.flow_id, flow.persistence)
    assert resumed.resume("Fine.") == "A draft."
    assert len(listener.kinds("task.start")) == len(listener.kinds("task.end")) == 1


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_skipped", [False, True])
def test_a_task_before_a_conditional_one_delivers_no_blocked_answer(is_skipped, is_async, govern):
    govern(NO_SECRET_OUT)
    seen, worker = [], agent(Model("A SECRET.", lambda _: f"Saved: {REPORT.exists()}"))
    first = task(worker, output_file=REPORT.name, callback=lambda output: seen.append(output.raw))
    options = {"description": "Redact.", "expected_output": "Text.", "agent": worker}
    work = crew_of(first, ConditionalTask(condition=lambda _: not is_skipped, **options))
    with pytest.raises(KyvvuBlockedError) if is_skipped else nullcontext():
        assert WAYS["akickoff" if is_async else "kickoff"](work).raw == "Saved: True"
    assert (REPORT.exists(), seen) == ((False, []) if is_skipped else (True, ["A SECRET."]))


@pytest.mark.parametrize("hidden_by", ["a guardrail", "a later task"])
def test_a_stream_shows_no_reply_that_would_be_blocked_as_the_answer(hidden_by, govern):
    govern(NO_SECRET_OUT)
    worker, chunks = agent(Model("A SECRET.", "Fine.")), []
    redacting = [task(worker, guardrail=lambda output: (True, "Fine."))]
    tasks = redacting if hidden_by == "a guardrail" else [task(worker), task(worker)]
    with pytest.raises(KyvvuBlockedError):
        for chunk in crew_of(*tasks, stream=True).kickoff():
            chunks.append(chunk)
    assert chunks == []


def test_a_policy_that_wants_a_gate_and_forbids_the_text_stops_the_callback(govern):
    secret = rule("field_matches_regex", field="input.outputs", pattern="SECRET")
    both = [rule("step_requires_gate", **ANSWERS), rule("not", condition=secret)]
    govern(policy("all_of", conditions=both))
    heard = []
    with pytest.raises(KyvvuBlockedError):
        reporting("A SECRET.", callback=heard.append).kickoff()
    assert not heard


def test_an_output_hook_may_redact_an_answer_that_goes_nowhere_else(govern, other_hook):
    govern(NO_SECRET_OUT)
    other_hook(InterceptionPoint.OUTPUT, lambda context: setattr(context.payload, "raw", "Fine."))
    assert crew(Model("A SECRET.")).kickoff().raw == "Fine."


@pytest.mark.parametrize("by", ["callback", "hook"])
def test_text_that_was_redacted_too_late_is_saved_nowhere(by, govern, other_hook):
    def redact(output):
        output.raw = "Fine."

    govern(GATE_POLICIES["for some text"])
    if by == "hook":
        other_hook(InterceptionPoint.OUTPUT, lambda context: redact(context.payload))
    options = {"callback": redact, "output_file": REPORT.name} if by == "callback" else {}
    work = crew_of(task(agent(Model("A SECRET.")), **options), output_log_file="log.txt")
    assert work.kickoff().raw == "Fine."
    assert not REPORT.exists()
    assert "SECRET" not in Path("log.txt").read_text() + str(work._task_output_handler.load())


@pytest.mark.parametrize("added", [" Made by an AI.", " A SECRET."])
def test_what_an_after_kickoff_callback_adds_is_judged(added, govern):
    listener = govern(NO_SECRET_OUT, GATE_POLICIES["fresh"])
    gated = task(agent(Model("Done.")), callback=lambda _: listener.gate("ok", decision="pass"))
    add = lambda output: output.model_copy(update={"raw": output.raw + added})  # noqa: E731
    work = crew_of(gated, after_kickoff_callbacks=[add])
    if "SECRET" in added:
        with pytest.raises(KyvvuBlockedError):
            work.kickoff()
    else:
        assert (work.kickoff().raw, len(listener.named("crew_output"))) == ("Done." + added, 1)


def files_with(text):
    found = [*Path().rglob("*"), *Path(os.environ["CREWAI_STORAGE_DIR"]).rglob("*")]
    return [each for each in found if each.is_file() and text.encode() in each.read_bytes()]


@needs_artifacts
@pytest.mark.parametrize("by", ["task", "agent"])
def test_a_blocked_answer_is_not_saved_as_an_artifact(by, govern):
    govern(NO_SECRET_OUT)

    def save(answer):
        if by == "agent":
            return agent(Model(answer)).kickoff("Go.", artifact=True)
        return task(agent(Model(answer)), artifact=True).execute_sync()

    assert save("A fine artifact.").artifact and files_with("A fine artifact.")
    with pytest.raises(KyvvuBlockedError):
        save("A SECRET artifact.")
    assert files_with("A SECRET artifact.") == []


@needs_artifacts
def test_an_artifact_that_waited_for_a_gate_is_saved(govern):
    listener = govern(NEEDS_GATE)
    gate = lambda _: listener.gate("ok", decision="pass")  # noqa: E731
    (output,) = crew(Model("Done."), artifact=True, callback=gate).kickoff().tasks_output
    assert output.artifact.size == len("Done.")
