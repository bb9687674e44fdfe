"""`kyvvu diff`."""

from __future__ import annotations

from typing import Annotated

import typer

from kyvvu_core.analysis.diff import Comparison, compare, direction
from kyvvu_core.analysis.questions import SCOPE, SECONDS
from kyvvu_core.cli.analysis_report import CANNOT_RUN, EXIT_CODES, Paths, SaveIn, Seconds
from kyvvu_core.cli.journal_options import AsJson
from kyvvu_core.cli.terminal import errors_as_exit, print_json, say
from kyvvu_core.trial.loaded import Loaded
from kyvvu_core.values import JsonObject

app = typer.Typer(add_completion=False)


@app.command()
def diff(
    old: Annotated[str, typer.Argument(help="The manifest in force.")],
    new: Annotated[str, typer.Argument(help="The manifest that would replace it.")],
    as_json: AsJson = False,
    save: SaveIn = None,
    seconds: Seconds = SECONDS,
) -> None:
    """Find the shortest paths on which two manifests act differently.

    Exits with 0 for same, 1 for different, 3 for unknown, and 2 if it could not run.
    """
    with errors_as_exit(CANNOT_RUN):
        comparison = compare(Loaded.from_files([old]), Loaded.from_files([new]), seconds)
        if as_json:
            print_json(_as_json(comparison, Paths(save)))
        else:
            _print(comparison, Paths(save))
    raise typer.Exit(EXIT_CODES[comparison.result])


def _as_json(comparison: Comparison, paths: Paths) -> JsonObject:
    return {
        "result": comparison.result,
        "differences": [
            {
                "path": paths.as_json(witness, f"{direction(old, new)} {policy.name}"),
                "old": old.value,
                "new": new.value,
                "direction": direction(old, new),
                "policy": policy.name,
            }
            for witness, policy, old, new in comparison.differences
        ],
        "unknown": [
            {"policy": policy.name, "direction": way, "reason": reason}
            for policy, way, reason in comparison.unsettled
        ],
        "registration": [{"policy": name, "change": how} for name, how in comparison.registration],
        "scope": SCOPE,
    }


def _print(comparison: Comparison, paths: Paths) -> None:
    for witness, policy, old, new in comparison.differences:
        way = direction(old, new)
        say(f"{old} becomes {new}: {policy.name}", f"{way.upper()}  ")
        paths.show(witness, f"{way} {policy.name}")
        say()
    for policy, way, reason in comparison.unsettled:
        say(f"whether {policy.name!r} is {way}: {reason}.", "UNKNOWN  ")
    if comparison.registration:
        say("Registration policies, which are not searched:")
        for name, how in comparison.registration:
            say(name, f"    {how:<9}")
    summaries = {
        "same": f"Same: every step of every path gets the same action. {SCOPE}",
        "different": "Different. The engine has confirmed each path above.",
        "unknown": "Unknown: no difference was found, and none was ruled out.",
    }
    say(summaries[comparison.result])
