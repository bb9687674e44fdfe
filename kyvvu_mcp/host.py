"""The host, and how it is asked something in the middle of its own request, in either era."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from kyvvu_core import ApprovalRequest, Decision
from kyvvu_mcp.protocol import BAD_PARAMS, META, Json, Peer, Request, RpcError, Send

REPEAT_SECONDS = 3600


class Host(Peer):
    def __init__(self, send: Send, handle: Callable[[Request], Awaitable[Json]]) -> None:
        super().__init__(send, handle)
        self.capabilities: Json = {}
        self._paused: dict[str, tuple[Request, asyncio.Future[Json]]] = {}

    async def ask_for_input(self, request: Request, questions: Json) -> Json:
        """The stateless way: answer with questions, and wait for the request to be repeated."""
        state, repeated = secrets.token_urlsafe(24), asyncio.Future[Json]()
        self._paused[state] = request, repeated
        try:
            result = {"resultType": "input_required", "requestState": state}
            await request.answer(
                result=result | ({"inputRequests": questions} if questions else {})
            )
            answers = await asyncio.wait_for(repeated, REPEAT_SECONDS)
        finally:
            self._paused.pop(state, None)
        return {key: answers[key] for key in questions if key in answers}

    def take_repeat(self, repeat: Request) -> None:
        """Let a paused request go on. Its state is good once, and only for the same call."""
        paused = self._paused.pop(str(repeat.params["requestState"]), None)
        if not paused or _call_of(paused[0]) != _call_of(repeat):
            raise RpcError("This requestState is used up, or is another call's", BAD_PARAMS)
        request, repeated = paused
        repeated.set_result(dict(repeat.params.get("inputResponses") or {}))
        request.id, request.send, request.params = repeat.id, repeat.send, repeat.params
        repeat.id = None  # The paused request answers it.

    async def approve(self, request: Request, approval: ApprovalRequest) -> Decision | None:
        """Ask the host's user, if it can show a form. Only `accept` is a yes."""
        declared = request.meta.get(META + "clientCapabilities", self.capabilities)
        modes = declared.get("elicitation")
        if modes is None or ("url" in modes and "form" not in modes):
            return None
        method, text = "elicitation/create", "\n".join([*approval.as_lines(), "Run this one call?"])
        form = {"message": text, "requestedSchema": {"type": "object", "properties": {}}}
        if META + "protocolVersion" in request.meta:
            questions = {"approval": {"method": method, "params": form}}
            answer = (await self.ask_for_input(request, questions)).get("approval", {})
        else:
            answer = await self.ask(method, form, send=request.send)
        return Decision(answer.get("action") == "accept", "the host's user")


def _call_of(request: Request) -> list[object]:
    return [
        request.method,
        *(request.params.get(key) or None for key in ("name", "uri", "arguments")),
    ]
