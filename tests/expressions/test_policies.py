"""Selectors, `when`, `require`, `then` and `define`."""

import subprocess
import sys
from decimal import Decimal

import pytest
from expressions_support import block, shop
from support import client, yes_once

from kyvvu_core import KyvvuBlockedError, KyvvuWarning, PolicyLoadError


def requiring(expression, **settings):
    kv = client({"name": "p", "tool": "t", "require": expression}, **settings)
    kv.start_task()
    return kv


@pytest.mark.parametrize(
    ("selectors", "stopped"),
    [
        ({"tool": "Send Email"}, ["send_email", "sendEmail", "SEND-EMAIL"]),
        ({"tool": ["get_*", "think"]}, ["get_order", "think"]),
        ({"kind": "step.model"}, ["think"]),
        ({"verb": ["GET", "DELETE"]}, ["get_order", "getaway"]),
        ({"tool": "*_order", "verb": "POST"}, []),
        ({"when": "step.name.startsWith('get')"}, ["get_order", "getaway"]),
    ],
)
def test_selectors_say_which_steps_a_policy_is_about(selectors, stopped):
    kv, found = client({"name": "p", **selectors}), []
    steps = dict.fromkeys(["send_email", "sendEmail", "SEND-EMAIL"], ("step.message", "POST"))
    steps |= dict.fromkeys(["get_order", "getaway"], ("step.resource", "GET"))
    with kv.task():
        for name, (kind, verb) in {**steps, "think": ("step.model", None)}.items():
            try:
                kv.add_step(kind, name, verb=verb)
            except KyvvuBlockedError:
                found.append(name)
    assert found == stopped


@pytest.mark.parametrize("written", ["re\N{COMBINING ACUTE ACCENT}gler", "ｒéｇｌｅｒ"])
def test_a_tools_name_matches_however_its_letters_are_encoded(written):
    kv = client({"name": "p", "tool": written})
    with kv.task(), pytest.raises(KyvvuBlockedError):
        kv.add_step("step.resource", "régler", verb="POST")


def test_then_says_what_a_violation_does():
    manifest = """
        policies:
          - {name: large, tool: refund, when: input.amount > 200, then: ask}
          - {name: huge, tool: refund, when: input.amount > 5000}
          - {name: odd, tool: refund, require: input.amount != 13, then: warn}
        """
    kv = shop(manifest, approver=yes_once())
    assert not block(kv, "refund", amount=200)
    with pytest.warns(KyvvuWarning, match="0.75 .odd"):
        assert not block(kv, "refund", amount=13)
    assert not block(kv, "refund", amount=6000).approvable
    assert not block(kv, "refund", amount="300").approvable  # The expression failed.
    assert not block(kv, "refund", amount=300)
    kv.gate("review", decision="pass")
    assert block(kv, "refund", amount=300).approvable


def test_selectors_and_when_narrow_a_rule_and_not_its_history():
    kv = shop("""
        policies:
          - name: p
            tool: pay
            when: input.amount > 10
            rule_type: execution_max_steps
            params: {kind: step.resource, max_steps: 2}
            then: block
        """)
    calls = [("pay", 99), ("other", 99), ("other", 99), ("pay", 1), ("pay", 99)]
    assert [bool(block(kv, name, amount=n)) for name, n in calls] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("expression", "arguments"),
    [
        ("input.a * 2.0 == 10 && input.a == input.b", {"a": 5, "b": 5.0}),
        ("input.a + 0.5 > 100", {"a": Decimal("100.10")}),
        ("input.a == 9007199254740993 && input.a != 9007199254740992", {"a": 2**53 + 1}),
        ("sum(input.a) == 1000", {"a": [100.10] * 9 + [99.10]}),
        ("input.?a.orValue(1) == 1 && !has(input.a)", {}),
        ("input.a != 'x' && input.b in [1, 2]", {"a": None, "b": 2}),
        ("cel.bind(x, math.greatest(input.a), x == 3) // a comment", {"a": [1, 3]}),
        (
            "input.a.lowerAscii().matches('^a.c$') && input['b-c'].distinct() == [1]",
            {"a": "ABC", "b-c": [1, 1]},
        ),
        ("now > timestamp('2020-01-01T00:00:00Z') && agent.agent_id == 'tester'", {}),
        ("input.?a.orValue(null) == null || input.a <= 3", {"a": None}),
        ("input.a -1.0 == 1 && input.b == -1 && input.c in ['x']", {"a": 2, "b": -1, "c": "x"}),
        ("input.a == 1", {"a": 1, "unread": "\0"}),
        ("input.a == 1", {"a": 1, "unread": list(range(50_000))}),
    ],
)
def test_an_expression_that_holds(expression, arguments):
    assert not block(requiring(expression), "t", **arguments)


