"""Short ways to write policies, clients and commands in tests."""

import json
import threading
from pathlib import Path

import yaml
from typer.testing import CliRunner

from kyvvu_core import Call, Decision, Kyvvu, KyvvuBlockedError, Step
from kyvvu_core.cli import app

ROOT = Path(__file__).parents[1]


def rule(rule_type, **params):
    return {"rule_type": rule_type, "params": params}


def policy(rule_type, name=None, severity="critical", point="step_execution", **params):
    return {
        "name": name or rule_type,
        "severity": severity,
        "enforcement_point": point,
        **rule(rule_type, **params),
    }


def forbid(*conditions, **details):
    """A policy that stops a step when all the conditions hold."""
    return policy("not", condition=rule("all_of", conditions=list(conditions)), **details)


def deny_text(field, pattern, **details):
    return forbid(rule("field_matches_regex", field=field, pattern=pattern), **details)


EXEC_NEEDS_GATE = policy("step_requires_gate", "exec needs a gate", target_kinds=["step.exec"])


class Records(list):
    """A plugin that keeps the log records."""

    def on_record(self, record):
        self.append(record)

    def outline(self):
        return [(each["step_name"], each.get("output", {}).get("status")) for each in self]

    __hash__ = object.__hash__
    __eq__ = object.__eq__


def client(*policies, **settings):
    """A client with these policies, whose records are in `kv.records`."""
    records = Records()
    settings = {"agent_id": "tester", "log_location": "none", **settings}
    settings["plugins"] = [records, *settings.get("plugins", ())]
    if "policy_file" not in settings:
        settings.setdefault("policies", list(policies))
    kv = Kyvvu(**settings)
    kv.records = records
    return kv


def attempt(kv, task, entry, at=0.0):
    """Try a step of the plain model in a real task. Gives the call, and its verdict."""
    step = Step(entry.kind, entry.verb, entry.step_name, entry.properties, entry.input, at)
    call = Call(kv.runner.lifecycle, task, step)
    try:
        call.admit()
    except KyvvuBlockedError as block:
        return call, block.result
    return call, call.result


def yes_once(by="reviewer"):
    """An approver who agrees to the first request, and to no other."""
    answers = iter([Decision(True, by)])
    return lambda request: next(answers, False)


def write_yaml(name, data):
    text = data if isinstance(data, str) else yaml.safe_dump(data, sort_keys=False)
    Path(name).write_text(text, encoding="utf-8")
    return str(name)


def write_manifest(*policies, file="manifest.yaml"):
    return write_yaml(file, {"name": "m", "policies": list(policies)})


def kyvvu(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def try_json(*arguments, **options):
    result = kyvvu("try", "--json", *arguments, **options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


class LateApprover:
    """A plugin that approves only at `say_yes`, which then waits for the call's record."""

    def __init__(self):
        self.was_asked, self._may_answer, self._is_recorded = (threading.Event() for _ in range(3))

    def ask(self, request):
        self._request = request
        self.was_asked.set()
        return self._may_answer.wait(30)

    def on_record(self, record):
        if self.was_asked.is_set() and record["step_name"] == self._request.step_name:
            self._is_recorded.set()

    def say_yes(self):
        self.was_withdrawn = self._request.is_withdrawn
        self._may_answer.set()
        assert self._is_recorded.wait(10)
