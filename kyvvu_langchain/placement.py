"""Where a run that is starting belongs: inside another run, or in a turn of its own."""

from __future__ import annotations

import weakref
from contextvars import ContextVar

from langchain_core.runnables.config import var_child_runnable_config

from kyvvu_core import KyvvuConfigError, KyvvuRunner, TaskClosedError, Turn
from kyvvu_langchain.dispatch import outside_collector
from kyvvu_langchain.frames import Caller
from kyvvu_langchain.origins import Origin, begin_work, calling_run, origins
from kyvvu_langchain.overlap import conversations
from kyvvu_langchain.runs import Event, Run, Runs
from kyvvu_langchain.turn import RunTurn, thread_key

turn_block: ContextVar[Turn | None] = ContextVar("kyvvu_turn", default=None)
"""The `handler.turn` block that the calling code began in. It may have been left since."""

_SAY_WHOSE = (
    "Pass the call its node's config, or a handler and its thread_id, "
    "or make it in a ThreadPoolExecutor."
)


def place(runner: KyvvuRunner, runs: Runs, event: Event, added_for: Origin | None) -> Run | None:
    """The new run, or None if another handler of this client has it already.

    `added_for` is set if the caller gave no handler, and this one is here only for that origin.
    """
    run_id, metadata = event["run_id"], event.get("metadata")
    if (twin := runs.known.get(run_id)) and metadata is not None and twin.metadata is metadata:
        twin.handler_count += 1
        return None
    if parent := runs.known.get(event.get("parent_run_id")):
        run = Run(runs, run_id, parent.turn, parent)
    else:
        run = _place_orphan(runner, runs, event, added_for)
    run.metadata = metadata
    runs.known[run_id] = run
    return run


def _place_orphan(runner: KyvvuRunner, runs: Runs, event: Event, added_for: Origin | None) -> Run:
    """LangChain names no parent, or one whose turn has ended."""
    caller = Caller(event)
    around = next((each for each in origins() if each.handler.runs is runs and each.run), None)
    parent = calling_run(runs)
    named = None if added_for else caller.own_thread_id
    if named is not None:
        if around and around.run and str(around.run.turn.given_thread_id) == str(named):
            parent = around.run
        elif _is_another_conversation(runner, thread_key(named), around):
            turn = RunTurn(runner, None, named)
            if not (turn.scope.outer and turn.scope.outer.is_block):
                turn.scope.user = None  # That was the user of the turn that it leaves.
            return _root(runs, event, caller, turn)
    if parent:
        return Run(runs, event["run_id"], parent.turn, parent)

    current = runner.current_task()
    joined = current if current and current.is_open else None
    if not joined:
        _refuse_a_guess(around, added_for)
    ended = event.get("parent_run_id")
    if ended not in runs.ended:
        ended = added_for and added_for.run_id
    turn = RunTurn(runner, joined, None if joined or ended else caller.thread_id)
    if ended:
        turn.is_nested = turn.is_late = True
        turn.key = None if joined else runs.ended.get(ended)
        if not (joined or turn.key):
            raise TaskClosedError(
                "The run that started this call has ended, with its task. Wait for the call in "
                "that run, or pass it a handler to make it a task of its own."
            )
    return _root(runs, event, caller, turn)


def _is_another_conversation(runner: KyvvuRunner, key: str, around: Origin | None) -> bool:
    """Whether a call that was given a handler and this thread leaves the work around it.

    A worker serves other conversations in the context of the one that started it. But a new thread
    that a run's own code names is a sub-agent's, and shares that run's history.
    """
    own_task = runner.conversation_task(key)
    block, current = turn_block.get(), runner.current_task()
    if around and (run := around.run) and not around.via_thread:
        return run.has_ended or own_task not in (None, run.turn.task)
    if block and block.task is current and not around:
        return not block.is_open or own_task not in (None, current)
    starter = around or next((each for each in origins() if _is_live_block(each, runner)), None)
    if starter and starter.via_thread:
        if own_task is None and not starter.owns_thread:
            raise KyvvuConfigError(
                "This call names a new thread_id in a worker that another run started, so it may "
                "be that run's sub-agent or a new conversation, and it was not run. Pass it the "
                "node's config, or put handler.turn(thread_id) around it."
            )
        return own_task is not None
    left_over = (each.task for each in origins() if each.via_thread or each.run_id)
    return current is None or current in left_over


def _is_live_block(origin: Origin, runner: KyvvuRunner) -> bool:
    """Whether it is a `governing` block of this client, whose task is still at work."""
    is_block = origin.run_id is None and origin.handler.kyvvu is runner.kyvvu
    return is_block and origin.task is not None and origin.task.id in conversations


def _refuse_a_guess(around: Origin | None, added_for: Origin | None) -> None:
    """Called when no run or task is certainly the call's."""
    doubtful = added_for if added_for and not added_for.is_certain else None
    if around or (doubtful and doubtful.task):
        raise KyvvuConfigError(
            "This call was made in a thread that one run started while others were under way, "
            f"so it could be any one's, and it was not run. {_SAY_WHOSE}"
        )
    if doubtful and doubtful.run_id:
        raise TaskClosedError(
            f"The run that started this thread has ended, so this call was not run. {_SAY_WHOSE}"
        )


def _root(runs: Runs, event: Event, caller: Caller, turn: RunTurn) -> Run:
    turn.given_thread_id = caller.thread_id
    turn.is_nested |= var_child_runnable_config.get() is not None
    run = Run(runs, event["run_id"], turn, None)
    begin_work(runs, run.id, turn.joined.id if turn.joined else run.id)
    # LangChain says nothing of a cancelled model call, or of a batch that was cut short.
    if (lifetime := caller.lifetime) is not None:
        error = GeneratorExit("The run was abandoned")
        run.finalizer = weakref.finalize(lifetime, outside_collector, run.stop, error)
        run.finalizer.atexit = False
    return run
