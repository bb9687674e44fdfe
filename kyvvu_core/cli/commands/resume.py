"""`kyvvu resume`: lifts a stop."""

from typing import Annotated

from kyvvu_core.cli import operating, options
from kyvvu_core.cli.terminal import print_json, say
from kyvvu_core.journal.operator import Act
from kyvvu_core.journal.stops import StoredStops, Target


def resume(
    agent: Annotated[str, operating.AGENT],
    task: operating.Task = None,
    reason: operating.Reason = None,
    by: operating.By = None,
    as_json: options.AsJson = False,
    api_url: operating.ApiUrl = None,
    log_location: options.LogLocation = None,
) -> None:
    """Let a stopped agent, or one stopped task, go on."""
    order = {"agent_id": agent, "task_id": task, "reason": reason}
    if not (reply := operating.ask_server(api_url, log_location, "/resume", "lifted", order)):
        stops = StoredStops(options.open_reader(log_location).database)
        lifted = stops.resume_named(agent, task, Act.now(by, reason))
        reply = {
            "lifted": [each.as_json() for each in lifted],
            "stops": [each.as_json() for each in stops.listed(agent)],
        }
    if as_json:
        return print_json(reply)
    target = Target(agent, task)
    say(f"Resumed {target}." if reply["lifted"] else f"There was no stop of {target}.")
    for each in reply["stops"]:
        if task is None or each["task_id"] is None:
            operating.say_stop("Still stopped", each)
