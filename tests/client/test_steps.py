"""A step's lifecycle, through the client."""

import asyncio
import functools
import inspect
import os
import pickle
import sys
import warnings
from dataclasses import dataclass

import pytest
from support import EXEC_NEEDS_GATE, client, deny_text, forbid, policy, rule

from kyvvu_core import (
    BehaviorTemplate,
    KyvvuBlockedError,
    KyvvuConfigError,
    KyvvuError,
    KyvvuValidationError,
    KyvvuWarning,
    TaskClosedError,
    TaskStateError,
)
from kyvvu_core.events.arguments import converted_arguments

PII_TAINT = policy(
    "tainted_path_block",
    "no mail after pii",
    taint_kind="step.resource",
    taint_property_filter={"data.classification": "pii"},
    target_kinds=["step.message"],
)
NO_END_WITHOUT_GATE = policy("step_requires_gate", target_kinds=["task.end", "task.error"])


def test_a_blocked_body_never_runs_and_a_gate_lets_it_through():
    kv, ran = client(EXEC_NEEDS_GATE), []
    run = kv.step("step.exec", step_name="run")(ran.append)
    with kv.task():
        with pytest.raises(KyvvuBlockedError) as block:
            run("first")
        kv.gate("review", decision="pass")
        run("second")
    assert ran == ["second"]
    assert str(block.value) == (
        "Step 'run' blocked (risk_score=1.00): exec needs a gate. It requires that a gate with "
        "decision 'pass' comes earlier in the task. An approval would clear it."
    )
    assert (block.value.result.recorded_seq, block.value.step_name) == (2, "run")
    assert [status for _, status in kv.records.outline()] == [
        None,
        "blocked",
        None,
        "success",
        None,
    ]


def test_a_block_names_the_step_that_caused_it_holds_no_value_and_pickles():
    kv = client(PII_TAINT, deny_text("input.text", "hunter2", name="no secrets"), EXEC_NEEDS_GATE)
    with kv.task(), pytest.raises(KyvvuBlockedError) as caught:
        kv.add_step(
            "step.resource", "crm", verb="GET", properties={"data": {"classification": "pii"}}
        )
        kv.add_step("step.model")
        kv.add_step("step.message", "mail", verb="POST", input={"text": "it is hunter2"})
    for block in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert str(block) == (
            "Step 'mail' blocked (risk_score=1.00): no mail after pii, because of step 2 'crm'. "
            "It requires that no step.resource with data.classification = 'pii' comes earlier. "
            "Also: no secrets. It forbids this step when input.text matches the pattern. "
            "An approval would not clear it."
        )
        assert [(each.name, each.violated) for each in block.result.policies] == [
            ("exec needs a gate", False),
            ("no mail after pii", True),
            ("no secrets", True),
        ]
        assert block.result.violated[0].caused_by == (2, "crm")


def test_async_functions_are_governed_and_a_cancelled_one_fails():
    kv, ran = client(EXEC_NEEDS_GATE), []

    @kv.step("step.exec")
    async def run(seconds):
        ran.append(seconds)
        await asyncio.sleep(seconds)

    async def agent(gated):
        with kv.task():
            await asyncio.sleep(0)
            kv.gate("review", decision="pass" if gated else "deny")
            await asyncio.wait_for(run(60), 0.01)

    async def main():
        return await asyncio.gather(agent(True), agent(False), return_exceptions=True)

    assert list(map(type, asyncio.run(main()))) == [asyncio.TimeoutError, KyvvuBlockedError]
    assert ran == [60]
    assert ("run", "failed") in kv.records.outline()
    assert kv.active_task_ids == []


def test_arguments_are_found_by_name_however_they_are_passed():
    kv = client(EXEC_NEEDS_GATE, log_payloads="full")

    @kv.step("step.unknown")
    def plain(a, b=2, *, c=3): ...

    @kv.step("step.unknown")
    def open_ended(a, /, *rest, **more): ...

    with kv.task():
        plain(1)
        plain(c=5, a=1)
        open_ended(1, 2, z=3)
        kv.step("step.unknown")(functools.partial(plain.__wrapped__, b=9))(1)
        for args, kwargs in [((), {}), ((1, 2, 3), {}), ((1,), {"a": 1}), ((), {"d": 1})]:
            with pytest.raises(TypeError):
                plain(*args, **kwargs)
    assert [record["input"] for record in kv.records[1:-1]] == [
        {"a": 1, "b": 2, "c": 3},
        {"a": 1, "b": 2, "c": 5},
        {"a": 1, "rest": [2], "more": {"z": 3}, "z": 3},
        {"a": 1, "b": 9, "c": 3},
    ]


def test_a_warning_runs_the_step_unless_warnings_are_errors():
    kv, ran = client({**EXEC_NEEDS_GATE, "severity": "high"}), []
    run = kv.step("step.exec", step_name="run")(ran.append)
    with kv.task():
        with pytest.warns(KyvvuWarning, match="Policy warning on 'run': risk_score=0.75") as seen:
            run(1)
        with warnings.catch_warnings(), pytest.raises(KyvvuWarning):
            warnings.simplefilter("error")
            run(2)
    assert ran == [1]
    assert seen[0].filename == __file__
    assert kv.records.outline()[1:3] == [("run", "success"), ("run", "failed")]


