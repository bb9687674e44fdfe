"""`kyvvu log`: reading, verifying and pruning the journal."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Annotated

from typer import Argument, Option, Typer

from kyvvu_core.cli import options
from kyvvu_core.cli.json_output import print_array, print_lines
from kyvvu_core.cli.terminal import fail, print_json, print_table, say, time_text, with_progress
from kyvvu_core.journal import audit, idle, sealed_memory
from kyvvu_core.journal.chain import BrokenChain
from kyvvu_core.journal.operator import ACT_PREFIX
from kyvvu_core.journal.reading import JournalReader, StoredTask, TaskFilter
from kyvvu_core.journal.record import timestamp
from kyvvu_core.vocabulary.errors import JournalError
from kyvvu_core.vocabulary.values import JsonObject

log = Typer(help="Read, verify and prune the journal.")
_OUTCOME = ("status", "decision", "error_type")
AlwaysJson = Annotated[bool, Option("--json", help="It always is.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only count.")]


@log.command("list")
def list_tasks(
    agent: options.Agent = None,
    user: Annotated[
        str | None, Option(metavar="ID", help="Only tasks with a step for this user.")
    ] = None,
    conversation: Annotated[
        str | None,
        Option("--conversation", "--task", metavar="ID", help="Only this conversation, or task."),
    ] = None,
    policy: Annotated[
        str | None, Option(metavar="NAME", help="Only tasks in which this policy fired.")
    ] = None,
    verdict: options.Verdict = None,
    since: options.Since = None,
    until: options.Until = None,
    limit: Annotated[int | None, Option(min=1, help="At most this many.")] = None,
    as_json: options.AsJson = False,
    log_location: options.LogLocation = None,
) -> None:
    """List tasks, newest first."""
    wanted = TaskFilter(agent, verdict, since, until, user_id=user, policy=policy)
    reader = options.open_reader(log_location)
    if conversation is None:
        tasks = islice(reader.tasks(wanted, newest_first=True), limit)
    else:
        tasks = islice(reader.tasks_named(conversation, wanted), limit)
    if as_json:
        return print_array(
            {**task.as_json(), "conversation": reader.conversation_id(task)} for task in tasks
        )
    heading = ("STARTED (UTC)", "STATE", "STEPS", "WARN", "BLOCK", "TASK", "AGENT")
    rows = (_row(task, reader.conversation_id(task)) for task in tasks)
    print_table("{:<16}  {:<6}  {:>5}  {:>4}  {:>5}  {:<36}  {}", heading, rows, "No task matches.")


def _row(task: StoredTask, conversation: str | None) -> tuple[object, ...]:
    started = time_text(timestamp(task.started))
    whose = task.agent_id + ("" if conversation is None else f"  (conversation {conversation})")
    return started, task.state, task.steps, task.warned, task.blocked, task.task_id, whose


def _one_agents_tasks(reader: JournalReader, name: str, agent: str | None) -> list[StoredTask]:
    """The task with this id, or the tasks of the conversation with it, oldest first."""
    tasks = reader.tasks_named(name, TaskFilter(agent, with_pruned=True))
    if not tasks:
        fail(
            f"The journal at {reader.database.shown} has no task {name!r}, and no such conversation"
        )
    if len(agents := sorted({task.agent_id for task in tasks})) > 1:
        fail(f"Several agents have a task {name!r}; name one of: {', '.join(agents)}")
    return tasks[::-1]


@log.command()
def show(
    task_id: Annotated[str, Argument(metavar="TASK", help="A task's id, or a conversation's.")],
    agent: options.Agent = None,
    as_json: options.AsJson = False,
    log_location: options.LogLocation = None,
) -> None:
    """Show a task's timeline, and why each step was stopped."""
    reader = options.open_reader(log_location)
    tasks = _one_agents_tasks(reader, task_id, agent)
    if tasks[-1].pruned:
        fail(f"Task {task_id!r} was pruned. It had {tasks[-1].length} records.")

    def records_of(task: StoredTask) -> Iterator[JsonObject]:
        return with_progress(reader.records(task), "Reading", task.steps, prints=True)

    if as_json:
        return print_array(chain.from_iterable(map(records_of, tasks)))
    for task in tasks:
        if task is not tasks[0]:
            say()
        say(f"Task {task.task_id} of {task.agent_id}: {task.state}, {task.steps} steps")
        say(f"Started {timestamp(task.started)}")
        say()
        for record in records_of(task):
            _print_step(record, len(str(task.steps)))


def _print_step(record: JsonObject, digits: int) -> None:
    word, output = record["meta"]["kyvvu.eval"]["action"].upper(), record.get("output") or {}
    lead = f"{record.get('seq', '-'):>{digits}}  {record['timestamp'][11:19]}  {word:<5}  "
    what = " ".join(filter(None, (record["kind"], record.get("verb"), record["step_name"])))
    outcome = " ".join(str(output[key]) for key in _OUTCOME if output.get(key))
    if record.get("output") is None and record["kind"].startswith("step."):
        outcome = "no outcome yet"
    say(f"{what} ({outcome})" if outcome else what, lead, verdict=word)
    for note in _notes(record):
        say(note, " " * len(lead) + "- ")


