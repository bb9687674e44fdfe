"""`kyvvu test`: running test files."""

import os
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Exit

from kyvvu_core.cli.options import manifest_option
from kyvvu_core.cli.terminal import fail, say
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.trial import SUFFIXES
from kyvvu_core.trial.suite import Suite
from kyvvu_core.vocabulary.errors import LoadError


def test(
    paths: Annotated[
        list[str] | None,
        Argument(help="Test files, or folders to search for *.kyvvu.yaml. Default: here."),
    ] = None,
    manifest: Annotated[list[str] | None, manifest_option("Replaces the files' own.")] = None,
) -> None:
    """Run paths that say which verdicts they expect. Exits with 1 if one fails."""
    files = list(dict.fromkeys(file for path in paths or ["."] for file in _files(path)))
    if not files:
        fail(f"No *{SUFFIXES[0]} file was found in {', '.join(paths or ['this folder'])}")
    passed = failed = 0
    policies: dict[bytes, Policy] = {}
    fired: set[bytes] = set()
    for file in files:
        try:
            suite = Suite(file, manifest or ())
        except LoadError as error:
            failed += 1
            say(f"{file}: {error.summary}", "ERROR  ", whole=True)
            for problem in error.errors:
                say(problem, "  - ", whole=True)
            continue
        policies.update((policy.fingerprint, policy) for policy in suite.loaded.at_steps)
        for case in suite.cases:
            failures, violated = suite.run(case)
            fired.update(policy.fingerprint for policy in violated)
            for failure in failures:
                say(failure, "FAIL  ", whole=True)
            failed += bool(failures)
            passed += not failures

    if silent := [policy for key, policy in policies.items() if key not in fired]:
        say("No test made these policies fire:")
        for policy in silent:
            say(f"{policy.name} ({policy.manifest_name})", "  - ")
    say(f"{passed} passed, {failed} failed; {len(fired)} of {len(policies)} step policies fired.")
    raise Exit(bool(failed))


def _files(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    for folder, inner, names in os.walk(path):
        inner[:] = sorted(name for name in inner if not _is_skipped(os.path.join(folder, name)))
        found = (name for name in sorted(names) if name.endswith(SUFFIXES))
        yield from (os.path.join(folder, name).removeprefix("./") for name in found)


def _is_skipped(folder: str) -> bool:
    """Whether a folder is hidden, or holds installed packages."""
    name = os.path.basename(folder)
    is_environment = os.path.exists(os.path.join(folder, "pyvenv.cfg"))
    return name.startswith(".") or name == "node_modules" or is_environment
