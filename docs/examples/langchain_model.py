"""A chat model that follows a script, so that the LangChain examples need no provider."""

from uuid import uuid4

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def scripted(*replies):
    """Each reply is a text, or the name and arguments of a tool to call."""
    return ScriptedModel(messages=map(_message, replies))


def _message(reply):
    if isinstance(reply, str):
        return AIMessage(reply)
    name, arguments = reply
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": uuid4().hex}])


if __name__ == "__main__":
    assert scripted("Hello.").invoke("Hi").text == "Hello."
