"""A whole integration, for a plain tool loop.

`model(messages)` gives a reply: a dictionary with `usage`, and `calls` or `text`.
"""

from kyvvu_core import KyvvuBlockedError, KyvvuRunner


class ToolLoop(KyvvuRunner):
    def run(self, model, tools, request, conversation=None):
        messages = [{"role": "user", "content": request}]
        with self.turn(conversation, request) as turn:
            while (reply := turn.model("my-model", messages).run(model)).get("calls"):
                for name, arguments in reply["calls"]:
                    result = self.call(turn, tools[name], arguments)
                    messages.append({"role": "tool", "asked": arguments, "content": result})
            return turn.answer(reply["text"])

    def call(self, turn, tool, arguments):
        try:
            return turn.tool(tool.__name__, arguments).run(tool)
        except KyvvuBlockedError as block:
            return str(block)  # The model is told, and may try another way.
