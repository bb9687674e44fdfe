"""`kyvvu replay`: which recorded verdicts a new manifest would change."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from kyvvu_core.analysis.in_force import PoliciesInForce
from kyvvu_core.analysis.replay import Replay
from kyvvu_core.analysis.strictness import direction
from kyvvu_core.cli import options
from kyvvu_core.cli.terminal import CANNOT_RUN, Report, errors_as_exit, fail, warn
from kyvvu_core.journal.reading import TaskFilter
from kyvvu_core.policies.manifest import BASELINE, policies_digest
from kyvvu_core.trial.loaded_policies import LoadedPolicies


@errors_as_exit(CANNOT_RUN)
def replay(
    manifest: Annotated[list[str], options.manifest_option("The new manifest.")],
    old: Annotated[
        list[str] | None,
        Option(help="Was in force, if the journal does not say. Repeatable."),
    ] = None,
    agent: options.Agent = None,
    since: options.Since = None,
    until: options.Until = None,
    as_json: options.AsJson = False,
    log_location: options.LogLocation = None,
) -> None:
    """Judge recorded tasks again under a new manifest, and show which verdicts would flip.

    Exits with 0 if none would, 1 if some would, 3 for unknown, and 2 if it could not run.
    """
    in_force, new = LoadedPolicies.from_files(old or BASELINE), LoadedPolicies.from_files(manifest)
    reader = options.open_reader(log_location)
    run = Replay(new, PoliciesInForce(reader.database, [in_force.policies, new.policies]))
    to_read = run.tasks_to_read(TaskFilter(agent, None, since, until))
    for task in options.read_tasks(reader, to_read, "Replaying"):
        is_wanted = agent in (None, task.agent_id) and (since is None or task.last_at >= since)
        run.add_task(task.agent_id, task.task_id, reader.events(task), is_wanted)
    run.finish()
    if not run.steps:
        fail("No recorded step matches, so nothing was replayed", CANNOT_RUN)
    if old and policies_digest(in_force.policies) not in run.policy_sets:
        warn("No step was recorded under exactly the --old manifests, so they settled nothing.")
    if in_shadow := sum(policy.mode == "shadow" for policy in new.at_steps):
        warn(f"Policies in shadow mode flip nothing: {in_shadow}. Remove `mode` to preview them.")

    report = Report(as_json)
    groups = sorted(run.groups.values(), key=lambda g: (g.new == "unknown", -g.steps, g.policy))
    for group in groups:
        way = direction(group.old, group.new)
        report.say(f"{group.old} becomes {group.new}: {group.policy}", f"{way.upper()}  ")
        report.say(f"Steps: {group.steps:,}. Tasks: {group.tasks:,}, such as", "    ")
        for each in group.examples:
            step = f"step {each.seq or '-'} {each.step_name}"
            report.say(f"{each.task_id} of {each.agent_id}, {step}", "      ", whole=True)
        report.say()
    report.say(
        f"Tasks: {run.tasks:,}. Steps: {run.steps:,}. Would flip: {run.flipped:,}. "
        f"Unknown: {run.unknown:,}."
    )
    if run.unknown:
        report.say(
            "An unknown verdict needs something that the journal does not hold. Run the policy "
            'in shadow mode first, or store the values with log_payloads="full".'
        )
    counts = {key: getattr(run, key) for key in ("tasks", "steps", "flipped", "unknown")}
    report.finish(run.result, **counts, policies=list(map(asdict, groups)))
