"""`kyvvu limits`: what each `limit` has used, and freeing one count."""

from collections.abc import Iterator
from typing import Annotated
from urllib.parse import urlencode

from typer import Argument, BadParameter, Context, Option, Typer

from kyvvu_core.cli import operating, options
from kyvvu_core.cli.json_output import print_array
from kyvvu_core.cli.terminal import print_json, print_table, say, time_text, warn
from kyvvu_core.journal.counts import CountFilter, listed_counts, reset_count
from kyvvu_core.journal.operator import Act
from kyvvu_core.vocabulary.values import JsonObject

limits = Typer()
Agent = Annotated[str | None, operating.AGENT]
Policy = Annotated[str | None, Option(metavar="NAME", help="Only this policy's counts.")]
Key = Annotated[
    str | None, Option(metavar="VALUE", help="Only the count of this value of `per`: text or JSON.")
]
Task = Annotated[str | None, Option(metavar="ID", help="Only those that this task claimed last.")]


@limits.callback(invoke_without_command=True)
def show(
    context: Context,
    agent: Agent = None,
    policy: Policy = None,
    key: Key = None,
    task: Task = None,
    as_json: options.AsJson = False,
    api_url: operating.ApiUrl = None,
    log_location: options.LogLocation = None,
) -> None:
    """Show what each limit has used and when it frees up, or reset one count."""
    if context.invoked_subcommand:
        if any(context.params.values()):
            raise BadParameter(f"put the options after `{context.invoked_subcommand}`")
        return
    counts = _found(CountFilter(agent, policy, key, task), api_url, log_location)
    if as_json:
        return print_array(counts)
    heading = ("COUNT", "USED", "FREES UP (UTC)", "AGENT", "POLICY")
    print_table(
        "{:<12}  {:<22}  {:<19}  {:<16}  {}", heading, map(_row, counts), "Nothing is used."
    )


def _found(
    wanted: CountFilter, api_url: str | None, log_location: str | None
) -> Iterator[JsonObject]:
    query = urlencode({name: each for name, each in wanted._asdict().items() if each is not None})
    if reply := operating.ask_server(api_url, log_location, f"/limits?{query}", "counts"):
        if reply["has_more"]:
            warn(f"These are the first {len(reply['counts']):,}. Narrow them with the options.")
        yield from reply["counts"]
    else:
        yield from listed_counts(options.open_reader(log_location).database, wanted)


def _row(count: JsonObject) -> tuple[str, ...]:
    used = f"{count['used']} of {count['max']}"
    used += f" in {count['window']}" if count["window"] else ""
    never = "when its task ends" if count["scope"] == "task" else "never"
    frees = time_text(count["frees_at"], seconds=True) if count["frees_at"] else never
    return count["id"][:12], used, frees, count["agent_id"] or "(all)", count["policy"]


@limits.command()
def reset(
    count: Annotated[str | None, Argument(help="An id from `kyvvu limits`.")] = None,
    agent: Agent = None,
    policy: Policy = None,
    key: Key = None,
    task: Task = None,
    reason: operating.Reason = None,
    by: operating.By = None,
    as_json: options.AsJson = False,
    api_url: operating.ApiUrl = None,
    log_location: options.LogLocation = None,
) -> None:
    """Free one count, on record. Name it by its id, or by --policy and --key."""
    wanted = CountFilter(agent, policy, key, task, count)
    order = {**wanted._asdict(), "reason": reason}
    if not (freed := operating.ask_server(api_url, log_location, "/limits/reset", "used", order)):
        freed = reset_count(options.open_reader(log_location).database, wanted, Act.now(by, reason))
    if as_json:
        return print_json(freed)
    say(f"Reset count {freed['id'][:12]} of {freed['policy']!r}, which had used {freed['used']}.")
