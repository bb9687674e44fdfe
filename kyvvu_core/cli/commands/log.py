"""`kyvvu log`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated

import typer

from kyvvu_core.cli.journal_options import (
    Agent,
    LogLocation,
    Since,
    Until,
    Verdict,
    open_reader,
    time_option,
    with_progress,
)
from kyvvu_core.cli.terminal import AsJson, fail, print_json, say
from kyvvu_core.journal import audit
from kyvvu_core.journal.chain import BrokenChain
from kyvvu_core.journal.reading import JournalReader, StoredTask, TaskFilter
from kyvvu_core.journal.record import timestamp
from kyvvu_core.journal.sinks import ascii_line
from kyvvu_core.vocabulary.errors import JournalError
from kyvvu_core.vocabulary.values import JsonObject

app = typer.Typer(no_args_is_help=True, add_completion=False)
AlwaysJson = Annotated[bool, typer.Option("--json", help="It always is.")]


@app.callback()
def log() -> None:
    """Read, verify and prune the journal."""


def _print_lines(values: Iterable[JsonObject]) -> None:
    sys.stdout.writelines(ascii_line(value).decode() for value in values)


def _print_array(values: Iterable[JsonObject]) -> None:
    lead = "["
    for value in values:
        sys.stdout.write(f"{lead}\n{ascii_line(value).decode()[:-1]}")
        lead = ","
    sys.stdout.write("[]\n" if lead == "[" else "\n]\n")


def _every_task(reader: JournalReader, label: str, prints: bool = False) -> Iterator[StoredTask]:
    return with_progress(reader.tasks(audit.EVERY_TASK), label, reader.count(), prints=prints)


@app.command("list")
def list_tasks(
    agent: Agent = None,
    verdict: Verdict = None,
    since: Since = None,
    until: Until = None,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many.")] = None,
    as_json: AsJson = False,
    log_location: LogLocation = None,
) -> None:
    """List tasks, newest first."""
    wanted = TaskFilter(agent, verdict, since, until)
    tasks = islice(open_reader(log_location).tasks(wanted, newest_first=True), limit)
    if as_json:
        return _print_array(task.as_json() for task in tasks)
    header = f"{'STARTED (UTC)':<16}  {'STATE':<6}  STEPS  WARN  BLOCK  {'TASK':<36}  AGENT"
    for task in tasks:
        if header:
            say(header, whole=True)
            header = ""
        started = timestamp(task.started)[:16].replace("T", " ")
        counts = f"{task.steps:>5}  {task.warned:>4}  {task.blocked:>5}"
        say(
            f"{started}  {task.state:<6}  {counts}  {task.task_id:<36}  {task.agent_id}",
            whole=True,
        )
    if header:
        say("No task matches.")


@app.command()
def show(
    task_id: Annotated[str, typer.Argument(metavar="TASK", help="An id from `kyvvu log list`.")],
    agent: Agent = None,
    as_json: AsJson = False,
    log_location: LogLocation = None,
) -> None:
    """Show a task's timeline, and why each step was stopped."""
    reader = open_reader(log_location)
    task = reader.task(task_id, agent)
    if task.pruned:
        fail(f"Task {task_id!r} was pruned. It had {task.length} records.")
    records = with_progress(reader.records(task), "Reading", task.steps, prints=True)
    if as_json:
        return _print_array(records)
    say(f"Task {task.task_id} of {task.agent_id}: {task.state}, {task.steps} steps")
    say(f"Started {timestamp(task.started)}")
    say()
    for record in records:
        _print_step(record, len(str(task.steps)))


