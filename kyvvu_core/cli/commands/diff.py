"""`kyvvu diff`: where two manifests act differently."""

from typing import Annotated

from typer import Argument

from kyvvu_core.analysis.diff import compare
from kyvvu_core.analysis.search_bounds import SECONDS
from kyvvu_core.cli.options import AsJson, SaveIn, Seconds
from kyvvu_core.cli.path_report import SCOPE, PathReport
from kyvvu_core.cli.terminal import CANNOT_RUN, errors_as_exit
from kyvvu_core.trial.loaded_policies import LoadedPolicies

_SUMMARIES = {
    "same": f"Same: the step policies give every step of every path the same action. {SCOPE}",
    "different": "Different. The engine has confirmed each path above.",
    "unknown": "Unknown: no difference was found, and none was ruled out.",
}


@errors_as_exit(CANNOT_RUN)
def diff(
    old: Annotated[str, Argument(help="The manifest in force.")],
    new: Annotated[str, Argument(help="The manifest that would replace it.")],
    as_json: AsJson = False,
    save: SaveIn = None,
    seconds: Seconds = SECONDS,
) -> None:
    """Find the shortest paths on which two manifests act differently.

    Exits with 0 for same, 1 for different, 3 for unknown, and 2 if it could not run.
    """
    comparison = compare(
        LoadedPolicies.from_files([old]), LoadedPolicies.from_files([new]), seconds
    )
    report = PathReport(as_json, save)
    differences, unknown = [], []
    for example, policy, before, after, way in comparison.differences:
        name = policy.name
        report.say(f"{before} becomes {after}: {name}", f"{way.upper()}  ")
        path = report.path(example, f"{way} {name}")
        report.say()
        differences.append(
            {"path": path, "old": before, "new": after, "direction": way, "policy": name}
        )
    for policy, way, reason in comparison.unknown:
        report.say(f"whether {policy.name!r} is {way}: {reason}.", "UNKNOWN  ")
        unknown.append({"policy": policy.name, "direction": way, "reason": reason})
    for count in comparison.counts:
        report.say(f"{count.policy}: {count.reason}.", "AFRESH  " if count.afresh else "COUNT  ")
    found: dict[str, object] = {"differences": differences, "unknown": unknown}
    found["counts"] = [count._asdict() for count in comparison.counts]
    for key, title, changes in (
        ("registration", "Registration policies, which are not searched:", comparison.registration),
        ("shadow", "Policies in shadow mode, which change no action:", comparison.shadow),
    ):
        if changes:
            report.say(title)
        for name, how in changes:
            report.say(name, f"    {how:<9}")
        found[key] = [{"policy": name, "change": how} for name, how in changes]
    only_counts = comparison.counts and not differences
    report.say("Different, in what is counted." if only_counts else _SUMMARIES[comparison.result])
    report.finish(comparison.result, **found, scope=SCOPE)
