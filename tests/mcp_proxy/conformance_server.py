"""The server that the official conformance suite's scenarios describe. It takes a port."""

import sys

from mcp import types
from mcp.server.fastmcp import Context, FastMCP, Image

app = FastMCP("conformance", port=int(sys.argv[1]), log_level="ERROR")
low_level = app._mcp_server
PICTURE = Image(data=b"\x89PNG", format="png").to_image_content()


def embedded(uri):
    contents = types.TextResourceContents(uri=uri, mimeType="text/plain", text="Embedded.")
    return types.EmbeddedResource(type="resource", resource=contents)


def returning(value):
    return lambda: value


for name, result in {
    "test_simple_text": "Some text.",
    "test_image_content": PICTURE,
    "test_audio_content": types.AudioContent(type="audio", data="UklGRg==", mimeType="audio/wav"),
    "test_embedded_resource": embedded("test://embedded"),
    "test_multiple_content_types": ["Three sorts.", PICTURE, embedded("test://mixed")],
}.items():
    app.add_tool(returning(result), name, description="Returns some content.")


@app.tool(description="Fails.")
def test_error_handling():
    raise RuntimeError("This tool always fails")


@app.tool(description="Logs three lines.")
async def test_tool_with_logging(context: Context):
    for line in ("started", "working", "done"):
        await context.info(line)
    return "Logged."


@app.tool(description="Reports its progress.")
async def test_tool_with_progress(context: Context):
    for done in (0, 50, 100):
        await context.report_progress(done, 100)
    return "Reported."


@app.tool(description="Asks the host's model.")
async def test_sampling(prompt: str, context: Context):
    asked = types.SamplingMessage(role="user", content=types.TextContent(type="text", text=prompt))
    reply = await context.session.create_message(
        [asked], max_tokens=100, related_request_id=context.request_id
    )
    return f"LLM response: {reply.content.text}"


async def elicit(context, message, **fields):
    schema = {"type": "object", "properties": fields}
    return f"User response: {await context.session.elicit(message, schema, context.request_id)}"


@app.tool(description="Asks the user.")
async def test_elicitation(message: str, context: Context):
    return await elicit(context, message, username={"type": "string"}, email={"type": "string"})


@app.tool(description="Asks the user, with defaults.")
async def test_elicitation_sep1034_defaults(context: Context):
    return await elicit(
        context,
        "Who are you?",
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    )


@app.tool(description="Asks the user to choose.")
async def test_elicitation_sep1330_enums(context: Context):
    plain = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{each}", "title": f"Choice {each}"} for each in (1, 2, 3)]
    return await elicit(
        context,
        "Which?",
        untitledSingle=plain,
        titledSingle={"type": "string", "oneOf": titled},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": list("ABC")},
        untitledMulti={"type": "array", "items": plain},
        titledMulti={"type": "array", "items": {"anyOf": titled}},
    )


app.resource("test://static-text", name="text", description="Text.")(returning("Some text."))
app.resource("test://static-binary", name="binary", description="Bytes.")(returning(b"\x89PNG"))
app.resource("test://template/{id}/data", name="data")(lambda id: f"Data for ID: {id}")

for name, prompt in {
    "test_simple_prompt": returning("A prompt."),
    "test_prompt_with_arguments": lambda arg1, arg2: f"{arg1} and {arg2}",
    "test_prompt_with_embedded_resource": lambda resourceUri: {
        "role": "user",
        "content": embedded(resourceUri),
    },
    "test_prompt_with_image": returning({"role": "user", "content": PICTURE}),
}.items():
    app.prompt(name, description="A prompt.")(prompt)


@app.completion()
@low_level.set_logging_level()
@low_level.subscribe_resource()
@low_level.unsubscribe_resource()
async def accept(*arguments):
    pass


app.run("streamable-http")
