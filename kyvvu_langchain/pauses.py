"""A graph's run from one pause to the next: paused tools, and people's answers about calls.

What must outlive a pause is in the task, as the `meta` of an `interrupt` gate that stays in
flight until the graph goes on. So any handler, in any process, can resume it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

import orjson

from kyvvu_core import Approval, Call, Decision, UserScope, captured
from kyvvu_langchain.frames import ToolCaller
from kyvvu_langchain.langgraph_api import Command, GraphBubbleUp, GraphInterrupt, ParentCommand
from kyvvu_langchain.nodes import Node
from kyvvu_langchain.turn import RunTurn, thread_key

_PAUSE = "langgraph.pause"
_DECISIONS = {"approve": True, "edit": True, "reject": False, "respond": False}
REQUEST_TYPE = "kyvvu_approval"
_REVIEWER = "HumanInTheLoopMiddleware"


def is_resuming(inputs: Any) -> bool:
    return inputs is None or isinstance(inputs, Command)


def is_redirected(inputs: Any) -> bool:
    """Whether the caller sends the graph to new work, which is then the caller's own."""
    return isinstance(inputs, Command) and bool(inputs.goto) and inputs.resume is None


def is_fresh(node: Any) -> bool:
    """Whether this metadata is of the first node in a thread that has no checkpoints."""
    # An entry point, or a branch from the start, runs one step before any other node.
    first = 0 if "__start__" in node.get("langgraph_triggers", ()) else 1
    return bool(node.get("langgraph_step") == first)


