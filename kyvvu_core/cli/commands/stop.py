"""`kyvvu stop`: the switch that stops an agent, or one task, now."""

from typing import Annotated
from urllib.parse import urlencode

from typer import BadParameter, Option

from kyvvu_core.cli import operating, options
from kyvvu_core.cli.terminal import print_json, say, warn
from kyvvu_core.journal.operator import Act
from kyvvu_core.journal.stops import StoredStops, Target


def stop(
    agent: Annotated[str | None, operating.AGENT] = None,
    task: operating.Task = None,
    reason: operating.Reason = None,
    by: operating.By = None,
    only_list: Annotated[bool, Option("--list", help="Only show what is stopped.")] = False,
    as_json: options.AsJson = False,
    api_url: operating.ApiUrl = None,
    log_location: options.LogLocation = None,
) -> None:
    """Block every later step of an agent, or of one task, until `kyvvu resume`."""
    if only_list:
        return _list(agent, as_json, api_url, log_location)
    if agent is None:
        raise BadParameter("give --agent, or --list")
    order = {"agent_id": agent, "task_id": task, "reason": reason}
    if not (reply := operating.ask_server(api_url, log_location, "/stop", "is_known", order)):
        stops = StoredStops(options.open_reader(log_location).database)
        if not (target := stops.find(agent, task)):
            raise Target(agent, task).not_found()
        reply = stops.stop(target, Act.now(by, reason)).as_json()
        reply["is_known"] = stops.has_seen(agent)
    if not reply["is_known"]:
        warn(f"Nothing of {Target(agent, task)} is on record yet. Check that the id is right.")
    if as_json:
        return print_json(reply)
    operating.say_stop("Stopped", reply)


def _list(agent: str | None, as_json: bool, api_url: str | None, log_location: str | None) -> None:
    query = urlencode({"agent_id": agent} if agent else {})
    if not (reply := operating.ask_server(api_url, log_location, f"/stops?{query}", "stops")):
        stops = StoredStops(options.open_reader(log_location).database)
        reply = {"stops": [each.as_json() for each in stops.listed(agent)]}
    if as_json:
        return print_json(reply["stops"])
    for each in reply["stops"]:
        operating.say_stop("Stopped", each)
    if not reply["stops"]:
        say("Nothing is stopped.")
