"""`kyvvu report`, and finding its tasks with `kyvvu log`."""

import gzip
import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

import pytest
from journal_support import change, log
from playwright.sync_api import sync_playwright
from server_support import eventually
from support import ROOT, client, kyvvu, policy, write_yaml

from kyvvu_core import Decision, KyvvuBlockedError, Suspended

pytestmark = pytest.mark.filterwarnings("ignore::kyvvu_core.KyvvuWarning")
HOSTILE = '<img src=x onerror="document.title=1"></td>\x1b[2J'
POLICIES = [
    {"name": "large", "tool": "refund", "when": "input.amount > 200", "then": "ask"},
    {"name": "huge", "tool": "refund", "when": "input.amount > 900"},
    {"name": "round", "tool": "refund", "when": "input.amount == 100", "then": "warn"},
    {"name": HOSTILE, "tool": "refund", "when": "input.amount < 50", "mode": "shadow"},
    {"name": "idle", "tool": "delete"},
]


def shop(store, *policies, **settings):
    manifest = write_yaml("m.yaml", {"name": "shop", "policies": [*POLICIES, *policies]})
    return client(policy_file=manifest, log_location=store, **settings)


def refund(kv, *amounts):
    for amount in amounts:
        with suppress(KyvvuBlockedError):
            kv.step(step_name="refund")(lambda amount: "paid")(amount)


def busy_day(store):
    def dana(request):
        return Decision(request.arguments["amount"] < 500, "dana")

    kv = shop(store, approver=dana)
    for task, amounts in {"a": [10, 20, 100], "b": [300], "c": [600, 1000], "d": [70]}.items():
        with kv.task(task):
            refund(kv, *amounts)
    return kv


def report(store, *options, code=0):
    result = kyvvu("report", "--log-location", store, *options)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in options else result.stdout


def effects(found):
    return {
        each["name"]: {key: n for key, n in each.items() if type(n) is int and n}
        for each in found["policies"]
    }


def listed(store, *options):
    return [each["task_id"] for each in json.loads(log(store, "list", "--json", *options).stdout)]


def test_what_each_policy_did(store):
    busy_day(store)
    found = report(store, "--json")
    assert effects(found) == {
        "large": {"asked": 2, "blocked": 2, "tasks": 2},
        "huge": {"blocked": 1, "tasks": 1},
        "round": {"warned": 1, "tasks": 1},
        HOSTILE: {"would_block": 2, "tasks": 1},
    }
    assert [each["task_id"] for each in found["policies"][0]["examples"]] == ["b", "c"]
    assert [each["name"] for each in found["never_fired"]] == ["idle"]
    assert (found["tasks"], found["steps"], found["counts"]["blocked"]) == (4, 15, 2)
    [dana] = found["approvals"]["by"]
    assert (dana["by"], dana["approved"], dana["denied"]) == ("dana", 1, 1)
    [manifest] = found["manifests"]
    assert (manifest["name"], manifest["policies"], manifest["in_shadow"]) == ("shop", 5, 1)
    assert found["chain"]["ok"]
    text = report(store)
    assert "The chain verifies" in text
    assert "Nobody is asked about a call that another policy blocks" in text
    assert "\x1b" not in text

    assert listed(store, "--policy", "large") == ["c", "b"]
    assert listed(store, "--policy", HOSTILE) == ["a"]
    assert listed(store, "--policy", "refund") == listed(store, "--policy", "idle") == []


def test_only_the_agent_and_the_steps_that_are_asked_for(monkeypatch):
    kv, real = shop("j.db"), time.time
    with kv.task():
        monkeypatch.setattr(time, "time", lambda: real() - 7200)
        refund(kv, 100)
        monkeypatch.setattr(time, "time", real)
        refund(kv, 10)
    with (other := shop("j.db", agent_id="other")).task():
        refund(other, 1000)
    assert set(effects(report("j.db", "--json", "--agent", "tester", "--since", "1h"))) == {HOSTILE}
    assert "No policy was violated" in report("j.db", "--agent", "nobody")
    assert "<svg" not in report("j.db", "--agent", "nobody", "--html")


def test_a_question_that_paused_its_run_is_one_and_waits_from_the_first_time(monkeypatch):
    answers = [Suspended(InterruptedError()), Decision(True, "dana"), Suspended(InterruptedError())]

    def approver(request):
        if isinstance(answer := answers.pop(0), Suspended):
            raise answer
        return answer

    kv, real = shop("j.db", approver=approver), time.time
    with kv.task():
        for late in (0, 600, 600):
            monkeypatch.setattr(time, "time", lambda late=late: real() + late)
            with suppress(InterruptedError):
                refund(kv, 300)
    approvals = report("j.db", "--json")["approvals"]
    assert (approvals["asked"], approvals["approved"], approvals["unanswered"]) == (2, 1, 1)
    assert 600 <= approvals["median_seconds"] < 660


def test_a_registration_policy_fires_in_each_task():
    owned = policy("field_not_empty", "owned", point="agent_registration", field="owner_id")
    kv = shop("j.db", owned, mode="shadow")
    kv.register_agent()
    with kv.task("t"):
        pass
    assert effects(report("j.db", "--json")) == {"owned": {"would_block": 1, "tasks": 1}}
    assert listed("j.db", "--policy", "owned") == ["t"]


def test_a_registration_with_no_task_is_not_passed_over_in_silence():
    owned = policy("field_not_empty", "owned", point="agent_registration", field="owner_id")
    busy_day("j.db")
    assert "A registration is counted only" not in report("j.db")
    with shop("j.db", owned).task():
        pass
    assert "A registration is counted only" in report("j.db")


