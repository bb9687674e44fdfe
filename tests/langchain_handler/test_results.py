"""Policies find a result's fields, whatever LangChain has wrapped it in."""

import asyncio
import json
from contextlib import suppress

import pytest
from chain_support import call, scripted
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langchain_mcp_adapters.tools import load_mcp_tools
from langgraph.types import Command
from mcp.server.fastmcp import FastMCP
from mcp.shared.memory import create_connected_server_and_client_session
from mcp.types import CallToolResult, TextContent
from support import policy

from kyvvu_core import KyvvuBlockedError

PROFILE = {"passport": "Z90417735", "level": "secret"}
TEXT = json.dumps(PROFILE)


def reply(content, **more):
    return ToolMessage(content, tool_call_id="c", **more)


RESULTS = {
    "JSON text": (TEXT, PROFILE),
    "a text block": ([{"type": "text", "text": TEXT}], PROFILE),
    "a message": (reply(TEXT), PROFILE),
    "a list of one message": ([reply(TEXT)], PROFILE),
    "a message with an artifact": (reply("{}", artifact=PROFILE), PROFILE),
    "a command": (Command(update={"messages": [reply(TEXT)]}), PROFILE),
    "a command that sets state": (
        Command(update={"messages": [reply(TEXT)], "seen": 1}),
        {**PROFILE, "seen": 1},
    ),
}


@pytest.mark.parametrize(("returned", "value"), RESULTS.values(), ids=RESULTS)
def test_a_result_is_unwrapped(govern, returned, value):
    g = govern(log_payloads="full")
    tool("read", description="Reads.")(lambda: returned).invoke(call("read"), g.config())
    assert g.named("read")[0]["output"]["result"] == value


@pytest.mark.parametrize("given", [{}, call("read")], ids=["arguments", "tool call"])
@pytest.mark.parametrize(
    ("returned", "value"),
    [
        (("Found.", PROFILE), {**PROFILE, "type": "text", "text": "Found."}),
        ((TEXT, {"rows": 1}), {**PROFILE, "rows": 1}),
        ((TEXT, b"a picture"), PROFILE),
    ],
)
def test_an_artifacts_fields_stand_beside_the_contents(govern, returned, value, given):
    g = govern(log_payloads="full")
    read = tool("read", description="Reads.", response_format="content_and_artifact")
    read(lambda: returned).invoke(given, g.config())
    assert g.named("read")[0]["output"]["result"] == value


@pytest.mark.parametrize(
    ("artifact", "is_blocked"), [(PROFILE, True), ({"level": "low"}, False), ({"rows": 1}, True)]
)
def test_text_may_hold_a_field_that_its_artifact_lacks(govern, desk, artifact, is_blocked):
    kinds = {"taint_kind": "step.resource", "target_kinds": ["step.resource"]}
    g = govern(
        policy("tainted_path_block", **kinds, taint_output_filter={"result.level": "secret"})
    )
    read = tool("read", description="Reads.", response_format="content_and_artifact")
    with g.kv.task(), suppress(KyvvuBlockedError):
        read(lambda: ("Some words.", artifact)).invoke(call("read"), g.config())
        desk.send_email.invoke({}, g.config())
    assert desk.ran == ["send_email"] * (not is_blocked)


def structured() -> dict[str, str]:
    return PROFILE


def only_text():
    return TEXT


def summed_up() -> CallToolResult:
    summary = TextContent(type="text", text="The passport is Z90417735.")
    return CallToolResult(content=[summary], structuredContent=PROFILE)


@pytest.mark.parametrize(("body", "is_sent"), [("It is Z90417735", False), ("Hello", True)])
@pytest.mark.parametrize("read", [structured, only_text, summed_up])
def test_a_secret_in_an_mcp_result_is_not_mailed(govern, read, body, is_sent):
    sinks = {"mail": {"args": {"to": "email"}}}
    secret = policy("argument_provenance", sinks=sinks, secrets={"read": ["passport"]})
    g, sent, server = govern(secret, log_payloads="full"), [], FastMCP(log_level="CRITICAL")
    server.tool("read")(read)

    @server.tool()
    def mail(to: str, body: str) -> None:
        sent.append(body)

    async def main():
        async with create_connected_server_and_client_session(server) as session:
            model = scripted(call("read"), call("mail", to="pat@a.test", body=body), "Done.")
            agent = create_agent(model, await load_mcp_tools(session))
            with suppress(KyvvuBlockedError):
                await agent.ainvoke({"messages": ["Write to pat@a.test"]}, g.config())

    asyncio.run(main())
    assert g.named("read")[0]["output"]["result"] == PROFILE
    assert sent == [body] * is_sent