def _print_step(record: JsonObject, digits: int) -> None:
    verdict, output = record["meta"]["kyvvu.eval"], record.get("output")
    word = verdict["action"].upper()
    lead = f"{record.get('seq', '-'):>{digits}}  {record['timestamp'][11:19]}  {word:<5}  "
    what = " ".join(filter(None, (record["kind"], record.get("verb"), record["step_name"])))
    if output is None:
        outcome = "no outcome yet" if record["kind"].startswith("step.") else ""
    else:
        outcome = " ".join(
            str(output[key]) for key in ("status", "decision", "error_type") if output.get(key)
        )
    say(f"{what} ({outcome})" if outcome else what, lead, verdict=word)
    indent = " " * len(lead)
    if "kyvvu.approved_by" in record["meta"]:
        say(f"approved by {record['meta']['kyvvu.approved_by']}", indent + "- ")
    if "seq" not in record and isinstance(answer := record["properties"].get("approval"), dict):
        who = f"{answer['by']} answered" if "by" in answer else "asked"
        why = f": {answer['reason']}" if "reason" in answer else ""
        say(f"{who} about {answer.get('step_name')}{why}", indent + "- ")
    for policy in verdict["policies"]:
        cause = policy.get("caused_by")
        because = f" Caused by step {cause['seq']} {cause['step_name']}." if cause else ""
        say(
            f"{policy['name']} ({policy['severity']}): {policy['violation_details']}.{because}",
            indent + "- ",
        )


@app.command()
def export(
    task_id: Annotated[
        str | None, typer.Argument(metavar="TASK", help="Only the task with this id.")
    ] = None,
    agent: Agent = None,
    verdict: Verdict = None,
    since: Since = None,
    until: Until = None,
    as_json: AlwaysJson = True,
    log_location: LogLocation = None,
) -> None:
    """Write one JSON line for each step to stdout."""
    reader = open_reader(log_location)
    if task_id is not None:
        agent = reader.task(task_id, agent).agent_id
    tasks = reader.tasks(TaskFilter(agent, verdict, since, until, task_id))
    for task in with_progress(tasks, "Exporting", prints=True):
        _print_lines(reader.records(task))


@app.command()
def verify(
    seal: Annotated[str | None, typer.Option(metavar="FILE", help="Check this seal too.")] = None,
    as_json: AsJson = False,
    log_location: LogLocation = None,
) -> None:
    """Check every task's hash chain. Exits 1 at the first bad record."""
    counts = {"tasks": 0, "records": 0, "pruned": 0, "sealed": 0}
    reader = open_reader(log_location)
    current = None
    try:
        for task in _every_task(reader, "Verifying"):
            current = task.task_id
            audit.verify_task(reader, task)
            counts["pruned" if task.pruned else "tasks"] += 1
            counts["records"] += 0 if task.pruned else task.length
        current = None
        audit.verify_no_strays(reader)
        for line in with_progress(audit.read_seal(seal), "Seal") if seal is not None else ():
            current = line.task_id
            audit.verify_sealed(reader, line)
            counts["sealed"] += 1
    except JournalError as error:
        if as_json:
            position = error.position if isinstance(error, BrokenChain) else None
            print_json({"ok": False, "task_id": current, "record": position, "error": str(error)})
        raise
    if as_json:
        return print_json({"ok": True, **counts})
    say(f"OK: {counts['records']:,} records in {counts['tasks']:,} tasks are intact.")
    if counts["pruned"]:
        say(f"{counts['pruned']:,} more tasks were pruned.")
    if seal is not None:
        say(f"All {counts['sealed']:,} tasks of the seal are accounted for.")


@app.command("seal")
def seal_journal(
    as_json: AlwaysJson = True,
    log_location: LogLocation = None,
) -> None:
    """Write each task's length and head to stdout, to be kept somewhere else."""
    _print_lines(audit.seal(_every_task(open_reader(log_location), "Sealing", prints=True)))


@app.command()
def prune(
    older_than: Annotated[float, time_option("Remove tasks with no record since")],
    include_open: Annotated[
        bool, typer.Option("--include-open", help="Also remove open tasks, with their taints.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    as_json: AsJson = False,
    log_location: LogLocation = None,
) -> None:
    """Remove whole old tasks. Each leaves a tombstone, so that seals still verify."""
    pruned = kept_open = 0
    reader = open_reader(log_location)
    for task in _every_task(reader, "Pruning"):
        if task.pruned or task.last_at >= older_than:
            continue
        if task.ended_by or include_open:
            pruned += dry_run or audit.prune(reader, task)
        else:
            kept_open += 1
    if as_json:
        return print_json({"pruned": pruned, "kept_open": kept_open, "dry_run": dry_run})
    say(f"{'Would prune' if dry_run else 'Pruned'} {pruned:,} tasks.")
    if kept_open:
        say(f"Kept {kept_open:,} old tasks that are still open. --include-open removes them too.")
