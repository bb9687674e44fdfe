import subprocess
import sys

import pytest
from support import EXEC_NEEDS_GATE, client, write_yaml

from kyvvu_core import (
    BehaviorTemplate,
    KyvvuBlockedError,
    KyvvuConfigError,
    TemplateError,
    load_template,
)


def template(match=None, **behavior):
    only = {"id": "only", "match": match or {}, "behavior": {"kind": "step.exec", **behavior}}
    return BehaviorTemplate({"name": "mine", "rules": [only]})


def test_placeholders_keep_their_type():
    properties = {
        "amount": "{{ kwargs.amount }}",
        "list": ["{{ kwargs.tags }}", "{{ kwargs.none | omit_empty }}", 1],
        "text": "{{ name }}:{{ kwargs.amount }}{{ kwargs.none }}",
        "zero": "{{ kwargs.zero | default('x') }}",
        "fallbacks": ['{{ kwargs.none | default("a|b") }}', "{{ kwargs.none | default(3) }}"],
        "parent": {"dropped": "{{ kwargs.empty | omit_empty }}"},
    }
    context = {"name": "pay", "kwargs": {"amount": 3, "tags": ("a",), "zero": 0, "empty": ""}}
    assert template(properties=properties).match(context)["properties"] == {
        "amount": 3,
        "list": [["a"], 1],
        "text": "pay:3",
        "zero": 0,
        "fallbacks": ["a|b", 3],
        "parent": {},
    }


@pytest.mark.parametrize(
    ("match", "matches"),
    [
        ({"name_pattern": "^REFUND_", "kind": "step.model"}, True),
        ({"name_pattern": "^order"}, False),
        ({"kwargs.n": 1, "kwargs.absent": None}, True),
        ({"kwargs.n": True}, False),
        ({"name": "Refund_order"}, False),
    ],
)
def test_every_entry_of_a_match_must_hold(match, matches):
    context = {"kind": "step.model", "name": "refund_order", "kwargs": {"n": 1}}
    assert (template(match).match(context) is not None) == matches


def test_a_template_extends_another_and_its_own_rules_come_first():
    shell = {
        "id": "shell",
        "match": {"name": "sh"},
        "behavior": {"kind": "step.exec", "properties": {"a": {"b": 1}}},
    }
    write_yaml("base.yaml", {"extends": "decorator", "rules": [shell]})
    kv = client(
        EXEC_NEEDS_GATE,
        template=load_template(write_yaml("top.yaml", {"extends": "base.yaml", "rules": []})),
    )
    with kv.task():
        kv.step("step.model", step_name="ask")(lambda model: None)("small")
        with pytest.raises(KyvvuBlockedError):
            kv.step("step.model", step_name="sh", properties={"a": {"c": 2}})(lambda: None)()
    assert kv.records[1]["properties"]["model"] == "small"
    assert kv.records[2]["properties"] == {"a": {"b": 1, "c": 2}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": None}, "missing required key 'kind'"),
        ({"kind": "step.tool"}, "invalid kind 'step.tool'"),
        ({"verb": "POST"}, "takes no verb"),
        ({"kind": "step.resource"}, "takes one of these verbs"),
        ({"propertes": {}}, "Did you mean 'properties'"),
        ({"step_name": "{{ name | upper }}"}, "unknown filter"),
        ({"step_name": "{{ name }"}, "not closed"),
        ({"properties": {"a": ["{{ kwarg.url }}"]}}, "Did you mean 'kwargs'"),
        ({"match": {"name_pattern": "("}}, "bad name_pattern"),
        ({"match": {"step_type": "step.exec"}}, "Did you mean 'kind'"),
        ({"match": {"verb": "post"}}, "Did you mean 'POST'"),
        ({"match": {"name": ["a", "b"]}}, "takes one value"),
    ],
)
def test_every_mistake_is_refused_at_load(arguments, message):
    with pytest.raises(TemplateError, match=r"(?s)mine.*rules\[0\] \(only\)") as refused:
        template(**arguments)
    assert message in str(refused.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: x", "missing required key 'rules'"),
        ("extend: crewai\nrules: []", "Did you mean 'extends'"),
        ("extends: crew-ai\nrules: []", "Did you mean 'crewai'"),
        ("extends: t.yaml\nrules: []", "extends this template"),
        (
            "rules:\n" + "- {id: a, match: {}, behavior: {kind: step.exec}}\n" * 2,
            "duplicate rule id. [t.yaml:3]",
        ),
    ],
)
def test_mistakes_in_a_file_name_it(text, message):
    with pytest.raises(ValueError, match=r"t\.yaml") as refused:
        load_template(write_yaml("t.yaml", text))
    assert message in str(refused.value)


def test_a_template_without_extends_knows_the_keys_of_installed_integrations():
    template(properties={"a": "{{ inputs.a }}", "b": "{{ tool_args.b }}", "c": "{{ mine }}"})
    with pytest.raises(TemplateError, match="Did you mean 'tool_args'"):
        template(properties={"a": "{{ tool_arg.url }}"})


def test_the_context_keys_that_a_template_declares_hold_for_those_that_extend_it():
    rule = {"id": 1, "match": {"tickets.id": 1}, "behavior": {"kind": "step.exec"}}
    write_yaml("base.yaml", {"context": ["ticket"], "rules": []})
    with pytest.raises(TemplateError, match="Did you mean 'ticket'"):
        BehaviorTemplate({"extends": "base.yaml", "rules": [rule]})


def test_an_integrations_template_loads_without_its_framework():
    program = """if True:
        import sys, kyvvu_core
        for name in ("crewai", "langchain", "openai", "pydantic_ai"):
            assert kyvvu_core.BehaviorTemplate({"extends": name, "rules": []}).rules
        assert not {"crewai", "langchain_core", "agents", "pydantic_ai"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_template_must_cover_the_boundaries():
    with pytest.raises(KyvvuConfigError, match="extends: decorator"):
        client(template=template())
