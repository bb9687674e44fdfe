"""The pages, in a real browser."""

import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from browser_support import look, sign_in
from journal_support import change, database
from playwright.sync_api import expect
from server_support import eventually, serving
from support import EXEC_NEEDS_GATE, client, policy, write_manifest

from kyvvu_core import KyvvuBlockedError
from kyvvu_core.journal import Locations
from kyvvu_core.journal.reading import JournalReader, TaskFilter
from kyvvu_core.server.tables import open_database
from kyvvu_core.server.tally import Tally

MARKUP = '"><img src=x onerror=alert(1)>{{7*7}}'


def test_agents_text_stays_text_on_every_page(page, sqlite_server, name):
    bot = sqlite_server.caller(name)
    record = {"name": MARKUP, "purpose": MARKUP}
    bot.call("/register_agent", {"agent_data": record, "context": bot.context})
    arguments = {"to": f"{MARKUP}\u202egro.live", MARKUP: "W" * 400}
    step = bot.step(bot.start("t"), "step.message", "send_email", verb="POST", input=arguments)
    bot.run({**step, "step_name": MARKUP, "properties": {MARKUP: MARKUP}})
    bot.evaluate(step, ask=True)
    sign_in(page, sqlite_server)
    for path in ("/agents", f"/task?agent={name}&id=t", f"/?agent={MARKUP}", "/inbox"):
        page.goto(sqlite_server.url + path)
        assert MARKUP in page.inner_text("main")
        assert page.locator("img").count() == 0
        look(page, "markup")
    finding = page.inner_text(f".request:has(b:text-is('{name}')) .why li")
    assert "U+202Egro.live" in finding
    assert "input.to (email) has no origin" in finding
    page.goto(f"{sqlite_server.url}/tasks?id={MARKUP}")
    assert page.input_value("[name=id]") == MARKUP


def test_from_the_overview_to_the_step_that_caused_a_block(page, server, bot):
    bot.start("quiet")
    bot.start("long")
    read = bot.step("long", "step.resource", "read", verb="GET")
    for number in range(2, 190):
        secret = bot.step("long", "step.credential", "get_token", verb="GET")
        bot.record(secret if number == 70 else read, output={"status": "success"})
    bot.run(bot.step("long", "step.self", verb="GET"))
    bot.run({**read, "verb": "DELETE"})
    sign_in(page, server, f"/?agent={bot.name}")
    eventually(lambda: page.reload() and "still being counted" not in page.inner_text("main"))
    assert [page.inner_text(f"#{each}") for each in ("allow", "warn", "block")] == ["190", "1", "1"]
    assert page.inner_text("tr:has-text('no deleting')").split()[-2:] == ["0", "1"]
    page.click("text=Tasks with a block")
    assert page.locator("a.task").all_inner_texts() == ["long"]
    page.select_option("[name=verdict]", "allow")
    page.click("text=Filter")
    page.wait_for_url("**verdict=allow**")
    assert page.locator("a.task").all_inner_texts() == ["quiet"]
    page.go_back()
    page.click("a.task")
    page.click("text=Later steps")
    page.wait_for_selector("#step-101")
    assert page.locator(".steps > li").count() == 91
    page.click("#step-191 >> text=step 70, get_token")
    assert "get_token" in page.inner_text("li:target")
    page.click("nav >> text=Policies")
    page.wait_for_url("**/in-force")
    assert "no deleting after a secret" in page.inner_text("main")
    for path in ("/in-force", "/", "/tasks", "/absent"):
        page.goto(server.url + path)
        look(page, path[1:] or "overview")


def test_a_damaged_task_says_so(manifest, tmp_path):
    with serving(tmp_path / "server.db", "-m", manifest) as server:
        bot, viewer = server.caller("bot"), server.caller("v", "viewer")
        bot.run(bot.step(bot.start("t"), "step.exec"))
        change(server.store, "UPDATE kyvvu_records SET body = ? WHERE position = 2", b"[]")
        assert re.search("record 2 .* match its hash", viewer.get("/task?agent=bot&id=t").text)
        assert viewer.get("/").status_code == 200