@pytest.mark.parametrize(
    ("expression", "arguments", "cause"),
    [
        ("input.amount > 1", {}, "there is no 'amount'"),
        ("input.a > 1", {"a": "hidden"}, "'>' does not work on text and a whole number"),
        ("input.a * 2 > 1", {"a": 5}, "write 2.0 for 2"),
        ("input.a", {"a": "hidden"}, "neither true nor false"),
        ("input.a[input.b] > 1", {"a": {}, "b": "hidden"}, "a key is missing"),
        ("input.a.matches(input.a)", {"a": "hidden("}, "invalid regular expression"),
        ("input.force == true", {"force": "true"}, "input.force must be true or false"),
        ("input['force'] == true", {"force": "true"}, "input['force'] must be true or false"),
        ("input.n == -1", {"n": "-1"}, "input.n must be a number"),
        ("input.c in ['EUR']", {"c": ["hidden"]}, "input.c must be text"),
        ("input.a.contains('DROP')", {"a": "hidden\0; DROP"}, "NUL"),
        ("input.a.all(key, key == 'a')", {"a": {"a\0hidden": 1}}, "NUL"),
        ("'a' in input.a", {"a": ["a\0hidden"]}, "NUL"),
        ("input.a % 2 == 0", {"a": 4}, "write int(...)"),
        ("math.greatest([input.a]) > 1", {"a": "hidden"}, "take only numbers"),
        ("[input.a, 1].sort()[0] == 1", {"a": "hidden"}, "can be sorted"),
        ("bool(input.a)", {"a": "hidden"}, "cannot be converted"),
        ("!(input.id in ['7'])", {"id": 7}, "input.id must be text"),
        ("0 != input.id", {"id": "hidden"}, "input.id must be a number"),
        ("user.role == 'admin'", {}, "kv.acting_for"),
        ("sum(input.a) > 1", {"a": ["hidden"]}, "only numbers"),
        ("input.a.all(x, x >= 0)", {"a": list(range(15_000))}, "limit of 10,000 times"),
        ("size(input.a) > 0", {"a": list(range(50_000))}, "limit of 20,000 values"),
    ],
)
@pytest.mark.parametrize("key", ["when", "require"])
def test_one_that_fails_violates_and_says_why_without_a_value(key, expression, arguments, cause):
    harmless = {"name": "other", "tool": "t", "require": "step.name == 't'"}
    kv = client({"name": "p", "tool": "t", key: expression, "then": "ask"}, harmless)
    kv.start_task()
    error = block(kv, "t", **arguments)
    assert cause in str(error) and not error.approvable
    assert "hidden" not in str(error) + str(kv.records)


def test_a_block_says_which_requirement_failed_and_an_approver_sees_its_values():
    error = block(requiring(["input.n > 0", "input.amount <= 200"]), "t", n=1, amount=1500)
    assert "input.amount <= 200" in str(error) and "input.n > 0" not in str(error)
    assert "1500" not in str(error)
    assert error.result.violated[0].compared == ("input.amount", 1500)


def test_a_define_is_evaluated_only_when_it_is_used():
    kv = shop("""
        define:
          most: 200
          reasons: [mistake, late]
          total: sum(input.items.map(each, each.price))
          is_small: total <= most
        policies:
          - {name: p, tool: t, require: "input.reason in reasons || is_small"}
        """)
    assert not block(kv, "t", reason="late")
    assert not block(kv, "t", reason="x", items=[{"price": 150}, {"price": 50}])
    assert block(kv, "t", reason="x", items=[{"price": 201}])
    assert "there is no 'items'" in str(block(kv, "t", reason="x"))


def test_a_define_may_hold_a_time_and_other_top_level_keys_are_free():
    kv = shop("""
        definitions: {}
        mode: strict
        define: {d: '{"t": now, "n": 1}', e: 'input.a ? d.t : input.b'}
        policies: [{name: p, tool: t, require: d.t <= now && e <= now}]
        """)
    assert not block(kv, "t", a=True)