def test_mistakes_are_refused_when_decorating():
    kv = client()
    with pytest.raises(KyvvuValidationError, match="takes no verb"):
        kv.step("step.exec", "POST")
    with pytest.raises(KyvvuValidationError, match=r"properties\.when"):
        kv.step("step.exec", properties={"when": object()})
    with pytest.raises(KyvvuValidationError, match="takes no verb"):
        client(tools={"x": {"verb": "GET"}}).step("step.model", step_name="x")(lambda: None)
    with pytest.raises(TypeError, match="generator"):
        kv.step("step.exec")(lambda: (yield))


def test_add_step_checks_gates_and_ids():
    kv = client(EXEC_NEEDS_GATE)
    with kv.task():
        kv.add_step("step.gate", action_id="a1")
        assert kv.records[-1]["output"]["decision"] == "deny"
        with pytest.raises(ValueError, match="already used"):
            kv.add_step("step.model", action_id="a1")
        with pytest.raises(ValueError, match="gate decision"):
            kv.add_step("step.gate", output={"decision": "yes"})
        with pytest.raises(ValueError, match="gate kind"):
            kv.gate("review", decision="pass", kind="robot")


def test_steps_need_an_identity_and_an_open_task():
    with pytest.raises(KyvvuConfigError, match="no identity"):
        client(agent_id=None).start_task()
    kv = client(EXEC_NEEDS_GATE)
    kv.start_task("t1")
    with pytest.raises(TaskStateError, match="already open"):
        kv.start_task("t1")
    kv.idle_task()
    kv.end_task()
    with pytest.raises(KyvvuConfigError, match="No task"):
        kv.add_step("step.model")
    for again in (kv.start_task, kv.resume_task, kv.end_task):
        with pytest.raises(TaskClosedError):
            again("t1")


def test_a_blocked_start_is_on_record_and_opens_nothing():
    kv = client(forbid(rule("current_is", kind="task.start")))
    with pytest.raises(KyvvuBlockedError):
        kv.start_task()
    assert [record["kind"] for record in kv.records] == ["task.start", "task.error"]
    assert (kv.current_task_id, kv.active_task_ids) == (None, [])


def test_a_blocked_end_leaves_the_task_open_but_a_with_block_always_closes_it():
    kv = client(NO_END_WITHOUT_GATE)
    task_id = kv.start_task()
    with pytest.raises(KyvvuBlockedError), kv.task(nested="fresh"):
        pass
    with pytest.raises(ZeroDivisionError), kv.task(nested="fresh"):
        raise ZeroDivisionError
    with pytest.raises(KyvvuBlockedError):
        kv.end_task()
    assert kv.active_task_ids == [task_id] == [kv.current_task_id]
    kv.gate("review", decision="pass")
    kv.error_task(error=ValueError("no"))
    assert kv.records[-1]["properties"]["task"]["error_type"] == "ValueError"
    assert kv.active_task_ids == []


def test_a_step_still_running_when_its_task_ends_is_abandoned():
    kv = client(EXEC_NEEDS_GATE)
    kv.start_task()
    assert kv.step("step.model", step_name="slow")(lambda: kv.end_task() or 7)() == 7
    assert kv.records.outline()[1:] == [("slow", "abandoned"), ("task.end", None)]


def test_decorated_boundaries_open_and_close_the_task():
    kv, ran = client(NO_END_WITHOUT_GATE), []
    kv.step("task.start", step_name="begin")(lambda: kv.add_step("step.model"))()
    finish = kv.step("task.end", step_name="finish")(lambda: ran.append(kv.current_task_id))
    with pytest.raises(KyvvuBlockedError):
        finish()
    assert not ran
    kv.gate("review", decision="pass")
    finish()
    assert ran == [kv.records[0]["task_id"]]
    assert kv.active_task_ids == []


def test_tools_are_classified_in_one_place():
    mild = {"data": {"classification": "internal"}}
    tools = {
        "crm": {"verb": "GET", "properties": {"data": {"classification": "pii"}}},
        "sh": {"kind": "step.exec"},
    }
    kv = client(
        PII_TAINT,
        tools=tools,
        read_only_tools=["search", "both", "drop"],
        write_tools=["both"],
        log_payloads="full",
    )
    with kv.task():
        for name in ("crm", "sh", "search", "both", "other"):
            kv.step(step_name=name, properties=mild if name == "crm" else None)(
                lambda command: None
            )("ls")
        kv.step("step.resource", "DELETE", step_name="drop")(lambda: None)()
        with pytest.raises(KyvvuBlockedError, match="'crm'"):
            kv.add_step("step.message", verb="POST")
    assert [each.get("verb", each["kind"]) for each in kv.records[1:7]] == [
        "GET",
        "step.exec",
        "GET",
        "POST",
        "POST",
        "DELETE",
    ]
    assert kv.records[2]["properties"] == {"command": "ls"}