def _notes(record: JsonObject) -> Iterator[str]:
    """What there is to say of a step: approvals, failures to remember, and violated policies."""
    if "kyvvu.mode" in record["meta"]:
        yield "the client was in shadow mode"
    if "kyvvu.approved_by" in record["meta"]:
        yield f"approved by {record['meta']['kyvvu.approved_by']}"
    act = record["properties"].get("operator")
    if record["task_id"].startswith(ACT_PREFIX) and isinstance(act, dict):
        yield ", ".join(f"{name}: {value}" for name, value in act.items())
    for name, cause in record["meta"].get("kyvvu.not_remembered", {}).items():
        yield f"{name} was not remembered: {cause}"
    if "seq" not in record and isinstance(answer := record["properties"].get("approval"), dict):
        groups = answer.get("groups")
        member_of = f" ({', '.join(map(str, groups))})" if isinstance(groups, list) else ""
        who = f"{answer['by']}{member_of} answered" if "by" in answer else "asked"
        why = f": {answer['reason']}" if "reason" in answer else ""
        yield f"{who} about {answer.get('step_name')}{why}"
    for policy in record["meta"]["kyvvu.eval"]["policies"]:
        cause = policy.get("caused_by")
        because = f" Caused by step {cause['seq']} {cause['step_name']}." if cause else ""
        effect = f"shadow, would {policy['then']}" if "mode" in policy else policy["severity"]
        yield f"{policy['name']} ({effect}): {policy['violation_details']}.{because}"


@log.command()
def export(
    task_id: Annotated[
        str | None, Argument(metavar="TASK", help="Only this task, or conversation.")
    ] = None,
    agent: options.Agent = None,
    verdict: options.Verdict = None,
    since: options.Since = None,
    until: options.Until = None,
    as_json: AlwaysJson = True,
    log_location: options.LogLocation = None,
) -> None:
    """Write one JSON line for each step to stdout."""
    reader = options.open_reader(log_location)
    wanted = TaskFilter(agent, verdict, since, until)
    tasks: Iterable[StoredTask] = reader.tasks(wanted)
    if task_id is not None:
        agent = _one_agents_tasks(reader, task_id, agent)[0].agent_id
        tasks = reader.tasks_named(task_id, wanted._replace(agent_id=agent))[::-1]
    for task in with_progress(tasks, "Exporting", prints=True):
        print_lines(reader.records(task))


@log.command()
def verify(
    seal: Annotated[str | None, Option(metavar="FILE", help="Check this seal too.")] = None,
    as_json: options.AsJson = False,
    log_location: options.LogLocation = None,
) -> None:
    """Check every task's hash chain. Exits 1 at the first bad record."""
    counts = {"tasks": 0, "records": 0, "pruned": 0, "sealed": 0}
    reader = options.open_reader(log_location)
    current = None
    try:
        for task in options.read_tasks(reader, audit.EVERY_TASK, "Verifying"):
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


@log.command("seal")
def seal_journal(as_json: AlwaysJson = True, log_location: options.LogLocation = None) -> None:
    """Write each task's length and head to stdout, to be kept somewhere else."""
    reader = options.open_reader(log_location)
    print_lines(audit.seal(options.read_tasks(reader, audit.EVERY_TASK, "Sealing", prints=True)))


@log.command()
def prune(
    older_than: Annotated[float, options.time_option("Remove tasks with no record since")],
    include_open: Annotated[
        bool, Option("--include-open", help="Also remove open tasks, with their taints.")
    ] = False,
    dry_run: DryRun = False,
    as_json: options.AsJson = False,
    log_location: options.LogLocation = None,
) -> None:
    """Remove whole old tasks. Each leaves a tombstone, so that seals still verify."""
    pruned = kept_open = 0
    reader = options.open_reader(log_location)
    for task in options.read_tasks(reader, audit.EVERY_TASK, "Pruning"):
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
        say(f"Kept {kept_open:,} old tasks that are still open: `kyvvu log end-idle` ends them.")


@log.command("end-idle")
def end_idle(
    older_than: Annotated[float, options.time_option("End open tasks with no record since")],
    agent: options.Agent = None,
    dry_run: DryRun = False,
    as_json: options.AsJson = False,
    log_location: options.LogLocation = None,
) -> None:
    """End idle tasks and conversations. Their records stay, and their taints no longer count."""
    ended = uploaded = 0
    reader = options.open_reader(log_location)
    uploading = idle.uploading_agents(reader.database)
    # Newest first, so that a link is judged before its task gets the record of an end.
    for task in reader.tasks(TaskFilter(agent), newest_first=True):
        if not idle.is_idle(reader, task, older_than):
            continue
        if task.agent_id in uploading:
            uploaded += 1
        else:
            ended += dry_run or idle.end(reader, task)
    if as_json:
        return print_json({"ended": ended, "kept_uploaded": uploaded, "dry_run": dry_run})
    say(f"{'Would end' if dry_run else 'Ended'} {ended:,} tasks.")
    if uploaded:
        say(f"Kept {uploaded:,} of agents that use api_url: run this on their own journals.")


@log.command("reset-memory")
def reset_memory(as_json: options.AsJson = False, log_location: options.LogLocation = None) -> None:
    """Erase all task memory, so that a new KV_MEMORY_KEY is accepted. Stop the workers first."""
    tasks = sealed_memory.erase_all(options.open_reader(log_location).database)
    if as_json:
        return print_json({"tasks": tasks})
    say(f"Erased the memory of {tasks:,} open tasks. The next key that is used is the journal's.")
