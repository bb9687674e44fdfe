"""`kyvvu check`: what each policy can do, and what a manifest lets through."""

from typing import Annotated

from typer import Argument, Option

from kyvvu_core.analysis.check import Assessment, Breach, Checker, breaches
from kyvvu_core.analysis.search import Answer
from kyvvu_core.analysis.search_bounds import SECONDS
from kyvvu_core.analysis.strictness import blocking
from kyvvu_core.analysis.tool_check import tool_problems
from kyvvu_core.analysis.tool_list import load_tools
from kyvvu_core.cli.options import AsJson, SaveIn, Seconds
from kyvvu_core.cli.path_report import SCOPE, PathReport
from kyvvu_core.cli.terminal import CANNOT_RUN, errors_as_exit, fail
from kyvvu_core.trial.loaded_policies import LoadedPolicies
from kyvvu_core.vocabulary.values import JsonObject

# For each result of a search, its headline: the first word, and the text after it.
_FIRING = {
    "found": ("FIRES", "{name}, in {steps}"),
    "never": ("NEVER FIRES", "{name}: no path violates it."),
    "unknown": ("UNKNOWN", "whether a path violates {name!r}: {reason}."),
}
_BREACH = {
    "found": ("GETS THROUGH", "{name}, in {steps}"),
    "never": ("PROVED", "{name}: no path that is let through violates it."),
    "unknown": ("UNKNOWN", "whether {name!r} gets through: {reason}."),
}


@errors_as_exit(CANNOT_RUN)
def check(
    manifests: Annotated[list[str], Argument(help="Manifests that are enforced together.")],
    never: Annotated[
        str | None, Option(help="A manifest whose critical policies say what must not happen.")
    ] = None,
    tools: Annotated[
        str | None, Option(help="The tools' JSON Schemas: an MCP or OpenAI tool list.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on a remark too.")] = False,
    as_json: AsJson = False,
    save: SaveIn = None,
    seconds: Seconds = SECONDS,
) -> None:
    """Find the shortest path that violates each policy, or prove that there is none.

    Exits with 1 if a policy does not fit the tools or can never fire, or a forbidden path gets
    through, with 3 if that is unknown, and with 2 if it could not run.
    """
    loaded = LoadedPolicies.from_files(manifests)
    forbidden = blocking(LoadedPolicies.from_files([never]).at_steps) if never else []
    if never is not None and not forbidden:
        fail(f"{never} has no critical step policy, so it forbids nothing", CANNOT_RUN)
    report = _CheckReport(as_json, save)
    given = [*manifests, *filter(None, [never])]
    if tools is not None and (problems := tool_problems(given, load_tools(tools))):
        for problem in problems:
            report.say(problem, "REFUSED  ", whole=True)
        report.say(f"Failed. Mistakes against {tools}: {len(problems)}. No path was searched.")
        report.finish("failed", tools=problems)
    policies = list(map(report.assessment, Checker(loaded, seconds).assessments()))
    holes = list(map(report.breach, breaches(loaded, forbidden, seconds) if forbidden else ()))

    fired, breached = ([each["result"] for each in part] for part in (policies, holes))
    failed = "never" in fired or "found" in breached or (strict and report.remarks)
    is_open = "unknown" in fired + breached or (strict and report.doubts)
    result = "failed" if failed else "unknown" if is_open else "passed"
    skipped = [policy.name for policy in loaded.at_registration]
    report.say(
        f"{result.capitalize()}. Step policies that can fire: {fired.count('found')} of "
        f"{len(fired)}. Remarks: {report.remarks}. Registration policies, not searched: "
        f"{len(skipped)}."
    )
    report.say(f"The engine has confirmed each path above. {SCOPE}")
    report.finish(result, policies=policies, never=holes, registration=skipped, scope=SCOPE)


class _CheckReport(PathReport):
    """Each method prints one policy's section, and returns the same as JSON."""

    remarks = doubts = 0

    def assessment(self, assessment: Assessment) -> JsonObject:
        policy, fires, stops_every, covered_by, dead_end, doubts = assessment
        name = policy.name
        self._headline(_FIRING, name, fires)
        entry = {"name": name, "manifest": policy.manifest_name, **self._answer(fires, name)}
        if failure := assessment.failure:
            self.say(f"{failure}.", "  It fires here only by failing: ")
        if policy.mode == "shadow":
            self.say("It is in shadow mode, so it stops nothing.", "  ")
        entry["failure"], entry["mode"] = failure, policy.mode
        if stops_every:
            self._remark(f"it stops every {', '.join(stops_every)}, whatever came before.")
        if covered_by:
            self._remark(f"{covered_by.name!r} always covers it.")
        if dead_end:
            self._remark("on this path the task can never end, whatever comes next:")
        entry["stops_every"], entry["covered_by"] = stops_every, covered_by and covered_by.name
        entry["dead_end"] = dead_end and self.path(dead_end, f"dead end {name}")
        for text in doubts:
            self._doubt(text)
        self.say()
        return {**entry, "unknown": doubts}

    def breach(self, breach: Breach) -> JsonObject:
        name, later = breach.policy.name, breach.after_a_block
        self._headline(_BREACH, name, breach.answer)
        entry = {"name": name, **self._answer(breach.answer, f"breach {name}")}
        if later and later.example:
            self._remark("an agent that carries on after a block can violate it:")
        elif later and later.reason:
            self._doubt(f"whether that holds after a blocked step: {later.reason}")
        entry["after_a_block"] = later and self._answer(later, f"after a block {name}")
        self.say()
        return entry

    def _headline(self, headlines: dict[str, tuple[str, str]], name: str, answer: Answer) -> None:
        word, text = headlines[answer.result]
        length = len(answer.example or ())
        steps = "1 step" if length == 1 else f"{length:,} steps"
        self.say(text.format(name=name, steps=steps, reason=answer.reason), f"{word}  ")

    def _answer(self, answer: Answer, title: str) -> JsonObject:
        path = answer.example and self.path(answer.example, title)
        return {"result": answer.result, "path": path, "reason": answer.reason}

    def _remark(self, text: str) -> None:
        self.remarks += 1
        self.say(text, "  Remark: ")

    def _doubt(self, text: str) -> None:
        self.doubts += 1
        self.say(f"{text}.", "  Unknown: ")