def test_an_expression_can_judge_a_registration():
    policy = {
        "name": "p",
        "require": "agent.purpose != null",
        "enforcement_point": "agent_registration",
    }
    assert client(policy).register_agent("a", "to test")
    with pytest.raises(KyvvuBlockedError):
        client(policy).register_agent("a")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("policies:\n- {name: p, when: 1 < inptu.a}", "Did you mean 'input'? [shop.yaml:3:23]"),
        (
            "policies:\n- name: p\n  require:\n  - 'true'\n  - \"'a'.startWith('a')\"",
            "'startsWith'? [shop.yaml:6:10]",
        ),
        ("policies:\n- name: p\n  when: >-\n    input.a &&\n    nope", "'nope'. Did you mean"),
        ("policies:\n- name: p\n  when: >-\n    input.a &&\n    zzz", "[shop.yaml:6:5]"),
        ("policies:\n- name: p\n  when: input.a >", "Syntax error"),
        ("policies:\n- name: p\n  when: input.a.matches('(')", "RE2 rejects"),
        ("policies:\n- name: p\n  when: size(input.a)", "must be true or false"),
        ("policies:\n- name: p\n  when: result.ok", "only in an entry of remember"),
        ("policies:\n- name: p\n  when: step.tool == 'a'", "no 'tool'"),
        (f"policies:\n- name: p\n  when: {'true && ' * 2000}true", "limit of 10,000 characters"),
        ("policies:\n- name: p\n  require: ! (input.a in [1])", "quote the value"),
        ("policies:\n- name: p\n  require: !has(input.a) && true", "quote the value"),
        ("policies:\n- name: p\n  require: input.a ? true : false", "quote the value"),
        ("policies:\n- name: p\n  require: input.a == 'x #y'", "YAML ends a value at ' #'"),
        ("policies:\n- name: p\n  when: now - now < duration('30d')", "written in h, m, s"),
        ("policies:\n- name: p\n  when: now > timestamp('2026-01-01')", "written in full"),
        ("policies:\n- name: p\n  when: now.getHours('Europe/Amsterdm') > 1", "no such time zone"),
        ("policies:\n- name: p\n  tool: refund, cancel", "Write a list: [refund, cancel]"),
        ("policies:\n- {name: p, tool: t, mode: shade}", "shadow"),
        ("policies:\n- {name: p, tool: t, then: halt}", "one of: ask, block, stop, warn"),
        ("policies: []\nmode: shade", "shadow"),
        ("policies: []\ntool: {}", "Did you mean 'tools'? [shop.yaml:3]"),
        ("policies: []\ndefines: {}", "Did you mean 'define'?"),
        ("policies: []\nremembers: {}", "Did you mean 'remember'?"),
        ('policies: []\ndefine: {a: ["x\\0"]}', "NUL"),
        ("policies:\n- {name: p}", "or a tool"),
        ("policies:\n- {name: p, tool: t, params: {}}", "params belong to one"),
        ("policies:\n- {name: p, tool: t, then: warn, severity: high}", "not both"),
        ("policies:\n- {name: p, tool: t, approvers: managers}", "need then: ask"),
        ("policies:\n- {name: p, kind: step.model, verb: GET}", "can never match"),
        ("policies:\n- {name: p, tool: []}", "must not be empty"),
        ("policies: []\ndefine: {a: b, b: '1'}", "not defined yet"),
        ("policies: []\ndefine: {input: 1}", "is taken"),
        ("policies: []\nremember: {a: [{key: '1'}, {}]}", "all its entries have a key"),
        ("policies: []\nremember: {a: {key: item}}", "[shop.yaml:3:21]"),
        ("policies: [{name: p, when: a(1) > 0}]\nremember: {a: {}}", "a is used wrongly"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_refused_at_load_with_its_place(text, said):
    with pytest.raises(PolicyLoadError) as refused:
        shop(text)
    assert said in str(refused.value)


def test_a_manifest_with_no_expression_never_imports_cel():
    code = (
        "import sys, kyvvu_core;"
        "kv = kyvvu_core.Kyvvu(agent_id='a', policies=[{'name': 'p', 'tool': 'x'}]);"
        "kv.start_task(); kv.add_step('step.model'); print('cel_expr_python' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_among_many_policies_on_one_tool_exactly_the_broken_ones_are_named():
    policies = (f"  - {{name: p{n}, tool: pay, require: input.n != {n}}}\n" for n in range(70))
    kv = shop("policies:\n" + "".join(policies))
    assert block(kv, "pay", n=70) is None
    for n in (0, 15, 16, 69):
        assert [each.name for each in block(kv, "pay", n=n).result.violated] == [f"p{n}"]