def test_the_agents_page_judges_by_the_policies_of_now(tmp_path):
    manifest = tmp_path / write_manifest(EXEC_NEEDS_GATE)
    with serving(tmp_path / "server.db", "-m", manifest) as server:
        bot, viewer = server.caller("bot"), server.caller("v", "viewer")
        bot.call("/register_agent", {"agent_data": {}, "context": bot.context})
        assert ">passed<" in viewer.get("/agents").text
        write_manifest(policy("field_not_empty", point="agent_registration", field="name"))
        eventually(lambda: bot.get("/health").json()["registration_blocked"])
        assert ">blocked<" in viewer.get("/agents").text


def test_a_task_whose_commit_comes_very_late_is_counted(store):
    database, kv = open_database(Locations.read([store])), client(log_location=store)
    numbered = "OVERRIDING SYSTEM VALUE" if "://" in store else ""
    with kv.task():
        pass
    [late] = database.rows("SELECT * FROM kyvvu_tasks")
    change(store, "DELETE FROM kyvvu_tasks")
    adding = f"INSERT INTO kyvvu_tasks {numbered} VALUES ({', '.join('?' * len(late))})"
    change(store, adding, 5000, "other", *late[2:])
    tally = Tally(database)
    assert tally.catch_up(60)
    change(store, adding, *late)
    assert all(tally.catch_up(60) for _ in range(100))
    assert database.rows("SELECT sum(count) FROM kyvvu_tally") == [(2,)]


def test_a_page_does_not_wait_to_count_in_a_locked_journal():
    tally = Tally(open_database(Locations.read(["j.db"])))
    with client(log_location="j.db").task():
        pass
    with closing(sqlite3.connect("j.db", isolation_level=None)) as lock:
        lock.execute("BEGIN IMMEDIATE")
        assert not tally.refresh()
    eventually(tally.refresh)
    assert database("j.db").rows("SELECT sum(count) FROM kyvvu_tally") == [(2,)]


def test_each_decision_is_counted_once_by_any_number_of_servers(store, monkeypatch):
    monkeypatch.setattr("kyvvu_core.server.tally._RECORDS_A_ROUND", 7)
    databases = [open_database(Locations.read([store])) for _ in range(3)]
    tallies, kv = list(map(Tally, databases)), client(log_location=store, policy_file=None)
    with ThreadPoolExecutor() as pool:
        for _ in range(5):
            with kv.task():
                for _ in range(6):
                    with pytest.raises(KyvvuBlockedError):
                        kv.add_step("step.exec")
                    list(pool.map(Tally.catch_up, tallies, [0.001] * 3))
    assert tallies[0].catch_up(60)
    counted = "SELECT action, sum(count) FROM kyvvu_tally WHERE policy = '' GROUP BY 1 ORDER BY 1"
    assert databases[0].rows(counted) == [("allow", 10), ("block", 30)]


def test_an_approver_stops_and_resumes_a_task_and_an_agent(page, sqlite_server, name):
    server, bot = sqlite_server, sqlite_server.caller(name)
    steps = [bot.step(bot.start(task), "step.message", verb="GET") for task in ("one", "two")]

    def blocked():
        return [bot.run(step)["blocked"] for step in steps]

    sign_in(page, server, f"/task?agent={name}&id=one")
    page.fill("[name=reason]", MARKUP)
    page.click("text=Stop task")
    expect(page.locator(".stops")).to_contain_text(f"by on-call: {MARKUP}")
    look(page, "stopped-task")
    assert blocked() == [True, False]
    page.click("text=Resume task")
    expect(page.locator(".stops")).to_have_count(0)
    assert blocked() == [False, False]

    page.goto(f"{server.url}/agents")
    page.select_option("select[name=agent]", name)
    page.click("button:text-is('Stop')")
    row = page.locator(".stops li", has=page.locator(f"b:text-is('{name}')"))
    expect(row).to_contain_text("by on-call")
    look(page, "stopped-agent")
    seen_by_viewer = server.caller("v", "viewer").get("/agents").text
    assert "by on-call" in seen_by_viewer and "/switch/" not in seen_by_viewer
    forged = page.request.post(f"{server.url}/switch/resume", form={"agent": name})
    assert (forged.status, blocked()) == (403, [True, True])
    row.locator("text=Resume agent").click()
    expect(row).to_have_count(0)
    assert blocked() == [False, False]
    [act, *_] = JournalReader(database(server.store)).tasks(TaskFilter(name), newest_first=True)
    page.goto(f"{server.url}/task?agent={name}&id={act.task_id}")
    expect(page.locator(".acts li")).to_contain_text("by on-call")
