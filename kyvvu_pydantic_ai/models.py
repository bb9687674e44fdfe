"""Judges each request to a model, the native tools that it offers, and the text that it streams."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic_ai import messages as parts
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

from kyvvu_core import Call, SdkTurn


class GovernedModel(WrapperModel):
    """It gets each request as it is sent, after every capability has had its say."""

    def __init__(self, wrapped: Model, turn: SdkTurn) -> None:
        super().__init__(wrapped)
        self._turn = turn

    async def request(
        self, messages: Any, model_settings: Any, model_request_parameters: Any
    ) -> ModelResponse:
        async with self._judged(messages, model_request_parameters) as (call, parameters):
            response = await self.wrapped.request(messages, model_settings, parameters)
        await _complete(self._turn, call, response)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: Any,
        model_settings: Any,
        model_request_parameters: Any,
        run_context: Any = None,
    ) -> AsyncIterator[Any]:
        async with (
            self._judged(messages, model_request_parameters) as (call, parameters),
            self.wrapped.request_stream(
                messages, model_settings, parameters, run_context
            ) as stream,
        ):
            yield _HeldStream(stream, self._turn, call)

    @asynccontextmanager
    async def _judged(self, messages: list[ModelMessage], parameters: Any) -> AsyncIterator[Any]:
        """The admitted call, and the parameters without the native tools that are withheld."""
        turn = self._turn
        await turn.end_pauses()
        offered = [tool for tool in parameters.native_tools if await turn.may_offer(tool.kind)]
        instructions = [part.content for part in parameters.instruction_parts or ()]
        said = [_said(part) for message in messages for part in message.parts]
        call = turn.model(self.model_name, [instructions, said])
        await call.aadmit()
        try:
            yield call, replace(parameters, native_tools=offered)
        except BaseException as error:
            await call.afail(error)
            raise


def _said(part: Any) -> Any:
    return getattr(part, "content", None) or getattr(part, "args", None)


async def _complete(turn: SdkTurn, call: Call, response: ModelResponse) -> None:
    reply = [_said(part) for part in response.parts]
    await call.acomplete(response.text, usage=response.usage, reply=reply)
    returns = [part for part in response.parts if isinstance(part, parts.NativeToolReturnPart)]
    results = {part.tool_call_id: part.content for part in returns}
    for part in response.parts:
        if isinstance(part, parts.NativeToolCallPart):
            result = results.get(part.tool_call_id)
            await turn.record_hosted(part.tool_name, part.args or {}, result)


class _HeldStream:
    """A streamed response that shows only what may be sent, in its events and in `get`."""

    def __init__(self, stream: StreamedResponse, turn: SdkTurn, call: Call) -> None:
        self._stream, self._turn, self._call = stream, turn, call
        self._shown: list[Any] = []
        """The response's parts as they were at the last event let go."""
        self._answer_tools = {tool.name for tool in stream.model_request_parameters.output_tools}
        self._events = self._released()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._events

    def get(self) -> ModelResponse:
        return replace(self._stream.get(), parts=self._shown)

    async def _released(self) -> AsyncIterator[Any]:
        async for event, _, so_far in self._turn.released(self._read(), lambda read: read[1]):
            self._shown = self._read_so_far if so_far is None else so_far
            yield event

    async def _read(self) -> AsyncIterator[tuple[Any, str, Any]]:
        """Each event, the text that it adds, and the parts so far. Then the reply is judged."""
        text = ""
        async for event in self._stream:
            self._read_so_far = list(self._stream.get().parts)
            before, text = text, "".join(map(self._text, self._read_so_far))
            # A copy of the text with each held delta would take quadratic memory.
            is_delta = isinstance(event, parts.PartDeltaEvent)
            yield event, text.removeprefix(before), None if is_delta else self._read_so_far
        if not self._stream.cancelled:
            await _complete(self._turn, self._call, self._stream.get())
            await self._turn.end_reply(text)
            self._shown = self._read_so_far = list(self._stream.get().parts)

    def _text(self, part: Any) -> str:
        """What a part holds of the answer: text, or the arguments of an output tool."""
        if isinstance(part, parts.ToolCallPart) and part.tool_name in self._answer_tools:
            return part.args_as_json_str() if part.args else ""
        return part.content if isinstance(part, parts.TextPart) else ""
