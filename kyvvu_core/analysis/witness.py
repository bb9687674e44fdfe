"""A path that the search found, as a steps file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import yaml

from kyvvu_core.analysis.search import Taken
from kyvvu_core.engine import Program
from kyvvu_core.manifest import Policy
from kyvvu_core.rules.agent import ClassifiedAs, Declared
from kyvvu_core.rules.conditions import Atom, ContextTest
from kyvvu_core.rules.paths import InsideRoot
from kyvvu_core.step import Context
from kyvvu_core.trial.run import Decision
from kyvvu_core.values import JsonObject


@dataclass(frozen=True)
class Witness:
    """A path that the real engine has run."""

    path: JsonObject
    runs: list[list[Decision]]
    """Its verdicts under each set of manifests."""
    is_shortest: bool

    def __len__(self) -> int:
        return len(self.path["steps"])

    def as_yaml(self) -> str:
        return yaml.dump(self.path, Dumper=_Dumper, sort_keys=False, default_flow_style=None)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Our reader takes `1e+5` for a number, and PyYAML would leave that text unquoted.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-.\d]"), list("-.0123456789")
)


def program_of(policy: Policy) -> Program:
    """One policy, compiled for an agent that it applies to."""
    return Program([policy], Context(policy.entry.agent_id or "", "qa"))


class Writer:
    """Writes paths with all that these policies read, so that they mean the same anywhere."""

    def __init__(self, policies: Iterable[Policy], atoms: Iterable[Atom]) -> None:
        sorts = {type(atom) for atom in atoms if isinstance(atom, ContextTest)}
        self.needs_time = bool(sorts - {Declared, ClassifiedAs, InsideRoot})
        self.needs_root = InsideRoot in sorts
        self.needs_environment = any(policy.entry.environment for policy in policies)
        self.needs_environment |= any("'environment'" in atom.key for atom in atoms)

    def steps_file(self, context: Context, path: Sequence[Taken]) -> JsonObject:
        declared = {each.letter.step.step_name: each.letter.is_declared for each in path}
        agent = {
            "agent_id": context.agent_id,
            "risk_classification": context.risk_classification,
            "allowed_tools": [name for name in declared if declared[name]],
            **({"project_root": context.project_root} if self.needs_root else {}),
        }
        is_named = self.needs_environment or context.environment != "production"
        environment = {"environment": context.environment} if is_named else {}
        return {"agent": agent, **environment, "steps": [self._step(each) for each in path]}

    def _step(self, taken: Taken) -> JsonObject:
        step = taken.outcome.step
        is_implied = step.output == {"status": "success"} and step.kind != "step.gate"
        moment = datetime.fromtimestamp(step.at, timezone.utc)
        written = {
            "step_name": step.step_name,
            "kind": step.kind,
            "verb": step.verb,
            "properties": step.properties or None,
            "input": step.input,
            "output": None if is_implied or taken.is_blocked else step.output,
            "timestamp": moment.isoformat() if self.needs_time else None,
        }
        return {key: value for key, value in written.items() if value is not None}
