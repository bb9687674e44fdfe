"""Judges a kickoff's answer, and keeps a blocked one from files and callbacks.

CrewAI delivers a task's output before it is known to be the answer. So an output that may become
the answer is first tried as one, off the record. If it would be blocked, its deliveries are held.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from crewai import Crew, Task
from crewai.flow import Flow
from crewai.hooks.dispatch import InterceptionPoint
from crewai.tasks.conditional_task import ConditionalTask
from crewai.utilities.agent_utils import is_inside_event_loop

from kyvvu_crewai.action import ANSWER, Action
from kyvvu_crewai.hooks import hook
from kyvvu_crewai.kickoff import Calls, Kickoff, current
from kyvvu_crewai.texts import answer_text, raw_text
from kyvvu_crewai.tool_calls import running_tool
from kyvvu_crewai.wrapping import Invocation, off_loop, run_now

logger = logging.getLogger("kyvvu")


@dataclass
class HeldOutput:
    """A task's output that would be blocked as an answer. `Kickoff.held_outputs` has them."""

    task: Task
    crew: Any
    as_answer: Action
    lacks_only_a_gate: bool
    deliveries: list[Callable[[], Any]] = field(default_factory=list)
    put_callbacks_back: ExitStack = field(default_factory=ExitStack)


def _as_answer(kickoff: Kickoff, answer: Any) -> Action:
    return Action(ANSWER, "crew_output", answer_text(answer, kickoff.streamed or ()), {})


async def judge_answer(kickoff: Kickoff, answer: Any, is_async: bool) -> None:
    """Judge the answer, and deliver what waited for it. It may come again, changed or not."""
    await off_loop(is_async, kickoff.wait_for_memory)
    action = _as_answer(kickoff, answer)
    if (answer is not None or kickoff.streamed) and action != kickoff.answer:
        if kickoff.answer is None or kickoff.is_worse(action, kickoff.answer):
            # If the answer passes only because it was redacted, its earlier text goes nowhere.
            for held in list(kickoff.held_outputs.values()):
                is_own = kickoff.subject is held.task or kickoff.subject is held.crew
                if is_own and kickoff.is_worse(held.as_answer, action):
                    held.deliveries.clear()
            await (calls := Calls(kickoff, action)).admit_for(is_async)
            await off_loop(is_async, calls.complete, raw_text(answer))
        kickoff.answer = action
        kickoff.remember_answer(raw_text(answer))
    await off_loop(is_async, _deliver, kickoff, lambda held: True)


def judge_at_hook(kickoff: Kickoff, answer: Any) -> None:
    """A hook cannot await. On an event loop, an answer that may pass is left for its wrapper."""
    has_wrapper = kickoff.is_async or (isinstance(kickoff.subject, Flow) and not kickoff.is_adopted)
    if has_wrapper and is_inside_event_loop():
        results = [run.check(_as_answer(kickoff, answer)) for run in kickoff.runs]
        if all(result.approvable or not result.blocking for result in results):
            return
    run_now(judge_answer(kickoff, answer, is_async=False))


async def run_tasks_and_judge(call: Invocation) -> Any:
    """Judges an async crew's answer, before its `after_kickoff_callbacks` get it."""
    answer = await call.proceed()
    if (kickoff := current()) and kickoff.subject is call.subject:
        await judge_answer(kickoff, answer, is_async=True)
    return answer


async def save_agents_answer(call: Invocation) -> Any:
    if (kickoff := current()) and kickoff.subject is call.subject:
        await judge_answer(kickoff, call.argument(1, "output"), call.is_async)
    return await call.proceed()


def deliver_drafts(kickoff: Kickoff) -> None:
    """A flow pauses for a person, who must see the outputs that lack only their gate."""
    _deliver(kickoff, lambda held: held.lacks_only_a_gate)


def _deliver(kickoff: Kickoff, is_due: Callable[[HeldOutput], bool]) -> None:
    for held in filter(is_due, list(kickoff.held_outputs.values())):
        del kickoff.held_outputs[id(held.task)]
        for delivery in held.deliveries:
            if inspect.iscoroutine(result := delivery()):
                asyncio.run(result)


async def run_task(call: Invocation) -> Any:
    task, kickoff = call.subject, current()
    if not kickoff:
        return await call.proceed()
    kickoff.held_outputs.pop(id(task), None)  # Its new output takes the place of the last.
    if kickoff.held_outputs and (crew := getattr(call.argument(1, "agent"), "crew", None)):
        # The crew goes on, so its earlier outputs are not its answer.
        await off_loop(call.is_async, _deliver, kickoff, lambda held: held.crew is crew)
    try:
        return await call.proceed()
    finally:
        if held := kickoff.held_outputs.get(id(task)):
            held.put_callbacks_back.close()


@hook(InterceptionPoint.POST_STEP, "last")
def _after_guardrails(context: Any) -> None:
    task, output = context.task, context.payload
    if task is None or not (kickoff := current()):
        return
    kickoff.remember_answer(raw_text(output))
    crew = context.agent.crew
    if not _may_give_the_answer(kickoff, crew, task):
        return
    kickoff.wait_for_memory()
    action = Action(ANSWER, "crew_output", answer_text(output), {})
    if not (blocks := [each for run in kickoff.runs if (each := run.check(action)).blocking]):
        return
    held = HeldOutput(task, crew, action, all(each.gate_may_clear for each in blocks))
    kickoff.held_outputs[id(task)] = held
    if not held.lacks_only_a_gate:  # Or else the callbacks run, since they may record that gate.
        _hold_callbacks(held, output)
    if task.output_file and isinstance(kickoff.subject, Flow):
        logger.warning("kyvvu: a task's output_file waits until the flow's answer has passed.")


def _may_give_the_answer(kickoff: Kickoff, crew: Any, task: Task) -> bool:
    """Whether it is not part of a tool, and only tasks that may be skipped come after it."""
    if kickoff.subject is task:
        return True
    tasks = crew.tasks if isinstance(crew, Crew) else []
    position = next((at for at, each in enumerate(tasks) if each is task), len(tasks))
    is_last = all(isinstance(each, ConditionalTask) for each in tasks[position + 1 :])
    return is_last and (kickoff.subject is crew or running_tool.get() is None)


def _hold_callbacks(held: HeldOutput, output: Any) -> None:
    callbacks = []
    for owner, name in ((held.task, "callback"), (held.crew, "task_callback")):
        if callback := getattr(owner, name, None):
            setattr(owner, name, None)
            held.put_callbacks_back.callback(setattr, owner, name, callback)
            callbacks += [] if callback in callbacks else [callback]
    held.deliveries += [partial(callback, output) for callback in callbacks]


async def save_output(call: Invocation) -> Any:
    """A task's output goes to a file, an artifact store, the crew's log or its store for replay."""
    task: Any = call.subject if isinstance(call.subject, Task) else call.argument(1, "task")
    if not ((kickoff := current()) and (held := kickoff.held_outputs.get(id(task)))):
        return await call.proceed()

    def save() -> None:
        saved = run_now(call.proceed())
        if call.method == "_save_artifact":
            task.output.artifact = saved

    held.deliveries.insert(0, save)  # A callback expects to find the file.
    return None
