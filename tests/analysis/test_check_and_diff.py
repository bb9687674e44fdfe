"""`kyvvu check` and `kyvvu diff`, as users run them."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import (
    EXEC_NEEDS_GATE,
    deny_text,
    forbid,
    kyvvu,
    policy,
    rule,
    try_json,
    write_manifest,
    write_yaml,
)

from kyvvu_core.analysis.check import Checker
from kyvvu_core.analysis.pattern_samples import samples
from kyvvu_core.policies.manifest import bundled_manifests, load_policies
from kyvvu_core.rules import RULE_TYPES
from kyvvu_core.rules.base import Rule
from kyvvu_core.rules.conditions import ValueTest
from kyvvu_core.rules.fields import Matches
from kyvvu_core.trial.loaded_policies import LoadedPolicies

pytestmark = pytest.mark.usefixtures("small_heap")
NO_GATES = forbid(rule("current_is", kind="step.gate"), name="no gates")
NO_EXEC = forbid(rule("current_is", kind="step.exec"), name="no exec")
EXEC_NEEDS_A_PERSON = policy(
    "step_requires_gate", target_kinds=["step.exec"], count_guardrails=False
)


def at_most(count, kind="step.resource", **details):
    return policy("execution_max_steps", kind=kind, max_steps=count, **details)


def hosts(*domains):
    return policy("domain_allowlist", target_kinds=["step.resource"], allowed_domains=list(domains))


def budget(amount):
    return policy("usage_budget", kind="step.model", property_path="cost", budget=amount)


def secret_results(*levels):
    taint = {"target_kinds": ["step.exec"], "taint_kind": "step.resource"}
    return [
        policy("tainted_path_block", each, taint_output_filter={"result.level": each}, **taint)
        for each in levels
    ]


def hours(start, end, zone="UTC"):
    return policy("working_hours_only", start_hour=start, end_hour=end, timezone=zone)


def check(*policies, never=(), exits=0, options=()):
    forbidden = ["--never", write_manifest(*never, file="never.yaml")] if never else []
    result = kyvvu("check", write_manifest(*policies), *forbidden, "--json", *options)
    assert result.exit_code == exits, result.output
    return json.loads(result.stdout)


def diff(old, new, *options):
    """Each path is saved, and must give the reported actions under `kyvvu try`."""
    files = write_manifest(*old, file="old.yaml"), write_manifest(*new, file="new.yaml")
    result = kyvvu("diff", *files, "--json", *options)
    report = json.loads(result.stdout)
    assert result.exit_code == {"same": 0, "different": 1, "unknown": 3}[report["result"]]
    for difference in report["differences"]:
        steps = write_yaml("path.yaml", json.dumps(difference["path"]))
        for side, file in zip(("old", "new"), files, strict=True):
            tried = json.loads(kyvvu("try", "--json", "-m", file, "--steps", steps).stdout)
            assert tried["decisions"][-1]["action"] == difference[side]
    return report


def outline(report):
    return [(each["direction"], len(each["path"]["steps"])) for each in report["differences"]]


@pytest.mark.parametrize("name", bundled_manifests())
def test_each_policy_of_a_bundled_manifest_fires_on_its_saved_path(name):
    result = kyvvu("check", name, "--json", "--save", "paths")
    assert result.exit_code == 0
    assert not any(each["unknown"] for each in json.loads(result.stdout)["policies"])
    fired = set()
    for file in Path("paths").iterdir():
        last = try_json("-m", name, "--steps", file)["decisions"][-1]
        fired |= {each["name"] for each in last["violated"]}
    assert fired == {each["name"] for each in json.loads(result.stdout)["policies"]}


def test_the_report_folds_a_long_path():
    lines = kyvvu("check", write_manifest(at_most(1000))).stdout.splitlines()
    assert lines[:3] == [
        "FIRES  execution_max_steps, in 1,001 steps",
        "    1-1000  allow  step.resource GET some_step",
        "      1001  block  step.resource GET some_step",
    ]
    assert "one step at a time, with no approvals" in lines[-1]


def test_a_policy_that_can_never_fire():
    both = forbid(rule("current_is", kind="step.exec"), rule("current_is", kind="step.model"))
    assert check(both, exits=1)["policies"][0]["result"] == "never"


def test_a_policy_can_never_fire_because_another_blocks_its_cause():
    ran = forbid(rule("history_contains", kind="step.exec", count_attempts=False))
    assert check(ran)["policies"][0]["result"] == "found"
    assert check(ran, NO_EXEC, exits=1)["policies"][0]["result"] == "never"


def test_a_kind_that_is_always_stopped_and_a_policy_that_is_covered():
    gated, banned = check(EXEC_NEEDS_GATE, NO_EXEC)["policies"]
    assert (gated["stops_every"], gated["covered_by"]) == ([], "no exec")
    assert (banned["stops_every"], banned["covered_by"]) == (["step.exec"], None)
    check(EXEC_NEEDS_GATE, NO_EXEC, options=["--strict"], exits=1)


def test_a_warning_covers_no_block_and_one_of_two_twins_stays():
    assert not check(EXEC_NEEDS_GATE, {**NO_EXEC, "severity": "low"})["policies"][0]["covered_by"]
    twins = check(NO_EXEC, {**NO_EXEC, "name": "twin"})["policies"]
    assert [each["covered_by"] for each in twins] == ["twin", None]


def test_a_path_after_which_the_task_cannot_end():
    sequence = policy("sequence_forbidden", forbidden_sequence=["step.exec", "step.model"])
    steps = check(sequence)["policies"][0]["dead_end"]["steps"]
    assert [step["kind"] for step in steps] == ["step.exec", "step.model", "task.end"]


def test_two_policies_together_keep_a_task_from_ending():
    review = policy("step_requires_gate", target_kinds=["task.end"])
    assert check(review)["policies"][0]["dead_end"] is None
    dead_end = check(review, at_most(1, "step.gate"))["policies"][0]["dead_end"]
    assert [step["kind"] for step in dead_end["steps"]] == ["step.gate", "task.end"]


def test_never_finds_what_gets_through_or_proves_that_nothing_does():
    (hole,) = check(EXEC_NEEDS_GATE, never=[NO_EXEC], exits=1)["never"]
    assert [step["kind"] for step in hole["path"]["steps"]] == ["step.gate", "step.exec"]
    assert "2  allow  step.exec" in kyvvu("check", "manifest.yaml", "--never", "never.yaml").stdout
    for checked, never in [
        ([EXEC_NEEDS_GATE, NO_GATES], NO_EXEC),
        ([budget(100)], budget(200)),
        ([at_most(1000)], at_most(2000)),
        ([hosts("x.a.test")], hosts("a.test")),
        ([hours(10, 16)], hours(9, 17)),
    ]:
        assert check(*checked, never=[never])["never"][0]["result"] == "never"


def test_never_remarks_on_an_agent_that_carries_on_after_a_block():
    tainted = policy("tainted_path_block", taint_kind="step.exec", target_kinds=["step.model"])
    (breach,) = check(NO_EXEC, never=[tainted])["never"]
    assert (breach["result"], breach["after_a_block"]["result"]) == ("never", "found")


def test_what_cannot_run_exits_with_2():
    good, mild = write_manifest(NO_EXEC), write_manifest(at_most(1, severity="low"), file="n.yaml")
    for arguments in [("check", "no.yaml"), ("diff", good, "no"), ("check", good, "--never", mild)]:
        result = kyvvu(*arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert result.stderr.startswith("Error: ")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([at_most(1000)], [at_most(999)], [("stricter", 1000)]),
        ([at_most(1000)], [at_most(1000, "step.model")], [("looser", 1001), ("stricter", 1001)]),
        ([at_most(3)], [at_most(3, severity="low")], [("looser", 4)]),
        ([budget(0.5)], [budget(0.75)], [("looser", 1)]),
        ([hosts("a.test")], [hosts("x.a.test")], [("stricter", 1)]),
        ([hours(9, 17)], [hours(9, 17, "Asia/Kolkata")], [("looser", 1), ("stricter", 1)]),
        ([deny_text("input.a", r"rm\s+-rf")], [deny_text("input.a", "rm -rf")], [("looser", 1)]),
        ([NO_EXEC], [{**NO_EXEC, "risk_classification": "high"}], [("looser", 1)]),
        ([], [{**NO_EXEC, "environment": "staging", "agent_id": "a"}], [("stricter", 1)]),
        ([EXEC_NEEDS_GATE], [EXEC_NEEDS_GATE, NO_EXEC], [("stricter", 2)]),
        ([deny_text("input.a", "^a$")], [deny_text("input.a", r"^a\z")], [("looser", 1)]),
        (secret_results("top", "high"), secret_results("top"), [("looser", 2)]),
        ([EXEC_NEEDS_GATE], [EXEC_NEEDS_A_PERSON], [("stricter", 2)]),
        ([NO_EXEC], [NO_GATES], [("looser", 1), ("stricter", 1)]),
    ],
)
def test_diff_gives_the_shortest_paths(old, new, expected):
    assert outline(diff(old, new, "--seconds", 100)) == expected


def test_a_long_path_steers_around_another_policy():
    in_a_row = policy("max_consecutive_same_type", kind="step.resource", max_consecutive=40)
    assert outline(diff([at_most(1000), in_a_row], [in_a_row])) == [("looser", 1026)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([NO_EXEC, at_most(10**9)], [{**at_most(10**9), "name": "renamed"}, NO_EXEC]),
        ([at_most(1, severity="low")], [at_most(1, severity="high")]),
        ([NO_EXEC, EXEC_NEEDS_GATE], [NO_EXEC]),
        ([hosts("a.test", "x.a.test")], [hosts("A.test")]),
        ([EXEC_NEEDS_GATE, NO_GATES], [NO_EXEC, NO_GATES]),
        ([{**NO_EXEC, "enabled": False}], []),
        ([NO_EXEC, *secret_results("top")], [NO_EXEC]),
    ],
)
def test_diff_proves_these_the_same(old, new):
    assert diff(old, new)["result"] == "same"


def test_a_blocked_start_is_a_path_too():
    no_start = forbid(rule("current_is", kind="task.start"), name="no start")
    started = policy(
        "step_requires_predecessor", required_kind="task.start", target_kinds=["step.exec"]
    )
    assert diff([started], [])["result"] == "same"
    assert outline(diff([no_start, started], [no_start])) == [("looser", 2)]


def test_what_is_not_proved_is_unknown():
    alike = diff([deny_text("input.a", "aa*")], [deny_text("input.a", "a+")])
    assert alike["result"] == "unknown"
    far = diff([at_most(10**6)], [at_most(10**6, "step.model")])
    assert far["result"] == "unknown"
    assert "up to 5,000 steps" in far["unknown"][0]["reason"]
    hurried = diff([at_most(4000)], [], "--seconds", 0.001)
    assert "the limit of 0.001 s" in hurried["unknown"][0]["reason"]


def test_registration_policies_are_listed_apart():
    def needs(field, name):
        return policy("field_not_empty", name, point="agent_registration", field=field)

    report = diff([needs("name", "a"), needs("name", "b")], [needs("purpose", "b")])
    assert report["result"] == "same"
    assert [list(each.values()) for each in report["registration"]] == [
        ["a", "removed"],
        ["b", "changed"],
    ]
    assert "removed  a" in kyvvu("diff", "old.yaml", "new.yaml").stdout


def test_a_saved_path_keeps_its_values_and_overwrites_nothing():
    listed = rule("field_in_list", field="input.a", values=["1e+5"])
    write_yaml("m.yaml", json.dumps({"name": "m", "policies": [forbid(listed, name="../p")]}))
    write_yaml("p.yaml", "mine")
    for _ in range(2):
        assert "Saved as p-2.yaml" in kyvvu("check", "m.yaml", "--save", ".").stdout
    assert Path("p.yaml").read_text() == "mine"
    assert try_json("-m", "m.yaml", "--steps", "p-2.yaml")["blocked"]


@dataclass(frozen=True)
class IsNot(ValueTest):
    unwanted: str

    def holds(self, value):
        return value != self.unwanted


class Avoids(Rule):
    rule_type = "avoids"
    text: str

    def passes(self):
        return IsNot(("input", "a"), self.text)

    def explain(self):
        return "it avoids the text"


def test_a_plugins_test_is_never_proved_silent():
    written = [policy("avoids", "hard", text="open sesame"), policy("avoids", "easy", text="a")]
    loaded = LoadedPolicies(load_policies((), written, {**RULE_TYPES, "avoids": Avoids}))
    assert [each.fires.result for each in Checker(loaded, 5).assessments()] == ["unknown", "found"]


@pytest.mark.parametrize(
    "pattern",
    [
        r"\b\d{3}-\d{2}-\d{4}\b",
        r"(?i)ignore (all|previous) instructions",
        r"curl .*\| *sh\z",
        r"^[[:upper:]]{2}[^\sa-z0]+\pL$",
        r"\Q1+1\E(?P<rest>\x{20AC})(?s:.)",
        r"foo.*\bbar\\z",
        r"^\p{Greek}\PL\pN[[:^alpha:]]\101\r$",
        r"^(a|b{2,3}?)+[]x]\{{2}$",
    ],
)
def test_a_pattern_has_a_matching_sample(pattern):
    assert any(Matches(("input", "a"), pattern).holds(text) for text in samples(pattern))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"sources": {}}, [("stricter", 2)]),
        ({"allow": {"email": ["*@acme.test"]}}, [("looser", 1)]),
        ({"untargeted": "violate"}, [("stricter", 2)]),
        ({"secrets": {"profile": ["passport"]}}, [("stricter", 2)]),
    ],
)
def test_diff_finds_a_change_of_provenance(change, expected):
    params = {
        "sinks": {"send": {"args": {"to": "email"}}},
        "sources": {"contacts": {"email": "email"}},
        "untrusted": ["inbox"],
    }
    old, new = (policy("argument_provenance", **each) for each in (params, {**params, **change}))
    assert outline(diff([old], [new], "--seconds", 4)) == expected


def test_many_patterns_on_many_fields_do_not_multiply():
    def denying(count):
        patterns = [
            rule("field_matches_regex", field=f"input.f{n % 20}", pattern=f"bad{n}[a-z]+x")
            for n in range(count)
        ]
        return [policy("not", condition=rule("any_of", conditions=patterns))]

    report = diff(denying(100), denying(99))
    assert (outline(report), report["unknown"]) == ([("looser", 1)], [])


def origins(sort="email", **params):
    return policy("argument_provenance", **{"sinks": {"send": {"args": {"to": sort}}}, **params})


@pytest.mark.parametrize(
    "wrap", [dict, lambda each: forbid(rule(each["rule_type"], **each["params"]))]
)
def test_the_order_of_provenance_params_is_no_change(wrap):
    old = origins(sinks={"a": {}, "b": {"args": {"x": "u", "y": "v"}}}, untrusted=["i", "j"])
    new = origins(sinks={"b": {"args": {"y": "v", "x": "u"}}, "a": {}}, untrusted=["j", "i"])
    assert diff([wrap(old)], [wrap(new)])["result"] == "same"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (hours(9, 17, "America/New_York"), hours(15, 23, "Europe/Paris")),
        (origins(allow={"email": ["*@a.test"]}), origins(allow={"email": ["a@a.test"]})),
        (origins(), origins("password")),
    ],
)
def test_a_narrow_difference_is_found(old, new):
    assert diff([old], [new])["result"] == "different"


def test_strict_does_not_pass_a_remark_that_is_unknown():
    spellings = [deny_text("input.a", pattern, name=pattern) for pattern in ("a|b", "b|a")]
    assert check(*spellings)["result"] == "passed"
    assert check(*spellings, options=["--strict"], exits=3)["result"] == "unknown"
