import codecs
from pathlib import Path

import pytest
from support import EXEC_NEEDS_GATE, client, policy, rule, write_manifest, write_yaml

from kyvvu_core import Kyvvu, KyvvuBlockedError, KyvvuConfigError, PolicyLoadError
from kyvvu_core.loading.document import MAX_BYTES, parse
from kyvvu_core.policies.manifest import load_manifests, load_policies
from kyvvu_core.rules.compounds import MAX_COMPOUND_DEPTH

GOOD = """\
name: café
policies:
  - name: Geen code zónder poort
    rule_type: step_requires_gate
    params:
      target_kinds: [step.exec]
    severity: Critical
    enforcement_point: step_execution
"""


def problems(*sources):
    with pytest.raises(PolicyLoadError) as refused:
        load_manifests(sources)
    return refused.value.errors


def test_every_problem_is_listed_with_its_file_line_policy_and_a_guess():
    text = GOOD.replace("step_requires_gate", "step_require_gate").replace("Critical", "extreme")
    text += """\
  - name: second
    rule_type: not
    params:
      condition:
        rule_type: current_is
        params: {kind: step.exce, verbs: GET}
    severity: low
    scope: step_execution
  - just text
"""
    first = "policies[0] (Geen code zónder poort): "
    assert problems(write_yaml("m.yaml", text), "absent.yaml") == [
        first
        + "unknown rule_type 'step_require_gate'. Did you mean 'step_requires_gate'? [m.yaml:4]",
        first
        + "invalid severity 'extreme'. Must be one of: critical, high, low, medium. [m.yaml:7]",
        "policies[1] (second): invalid params.condition.params.kind 'step.exce'. Must be one of: "
        "step.credential, step.exec, step.gate, step.message, step.model, step.resource, "
        "step.self, step.unknown, task.end, task.error, task.idle, task.start. "
        "Did you mean 'step.exec'? [m.yaml:14]",
        "policies[1] (second): unknown key 'verbs' in params.condition.params. "
        "Did you mean 'verb'? [m.yaml:14]",
        "policies[1] (second): unknown key 'scope'. It is now 'enforcement_point'. [m.yaml:16]",
        "policies[2]: must be a mapping; got 'just text'. [m.yaml:17]",
        "cannot read the file: No such file or directory. [absent.yaml]",
    ]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (
            policy("step_requires_gate", target_kinds=["step.model"], target_verb="POST"),
            "never match",
        ),
        (policy("step_requires_gate", target_kinds=[]), "target_kinds must not be empty"),
        (policy("step_requires_gate", target_step_types=["step.exec"]), "now 'target_kinds'"),
        (policy("execution_max_steps", kind="step.exec", max_steps=True), "must be an integer"),
        (
            policy("usage_budget", kind="step.model", property_path="properties.a", budget=1),
            "mean 'a'",
        ),
        (policy("field_not_empty", field="target.host"), "mean 'properties.target.host'"),
        (policy("field_matches_regex", field="kind", pattern="(?=a)"), "RE2 rejects"),
        (
            policy("working_hours_only", start_hour=9, end_hour=17, timezone="Europe/Amsterdm"),
            "Amsterdam",
        ),
        (
            policy("current_is", point="agent_registration", kind="step.exec"),
            "not at agent_registration",
        ),
        (policy("step_name_in_allowlist", agent_field="agent_id"), "declared_tools"),
        ({**EXEC_NEEDS_GATE, "severity": None}, "missing required key 'severity'"),
        (
            {
                "name": "p",
                "enforcement_point": "step_execution",
                **rule("current_is", kind="step.exec"),
            },
            "missing required key 'severity'",
        ),
        (
            policy("step_directly_preceded_by", required_kind="step.model", count_guardrails=False),
            "has no effect",
        ),
        (
            policy(
                "step_requires_gate",
                target_kinds=["step.exec"],
                gate_kind="guardrail",
                count_guardrails=False,
            ),
            "never match",
        ),
        ({**EXEC_NEEDS_GATE, "action": None}, "then: warn"),
        ({**EXEC_NEEDS_GATE, "enabled": "no"}, "must be true or false"),
    ],
)
def test_a_policy_that_would_silently_do_nothing_is_refused(written, message):
    with pytest.raises(KyvvuConfigError, match="not loaded") as refused:
        Kyvvu(policies=[written])
    assert message in str(refused.value)


@pytest.mark.parametrize(
    ("field", "hint"),
    [
        *[
            (field, "")
            for field in "task_id amount timestamp input step_type output.result".split()
        ],
        *[(field, "") for field in ("meta.user", "outputs.x", "target.hots", "input..x")],
        (
            "agent_id",
            " It is a field of the agent record, for enforcement_point: agent_registration.",
        ),
        ("inputs.to", " Did you mean 'input.to'?"),
        ("stepname", " Did you mean 'step_name'?"),
        ("command", " Did you mean 'properties.command'?"),
    ],
)
def test_a_hint_proposes_only_a_field_that_steps_have(field, hint):
    [problem] = problems(write_manifest(policy("field_not_empty", field=field)))
    assert f"or properties.<path>.{hint} [manifest.yaml:" in problem


