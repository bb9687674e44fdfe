"""One listener's share of a kickoff: its turn, and the calls that it makes of CrewAI's actions."""

from __future__ import annotations

from kyvvu_core import Call, EvalResult, KyvvuBlockedError, KyvvuRunner, Turn
from kyvvu_crewai.action import ANSWER, MODEL, Action, private_paths
from kyvvu_crewai.errors import Stop, as_stop
from kyvvu_crewai.outcome import Outcomes


class Listener(KyvvuRunner):
    """The part of `KyvvuCrewAIListener` that a kickoff uses."""

    outcomes: Outcomes

    def judges_like(self, other: Listener) -> bool:
        """Whether the two would only repeat each other."""
        return self is other


class Run:
    def __init__(self, listener: Listener, turn: Turn) -> None:
        self.listener, self.turn = listener, turn
        self.outcomes = listener.outcomes.start()

    def stop(self, error: Exception) -> Stop:
        """Let nothing more run. Gives the first cause, as an error that CrewAI will not swallow."""
        cause = self.turn.stopped
        stop = self.turn.stopped = as_stop(cause if isinstance(cause, Exception) else error)
        if isinstance(stop, KyvvuBlockedError):
            for outcome in self.outcomes:
                outcome.blocked_exception = stop
        return stop

    def refusal(self, error: Exception) -> Stop:
        """What to raise for a call that was not admitted. After some blocks the turn goes on."""
        if isinstance(error, KyvvuBlockedError) and not self.turn.stopped:
            return as_stop(error)
        return self.stop(error)

    def call_for(self, action: Action, may_go_on: bool = False) -> Call:
        """With `may_go_on`, the listener may tell the agent of a block and let it try again."""
        labels, name, input, metadata, function = action
        if labels is ANSWER:
            return self.turn.outgoing(input, {"outputs": input})
        metadata, private = metadata.copy(), private_paths(metadata)
        event = {"event": labels[0], "crewai_metadata": metadata}
        properties = {"crewai": metadata} if metadata else None
        if labels is MODEL:
            return self.turn.model(
                name,
                input,
                {"messages": input},
                event=event,
                properties=properties,
                private=private,
            )
        return self.turn.tool(
            name,
            input,
            function=function,
            may_go_on=may_go_on,
            pair=labels[1:],
            event=event,
            properties=properties,
            private=private,
        )

    def check(self, action: Action) -> EvalResult:
        """The verdict that it would get now. Records nothing."""
        return self.call_for(action._replace(function=None)).check()

    def blocking(self, action: Action) -> set[str]:
        """The names of the policies that would block it now."""
        return {each.name for each in self.check(action).blocking}
