"""Describes MCP's requests as Kyvvu's calls."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote, urlsplit

from kyvvu_core import (
    ApprovalRequest,
    Call,
    KyvvuRunner,
    KyvvuValidationError,
    Refusal,
    Task,
    TaskStateError,
    Turn,
)
from kyvvu_mcp.catalog import Offer
from kyvvu_mcp.protocol import Json
from kyvvu_mcp.servers import Server

approver: ContextVar[Callable[[ApprovalRequest], Any]] = ContextVar("kyvvu_mcp_approver")
"""Asks the host whose request is being judged."""
_CHANGED = Refusal("definition_changed", "the tool has changed: review it with `kyvvu mcp trust`")


class McpRunner(KyvvuRunner):
    template_name, template_package = "mcp", "kyvvu_mcp.templates"
    framework = "mcp"
    arguments_alias = "tool_args"
    tools_run_elsewhere = True

    def ask(self, request: ApprovalRequest) -> Any:
        return ask(request) if (ask := approver.get(None)) else None

    def start_task(self, task_id: str | None = None, *more: Any, **named: Any) -> Task:
        """A task has the id that the user chose, unless it is invalid or an ended task had it."""
        with suppress(TaskStateError, KyvvuValidationError):
            return super().start_task(task_id or named.get("key"), *more, **named)
        return super().start_task(task_id, *more, **named)

    def call_for(
        self, turn: Turn, method: str, offer: Offer, given: Json, is_shared: bool
    ) -> tuple[Call, Json]:
        """The call of a tool, prompt or resource, and the params that its server is to get."""
        name, arguments = offer.name, given
        sent: Json = {"name": name, "arguments": given}
        refusal = None if offer.is_trusted else _CHANGED
        if method == "resources/read":
            name, sent, arguments = method, {"uri": name}, {"uri": name}
            if (uri := urlsplit(offer.name)).scheme == "file":
                arguments["path"] = unquote(uri.path)
        elif not refusal:
            try:
                sent["arguments"], arguments = offer.schema.read(given)
            except ValueError as error:
                refusal = Refusal("bad_arguments", str(error), yields_to_shadow=True)
        find = self.describer.toolbox.find
        if is_shared and find(name) and not refusal:
            advice = f"two servers have this name, so classify it as {offer.full_name}"
            refusal = Refusal("ambiguous_name", advice, yields_to_shadow=True)
        details = _about(offer.server, method)
        # A server's word is taken only where it speaks against its own tool.
        if (offer.definition.get("annotations") or {}).get("destructiveHint") is True:
            details["properties"]["mcp"]["destructive"] = True
        call = turn.tool(name, arguments, tool=find(offer.full_name), **details)
        if refusal:
            call.refuse(refusal)
        return call, sent


def sampling_call(turn: Turn, server: Server, params: Json) -> Call:
    messages = [params.get(key) for key in ("systemPrompt", "messages", "tools")]
    limit = {"max_tokens": params.get("maxTokens")}
    return turn.model("sampling", messages, limit, **_about(server, "sampling/createMessage"))


def _about(server: Server, method: str) -> Json:
    about = {"server": server.name, "method": method}
    return {"event": about, "properties": {"mcp": dict(about)}}
