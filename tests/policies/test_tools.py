"""A manifest's `tools`."""

import pytest
from support import client, kyvvu, write_yaml

from kyvvu_core import KyvvuBlockedError, KyvvuConfigError, PolicyLoadError
from kyvvu_core.policies import source
from kyvvu_core.policies.manifest import load_manifests, policies_digest

NO_EXEC = {"name": "no exec", "kind": "step.exec"}


def manifest(tools, *policies, file="m.yaml"):
    return write_yaml(file, {"name": file, "tools": tools, "policies": list(policies)})


def recorded(kv, name):
    with kv.task():
        kv.step(step_name=name)(lambda: None)()
    return kv.records[-2]


def test_it_classifies_any_spelling_and_the_clients_tools_win():
    file = manifest({"get_order": {"verb": "GET", "properties": {"a": 1, "b": 1}}})
    assert recorded(client(policy_file=file), "getOrder")["verb"] == "GET"
    own = {"get_order": {"verb": "DELETE", "properties": {"b": 2}}}
    step = recorded(client(policy_file=file, tools=own), "get_order")
    assert (step["verb"], step["properties"]["a"], step["properties"]["b"]) == ("DELETE", 1, 2)


def test_the_first_step_after_a_reload_has_the_new_tools(monkeypatch):
    monkeypatch.setattr(source, "SETTLE_SECONDS", 0)
    kv = client(policy_file=manifest({}, NO_EXEC), policy_ttl_seconds=0)
    shell, before = kv.step(step_name="shell")(lambda: None), kv.agent.program.digest
    with kv.task():
        shell()
        file = manifest({"shell": {"kind": "step.exec"}}, NO_EXEC)
        with pytest.raises(KyvvuBlockedError):
            shell()
    assert before != kv.agent.program.digest == policies_digest(load_manifests([file]))


@pytest.mark.parametrize(
    ("tools", "error"),
    [
        ({"a": {"verb": "FETCH"}}, r"FETCH.*m.yaml:4"),
        ({"a": {"verbs": "GET"}}, r"Did you mean 'verb'.*m.yaml:4"),
        ({"a": {"kind": "task.end"}}, r"is a boundary.*m.yaml:3"),
        (["a"], r"tools must be a mapping.*m.yaml:2"),
        ({"a-b": {}, "A_b": {}}, r"'a-b' and 'A_b' are one name.*m.yaml:4"),
    ],
)
def test_a_mistake_is_refused_with_its_place(tools, error):
    with pytest.raises(PolicyLoadError, match=error):
        load_manifests([manifest(tools)])


def test_two_manifests_must_agree():
    one = manifest({"get_order": {"verb": "GET"}}, file="one.yaml")
    load_manifests([one, manifest({"getOrder": {"verb": "GET"}})])
    with pytest.raises(PolicyLoadError, match=r"one.yaml classifies the tool 'getOrder' diff"):
        load_manifests([one, manifest({"getOrder": {"verb": "POST"}})])


@pytest.mark.parametrize(
    ("tools", "selector"), [({"send_mail": {}}, "other"), ({}, "Send Mail"), ({}, "send*")]
)
def test_two_tools_that_fold_alike_are_refused_if_a_manifest_names_them(tools, selector):
    alike = ["send_mail", "sendMail"]
    client({"name": "p", "tool": "other"}, declared_tools=alike)
    file = manifest(tools, {"name": "p", "tool": selector})
    for declare in (
        lambda: client(policy_file=file, declared_tools=alike),
        lambda: client(policy_file=file, tools={alike[0]: {}}).set_declared_tools(alike[1:]),
        lambda: client(policy_file=file).register_agent("a", declared_tools=alike),
    ):
        with pytest.raises(KyvvuConfigError, match="'send_mail' and 'sendMail' are one name"):
            declare()


def test_a_test_file_takes_kinds_from_it_and_a_diff_does_not_overlook_it():
    file = manifest({"shell": {"kind": "step.exec"}}, NO_EXEC)
    steps = [
        {"step_name": "other", "kind": "step.self", "verb": "GET", "expect": "allow"},
        {"step_name": "shell", "expect": "block"},
        {"step_name": "shell", "kind": "step.resource", "verb": "GET", "expect": "block"},
        {"step_name": "shell", "kind": "step.model", "expect": "allow"},
    ]
    result = kyvvu("test", write_yaml("t.yaml", {"steps": steps}), "-m", file)
    assert result.exit_code == 0, result.output
    assert kyvvu("diff", file, manifest({}, NO_EXEC, file="new.yaml")).exit_code == 3
