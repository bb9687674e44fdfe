"""`KyvvuOpenAIRunner`: the SDK's `Runner`, inside a turn."""

from dataclasses import replace
from typing import Any

import agents
from agents import Agent, RunConfig, Runner, RunResult, RunResultStreaming, RunState

from kyvvu_core import Approval, Decision, KyvvuConfigError, SdkRunner, text_of
from kyvvu_openai.hooks import govern
from kyvvu_openai.tools import RunTurn


class KyvvuOpenAIRunner(SdkRunner):
    """Its methods take the arguments of the SDK's `Runner`, and `approved_by` with a state."""

    template_name, template_package = "openai", "kyvvu_openai.templates"
    framework = "openai-agents"
    prepare = staticmethod(
        govern
    )  # For an agent with more than functions, before its state is loaded.

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        async with self._turn(starting_agent, input, options) as turn:
            result = await Runner.run(starting_agent, input, **options)
            turn.is_paused = bool(result.interruptions)
            return result

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        with self._turn(starting_agent, input, options) as turn:
            result = Runner.run_sync(starting_agent, input, **options)
            turn.is_paused = bool(result.interruptions)
            return result

    def run_streamed(
        self, starting_agent: Agent[Any], input: Any, **options: Any
    ) -> RunResultStreaming:
        turn = self._turn(starting_agent, input, options)
        result = turn.start(lambda: Runner.run_streamed(starting_agent, input, **options))
        events = turn.released(result.stream_events(), _piece)
        vars(result).update(stream_events=lambda: events)
        turn.close_after(result.run_loop_task, is_paused=lambda: bool(result.interruptions))
        return result

    def _turn(self, agent: Agent[Any], input: Any, options: dict[str, Any]) -> RunTurn:
        """The turn of a run, not yet open. This changes `options` to those for the SDK."""
        config = options.get("run_config") or {}
        config = RunConfig(**config) if isinstance(config, dict) else config
        if isinstance(input, RunState):
            turn = RunTurn(self, text=_words(input.pending_input), bookmark=_bookmark(input))
            govern(input._current_agent)
        else:
            key = getattr(options.get("session"), "session_id", options.get("conversation_id"))
            turn = RunTurn(self, key or config.group_id, _words(input))
        govern(agent)
        person = options.pop("approved_by", None) or Approval("")
        turn.yes = Decision(True, person.by, person.reason, person.groups)

        # A guardrail's result is the one thing of ours that a saved state keeps.
        def keep(*_: Any) -> agents.GuardrailFunctionOutput:
            return agents.GuardrailFunctionOutput(turn.bookmark, tripwire_triggered=False)

        guardrails = [*(config.input_guardrails or ()), agents.InputGuardrail(keep, "kyvvu")]
        turn.config = options["run_config"] = replace(config, input_guardrails=guardrails)
        return turn


def _bookmark(state: RunState[Any]) -> Any:
    for result in state.to_json(context_serializer=lambda _: {})["input_guardrail_results"]:
        if result["guardrail"]["name"] == "kyvvu":
            return result["output"]["outputInfo"]
    raise KyvvuConfigError("This state is of a run that Kyvvu did not govern, so it has no history")


def _words(input: Any) -> str | None:
    """What the user wrote, of all that a run is given."""
    items = [{"role": "user", "content": input}] if isinstance(input, str) else input
    said = [item["content"] for item in items if item.get("role") == "user"]
    as_list = agents.ItemHelpers.input_to_new_input_list  # Content may be any iterable.
    said = [each if isinstance(each, str) else as_list(each) for each in said]
    return text_of(said) if items else None


def _piece(event: Any) -> str | None:
    data = getattr(event, "data", event)
    if data.type == "response.completed":
        return None
    return data.delta if data.type == "response.output_text.delta" else ""
