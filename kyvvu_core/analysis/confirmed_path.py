"""A path that the search found, as a steps file."""

import re
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import yaml

from kyvvu_core.analysis.graph import Found, PathStep
from kyvvu_core.expressions.checks import Breaks
from kyvvu_core.parsers.functions import READ_THE_PROJECT
from kyvvu_core.rules.agent import ClassifiedAs, Declared
from kyvvu_core.rules.conditions import Atom, ContextTest
from kyvvu_core.rules.paths import InsideRoot
from kyvvu_core.trial.run import JudgedStep
from kyvvu_core.vocabulary.values import JsonObject


@dataclass(frozen=True)
class ConfirmedPath:
    """A path that the real engine has run."""

    steps_file: JsonObject
    runs: list[list[JudgedStep]]
    """Its verdicts under each set of manifests."""
    is_shortest: bool

    def __len__(self) -> int:
        return len(self.steps_file["steps"])

    def as_yaml(self) -> str:
        return yaml.dump(self.steps_file, Dumper=_Dumper, sort_keys=False, default_flow_style=None)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Our reader takes `1e+5` for a number, and PyYAML would leave that text unquoted.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-.\d]"), list("-.0123456789")
)


def steps_file(found: Found, atom_types: set[type[Atom]]) -> JsonObject:
    """The path with all that these types of atom read, so that it means the same anywhere."""
    context, program = found.graph.context, found.graph.alphabet.program
    declared = {each.letter.step.step_name: each.letter.is_declared for each in found.path}
    called = (check.parser_names for _, check in program.each(Breaks, program.every))
    needs_root = InsideRoot in atom_types or any(names & READ_THE_PROJECT for names in called)
    agent = {
        "agent_id": context.agent_id,
        "risk_classification": context.risk_classification,
        "allowed_tools": [name for name in declared if declared[name]],
        **({"project_root": context.project_root} if needs_root else {}),
    }
    timeless = {Declared, ClassifiedAs, InsideRoot}
    needs_time = any(issubclass(each, ContextTest) for each in atom_types - timeless)
    needs_time |= any("now" in getattr(atom, "needs", ()) for atom in program.atoms)
    steps = [_step(taken, needs_time) for taken in found.path]
    return {"agent": agent, "environment": context.environment, "steps": steps}


def _step(taken: PathStep, needs_time: bool) -> JsonObject:
    step = taken.ending.step
    is_implied = step.output == {"status": "success"} and step.kind != "step.gate"
    moment = datetime.fromtimestamp(step.at, timezone.utc)
    written = {
        "step_name": step.step_name,
        "kind": step.kind,
        "verb": step.verb,
        "properties": step.properties or None,
        "input": step.input,
        "user": step.user,
        "output": None if is_implied or taken.is_blocked else step.output,
        "timestamp": moment.isoformat() if needs_time else None,
    }
    return {key: value for key, value in written.items() if value is not None}
