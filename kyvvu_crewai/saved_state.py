"""Keeps the state that CrewAI saves and restores together with the task that made it.

A flow or crew that saves its state has a key, and its task stays open under that key. Restored
state goes on in that task. If the task cannot be found, the kickoff is refused.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakKeyDictionary

from crewai import Crew
from crewai.flow import Flow

from kyvvu_core import KyvvuConfigError, KyvvuRunner, Task
from kyvvu_crewai.wrapping import Invocation

RESUMES = ("resume", "resume_async")
TURNS = ("handle_turn", "stream_turn")
_KEY = "kyvvu_key"

history_is_waived = ContextVar("kyvvu_history_is_waived", default=False)
_keys_run_in: WeakKeyDictionary[Task, set[str]] = WeakKeyDictionary()
"""For state that is saved nowhere: a caller's task that is still open has its history."""


class SavedState(NamedTuple):
    key: str = ""
    """Names the state that this kickoff makes."""
    restored: tuple[str, ...] = ()
    """The keys of the state that it begins with."""
    is_saved: bool = False
    """Whether a later kickoff may restore it, so that its task must stay open."""
    may_pause: bool = False
    resumes: bool = False

    @property
    def turn_key(self) -> str | None:
        own = self.key if self.is_saved or self.may_pause else None
        return self.restored[0] if self.restored else own

    def require_history(self, listener: KyvvuRunner, joined: Task | None) -> None:
        """Refuse restored state whose task is gone. `joined` is the caller's task."""
        known = _keys_run_in.get(joined, ()) if joined else ()
        if history_is_waived.get() and self.is_saved and self.key not in known:
            listener.end_conversation(self.key)
        for key in self.restored:
            if key not in known and not listener.has_conversation(key):
                raise KyvvuConfigError(
                    f"This kickoff begins with the state of an earlier one ({key}), whose history "
                    "is in no open task, so its taints and counts would be lost. Use a new flow "
                    "object, run both in one `with kv.task():`, or accept the loss with "
                    "`with listener.without_history():`."
                )

    def tie_to(self, listener: KyvvuRunner, task: Task) -> None:
        """Let later kickoffs find `task` by these keys. A key that has another task raises."""
        known = _keys_run_in.setdefault(task, set())
        for key in {*self.restored} - known | ({self.key} if self.is_saved else set()):
            listener.turn(key).open(task)
        known.add(self.key)


def flow_key(flow_id: object) -> str:
    return f"crewai-flow:{flow_id}"


def state_of(call: Invocation, outer_key: str = "") -> SavedState:
    """What this kickoff restores and saves. It also marks the subject with its new key."""
    subject = call.subject
    if isinstance(subject, Flow):
        state = _of_flow(call, subject)
        vars(subject)[_KEY] = state.key
    elif isinstance(subject, Crew):
        state = _of_crew(call, subject, outer_key)
        # A checkpoint holds the fingerprint, so the key comes back with it.
        subject.fingerprint.metadata = {**subject.fingerprint.metadata, _KEY: state.key}
    else:  # An agent that is restored without its crew has the messages, and no key.
        is_alone = "kickoff" in call.method or not outer_key
        state = SavedState(restored=("an agent's",) if is_alone and _resumes(subject) else ())
    return state._replace(restored=()) if history_is_waived.get() else state


def _of_flow(call: Invocation, flow: Any) -> SavedState:
    inputs = call.argument(1, "inputs")
    inputs = inputs if isinstance(inputs, dict) else {}
    given_id = inputs.get("id")
    if call.method in TURNS:
        given_id = call.kwargs.get("session_id") or flow.flow_id
    forked_id = call.argument(4, "restore_from_state_id")
    store, last_key, resumes = flow.persistence, vars(flow).get(_KEY), call.method in RESUMES
    found = (each for each in (forked_id, given_id) if each and store and store.load_state(each))
    restored = []
    if stored_id := next(found, None):
        restored.append(flow_key(stored_id))
        if not given_id:  # CrewAI would choose the fork's id too late for its key.
            call.replace(1, "inputs", {**inputs, "id": (given_id := str(uuid4()))})
    is_reloaded = flow._completed_methods and not (last_key or resumes)
    if flow._restored_from_checkpoint or is_reloaded:
        restored.append(flow_key((flow.checkpoint_state or {}).get("id", flow.flow_id)))

    definition, methods = flow._definition, flow._definition.methods.values()
    persists = any(each.persist and each.persist.enabled for each in (definition, *methods))
    is_chat = call.method in TURNS or getattr(definition, "conversational", None)
    is_saved = bool(restored or persists or flow.checkpoint or is_chat)
    may_pause = any(each.human_feedback for each in methods)
    if resumes:
        restored.append(flow_key(flow.flow_id))
    elif last_key and not restored:  # An object that has run before still holds its state.
        held = (value for name, value in dict(flow.state).items() if name not in {"id", *inputs})
        restored += [last_key] if any(held) else []
    key = flow_key(given_id or flow.flow_id)
    return SavedState(key, tuple(restored), is_saved, may_pause, resumes)


def _of_crew(call: Invocation, crew: Crew, outer_key: str) -> SavedState:
    if call.method == "replay":  # It restores the outputs of the tasks before the given one.
        later = (crew._task_output_handler.load() or [])[1:]
        restores = any(each["task_id"] == call.argument(1, "task_id") for each in later)
    else:
        restores = crew.checkpoint_kickoff_event_id is not None or any(map(_resumes, crew.agents))
    new_key = f"crewai-crew:{uuid4()}"
    if restores:
        key = crew.fingerprint.metadata.get(_KEY, new_key)
        return SavedState(key, (key,), is_saved=True)
    if crew.checkpoint or any(agent.checkpoint for agent in crew.agents):
        return SavedState(new_key, is_saved=True)
    return SavedState(outer_key or new_key)  # Inside a flow, it is part of the flow's checkpoints.


def _resumes(agent: Any) -> bool:
    """Whether the agent came from a checkpoint, in the middle of its work."""
    return getattr(getattr(agent, "agent_executor", None), "_resuming", False)