@pytest.mark.parametrize("command", ["report", "replay -m m.yaml", "log list", "log verify"])
def test_a_command_that_does_not_ask_the_server_says_so(command):
    busy_day("j.db")
    local = {"KV_LOG_LOCATION": "j.db"}
    remote = {**local, "KV_API_URL": "never-called"}
    plain, warned = (kyvvu(*command.split(), "--json", env=env) for env in (local, remote))
    assert "not the server" in warned.stderr and "not the server" not in plain.stderr
    assert json.loads(warned.stdout) == json.loads(plain.stdout)
    named = kyvvu(*command.split(), "--log-location", "j.db", env=remote)
    assert "not the server" not in named.stderr


def test_a_stop_by_a_person_holds_in_shadow_mode_and_is_no_task():
    kv = shop("j.db", mode="shadow")
    with kv.task():
        assert kyvvu("stop", "--agent", "tester", "--log-location", "j.db").exit_code == 0
        with pytest.raises(KyvvuBlockedError):
            eventually(lambda: kv.add_step("step.exec"), 10)
    found = report("j.db", "--json")
    assert (found["tasks"], [each["times"] for each in found["operators"]]) == (1, [1])
    assert effects(found) == {"stopped": {"blocked": 1, "tasks": 1}}


def test_damage_is_reported_and_the_other_tasks_still_count():
    busy_day("j.db")
    change("j.db", "DELETE FROM kyvvu_records WHERE task = 1 AND position = 2")
    found = report("j.db", "--json", code=1)
    assert (found["chain"]["ok"], found["chain"]["damaged"]) == (False, 1)
    assert set(effects(found)) == {"large", "huge"}
    assert "does NOT verify" in report("j.db", "--html", code=1)


def test_a_journal_that_does_not_describe_its_policies_says_so():
    busy_day("j.db")
    change("j.db", "DROP TABLE kyvvu_policy_sets")
    assert "policies that are not known" in report("j.db")
    assert report("j.db", "--json", "-m", "m.yaml")["never_fired"][0]["name"] == "idle"


def test_a_released_journal_has_each_approval_once():
    stored = ROOT / "tests" / "journal" / "version-1.db.gz"
    Path("j.db").write_bytes(gzip.decompress(stored.read_bytes()))
    found = report("j.db", "--json")
    assert [(each["by"], each["approved"]) for each in found["approvals"]["by"]] == [("ops", 1)]
    assert (found["chain"]["ok"], found["chain"]["pruned"]) == (True, 1)


def test_what_cannot_run_exits_with_2():
    report("missing.db", code=2)
    busy_day("j.db")
    report("j.db", "--html", "j.db", code=2)
    report("j.db", "--json")


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_is_one_file_with_a_chart_in_which_text_stays_text():
    busy_day("j.db")
    report("j.db", "--html", "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(address := Path("report.html").absolute().as_uri())
        assert requested == [address]
        assert page.locator("svg rect:visible").count() >= 3
        assert page.locator("img, script").count() == 0
        assert HOSTILE[:-4] in page.inner_text("table")
        page.set_viewport_size({"width": 360, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("td").first.bounding_box()["width"] > 120


def test_a_conversation_is_known_by_its_own_id(store):
    kv = shop(store)
    for amount in (10, 1000):
        with kv.runner.turn("chat:order-7", properties={"chat": {"id": "order-7"}}):
            refund(kv, amount)
        kv.runner.end_conversation("chat:order-7")
    with kv.runner.turn("chat:private@example.test"):
        pass
    private, second, first = listed(store)
    assert listed(store, "--conversation", "order-7") == [second, first]
    assert listed(store, "--conversation", "order-7", "--verdict", "block") == [second]
    assert listed(store, "--conversation", "private@example.test") == [private]
    assert log(store, "list").stdout.count("(conversation") == 2
    shown = log(store, "show", "order-7").stdout
    assert shown.index(first) < shown.index(second)
    assert "no task 'order-8'" in log(store, "show", "order-8", code=1).stderr


def test_policies_of_one_name_are_told_apart_by_their_manifests():
    def manifest(name, above, **more):
        cap = {"name": "cap", "tool": "refund", "when": f"input.amount > {above}", **more}
        return write_yaml(f"{name}.yaml", {"name": name, "policies": [cap]})

    files = [
        manifest("a", 100),
        manifest("b", 10),
        manifest("c", 999),
        manifest("d", 1, mode="shadow"),
    ]
    kv = client(policy_file=files, log_location="j.db")
    with kv.task():
        refund(kv, 5, 50, 500)
    found = report("j.db", "--json")
    counts = {
        each["manifest"]: (each["blocked"], each["would_block"]) for each in found["policies"]
    }
    assert counts == {"a": (1, 0), "b": (2, 0), "d": (0, 3)}
    assert [each["manifest"] for each in found["never_fired"]] == ["c"]
    assert "cap (b)" in report("j.db")


def test_a_limit_that_could_not_be_judged_has_blocked_and_not_stopped():
    cap = {"name": "cap", "tool": "refund", "limit": {"max": 9, "sum": "input.amount"}}
    kv = client(cap | {"then": "stop"}, log_location="j.db")
    with kv.task():
        refund(kv, -1, 10)
    assert effects(report("j.db", "--json"))["cap"] == {"blocked": 1, "stopped": 1, "tasks": 1}
