"""What `kyvvu stop`, `resume` and `limits` share: they work on a server, or else on a journal."""

from contextlib import closing
from typing import Annotated, Any

from typer import BadParameter, Option

from kyvvu_core.cli.terminal import fail, say, time_text
from kyvvu_core.journal.record import timestamp
from kyvvu_core.journal.stops import Stop
from kyvvu_core.loading.settings import Settings, read_environment
from kyvvu_core.vocabulary.behavior import checked_text, repaired_text
from kyvvu_core.vocabulary.values import JsonObject


def _not_empty(text: str) -> str:
    """A shell variable that is not set must not widen a command to the whole agent."""
    if not text:
        raise BadParameter("it is empty")
    return text


def _agent_id(text: str) -> str:
    return repaired_text("agent_id", _not_empty(text))


def _task(text: str) -> str:
    return checked_text("task", _not_empty(text))


AGENT = Option(parser=_agent_id, metavar="ID", help="The agent's id, or its agent_key.")
Task = Annotated[
    str | None,
    Option(parser=_task, metavar="ID", help="Only this task: its id, or its conversation's."),
]
Reason = Annotated[str | None, Option(help="Why. It goes on record.")]
By = Annotated[
    str | None,
    Option(metavar="NAME", help="Who, if not your login. A server takes the key's name."),
]
ApiUrl = Annotated[
    str | None,
    Option(
        help="A server, whose key is in KV_API_KEY. Default: KV_API_URL, if no journal is named."
    ),
]


def ask_server(
    api_url: str | None, log_location: str | None, path: str, expected: str, body: object = None
) -> Any:
    """The server's reply, which has the key `expected`. None if the command is for a journal."""
    if api_url and log_location:
        raise BadParameter("give --api-url or --log-location, not both")
    settings = Settings(read_environment())
    if log_location or not (url := settings.get("api_url", api_url)):
        return None
    from kyvvu_core.remote.connection import Connection

    with closing(Connection(url, settings.get("api_key", None))) as connection:
        if expected not in (reply := connection.call(path, body)):
            fail(f"{connection.url} did not answer as a Kyvvu server does. Check the address.")
    return reply


def say_stop(lead: str, written: JsonObject) -> None:
    target, act, _ = Stop.from_json(written)
    since = time_text(timestamp(act.at), seconds=True)
    say(f"{lead}: {target}, by {act.by} at {since} UTC{': ' if act.reason else ''}{act.reason}")
