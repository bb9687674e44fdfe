"""Test files: named paths whose steps say which verdict they expect."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from kyvvu_core.loading.settings import expand_home
from kyvvu_core.policies.manifest import BASELINE, Policy, bundled_manifests
from kyvvu_core.trial.loaded_policies import LoadedPolicies
from kyvvu_core.trial.run import JudgedStep, Trial
from kyvvu_core.trial.steps_file import Circumstances, StepsFile, load_file
from kyvvu_core.vocabulary.errors import KyvvuConfigError
from kyvvu_core.vocabulary.validation import Place, StrictModel, did_you_mean
from kyvvu_core.vocabulary.values import printable


class NamedPath(StepsFile):
    name: str = Field(min_length=1)
    description: str | None = None


class SuiteFile(Circumstances):
    manifests: list[str] | None = Field(default=None, min_length=1)
    paths: list[NamedPath] = Field(min_length=1)


class Case(NamedTuple):
    name: str
    path: StepsFile
    place: Place


class CaseResult(NamedTuple):
    failures: list[str]
    """Each begins with its file and line."""
    fired: frozenset[Policy]


class Suite:
    """A test file, or a steps file as a suite of one path. `manifests` replace the file's own."""

    def __init__(self, file: str | os.PathLike[str], manifests: Sequence[str] = ()) -> None:
        written, self.document = load_file(file, "Test", _model_for)
        if isinstance(written, SuiteFile):
            self.cases = [
                Case(path.name, _with_defaults(path, written), ("paths", index))
                for index, path in enumerate(written.paths)
            ]
            manifests = manifests or [_relative_to(file, name) for name in written.manifests or ()]
        else:
            assert isinstance(written, StepsFile)
            self.cases = [Case(Path(file).name, written, ())]
        self.loaded = LoadedPolicies.from_files(manifests or BASELINE)

    def run(self, case: Case) -> CaseResult:
        try:
            judged = Trial(self.loaded, case.path).run()
        except KyvvuConfigError as error:
            return CaseResult([self._failure(case, (), f"cannot run: {error}")], frozenset())
        failures = [
            self._failure(case, ("steps", index), f"step {index + 1} {each.step.step_name}: {text}")
            for index, each in enumerate(judged)
            if (text := "; ".join(self._mismatches(each)))
        ]
        if all(
            (step.expect, step.would, step.violates, step.approvable) == (None,) * 4
            for step in case.path.steps
        ):
            failures = [self._failure(case, (), "no step has `expect` or `violates` to check")]
        return CaseResult(failures, frozenset().union(*(each.violated for each in judged)))

    def _failure(self, case: Case, place: Place, text: str) -> str:
        line = self.document.line((*case.place, *place))
        return printable(f"{self.document.source}:{line}: {case.name}: {text}")

    def _mismatches(self, judged: JudgedStep) -> Iterator[str]:
        step, result = judged.step, judged.result
        violated = [policy.name for policy in result.all_violated]
        if step.expect not in (None, result.action):
            because = f" from {', '.join(map(repr, violated))}" if violated else ""
            yield f"expected {step.expect}, got {result.action}{because}" + (
                f", which in shadow mode only would {result.would}" if result.would else ""
            )
        if step.would not in (None, would := result.would or "allow"):
            yield f"expected that policies in shadow mode would {step.would}, got {would}"
        if step.approvable is not None and result.action != "block":
            yield f"`approvable` expects a block, got {result.action}"
        elif step.approvable not in (None, result.approvable):
            yield f"an approval would {'' if result.approvable else 'not '}clear it"
        if step.violates is None:
            return
        known = [policy.name for policy in self.loaded.policies]
        for name in step.violates:
            if name not in known:
                yield f"no policy is named {name!r}.{did_you_mean(name, known)}".rstrip(".")
            elif name not in violated:
                yield f"{name!r} was not violated"
        yield from (f"{name!r} was violated too" for name in violated if name not in step.violates)


def _model_for(data: Any) -> type[StrictModel]:
    is_one_path = isinstance(data, dict) and "steps" in data and "paths" not in data
    return StepsFile if is_one_path else SuiteFile


def _with_defaults(path: NamedPath, suite: SuiteFile) -> StepsFile:
    left_out = Circumstances.model_fields.keys() - path.model_fields_set
    return path.model_copy(update={name: getattr(suite, name) for name in left_out})


def _relative_to(file: str | os.PathLike[str], manifest: str) -> str:
    if manifest in bundled_manifests():
        return manifest
    return os.path.join(os.path.dirname(file) or ".", expand_home(manifest))
