"""The words and tables of `kyvvu report`, for a terminal and for a page alike."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kyvvu_core.analysis.summary import EFFECTS, SHADOW_EFFECTS
from kyvvu_core.cli.terminal import time_text
from kyvvu_core.vocabulary.values import JsonObject

Cell = str | int


def cell_text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else f"{cell:,}"


class Row(NamedTuple):
    cells: Sequence[Cell]
    notes: Sequence[str] = ()
    """Lines under its first cell."""


class Section(NamedTuple):
    title: str
    sentences: Sequence[str]
    columns: Sequence[str] = ()
    rows: Sequence[Row] = ()
    text_columns: int = 1
    """The columns after these hold figures."""


def scope_text(report: JsonObject) -> str:
    whose = f"Agent {report['agent']}" if report["agent"] else "All agents"
    period = [f"{key} {time_text(report[key])} UTC" for key in ("since", "until") if report[key]]
    return f"{', '.join([whose, *period])}, in {report['journal']}"


def label(key: str) -> str:
    return key.replace("_", " ").capitalize()


def _policy_label(policy: JsonObject, listed: Sequence[JsonObject]) -> str:
    """Its name, with its manifest's where another has that name too."""
    is_shared = sum(each["name"] == policy["name"] for each in listed) > 1
    where = f" ({policy['manifest']})" if is_shared and policy["manifest"] else ""
    return f"{policy['name']}{where}"


def sections(report: JsonObject) -> Iterator[Section]:
    yield _policies(report)
    yield _never_fired(report)
    yield _approvals(report["approvals"])
    if acts := [Row([each["by"], each["act"], each["times"]]) for each in report["operators"]]:
        yield Section("Stops, resumes and resets", [], ["By", "Act", "Times"], acts, 2)
    yield _manifests(report["manifests"])
    yield _chain(report["chain"], report["tasks"])


def _policies(report: JsonObject) -> Section:
    policies = report["policies"]
    effects = [key for key in (*EFFECTS, *SHADOW_EFFECTS) if any(each[key] for each in policies)]
    sentences = [] if policies else ["No policy was violated."]
    if set(effects) & set(SHADOW_EFFECTS):
        sentences.append('"Would" counts are of shadow mode: the policy did not act on the step.')
    if any(each["then"] == "ask" and each["blocked"] for each in policies):
        sentences.append(
            "A policy that asks counts a call as blocked unless somebody approved it. "
            "Nobody is asked about a call that another policy blocks."
        )
    rows = [
        Row(
            [_policy_label(each, policies), *(each[key] for key in effects), each["tasks"]],
            [*filter(None, [each["description"]]), *map(_example_text, each["examples"])],
        )
        for each in policies
    ]
    return Section(
        "What each policy did", sentences, ["Policy", *map(label, effects), "Tasks"], rows
    )


def _example_text(example: JsonObject) -> str:
    step = f", step {example['seq'] or '-'} {example['step_name']}" if "seq" in example else ""
    return f"Task {example['task_id']} of {example['agent_id']}{step}"


def _never_fired(report: JsonObject) -> Section:
    rows = [
        Row([each["name"], each["manifest"] or "-", each["then"], each["mode"]])
        for each in report["never_fired"]
    ]
    sentences = [] if rows else ["None."]
    if any(each["policies"] is None for each in report["manifests"]):
        sentences = ["Some steps were judged by policies that are not known, which are not listed."]
    if any(each["at_registration"] for each in report["never_fired"]):
        sentences.append("A registration is counted only if its agent then started a task.")
    columns = ["Policy", "Manifest", "Then", "Mode"]
    return Section("Policies that never fired", sentences, columns, rows, 4)


def _approvals(approvals: JsonObject) -> Section:
    counts = (f"{label(key)}: {approvals[key]:,}." for key in ("approved", "denied", "unanswered"))
    sentences = [f"Asked: {approvals['asked']:,}. {' '.join(counts)}"]
    if approvals["median_seconds"] is not None:
        sentences.append(f"Half were answered within {_duration(approvals['median_seconds'])}.")
    if approvals["human_gates"]:
        sentences.append(f"Human gates that agents recorded: {approvals['human_gates']:,}.")
    rows = [
        Row(
            [
                *(each[key] for key in ("by", "approved", "denied")),
                *(_duration(each[key]) for key in ("median_seconds", "longest_seconds")),
            ]
        )
        for each in approvals["by"]
    ]
    columns = ["Answered by", "Approved", "Denied", "Median wait", "Longest wait"]
    return Section("Approvals", sentences, columns, rows)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s"


def _manifests(manifests: list[JsonObject]) -> Section:
    rows, sentences = [], []
    for each in manifests:
        unnamed = {None: "(not known)", 0: "(no policies)"}.get(each["policies"], "(given in code)")
        counts = [each["policies"] or 0, each["in_shadow"], each["steps"]]
        period = f"{time_text(each['first'])} to {time_text(each['last'])} UTC"
        cells = [each["name"] or unnamed, each["agent_id"], *counts]
        rows.append(Row(cells, [f"{period}, in policy set {each['policy_set']}"]))
    if any(each["policies"] is None for each in manifests):
        sentences.append("The journal does not describe every set. --manifest can name its files.")
    columns = ["Manifest", "Agent", "Policies", "In shadow", "Steps"]
    return Section("Manifests in force", sentences if rows else ["None."], columns, rows, 2)


def _chain(chain: JsonObject, tasks: int) -> Section:
    if chain["ok"]:
        sentences = [f"The chain verifies: {chain['records']:,} records in {tasks:,} tasks."]
    else:
        sentences = [
            f"The chain does NOT verify. Places that are damaged: {chain['damaged']:,}. "
            "What follows the damage is missing from this report.",
            *chain["errors"],
        ]
    if chain["pruned"]:
        sentences.append(f"{chain['pruned']:,} more tasks were pruned, and are not counted.")
    return Section("Integrity of the journal", sentences)
