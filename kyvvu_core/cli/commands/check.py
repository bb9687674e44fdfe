"""`kyvvu check`."""

from __future__ import annotations

from typing import Annotated

import typer

from kyvvu_core.analysis.check import Breach, Checker, Finding, breaches
from kyvvu_core.analysis.questions import SCOPE, SECONDS, Answer, blocks
from kyvvu_core.cli.analysis_report import (
    CANNOT_RUN,
    EXIT_CODES,
    Paths,
    SaveIn,
    Seconds,
    steps_text,
)
from kyvvu_core.cli.journal_options import AsJson
from kyvvu_core.cli.terminal import errors_as_exit, fail, print_json, say
from kyvvu_core.engine import REGISTRATION
from kyvvu_core.trial.loaded import Loaded
from kyvvu_core.values import JsonObject

app = typer.Typer(add_completion=False)


@app.command()
def check(
    manifests: Annotated[list[str], typer.Argument(help="Manifests that are enforced together.")],
    never: Annotated[
        str | None,
        typer.Option(help="A manifest whose critical policies say what must not happen."),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a remark too.")] = False,
    as_json: AsJson = False,
    save: SaveIn = None,
    seconds: Seconds = SECONDS,
) -> None:
    """Find the shortest path that violates each policy, or prove that there is none.

    Exits with 1 if a policy can never fire or a forbidden path gets through, with 3 if either is
    unknown, and with 2 if it could not run.
    """
    paths = Paths(save)
    with errors_as_exit(CANNOT_RUN):
        loaded = Loaded.from_files(manifests)
        forbidden = [p for p in Loaded.from_files([never]).at() if blocks(p)] if never else []
        if never is not None and not forbidden:
            fail(f"{never} has no critical step policy, so it forbids nothing", CANNOT_RUN)
        findings, holes = [], []
        for finding in Checker(loaded, seconds).findings():
            findings.append(finding)
            if not as_json:
                _print_finding(finding, paths)
        for breach in breaches(loaded, forbidden, seconds) if forbidden else ():
            holes.append(breach)
            if not as_json:
                _print_breach(breach, paths)

        fired, breached = [f.fires.result for f in findings], [b.answer.result for b in holes]
        remarks = sum(bool(f.stops_every) + bool(f.covered_by) + bool(f.dead_end) for f in findings)
        remarks += sum(bool(b.after_a_block and b.after_a_block.witness) for b in holes)
        failed = "never" in fired or "found" in breached or (strict and remarks)
        doubts = any(f.unsettled for f in findings) or any(
            b.after_a_block and b.after_a_block.result == "unknown" for b in holes
        )
        is_open = "unknown" in fired + breached or (strict and doubts)
        result = "failed" if failed else "unknown" if is_open else "passed"
        skipped = [policy.name for policy in loaded.at(REGISTRATION)]
        if as_json:
            print_json(
                {
                    "result": result,
                    "policies": [_finding_json(finding, paths) for finding in findings],
                    "never": [_breach_json(breach, paths) for breach in holes],
                    "registration": skipped,
                    "scope": SCOPE,
                }
            )
        else:
            say(
                f"{result.capitalize()}. Step policies that can fire: {fired.count('found')} of "
                f"{len(fired)}. Remarks: {remarks}. Registration policies, not searched: "
                f"{len(skipped)}."
            )
            say(f"The engine has confirmed each path above. {SCOPE}")
    raise typer.Exit(EXIT_CODES[result])


def _print_finding(finding: Finding, paths: Paths) -> None:
    name, fires = finding.policy.name, finding.fires
    if fires.witness:
        say(f"{name}, in {steps_text(fires.witness)}", "FIRES  ")
        paths.show(fires.witness, name)
    elif fires.result == "never":
        say(f"{name}: no path violates it.", "NEVER FIRES  ")
    else:
        say(f"whether a path violates {name!r}: {fires.reason}.", "UNKNOWN  ")
    if finding.stops_every:
        say(f"it stops every {', '.join(finding.stops_every)}, whatever came before.", "  Remark: ")
    if finding.covered_by:
        say(f"{finding.covered_by.name!r} always covers it.", "  Remark: ")
    if finding.dead_end:
        say("on this path the task can never end, whatever comes next:", "  Remark: ")
        paths.show(finding.dead_end, f"dead end {name}")
    for text in finding.unsettled:
        say(f"{text}.", "  Unknown: ")
    say()


def _print_breach(breach: Breach, paths: Paths) -> None:
    name, answer, later = breach.policy.name, breach.answer, breach.after_a_block
    if answer.witness:
        say(f"{name}, in {steps_text(answer.witness)}", "GETS THROUGH  ")
        paths.show(answer.witness, f"breach {name}")
    elif answer.result == "never":
        say(f"{name}: no path that is let through violates it.", "PROVED  ")
    else:
        say(f"whether {name!r} gets through: {answer.reason}.", "UNKNOWN  ")
    if later and later.witness:
        say("an agent that carries on after a block can violate it:", "  Remark: ")
        paths.show(later.witness, f"after a block {name}")
    elif later and later.reason:
        say(f"whether that holds after a blocked step: {later.reason}.", "  Unknown: ")
    say()


def _answer_json(answer: Answer, paths: Paths, title: str) -> JsonObject:
    path = paths.as_json(answer.witness, title)
    return {"result": answer.result, "path": path, "reason": answer.reason or None}


def _finding_json(finding: Finding, paths: Paths) -> JsonObject:
    name = finding.policy.name
    return {
        "name": name,
        "manifest": finding.policy.manifest_name,
        **_answer_json(finding.fires, paths, name),
        "stops_every": finding.stops_every,
        "covered_by": finding.covered_by and finding.covered_by.name,
        "dead_end": paths.as_json(finding.dead_end, f"dead end {name}"),
        "unknown": finding.unsettled,
    }


def _breach_json(breach: Breach, paths: Paths) -> JsonObject:
    name, later = breach.policy.name, breach.after_a_block
    return {
        "name": name,
        **_answer_json(breach.answer, paths, f"breach {name}"),
        "after_a_block": later and _answer_json(later, paths, f"after a block {name}"),
    }
