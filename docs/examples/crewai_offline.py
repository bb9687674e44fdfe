"""A scripted model, so that the CrewAI examples need no key and no network. Import it first."""

import json
import os

os.environ.update(
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TESTING="true",
    CREWAI_TRACING_ENABLED="false",
    OTEL_SDK_DISABLED="true",
)

from crewai import BaseLLM


class ScriptedModel(BaseLLM):
    """Gives its replies in turn: a `(tool, arguments)` pair, or the final answer."""

    replies: list

    def call(self, messages, *args, **kwargs):
        reply = self.replies.pop(0)
        if isinstance(reply, str):
            return reply
        function = {"name": reply[0], "arguments": json.dumps(reply[1])}
        return [{"id": f"call_{len(self.replies)}", "type": "function", "function": function}]

    def supports_function_calling(self):
        return True


def scripted(*replies):
    return ScriptedModel(model="scripted", replies=list(replies))