class GraphRun:
    """The outermost graph of a run. Its subgraphs and nested agents are part of it."""

    def __init__(
        self, turn: RunTurn, thread: str | None, inputs: Any, is_inner: bool, scope: UserScope
    ) -> None:
        self.turn, self.thread, self.scope = turn, thread, scope
        self._is_redirected = is_redirected(inputs)
        self.resumes = is_resuming(inputs)
        self.is_ready = False
        self.interrupts: Sequence[Any] | None = None
        """Set once it has paused."""
        self._is_inner = is_inner
        """Whether it is in a node of an ungoverned graph, and so does not speak for a thread."""
        self._answer = inputs.resume if isinstance(inputs, Command) else None
        self.lock = threading.Lock()
        """Over what its nodes have done, and whether they have paused."""
        self._getting_ready = threading.Lock()
        self._reviews: dict[str, Any] = {}
        self._approved: dict[str, list[Any]] = {}
        self._paused: dict[str, list[list[int]]] = {}

    def get_ready(self, first_node: Mapping[str, Any] | None) -> None:
        """Before any node runs. Only this run's own first nodes wait here for each other."""
        with self._getting_ready:
            if self.is_ready:
                return
            try:
                if (first_node or self.resumes) and self.thread is not None and not self._is_inner:
                    self.turn.enter_thread(self.thread, not self.resumes and is_fresh(first_node))
                self._settle_user()
                self._take_over()
                self.turn.record_input()
            except BaseException as error:
                self.turn.refusal = error
                raise
            finally:
                self.is_ready = True

    def _settle_user(self) -> None:
        """A resumed graph goes on for the user whose turn it was, whoever resumes it."""
        if self.thread is None:
            return
        if self.resumes and not self._is_redirected:
            self.turn.restore_user(thread_key(self.thread), self.scope)
        else:
            self.turn.keep_user(thread_key(self.thread), self.scope)

    def _take_over(self) -> None:
        """Take what the thread's last pause holds."""
        for gate in self.turn.running_calls():
            pause = (gate.step.meta or {}).get(_PAUSE)
            # Of two runs that resume at once, only the one that ends the gate takes what it holds.
            if pause and pause["thread"] == self.thread and gate.complete(False):
                pause = captured(pause)
                self._paused = pause["paused"]
                if self.resumes:
                    self._reviews, self._approved = pause["reviews"], pause["approved"]
        if self.resumes:
            self._read_answers()
        else:
            self._abandon_paused()

    def _read_answers(self) -> None:
        answer = captured(self._answer) if self._reviews else None
        by_id, is_alone = answer if isinstance(answer, dict) else {}, len(self._reviews) == 1
        for interrupt_id, requests in list(self._reviews.items()):
            given = by_id.get(interrupt_id, answer if is_alone else None)
            if "asked" in requests[0]:
                if "approved" in given if isinstance(given, dict) else given is not None:
                    del self._reviews[interrupt_id]
                    call, _, position = requests[0]["asked"].partition("-")
                    self._approved.setdefault(call, []).append(
                        [*_yes_or_no(given), int(position), *_groups(given)]
                    )
                continue
            decisions = given.get("decisions", [given]) if isinstance(given, dict) else None
            if _are_accepted(decisions, requests):
                del self._reviews[interrupt_id]
                for request, decision in zip(requests, decisions or (), strict=True):
                    self._decide(request, decision)

    def _decide(self, request: dict[str, Any], decision: dict[str, Any]) -> None:
        name, digest = request["name"], request["call"]
        if decision["type"] == "edit":
            name = str(decision["edited_action"].get("name"))
            digest = self.digest(name, decision["edited_action"].get("args"))
        is_approved, by = _DECISIONS[decision["type"]], str(decision.get("by") or _REVIEWER)
        # The message of a `respond` is the tool's result, which is a payload and not a reason.
        reason = None if decision["type"] == "respond" else decision.get("message")
        groups = _groups(decision)
        self.turn.record_decision(name, Decision(is_approved, by, reason, groups))
        if is_approved:
            self._approved.setdefault(digest, []).append([by, *groups] if groups else by)

    def take_answer(self, call: str) -> tuple[Decision, int] | None:
        """What the graph was resumed with, and at which position, if it asked about this call."""
        answer = _take(self._approved, call)
        if not answer:
            return None
        approved, by, reason, position, *groups = answer
        return Decision(approved, by, reason, groups), position

    def admit_tool(
        self, make_call: Callable[..., Call], tool: ToolCaller, node: Node | None
    ) -> Call:
        """Go on with the tool's call if it had paused, or else admit it, with any approval."""
        held = self._paused and _take(self._paused, self.digest(tool.name, tool.input, tool.id))
        call = make_call(continues=held[0] if held and node else None)
        if held and node and call.is_running:
            with self.lock:
                node.skip_answers(held[1])
            return call
        digest = self.digest(tool.name, tool.input) if self._approved else ""
        person = _take(self._approved, digest)
        by, *groups = person if isinstance(person, list) else [person]
        try:
            call.admit(Approval(by, groups=groups) if by else None)
        except BaseException:
            if by:
                self._approved[digest].append(person)
            raise
        return call

    def hold_tool(self, call: Call, tool: ToolCaller, node: Node | None) -> None:
        """The tool has paused. Its step stays in flight, for its next start."""
        self.turn.leave_running(call)
        held = [call.step.seq, node.answers_taken if node else 0]
        self._paused.setdefault(self.digest(tool.name, tool.input, tool.id), []).append(held)

    def end(self, error: BaseException | None) -> None:
        if isinstance(error, GraphBubbleUp) and not isinstance(error, ParentCommand):
            self.interrupts = error.args[0] if isinstance(error, GraphInterrupt) else ()
        # A graph that failed before its first node has left any earlier pause as it was.
        if (error and not self.is_ready) or not self.turn.task.is_open:
            return
        self.get_ready(None)
        if self.interrupts is not None:
            self._reviews = {
                each.id: requests
                for each in self.interrupts
                if (requests := list(self._requests(each.value)))
            }
            self._record_pause()
        elif error and self._reviews and self._answer is not None:
            self._record_pause()  # The graph refused the answer, and is still waiting for one.
        else:
            self._abandon_paused()

    def _record_pause(self) -> None:
        given = {"interrupt": "\n".join(str(each.value) for each in self.interrupts or ())}
        event = {"event": "on_interrupt", **given}
        make_gate = partial(self.turn.call, "step.gate", None, "interrupt", given, event=event)
        held = {"reviews": self._reviews, "approved": self._approved, "paused": self._paused}
        if self.thread is not None and any(any(each.values()) for each in held.values()):
            gate = make_gate(meta={_PAUSE: captured({"thread": self.thread, **held})})
            gate.admit()
            self.turn.leave_running(gate)
        else:
            make_gate().record({"status": "interrupted", "decision": "deny"})

    def _requests(self, value: Any) -> Iterator[dict[str, Any]]:
        """The calls that `HumanInTheLoopMiddleware` shows to a person, in either of its modes."""
        if not isinstance(value, dict):
            return
        if value.get("type") == REQUEST_TYPE:
            yield {"asked": value.get("id")}
        asked, configs = value.get("action_requests"), value.get("review_configs")
        if value.get("type") == "tool_approval":
            asked, configs = [value], [{}]
        if not isinstance(asked, list) or not isinstance(configs, list):
            return
        for request, config in zip(asked, configs, strict=False):
            if isinstance(request, dict) and isinstance(config, dict):
                name = str(request.get("name"))
                allowed = list(config.get("allowed_decisions", _DECISIONS))
                call = self.digest(name, request.get("args"))
                yield {"name": name, "call": call, "allowed": allowed}

    def _abandon_paused(self) -> None:
        paused = {seq for each in self._paused.values() for seq, _ in each}
        self._paused = {}
        for call in self.turn.running_calls():
            if call.step.seq in paused:
                call.fail("The paused call was not resumed")

    def digest(self, *call: Any) -> str:
        """Names a call on record without its arguments."""
        named = captured([self.turn.task.id, *call])
        return sha256(orjson.dumps(named, option=orjson.OPT_SORT_KEYS)).hexdigest()


def _are_accepted(decisions: Any, requests: list[dict[str, Any]]) -> bool:
    """Whether the middleware will take these as one decision on each request."""
    if not isinstance(decisions, list) or len(decisions) != len(requests):
        return False
    return all(
        isinstance(decision, dict)
        and decision.get("type") in request["allowed"]
        and decision["type"] in _DECISIONS
        and (decision["type"] != "edit" or isinstance(decision.get("edited_action"), dict))
        for decision, request in zip(decisions, requests, strict=True)
    )


def _yes_or_no(given: Any) -> list[Any]:
    """Only `True`, or `{"approved": True}`, is a yes."""
    said = given if isinstance(given, dict) else {"approved": given}
    return [
        said["approved"] is True,
        said.get("by") or "whoever resumed the graph",
        said.get("reason"),
    ]


def _groups(given: Any) -> list[str]:
    """The groups that an answer names. What is no name stands for no group."""
    groups = given.get("groups") if isinstance(given, dict) else None
    return [
        each for each in (groups if isinstance(groups, list) else [groups]) if isinstance(each, str)
    ]


def _take(held: dict[str, list[Any]], digest: str) -> Any:
    try:
        return held[digest].pop()
    except (KeyError, IndexError):
        return None
