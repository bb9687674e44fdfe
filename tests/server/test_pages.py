"""The pages, in a real browser. With KYVVU_SCREENSHOTS set to a folder, each is saved there."""

import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from journal_support import change
from playwright.sync_api import expect, sync_playwright
from server_support import eventually, serving
from support import EXEC_NEEDS_GATE, client, policy, write_manifest

from kyvvu_core import Kyvvu, KyvvuBlockedError
from kyvvu_core.journal import Locations
from kyvvu_core.server.tables import open_database
from kyvvu_core.server.tally import Tally

MARKUP = '"><img src=x onerror=alert(1)>{{7*7}}'
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_QUIET)


@pytest.fixture
def page(browser):
    """It fails its test if anything is refused by the page's own policy, or fetched elsewhere."""
    with browser.new_context(viewport={"width": 1160, "height": 640}) as context:
        page, faults = context.new_page(), []
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
        yield page
    assert faults == []


def sign_in(page, server, path="/", name="on-call"):
    page.goto(server.url + path)
    look(page, "signin")
    page.fill("[name=key]", server.key(name, "approver"))
    page.click("text=Sign in >> nth=-1")
    page.wait_for_selector("header nav")


def look(page, name):
    """Nothing runs off the side, on a desktop or a phone."""
    for width in (360, 1160):
        page.set_viewport_size({"width": width, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("KYVVU_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)


def test_a_crew_waits_on_each_payment_until_a_person_answers(page, manifest, tmp_path):
    from crew_support import Model, Tools, call, crew

    from kyvvu_crewai import KyvvuCrewAIListener

    with serving(tmp_path / "server.db", "-m", manifest) as server, ThreadPoolExecutor() as pool:
        kv = Kyvvu(
            server.url, server.key("bot"), "bot", approver="inbox", approval_timeout_seconds=60
        )
        kv.register_agent(name="Accounts")
        tools = Tools()
        paying = crew(Model(call("pay", amount=120), call("pay", amount=120), "Done."), tools)
        listener = KyvvuCrewAIListener(kv, extract_tools=True, crew=paying)
        sign_in(page, server, "/inbox")
        running = pool.submit(listener.kickoff, paying)

        page.wait_for_selector(".request")
        assert "bot wants to run pay" in page.inner_text(".request")
        assert page.inner_text(".arguments").split() == ["amount", "120", "to", "acme"]
        page.fill("[name=reason]", "Invoice 7")
        page.press("[name=reason]", "Enter")
        assert (tools.paid, len(server.caller("v", "viewer").pending())) == ([], 1)
        page.click("text=Approve once")
        eventually(lambda: tools.paid)

        page.wait_for_selector("body:has(.request):has(.pill.approved)")
        assert "by on-call: Invoice 7" in page.inner_text("main")
        assert tools.paid == [120]
        page.click("button:has-text('Deny')")
        with pytest.raises(KyvvuBlockedError):
            running.result()
        assert tools.paid == [120]
        page.wait_for_selector(".pill.denied")
        assert "120" not in page.inner_text("main")
        assert kv.flush()
        page.click("text=bot · pay >> nth=0")
        assert "approved by on-call" in page.inner_text(".steps")
        look(page, "crew")


class Till:
    """An agent whose payments wait in an otherwise empty inbox."""

    def __init__(self, server, name):
        self.server, self.bot = server, server.caller(name)
        self.colleague = server.caller("bob", "approver")
        for request in self.colleague.pending():
            self.colleague.answer(request["id"], False)
        self.pay = self.bot.step(self.bot.start("t"), "step.resource", "pay", verb="POST")
        self.ids = []

    def ask(self, count=1, **options):
        for _ in range(count):
            call = {**self.pay, "input": {"amount": 100 + len(self.ids)}}
            self.ids.append(self.bot.evaluate(call, ask=True, **options)["approval_id"])

    def states(self):
        return [self.colleague.get(f"/approvals/{id}").json()["state"] for id in self.ids]


@pytest.fixture
def till(sqlite_server, name):
    return Till(sqlite_server, name)


def centre(button):
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def live(page, index=0, text="Approve once"):
    """That card's button, once it can be pressed."""
    button = page.locator(".request").nth(index).get_by_text(text)
    expect(button).to_be_enabled()
    return button


def places(page):
    return [card.bounding_box() for card in page.locator("article").all()]


def keep_clicking(page, press, seconds=1.5):
    """For longer than a new button is locked by time alone."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        press()
        page.wait_for_timeout(60)


class TestNoButtonComesUnderThePointer:
    @pytest.mark.parametrize(
        ("width", "text", "state"), [(1160, "Approve once", "approved"), (360, "Deny", "denied")]
    )
    def test_repeated_clicks_answer_one_card_which_keeps_its_place(
        self, page, till, width, text, state
    ):
        till.ask(3)
        sign_in(page, till.server, "/inbox")
        page.set_viewport_size({"width": width, "height": 640})
        page.mouse.move(0, 0)
        point = centre(live(page, 1, text))
        before = places(page)
        keep_clicking(page, lambda: page.mouse.click(*point))
        expect(page.locator(".closed")).to_contain_text(state)
        assert (till.states(), places(page)) == (["pending", state, "pending"], before)
        look(page, state)

    def test_nor_do_repeated_taps_on_a_phone(self, browser, till):
        till.ask(2)
        phone = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
        with browser.new_context(**phone) as context:
            page = context.new_page()
            sign_in(page, till.server, "/inbox")
            page.set_viewport_size(phone["viewport"])
            point = centre(live(page))
            keep_clicking(page, lambda: page.touchscreen.tap(*point))
            assert till.states() == ["approved", "pending"]
            live(page).tap()
            eventually(lambda: till.states() == ["approved", "approved"])

    def test_a_key_that_is_held_down_answers_one_card(self, page, till):
        till.ask(2)
        sign_in(page, till.server, "/inbox")
        live(page).focus()
        page.keyboard.down("Enter")
        page.wait_for_selector(".closed:focus")
        live(page).focus()
        keep_clicking(page, lambda: page.keyboard.down("Enter"), 0.3)
        assert till.states() == ["approved", "pending"]
        page.keyboard.up("Enter")
        page.keyboard.press("Enter")
        eventually(lambda: till.states() == ["approved", "approved"])

    def test_cards_that_others_settle_or_add_move_nothing(self, page, till):
        till.ask(4)
        sign_in(page, till.server, "/inbox")
        reason = page.locator("[name=reason]").last
        reason.fill("half typ")
        before = places(page)
        till.colleague.answer(till.ids[0], False, reason="x" * 500)
        till.bot.call(f"/approvals/{till.ids[1]}/withdraw", {})
        expiring = "UPDATE kyvvu_approvals SET expires = 0 WHERE id = ?"
        change(till.server.store, expiring, till.ids[2])
        till.ask()
        expect(page.locator(".closed .pill")).to_have_text(["denied", "withdrawn", "expired"])
        expect(page.locator("article")).to_have_count(5)
        assert places(page)[:4] == before
        page.keyboard.type("ed")
        assert page.locator("[name=reason]").first.input_value() == "half typed"
        look(page, "settled")

    @pytest.mark.parametrize("how", ["new request", "reload", "link", "scroll"])
    def test_a_button_that_arrives_there_is_locked_until_the_pointer_leaves(self, page, till, how):
        till.ask(1 if how == "new request" else 4)
        sign_in(page, till.server, "/inbox")
        point = centre(live(page))
        if how == "scroll":
            page.mouse.move(point[0], point[1] - 60)
            page.mouse.move(*point)
            first, second, *_ = places(page)
            page.mouse.wheel(0, second["y"] - first["y"])
            page.wait_for_function("() => scrollY > 0")
        else:
            till.colleague.answer(till.ids.pop(0), False)
            if how == "link":
                page.goto(f"{till.server.url}/agents")
            page.mouse.move(*point)
            page.goto(f"{till.server.url}/inbox") if how == "link" else page.reload()
        if how == "new request":
            till.ask()
            page.wait_for_selector(".request")
        page.wait_for_timeout(1200)  # Time alone does not unlock it.
        page.mouse.dblclick(*point)
        page.wait_for_timeout(200)
        assert set(till.states()) == {"pending"}
        page.mouse.move(0, 0)
        page.wait_for_timeout(100)
        page.mouse.click(*point)
        eventually(lambda: till.states().count("approved") == 1, 10)

    def test_with_no_script_each_card_must_be_ticked_first(self, browser, till):
        till.ask(2)
        with browser.new_context(java_script_enabled=False) as context:
            page = context.new_page()
            page.goto(f"{till.server.url}/inbox")
            page.fill("[name=key]", till.colleague.key)
            page.press("[name=key]", "Enter")
            page.locator("[type=checkbox]").first.check()
            point = centre(page.locator("[value=approve]").first)
            keep_clicking(page, lambda: page.mouse.click(*point), 1)
            assert till.states() == ["approved", "pending"]


def test_a_card_follows_its_call_and_later_makes_way_for_a_locked_one(page, till):
    till.ask()
    page.clock.install()
    sign_in(page, till.server, "/inbox")
    point = centre(live(page))
    page.mouse.click(*point)
    expect(page.locator(".closed")).to_contain_text("Has not run")
    till.bot.run({**till.pay, "input": {"amount": 100}}, approval_id=till.ids[0])
    expect(page.locator(".closed .line b")).to_have_text("Ran")
    look(page, "ran")
    page.clock.fast_forward(15_000)
    expect(page.locator(".closed")).to_have_count(0)
    till.ask()
    assert centre(page.locator("[value=approve]")) == point
    page.clock.fast_forward(2000)
    page.mouse.click(*point)
    expect(page.locator("[value=approve]")).to_be_disabled()
    assert till.states() == ["approved", "pending"]


def test_an_answer_that_did_not_arrive_is_said_so(page, till):
    till.ask()
    sign_in(page, till.server, "/inbox", name=f"{till.bot.name}-ann")
    button = live(page)
    till.server.keys.revoke(f"{till.bot.name}-ann")
    button.click()
    expect(page.locator("#not-sent")).to_be_visible()
    expect(page.locator("#out-of-date")).to_be_visible()
    assert till.states() == ["pending"]
    look(page, "not-sent")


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
    assert "\\u202egro.live" in finding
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
    assert page.locator("td a").all_inner_texts() == ["long"]
    page.select_option("[name=verdict]", "allow")
    page.click("text=Filter")
    page.wait_for_url("**verdict=allow**")
    assert page.locator("td a").all_inner_texts() == ["quiet"]
    page.go_back()
    page.click("td a")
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
    page.goto(f"{server.url}/tasks?agent={name}")
    page.click("a:has-text('operator:') >> nth=0")
    expect(page.locator(".steps")).to_contain_text("by on-call")
