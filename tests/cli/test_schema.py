"""The schemas accept what Kyvvu accepts, and catch the usual slips."""

import json
import random
from contextlib import nullcontext
from functools import cache

import pytest
import yaml
from jsonschema import Draft202012Validator
from random_cases import RULE_TYPES, random_policy
from support import EXEC_NEEDS_GATE, ROOT, forbid, kyvvu, policy, rule, write_yaml

from kyvvu_core import PolicyLoadError
from kyvvu_core.policies.manifest import load_manifests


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


def short_form(shared=None, **policy):
    return {"name": "m", **(shared or {}), "policies": [{"name": "p", **policy}]}


@pytest.mark.parametrize(
    ("manifest", "is_valid"),
    [
        (short_form(tool="a", kind="step.resource", verb="GET", require="true"), True),
        (
            short_form(tool=["a"], kind=["step.resource"], verb=["GET"], require=[False, "true"]),
            True,
        ),
        (short_form(when="input.n > 1", then="ask", approvers="leads"), True),
        (short_form(tool="a", then="ask", approvers=["leads"], severity=None), True),
        (short_form(tool="a", then="warn", **rule("field_not_empty", field="input.a")), True),
        (
            short_form(
                {"tools": {"a": {"verb": "GET"}}, "define": {"n": 1, "b": "n > 0"}}, tool="a"
            ),
            True,
        ),
        (
            short_form(
                {"remember": {"a": {"tool": "a", "key": ["result.a", "1"], "value": 1}}}, tool="a"
            ),
            True,
        ),
        (
            short_form(
                {"remember": {"a": [{"each": "result", "key": "item", "first": True}]}}, tool="a"
            ),
            True,
        ),
        (short_form(), False),
        (short_form(tool=[]), False),
        (short_form(tools="a", when="true"), False),
        (short_form(kind="step.exe"), False),
        (short_form(tool="a", then="deny"), False),
        (short_form(tool="a", approvers="leads"), False),
        (short_form(tool="a", then="warn", severity="low"), False),
        (short_form(tool="a", params={}), False),
        (short_form(**rule("field_not_empty", field="input.a")), False),
        (
            short_form(require="true", then="warn", **rule("field_not_empty", field="input.a")),
            False,
        ),
        (short_form({"tools": {"a": {"verb": "FETCH"}}}, tool="a"), False),
        (short_form({"remember": {"a": {"keys": "result.a"}}}, tool="a"), False),
        (short_form({"define": ["n"]}, tool="a"), False),
    ],
    ids=str,
)
def test_the_schema_and_the_loader_agree_on_the_short_form(manifest, is_valid):
    assert validator("manifest").is_valid(manifest) == is_valid
    with nullcontext() if is_valid else pytest.raises(PolicyLoadError):
        load_manifests([write_yaml("m.yaml", manifest)])