def test_a_link_out_of_the_project_root_is_followed(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "out").symlink_to(tmp_path / "home")
    kv = client(policy("path_within_root", field="input.path"), project_root="project")
    write = kv.step("step.resource", "POST", step_name="write")(lambda path: None)
    with kv.task():
        write("new/notes.md")
        for path in ("out/x", "out/../x", "../x", ["x", "out/x"]):
            with pytest.raises(KyvvuBlockedError):
                write(path)


def test_usage_known_only_afterwards_counts_from_the_next_step():
    kv = client(policy("usage_budget", kind="step.model", property_path="usage.tokens", budget=100))
    runner = kv.runner
    with kv.task(), pytest.raises(KyvvuBlockedError, match="because of step 3"):
        for _ in range(3):
            call = runner.turn().open().model("model", "")
            call.admit()
            call.complete(properties={"usage": {"tokens": 60}})
    assert kv.records[1]["properties"]["usage"] == {"tokens": 60}


def test_an_async_function_behind_a_plain_wrapper_completes_when_its_body_has_run():
    kv = client(EXEC_NEEDS_GATE)

    async def review(answer):
        return answer

    wrapped = kv.step("step.gate")(functools.wraps(review)(lambda answer: review(answer)))
    with kv.task():
        assert [asyncio.run(wrapped(answer)) for answer in (False, True)] == [False, True]
    assert [each["output"]["decision"] for each in kv.records[1:3]] == ["deny", "pass"]


def test_of_a_methods_object_only_the_plain_fields_are_seen():
    kv = client(EXEC_NEEDS_GATE, log_payloads="full")

    @dataclass
    class Payment:
        amount: int
        cache: range

        @kv.step("step.resource", "POST")
        def send(self, to): ...

    with kv.task():
        Payment(5, range(10**9)).send("acme")
    assert kv.records[1]["input"] == {"self": {"amount": 5}, "to": "acme"}


def test_policies_see_the_arguments_that_a_partial_holds():
    kv = client(deny_text("input.command", "rm -rf"))

    def run(command, folder, user="me"):
        return command, folder, user

    with kv.task():
        listing = kv.step("step.exec")(functools.partial(run, "ls", user="you"))
        assert listing("/srv") == ("ls", "/srv", "you")
        with pytest.raises(KyvvuBlockedError):
            kv.step("step.exec")(functools.partial(run, "rm -rf"))("/srv")


def test_a_partial_of_an_object_is_judged_and_awaited():
    kv = client(deny_text("input.command", "rm -rf"))

    class Shell:
        async def __call__(self, command):
            return command

    def run(command):
        return kv.step("step.exec", step_name="run")(functools.partial(Shell(), command))

    with kv.task():
        assert inspect.iscoroutinefunction(run("ls")) and asyncio.run(run("ls")()) == "ls"
        with pytest.raises(KyvvuBlockedError):
            asyncio.run(run("rm -rf")())


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
def test_placeholders_and_annotations_that_name_nothing():
    kv = client(deny_text("input.command", "rm -rf"), log_payloads="full")

    def run(command: Undefined, folder: os.Undefined, user: Undefined = "me") -> Undefined:  # noqa: F821
        return command, folder, user

    whole = kv.step("step.exec")(run)
    in_srv = kv.step("step.exec")(functools.partial(run, functools.Placeholder, "/srv"))
    with kv.task():
        assert whole("ls", "/srv") == in_srv("ls") == ("ls", "/srv", "me")
        with pytest.raises(KyvvuBlockedError):
            in_srv("rm -rf")
    assert kv.records[2]["input"] == {"command": "ls", "folder": "/srv", "user": "me"}
    assert converted_arguments({"command": "ls"}, run) == {"command": "ls", "user": "me"}


def test_a_classification_that_no_policy_could_read_is_refused():
    flat = {"data.classification": "pii"}
    entry = {"id": "a", "match": {}, "behavior": {"kind": "step.exec", "properties": flat}}
    for declare in (
        lambda: client(tools={"read": {"properties": flat}}),
        lambda: client().step(properties=flat),
        lambda: BehaviorTemplate({"rules": [entry]}),
    ):
        with pytest.raises(KyvvuError, match=r"Write \{'data': \{'classification': "):
            declare()


def test_a_keyword_that_only_some_calls_have_still_reaches_the_template():
    kv = client(
        policy("domain_allowlist", target_kinds=["step.resource"], allowed_domains=["a.test"])
    )
    fetch = kv.step("step.resource", "GET", step_name="fetch")(lambda **options: "ran")
    with kv.task():
        with pytest.raises(KyvvuBlockedError):
            fetch(page=1)
        assert fetch(url="https://a.test/") == "ran"
        with pytest.raises(KyvvuBlockedError):
            fetch(page=1)
