"""A turn that can pause at its tool calls, and go on in any process.

What must outlive a pause is in the task: each paused call has an `interrupt` gate, which stays in
flight until the run goes on, and never gives permission.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, TypeVar
from uuid import uuid4

from kyvvu_core.approvals.asking import ApprovalRequest, Decision
from kyvvu_core.engine import KyvvuBlockedError
from kyvvu_core.events.describe import approval_note
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.sdk_runner import SdkRunner
from kyvvu_core.integration.turn import Turn
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.approval import AttemptedCall
from kyvvu_core.vocabulary.errors import KyvvuError
from kyvvu_core.vocabulary.labels import public_name
from kyvvu_core.vocabulary.values import JsonObject

TurnT = TypeVar("TurnT", bound="PausingTurn")
_PAUSE = "kyvvu.pause"
_NO_YES = Decision(False, "whoever resumed the run", "the run went on without a yes to this call")


class PausingTurn(Turn):
    """Use it in `with`. `resumes` says that it goes on from a pause of the conversation `key`.

    A run with no key is found again by the `bookmark` of the turn that paused, or, inside its
    caller's task, by `work`: a name that the run keeps across its pauses.
    """

    is_paused = False
    """Set this if the run ends in a pause, so that its task, gates and questions stay open."""

    def __init__(
        self,
        runner: SdkRunner,
        key: str | None = None,
        text: str | None = None,
        *,
        resumes: bool = False,
        work: str | None = None,
        bookmark: JsonObject | None = None,
    ) -> None:
        if bookmark:
            key, work, resumes = bookmark["key"], bookmark["work"], True
        super().__init__(runner, key, text)
        self.pauses_to_ask = runner.pauses_to_ask
        self._work, self._resumes, self._bookmark = work or key or str(uuid4()), resumes, bookmark

    @property
    def bookmark(self) -> JsonObject:
        """For the framework to keep in a paused run's state."""
        return {"task": self.task.id, "joined": self.is_joined, "key": self.key, "work": self._work}

    def open(self: TurnT, task: Task | None = None) -> TurnT:
        if self._bookmark:
            Turn.open(self, self._lifecycle.tasks.find(self._bookmark["task"]))
            self.is_joined, self.is_nested = self._bookmark["joined"], False
        else:
            Turn.open(self, task)
        if self._resumes:
            self.has_history = False  # It is still the turn that paused, so no gate lapses.
            self.restore_user(self._work)
        elif self.key is not None:
            self.keep_user(self._work)
        return self

    def close(self, error: BaseException | None = None, **options: Any) -> None:
        if self.is_open and self.is_paused and not error:
            self.keep_user(self._work)
            self.is_open = False  # So that closing ends nothing.
        elif self.is_open:
            with suppress(KyvvuError):
                self._end_pauses()
        super().close(error, **options)

    async def ask_later(self, call: Call, id: str) -> ApprovalRequest | None:
        """If a person could clear the call's block, put the question on record. Then pause."""
        result = await call.off_loop(call.check)
        if self.stopped or not result.approvable:
            return None
        attempt = AttemptedCall.of(self.task.id, call.step, result.verdict.blocking)
        block = KyvvuBlockedError(result, attempt.step_name, attempt)
        request = ApprovalRequest.about(block, self.task.agent_id, 0.0)
        if not self.is_paused_at(call, id):
            await self._lifecycle.in_thread_if_stored(partial(self._ask, call, id, request))
        return request

    def _ask(self, call: Call, id: str, request: ApprovalRequest) -> None:
        self._end_pauses(call, id)  # One with other arguments.
        asked, pending = request.call, {"status": "pending"}
        note = approval_note("approval_request", asked, pending, request.id)
        self._lifecycle.note(self.task, note)
        self._pause(call, id, request=request.id, policies=sorted(asked.policies))

    async def hold(self, call: Call, id: str) -> None:
        """An admitted call has paused. It stays in flight, until it starts again or is ended."""
        self.leave_running(call)
        pause = partial(self._pause, call, id, seq=call.step.seq)
        await self._lifecycle.in_thread_if_stored(pause)

    def held(self, id: str) -> Call | None:
        """The call that was held under this `id`, to end with a result from elsewhere."""
        for _, pause in self._pauses():
            if pause["id"] == _digest(id) and (
                handle := self.task.in_flight.get(pause.get("seq", 0))
            ):
                return Call.running(self._lifecycle, self.task, handle)
        return None

    def _pause(self, call: Call, id: str, **facts: Any) -> None:
        facts |= {"work": _digest(self._work), "id": _digest(id), "call": _fingerprint(call)}
        facts["name"] = public_name(call.step.step_name)
        gate = self.call("step.gate", None, "interrupt", meta={_PAUSE: facts})
        gate.admit()
        self.leave_running(gate)

    def _pauses(self, call: Call | None = None, id: str = "") -> Iterator[tuple[Call, JsonObject]]:
        """The gates of this run's paused calls, or of those with this name and `id`."""
        for handle in list(self.task.in_flight.values()):
            pause = (handle.step.meta or {}).get(_PAUSE)
            if not pause or pause["work"] != _digest(self._work):
                continue
            name = call and public_name(call.step.step_name)
            if call is None or (pause["name"], pause["id"]) == (name, _digest(id)):
                yield Call.running(self._lifecycle, self.task, handle), pause

    def is_paused_at(self, call: Call, id: str) -> bool:
        """Whether the run paused at exactly this call."""
        return any(pause["call"] == _fingerprint(call) for _, pause in self._pauses(call, id))

    async def admit_tool(self, call: Call, id: str, answer: Decision | None = None) -> None:
        """Admit a call, or go on with it if it was held.

        `answer` is the framework's. It counts only if a person was asked about exactly this call.
        """
        if any(self._pauses(call, id)):
            await self._lifecycle.in_thread_if_stored(partial(self._go_on, call, id, answer))
        await call.aadmit()

    def _go_on(self, call: Call, id: str, answer: Decision | None) -> None:
        for gate, pause in self._pauses(call, id):
            # Of two processes that resume at once, only the one that ends the gate goes on.
            if pause["call"] != _fingerprint(call) or not gate.complete(False):
                continue
            if "seq" in pause:
                call.handle = self.task.in_flight.get(pause["seq"])
            else:
                asked = AttemptedCall.of(self.task.id, call.step, frozenset(pause["policies"]))
                answer = replace(answer, by=answer.by or _NO_YES.by) if answer else _NO_YES
                self.waiting.add(call)
                call.admit_with_answer(asked, pause["request"], answer)
        self._end_pauses(call, id)

    async def end_pauses(self) -> None:
        """The run has moved on: a question that is still open got a no, and a held call failed."""
        if any(self._pauses()):
            await self._lifecycle.in_thread_if_stored(self._end_pauses)

    def _end_pauses(self, call: Call | None = None, id: str = "") -> None:
        for gate, pause in self._pauses(call, id):
            if not gate.complete(False):
                continue
            if "request" in pause:
                policies = frozenset(pause["policies"])
                asked = AttemptedCall(self.task.id, "", None, pause["name"], None, {}, policies)
                self._lifecycle.note_answer(self.task, asked, _NO_YES, pause["request"])
            elif held := self.task.in_flight.get(pause["seq"]):
                Call.running(self._lifecycle, self.task, held).fail("The call was not resumed")


def _fingerprint(call: Call) -> str:
    return AttemptedCall.of(call.task.id, call.step).fingerprint


def _digest(text: str) -> str:
    """A conversation's key may hold personal data, and a call's id is the model's text."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()
