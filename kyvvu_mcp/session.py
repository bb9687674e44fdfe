"""One host's conversation with its servers: steps are judged, and the rest is passed on."""

import asyncio
import json
from contextlib import suppress
from functools import partial, reduce
from typing import Any

from kyvvu_core import Call, KyvvuBlockedError, Turn, __version__, text_of
from kyvvu_mcp.catalog import LISTS, Catalog, Offer, UnknownName, ask_all
from kyvvu_mcp.config import ServerConfig
from kyvvu_mcp.host import Host
from kyvvu_mcp.protocol import BAD_PARAMS, META, NO_METHOD, Json, Request, RpcError, Send
from kyvvu_mcp.runner import McpRunner, approver, sampling_call
from kyvvu_mcp.servers import Server, new_server

STEPS = {
    "tools/call": "tools/list",
    "prompts/get": "prompts/list",
    "resources/read": "resources/list",
}
"""The host's requests that are steps, each with the list that has its names."""
_ABOUT_ONE_NAME = ("completion/complete", "resources/subscribe", "resources/unsubscribe")
_FOR_EVERY_SERVER = ("ping", "logging/setLevel", "subscriptions/listen")
SAMPLING = "sampling/createMessage"


class Session:
    """Between `start` and `close`, give the host's messages to `host.receive`."""

    def __init__(
        self, runner: McpRunner, turn: Turn, configs: dict[str, ServerConfig], send: Send
    ) -> None:
        self.runner, self.turn, self.host = runner, turn, Host(send, self._from_host)
        self.servers = [new_server(*each, self._from_server) for each in configs.items()]
        self.catalog, self._greeting = Catalog(self.servers), asyncio.Lock()

    async def start(self) -> "Session":
        await self.catalog.start()
        return self

    async def close(self) -> None:
        work = [task for peer in (self.host, *self.servers) for task in peer.serving.values()]
        await asyncio.gather(*(task for task in work if task.cancel()), return_exceptions=True)
        await self.catalog.aclose()

    async def _from_host(self, request: Request) -> Json:
        method, params = request.method, request.params
        async with self._greeting:  # A host need not wait for the handshake before it goes on.
            if method in ("initialize", "server/discover"):
                return await self._greet(request)
            if request.id is None:
                for server in self.servers:
                    with suppress(RpcError):
                        await server.send({"method": method, "params": params})
                return {}
        if method in LISTS:
            return await self.catalog.fetch(method, request.meta)
        if method in STEPS:
            return await self._step(request)
        servers = self.servers
        if servers[1:] and method in _ABOUT_ONE_NAME:
            about = params.get("ref", params)
            key, listing = ("uri", "resources/list") if "uri" in about else ("name", "prompts/list")
            offer = await self.catalog.find(listing, str(about.get(key)), request.meta)
            servers, about[key] = [offer.server], offer.name
        elif servers[1:] and method not in _FOR_EVERY_SERVER:
            raise RpcError(f"Cannot tell which server {method} is for", NO_METHOD)
        asking = (server.ask(method, params, request.onward_id) for server in servers)
        results = await asyncio.gather(*asking, return_exceptions=True)
        if isinstance(best := min(results, key=lambda each: not isinstance(each, dict)), dict):
            return best
        raise best

    async def _greet(self, request: Request) -> Json:
        """Introduce the host to every server, and the servers to the host as one."""
        if request.method == "initialize":
            self.host.capabilities = request.params.get("capabilities") or {}
        results = await ask_all(self.servers, request.method, request.params)
        greetings = [each for each in results if isinstance(each, dict)]
        for error in (each for each in results if isinstance(each, BaseException)):
            # The host will fall back on `initialize`, which a server refuses once it is stateless.
            for server, result in zip(self.servers, results, strict=True):
                if isinstance(result, dict):
                    await server.close()
                    await server.start()
            raise error
        merged: Json = reduce(_joined, greetings)
        # A task's result comes later, by another method, and so would escape its step.
        merged.get("capabilities", {}).pop("tasks", None)
        if greetings[1:]:
            merged["serverInfo"] = {"name": "kyvvu", "version": __version__}
            instructions = filter(None, (each.get("instructions") for each in greetings))
            merged["instructions"] = "\n\n".join(instructions)
        return merged

    async def _from_server(self, server: Server, request: Request) -> Json:
        method, params, send = request.method, request.params, self._way_to_host(request)
        if request.id is None:
            if method.endswith("/list_changed"):
                self.catalog.expire(server)
            await send({"method": method, "params": params})
            return {}
        if method != SAMPLING:
            return await self.host.ask(method, params, send=send)
        approver.set(partial(self.host.approve, Request(None, method, {}, send)))
        call = sampling_call(self.turn, server, params)
        return await call.arun(lambda _: self.host.ask(method, params, send=send))

    def _way_to_host(self, message: Request) -> Send:
        """Over HTTP, a server's message travels with the answer to the request that it is about."""
        unanswered = [each for each in self.host.serving if each.id is not None]
        for request in unanswered:
            if message.meta.get(META + "subscriptionId") == request.onward_id:
                message.meta[META + "subscriptionId"] = request.id
                return request.send
            if message.params.get("progressToken", ()) == request.meta.get("progressToken"):
                return request.send
        return next((each.send for each in unanswered if each.method in STEPS), self.host.send)

    async def _step(self, request: Request) -> Json:
        method, params = request.method, request.params
        if params.get("requestState") is not None:
            self.host.take_repeat(request)
            return {}
        name = params.get("uri" if method == "resources/read" else "name")
        if not isinstance(name, str) or not isinstance(params.get("arguments") or {}, dict):
            raise RpcError(f"{method} needs a name or a uri, and its arguments by name", BAD_PARAMS)
        extensions = request.meta.get(META + "clientCapabilities", {}).get("extensions", {})
        extensions.pop(META + "tasks", None)  # As in `_greet`.
        approver.set(partial(self.host.approve, request))
        try:
            offer = await self.catalog.find(STEPS[method], name, request.meta)
            return await self._run(request, offer)
        except (KyvvuBlockedError, UnknownName) as refusal:
            if method != "tools/call":
                raise
            result = {"content": [{"type": "text", "text": str(refusal)}], "isError": True}
            is_stateless = META + "protocolVersion" in request.meta
            return result | {"resultType": "complete"} if is_stateless else result

    async def _run(self, request: Request, offer: Offer) -> Json:
        def describe() -> tuple[Call, Json]:
            given, is_shared = request.params.get("arguments") or {}, self.catalog.is_shared(offer)
            return self.runner.call_for(self.turn, request.method, offer, given, is_shared)

        call, params = describe()
        answers: Json = {}
        try:
            await call.aadmit()
            while True:
                sent = {**params, **answers, **({"_meta": request.meta} if request.meta else {})}
                result = await offer.server.ask(request.method, sent, request.onward_id)
                if result.get("resultType") != "input_required":
                    break
                answers, may_go_on = await self._get_input(request, offer.server, call, result)
                if not may_go_on:
                    await call.afail("It paused for input, and is judged again")
                    call, _ = describe()
                    await call.aadmit()
            if result.get("resultType") == "task" or "task" in result:
                raise offer.server.failure("answered with a task, whose result cannot be governed")
        except BaseException as error:  # A cancelled call may have run, so it stays on the path.
            call.fail(_error_text(error.error) if isinstance(error, RpcError) else error)
            raise
        if result.get("isError"):
            await call.afail(_error_text(result))
        else:
            await call.acomplete({"isError": False, **result} if "content" in result else result)
        return result

    async def _get_input(
        self, request: Request, server: Server, call: Call, result: Json
    ) -> tuple[Json, bool]:
        """The params that answer a server's questions, and whether the verdict still holds."""
        questions, samplings = result.get("inputRequests") or {}, {}
        try:
            for key, question in questions.items():
                if question["method"] == SAMPLING:
                    samplings[key] = sampling_call(self.turn, server, question["params"])
                    await samplings[key].aadmit()
            before = _standing(call)
            responses = await self.host.ask_for_input(request, questions)
            for key in samplings.keys() & responses.keys():
                await samplings[key].acomplete(responses[key])
        finally:
            for sampling in samplings.values():
                sampling.fail("The host gave no answer")
        state = {"requestState": result["requestState"]} if "requestState" in result else {}
        return {"inputResponses": responses, **state}, _standing(call) == before


def _joined(one: Any, other: Any) -> Any:
    """Two greetings as one. What either server can do, the two can."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one | {key: _joined(one.get(key), value) for key, value in other.items()}
    return one or other


def _standing(call: Call) -> tuple[list[str], int]:
    """What would block the call now, and how far its task has come."""
    return [policy.name for policy in call.check().blocking], call.task.length


def _error_text(reply: Json) -> str:
    """All that a model may read of a failure. Rules look for its fields by their names."""
    fields = reply.get("data") or reply.get("structuredContent")
    return f"{text_of(reply)} {json.dumps(fields, ensure_ascii=False) if fields else ''}".strip()
