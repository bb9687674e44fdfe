"""The decorator and the manual's example pass the suite, and faulty integrations do not."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import pytest
from support import ROOT

from kyvvu_core import KyvvuBlockedError
from kyvvu_core.testing import IntegrationSuite

EXAMPLE = ROOT / "docs" / "examples" / "tool_loop.py"
ToolLoop = runpy.run_path(str(EXAMPLE))["ToolLoop"]


def scripted(script):
    replies = iter([*({"calls": calls} for calls in script.calls), {"text": script.answer}])
    return lambda messages: {**next(replies), "usage": script.usage}


class TestTheManualsExample(IntegrationSuite):
    loop = ToolLoop

    def run_agent(self, kv, script):
        tools = {tool.__name__: tool for tool in script.tools}
        return self.loop(kv).run(scripted(script), tools, script.request)

    def stream_agent(self, kv, script):
        with self.loop(kv).turn(text=script.request) as turn:
            yield from turn.stream(iter(script.answer))

    def test_it_is_short(self):
        code = EXAMPLE.read_text()
        assert len(code.splitlines()) < 40
        assert code.partition('"""\n\n')[2] in (ROOT / "docs/guides/integrations.md").read_text()


class TestTheDecorator(IntegrationSuite):
    def run_agent(self, kv, script):
        hear = kv.step("step.message", "GET", step_name="user_input")(lambda text: text)
        answer = kv.step("step.message", "POST", step_name="answer")(lambda text: text)
        model = kv.step("step.model", step_name="model")(scripted(script))
        tools = {tool.__name__: kv.step()(tool) for tool in script.tools}
        is_sub_agent = kv.current_task_id is not None
        with kv.task(nested="join"), ThreadPoolExecutor(5) as pool:
            messages = [script.request if is_sub_agent else hear(script.request)]
            while calls := (reply := model(messages)).get("calls"):
                running = [pool.submit(copy_context().run, tools[n], **given) for n, given in calls]
                messages += [calls, [each.result() for each in running]]
            return answer(reply["text"])


class JudgesAfterwards(ToolLoop):
    def call(self, turn, tool, arguments):
        result = tool(**arguments)
        with suppress(KyvvuBlockedError):
            turn.tool(tool.__name__, arguments).record({"status": "success", "result": result})
        return result


class NeverCompletes(ToolLoop):
    def call(self, turn, tool, arguments):
        turn.tool(tool.__name__, arguments).admit()
        return tool(**arguments)


class ConvertsLater(ToolLoop):
    def call(self, turn, tool, arguments):
        return turn.tool(tool.__name__, arguments).run(lambda amount: tool(int(amount)))


class NeverJoins(ToolLoop):
    def turn(self, key=None, text=None):
        return super().turn(key, text, join=False)


class HasOneTask(ToolLoop):
    def turn(self, key=None, text=None):
        return super().turn("everyone", text)


class SendsAnyAnswer(ToolLoop):
    def turn(self, key=None, text=None):
        turn = super().turn(key, text)
        turn.answer, turn.stream = (lambda answer: answer), (lambda pieces: pieces)
        return turn


@pytest.mark.parametrize(
    ("loop", "check"),
    [
        (JudgesAfterwards, "a_blocked_body_never_runs"),
        (JudgesAfterwards, "parallel_calls_share_a_limit"),
        (ConvertsLater, "arguments_are_judged_as_the_tool_gets_them"),
        (NeverCompletes, "a_failing_tool_is_recorded_as_failed"),
        (NeverCompletes, "nothing_is_left_in_flight"),
        (NeverCompletes, "policies_find_everything_at_the_common_paths"),
        (NeverJoins, "a_sub_agent_shares_the_history"),
        (HasOneTask, "concurrent_conversations_do_not_share_a_history"),
        (SendsAnyAnswer, "a_blocked_answer_is_withheld"),
        (SendsAnyAnswer, "a_blocked_answer_is_withheld_from_a_stream"),
    ],
)
def test_each_check_finds_its_fault(loop, check):
    suite = TestTheManualsExample()
    suite.loop = loop
    with pytest.raises(AssertionError):
        getattr(suite, f"test_{check}")()