def test_policy_names_are_unique_within_a_manifest_only():
    assert "duplicate policy name" in problems(write_manifest(EXEC_NEEDS_GATE, EXEC_NEEDS_GATE))[0]
    other = write_yaml("other.yaml", {"name": "other", "policies": [EXEC_NEEDS_GATE]})
    assert len(load_manifests([write_manifest(EXEC_NEEDS_GATE), other])) == 2


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + GOOD.encode(),
        GOOD.replace("\n", "\r\n").encode(),
        GOOD.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + GOOD.encode("utf-16-be"),
        ("---\n" + GOOD.replace("\n", "  \n\n") + "---\n").encode(),
    ],
)
def test_a_file_loads_however_it_was_saved(content):
    Path("m.yaml").write_bytes(content)
    kv = client(policy_file="m.yaml")
    with kv.task(), pytest.raises(KyvvuBlockedError, match=r"zónder poort \(manifest café\)"):
        kv.add_step("step.exec")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
TOWER = "a0: &a0 []\n" + "".join(
    f"a{n + 1}: &a{n + 1} {'[' * 99}*a{n}{']' * 99}\n" for n in range(9)
)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (GOOD.encode("cp1252"), "save it as UTF-8. [m.yaml:1]"),
        (GOOD.replace("    params", "\tparams").encode(), "not tabs. [m.yaml:5]"),
        ((GOOD + "    severity: low\n").encode(), "'severity' is given twice. [m.yaml:9]"),
        ((GOOD + "---\n" + GOOD).encode(), "more than one YAML document"),
        (b"name: !!python/name:os.getcwd\n", "tag"),
        (b"a: &a [*a]", "holds itself"),
        (BOMB.encode(), "too large"),
        (TOWER.encode(), "nested deeper"),
        (b"[" * 500_000, "nest"),
        (b"#" * (MAX_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_trusted_is_refused_with_its_cause(content, cause):
    Path("m.yaml").write_bytes(content)
    [problem] = problems("m.yaml")
    assert cause in problem


def test_only_plain_numbers_and_booleans_stop_being_text():
    text = b"[NO, on, 12:30, 0123, 2026-01-01, 1e3, '1', !!str 2, true, False, ~, -3, 1.5, 1e-07]"
    expected = [
        "NO",
        "on",
        "12:30",
        "0123",
        "2026-01-01",
        "1e3",
        "1",
        "2",
        True,
        False,
        None,
        -3,
        1.5,
        1e-7,
    ]
    assert repr(parse(text, "x").data) == repr(expected)


def test_anchors_and_merge_keys_share_settings():
    data = parse(b"base: &b {a: 1, b: 2}\nused: {b: 3, <<: *b}", "x").data
    assert data["used"] == {"a": 1, "b": 3}


@pytest.mark.parametrize("wrapper", ["not", "all_of"])
def test_rules_nest_up_to_the_limit(wrapper):
    def nest(depth):
        inner = rule("current_is", kind="task.start")
        for _ in range(depth):
            inner = (
                rule("not", condition=inner)
                if wrapper == "not"
                else rule(wrapper, conditions=[inner])
            )
        return {**EXEC_NEEDS_GATE, **inner}

    kv = client(nest(MAX_COMPOUND_DEPTH))
    kv.start_task()
    with pytest.raises(KyvvuBlockedError):
        kv.add_step("step.exec")
    with pytest.raises(PolicyLoadError, match="nested deeper"):
        client(nest(5000))


@pytest.mark.parametrize(
    ("written", "message"),
    [
        *[
            (policy("field_not_empty", field=field), "lead nowhere")
            for field in ("input.args[0]", "input.*", "input.a ", "input.a,input.b")
        ],
        (
            policy("argument_provenance", sinks={"send": {"args": {"to[*].email": "email"}}}),
            "params.sinks.send.args: 'to[*].email' would lead nowhere",
        ),
        (
            policy("usage_budget", kind="step.exec", property_path="input.amount", budget=1),
            "only they are read",
        ),
        (
            policy("current_is", kind="step.exec", property_filter={"step_name": "run"}),
            "only they are read",
        ),
    ],
)
def test_a_path_that_would_switch_its_policy_off_is_refused(written, message):
    [problem] = problems(write_manifest(written))
    assert message in problem


DENY = """\
name: m
policies:
  - name: p
    severity: critical
    enforcement_point: step_execution
    rule_type: not
    params:
      condition:
        rule_type: field_matches_regex
        params:
          field: input.command
          pattern: %s
"""


@pytest.mark.parametrize(
    "typed", [">\n            rm", "|\n            rm", "\u201crm\u201d", "\u2018rm\u2019", 'r"rm"']
)
def test_a_pattern_is_refused_if_the_way_that_it_was_typed_became_part_of_it(typed):
    [problem] = problems(write_yaml("m.yaml", DENY % typed))
    assert problem.endswith("[m.yaml:12]")
    assert ("on one line" if "\n" in typed else "part of the value") in problem


@pytest.mark.parametrize("typed", [">-\n            rm", "'\u201c?rm\u201d?'", "rm"])
def test_other_ways_to_type_a_pattern_work(typed):
    kv = client(policy_file=write_yaml("m.yaml", DENY % typed))
    with kv.task(), pytest.raises(KyvvuBlockedError):
        kv.add_step("step.exec", input={"command": "rm"})


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ({"max": "2"}, "limit.max must be a number; got '2'."),
        ({"max": -1}, "limit.max must be greater than or equal to 0; got -1."),
        ({"max": 1, "per": {}}, "limit.per must be an expression, or a list of them; got {}."),
    ],
)
def test_a_key_that_takes_two_types_has_one_plain_error(limit, text):
    with pytest.raises(PolicyLoadError) as refused:
        load_policies((), [{"name": "p", "limit": limit}])
    assert refused.value.errors == [f"policies[0] (p): {text}"]
