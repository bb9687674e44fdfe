"""The schemas accept what Kyvvu accepts, and catch the usual slips."""

import json
import random
from functools import cache

import pytest
import yaml
from jsonschema import Draft202012Validator
from random_cases import RULE_TYPES, random_policy
from support import EXEC_NEEDS_GATE, ROOT, forbid, kyvvu, policy, rule


@cache
def validator(sort):
    schema = json.loads(kyvvu("schema", sort).stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize(
    ("sort", "pattern"),
    [
        ("manifest", "manifests/*.yaml"),
        ("template", "templates/*/*.yaml"),
        ("steps", "kyvvu_core/trial/demo.yaml"),
    ],
)
def test_our_own_files_are_valid(sort, pattern):
    files = list(ROOT.glob(pattern))
    assert files
    for file in files:
        validator(sort).validate(yaml.safe_load(file.read_bytes()))


def test_every_rule_type_is_valid():
    rng = random.Random(0)
    policies = [random_policy(rng, name, name) for name in RULE_TYPES]
    lenient = {**EXEC_NEEDS_GATE, "name": 7, "severity": "Critical", "enabled": None}
    validator("manifest").validate({"name": "m", "version": 1, "policies": [*policies, lenient]})


@pytest.mark.parametrize(
    "wrong",
    [
        policy("step_require_gate", target_kinds=["step.exec"]),
        policy("step_requires_gate", target_kinds=["step.exe"]),
        policy("step_requires_gate"),
        policy("step_requires_gate", severity="fatal", target_kinds=["step.exec"]),
        forbid(rule("current_is", kind="step.exec", verbs="GET")),
    ],
)
def test_a_slip_in_a_manifest_is_caught(wrong):
    assert not validator("manifest").is_valid({"name": "m", "policies": [wrong]})


@pytest.mark.parametrize(
    ("step", "is_valid"),
    [
        ({"kind": "step.resource", "verb": "GET", "expect": "warn", "violates": ["p"]}, True),
        ({"kind": "step.exec", "timestamp": "2030-01-07T12:00:00Z"}, True),
        ({"kind": "step.resource"}, False),
        ({"kind": "step.exec", "verb": "GET"}, False),
        ({"kind": "step.exec", "expect": "deny"}, False),
    ],
)
def test_steps_and_test_files(step, is_valid):
    path = {"steps": [{"step_name": "x", **step}]}
    assert validator("steps").is_valid(path) == is_valid
    assert validator("test").is_valid({"paths": [{"name": "n", **path}]}) == is_valid
