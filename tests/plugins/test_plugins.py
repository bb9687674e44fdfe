import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import EXEC_NEEDS_GATE, client, forbid, policy, rule, try_json, write_manifest

from kyvvu_core import KyvvuBlockedError, KyvvuConfigError, KyvvuRunner, hookimpl
from kyvvu_core.plugins import manager as plugins
from kyvvu_core.rules.base import Rule
from kyvvu_core.rules.conditions import Machine, ValueTest


def plugin(**methods):
    return type("Plugin", (), methods)()


def broken(self):
    raise RuntimeError("plugin fault")


def test_properties_from_every_plugin_are_judged():
    tenant = plugin(build_properties=lambda self, context: {"user": {"name": context["name"]}})
    role = plugin(
        add=hookimpl(specname="build_properties")(lambda self: {"user": {"role": "guest"}})
    )
    guest_runs = {"user.name": "run", "user.role": "guest"}
    kv = client(
        forbid(rule("current_is", kind="step.exec", property_filter=guest_runs)),
        plugins=[tenant, role],
    )
    with kv.task():
        kv.add_step("step.exec", "other")
        with pytest.raises(KyvvuBlockedError):
            kv.step("step.exec", step_name="run")(lambda: None)()


def test_if_properties_cannot_be_built_the_step_does_not_run():
    def build_properties(self, matched):
        return broken(self) if matched["kind"] == "step.exec" else None

    kv, ran = client(EXEC_NEEDS_GATE, plugins=[plugin(build_properties=build_properties)]), []
    with kv.task(), pytest.raises(RuntimeError):
        kv.gate("review", decision="pass")
        kv.step("step.exec")(ran.append)(1)
    assert not ran


def test_a_listener_that_fails_changes_nothing_and_silences_no_other(caplog):
    blocks = []
    listeners = [
        plugin(on_block=lambda self, exc: blocks.append(exc)),
        plugin(on_block=broken, on_record=broken),
    ]
    kv = client(EXEC_NEEDS_GATE, plugins=listeners)
    with kv.task(), pytest.raises(KyvvuBlockedError) as caught:
        kv.add_step("step.exec")
    assert blocks == [caught.value]
    assert len(kv.records) == 3
    assert "plugin fault" in caplog.text


def test_a_gate_whose_hook_fails_gives_no_permission():
    kv = client(EXEC_NEEDS_GATE, plugins=[plugin(gate=broken)])
    with kv.task():
        for gate in (
            lambda: kv.gate("review", decision="pass"),
            kv.step("step.gate")(lambda: True),
        ):
            with pytest.raises(RuntimeError):
                gate()
        with pytest.raises(KyvvuBlockedError):
            kv.add_step("step.exec")


def test_a_runner_is_itself_a_plugin():
    class Mine(KyvvuRunner):
        def on_gate(self, task_id, name, decision, kind, properties):
            return {"by": f"{kind} said {decision}"}

    kv = client(EXEC_NEEDS_GATE)
    with kv.task():
        Mine(kv).gate("review", decision="pass", ticket=7)
        kv.add_step("step.exec")
    assert kv.records[1]["properties"] == {"kind": "human", "ticket": 7, "by": "human said pass"}


async def never_awaited(self): ...


@pytest.mark.parametrize(
    "bad",
    [
        plugin(on_block=lambda self, wrong_name: None),
        plugin(on_blok=hookimpl(lambda self: None)),
        plugin(build_properties=never_awaited),
        type("NotAnInstance", (), {}),
    ],
)
def test_a_bad_plugin_is_refused_when_it_registers(bad):
    with pytest.raises(KyvvuConfigError):
        client(plugins=[bad])


@dataclass(frozen=True)
class Inverse(ValueTest):
    def holds(self, value):
        return value is not None and 1 / value > 0


@dataclass(frozen=True)
class Jams(Machine):
    def holds(self, state):
        return False

    def on_complete(self, step):
        return lambda state, overlap: 1 / state


class Faulty(Rule):
    rule_type = "faulty"
    in_machine: bool

    def passes(self):
        return Jams() if self.in_machine else Inverse(("input", "n"))

    def explain(self):
        return "nothing goes wrong"


@pytest.mark.parametrize("in_machine", [False, True])
def test_no_compound_turns_a_rule_that_raises_into_a_pass(in_machine):
    either = [
        rule("not", condition=rule("faulty", in_machine=in_machine)),
        rule("field_not_empty", field="step_name"),
    ]
    kv = client(
        policy("any_of", conditions=either), plugins=[plugin(rule_types=lambda self: [Faulty])]
    )
    kv.start_task()
    with pytest.raises(KyvvuBlockedError) as caught:
        kv.add_step("step.exec", input={"n": 0})
    assert "raised an error" in caught.value.result.violated[0].violation_details


INSTALLED = """
from kyvvu_core.rules.fields import FieldNotEmpty

class Filled(FieldNotEmpty):
    rule_type = "filled"

def rule_types():
    return [Filled]

def build_properties():
    return {"installed": True}
"""


def test_installed_plugins_load_but_try_takes_only_a_rule_that_it_needs(monkeypatch, request):
    Path("acme-1.dist-info").mkdir()
    Path("acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    Path("acme-1.dist-info/entry_points.txt").write_text("[kyvvu]\nacme = acme_plugin\n")
    Path("acme_plugin.py").write_text(INSTALLED)
    monkeypatch.syspath_prepend(Path.cwd())
    plugins.installed_plugins.cache_clear()
    request.addfinalizer(plugins.installed_plugins.cache_clear)

    try_json()
    assert "acme_plugin" not in sys.modules
    manifest = write_manifest(policy("filled", field="properties.installed"))
    assert try_json("-m", manifest)["counts"]["block"] == 4
    kv = client(policy_file=manifest)
    with kv.task():
        kv.add_step("step.exec")


@dataclass(frozen=True)
class Present(ValueTest):
    def holds(self, value):
        return value is not None


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (lambda a, b: a and b, "Join conditions with &"),
        (lambda a, b: a or b, "Join conditions with &"),
        (lambda a, b: not a, "Join conditions with &"),
        (lambda a, b: True, "must give a condition"),
    ],
)
def test_a_rule_that_would_lose_part_of_its_condition_is_refused(condition, message):
    class Both(Rule):
        rule_type = "both"

        def passes(self):
            return condition(Present(("input", "a")), Present(("input", "b")))

        def explain(self):
            return "both are there"

    with pytest.raises(TypeError, match=message):
        client(policy("both"), plugins=[plugin(rule_types=lambda self: [Both])])


def test_an_atom_whose_settings_would_not_tell_it_from_another_is_refused():
    with pytest.raises(TypeError, match="dataclass"):

        class Shorter(Present):
            def __init__(self, path, limit):
                super().__init__(path)
                self.limit = limit
