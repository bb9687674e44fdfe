"""`kyvvu replay`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from kyvvu_core.analysis.policies import direction
from kyvvu_core.analysis.replay import Group, Replay
from kyvvu_core.cli.journal_options import (
    Agent,
    LogLocation,
    Since,
    Until,
    open_reader,
    with_progress,
)
from kyvvu_core.cli.terminal import (
    CANNOT_RUN,
    EXIT_CODES,
    AsJson,
    errors_as_exit,
    fail,
    print_json,
    say,
    warn,
)
from kyvvu_core.journal.reading import TaskFilter
from kyvvu_core.policies.manifest import BASELINE, policies_digest
from kyvvu_core.trial.loaded import Loaded

app = typer.Typer(add_completion=False)


@app.command()
@errors_as_exit(CANNOT_RUN)
def replay(
    manifest: Annotated[
        list[str], typer.Option("--manifest", "-m", help="The new manifest (repeatable).")
    ],
    old: Annotated[
        list[str] | None,
        typer.Option(help="The manifest that was in force (repeatable). It settles unknowns."),
    ] = None,
    agent: Agent = None,
    since: Since = None,
    until: Until = None,
    as_json: AsJson = False,
    log_location: LogLocation = None,
) -> None:
    """Judge recorded tasks again under a new manifest, and show which verdicts would flip.

    Exits with 0 if none would, 1 if some would, 3 for unknown, and 2 if it could not run.
    """
    in_force = Loaded.from_files(old or BASELINE)
    run = Replay(Loaded.from_files(manifest), [in_force])
    reader = open_reader(log_location)
    wanted = TaskFilter(agent, None, since, until)
    total = reader.count() if wanted == TaskFilter() else None
    for task in with_progress(reader.tasks(wanted), "Replaying", total):
        run.add_task(task.agent_id, task.task_id, reader.events(task))
    if not run.steps:
        fail("No recorded step matches, so nothing was replayed", CANNOT_RUN)
    if old and policies_digest(in_force.policies) not in run.policy_sets:
        warn("No step was recorded under exactly the --old manifests, so they settled nothing.")
    groups = sorted(run.groups.values(), key=lambda g: (g.new == "unknown", -g.steps, g.policy))
    if as_json:
        counts = {key: getattr(run, key) for key in ("tasks", "steps", "flipped", "unknown")}
        print_json({"result": run.result, **counts, "policies": list(map(asdict, groups))})
    else:
        _print(run, groups)
    raise typer.Exit(EXIT_CODES[run.result])


def _print(run: Replay, groups: list[Group]) -> None:
    for group in groups:
        way = group.new if group.new == "unknown" else direction(group.old, group.new)
        say(f"{group.old} becomes {group.new}: {group.policy}", f"{way.upper()}  ")
        say(f"Steps: {group.steps:,}. Tasks: {group.tasks:,}, such as", "    ")
        for each in group.examples:
            step = f"step {each.seq or '-'} {each.step_name}"
            say(f"{each.task_id} of {each.agent_id}, {step}", "      ", whole=True)
        say()
    say(
        f"Tasks: {run.tasks:,}. Steps: {run.steps:,}. Would flip: {run.flipped:,}. "
        f"Unknown: {run.unknown:,}."
    )
    if run.unknown:
        say(
            "An unknown verdict needs something that the journal does not hold. --old may "
            'settle it, and log_payloads="full" stores the values.'
        )
