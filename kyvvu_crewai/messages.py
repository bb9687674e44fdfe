"""A kickoff's message in and its answer out, and keeping a blocked answer off the disk.

CrewAI saves the last task's output and calls its callbacks before its own hook for the answer,
yet a gate that such a callback records must count. So the answer is first tried, off the record.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from typing import Any

from crewai import Agent, Crew, Task
from crewai.hooks.dispatch import InterceptionPoint

from kyvvu_crewai.action import MESSAGE_IN, MESSAGE_OUT, Action
from kyvvu_crewai.kickoff import Kickoff, current, finish
from kyvvu_crewai.wiring import Invocation, around, hook
from kyvvu_crewai.words import answer_text, escaped_in, texts

_HAS_ARTIFACTS = "artifact" in Task.model_fields  # Older versions have none.


def hear(kickoff: Kickoff, inputs: Any, words: Any) -> None:
    """Judge the incoming message. `words` are the part that a user may have written."""
    kickoff.heard = True
    kickoff.check()
    for run in kickoff.runs:
        listener, input = run.listener, {"inputs": inputs} if inputs else {}
        try:
            # Later in a task, the inputs may be made of what a model or a tool gave.
            is_first = run in kickoff.own_runs and run.task.length == 1
            if is_first and (text := listener.kyvvu.recent_answers.own_words(texts(words))):
                input["text"] = text
            step = run.describe(Action(MESSAGE_IN, "user_input", input))
            listener.record_step(run.task, step, {"status": "received"})
        except Exception as error:
            raise run.halt(error)  # noqa: B904 (halt sets the cause)


def give(kickoff: Kickoff, answer: Any) -> None:
    """Judge the answer, and then save what waited for it. It may come again, changed or not."""
    kickoff.wait_for_memory()
    if answer is not None and (action := _outgoing(answer)) != kickoff.answer:
        text = answer_text(answer)
        if kickoff.held_writes and kickoff.is_worse(kickoff.held_answer or action, action):
            kickoff.held_writes = None  # A callback or a hook has redacted only the answer.
        if kickoff.answer is None or kickoff.is_worse(action, kickoff.answer):
            finish(kickoff.admit(action), text)
        kickoff.answer = action
        _remember(kickoff, text)
    held, kickoff.held_writes = kickoff.held_writes, None
    for write in held or ():
        write()


def _outgoing(answer: Any) -> Action:
    text = answer_text(answer)
    whole = "\n".join([text, *escaped_in(text, answer)])
    return Action(MESSAGE_OUT, "crew_output", {"outputs": whole})


def _remember(kickoff: Kickoff, text: str) -> None:
    for run in kickoff.runs:
        run.listener.kyvvu.recent_answers.add(text)


@hook(InterceptionPoint.POST_STEP, "last")
def _after_guardrails(context: Any) -> None:
    task, output = context.task, context.payload
    if task is None or not (kickoff := current()):
        return
    _remember(kickoff, answer_text(output))
    subject = kickoff.subject
    if task is not (subject.tasks[-1] if isinstance(subject, Crew) else subject):
        return
    kickoff.wait_for_memory()
    answer = _outgoing(output)
    blocks = [block for run in kickoff.runs if (block := run.check(answer))]
    if not blocks:
        return
    kickoff.held_writes, kickoff.held_answer = [], answer
    if task.callback or getattr(context.agent.crew, "task_callback", None):
        if not all(block.result.gate_may_clear for block in blocks):
            give(kickoff, output)
    elif task.output_file or getattr(task, "artifact", None):
        give(kickoff, output)


@around(Crew, "_process_task_result", "_store_execution_log")
@around(Task, "_save_file", *(["_save_artifact"] if _HAS_ARTIFACTS else []))
def _saving(call: Invocation) -> Iterator[None]:
    """A task's output goes to a file, an artifact store, the crew's log or its store for replay."""
    kickoff, held = current(), copy(call)

    def write() -> None:
        saved = held.make()
        if call.method == "_save_artifact":
            call.subject.output.artifact = saved

    if kickoff and kickoff.held_writes is not None:
        kickoff.held_writes.append(write)
        call.function = lambda *_, **__: None
    yield


@around(Agent, *(["_save_kickoff_artifact"] if _HAS_ARTIFACTS else []))
def _saving_an_agents_answer(call: Invocation) -> Iterator[None]:
    if (kickoff := current()) and kickoff.subject is call.subject:
        give(kickoff, call.argument(1, "output"))
    yield
