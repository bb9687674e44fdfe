"""The inbox, in a real browser."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
from browser_support import look, sign_in
from journal_support import change
from playwright.sync_api import expect
from server_support import eventually, serving
from support import write_manifest

from kyvvu_core import Kyvvu, KyvvuBlockedError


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
        with pytest.raises(KyvvuBlockedError, match="Denied by on-call"):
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

    def show(self, arguments, *policies):
        """Ask about any call, as a Python client does."""
        self.ids.append(str(uuid4()))
        question = {"id": self.ids[-1], "arguments": arguments, "policies": list(policies)}
        self.bot.call("/approvals", {**self.pay, **question})

    def states(self):
        return [self.colleague.get(f"/approvals/{id}").json()["state"] for id in self.ids]


@pytest.fixture
def till(sqlite_server, name):
    return Till(sqlite_server, name)


@pytest.fixture(params=["sqlite", "two on postgresql"])
def any_till(request, name):
    """With two processes, the agent asks at one, and the browser is at the other."""
    if request.param == "sqlite":
        return request.getfixturevalue("till")
    agents, peoples = request.getfixturevalue("postgres_pair")
    till = Till(agents, name)
    till.server = peoples
    return till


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


def test_it_stays_live_while_a_request_waits_and_a_reason_is_typed(page, any_till):
    till = any_till
    till.ask(2)
    sign_in(page, till.server, "/inbox")
    page.set_viewport_size({"width": 360, "height": 640})
    page.locator("[name=reason]").first.fill("half typ")
    before = places(page)
    expiring = "UPDATE kyvvu_approvals SET expires = ? WHERE id = ?"
    change(till.server.store, expiring, time.time() + 50, till.ids[0])
    change(till.server.store, expiring, time.time(), till.ids[1])
    till.ask()
    expect(page.locator(".request .times").first).to_have_text(re.compile(r" \d\d s left"))
    expect(page.locator(".closed")).to_contain_text("expired")
    assert "left" not in page.inner_text(".closed")
    expect(page.locator("#new-below")).to_be_visible()
    assert (places(page)[:2], page.title()[:3]) == (before, "(2)")
    page.keyboard.type("ed")
    look(page, "live")
    page.click("#new-below a")
    expect(page.locator(".request").last).to_be_in_viewport()
    expect(page.locator("#new-below")).to_be_hidden()
    page.reload()
    expect(page.locator("[name=reason]").first).to_have_value("half typed")


def test_an_answer_is_confirmed_in_place_listed_by_its_time_and_told_to_the_agent(page, any_till):
    till = any_till
    till.ask(3)
    till.colleague.answer(till.ids[2], False, reason="newest")
    sign_in(page, till.server, "/inbox")
    till.colleague.answer(till.ids[1], False, reason="middle")
    page.locator("[name=reason]").first.fill("Wrong account")
    before = places(page)
    live(page, 0, "Deny").click()
    expect(page.locator("article").first).to_contain_text("by on-call: Wrong account")
    assert [each["height"] for each in places(page)] == [each["height"] for each in before]
    expect(page.locator("#earlier li")).to_contain_text(["Wrong account", "middle", "newest"])
    assert "Task t" in page.locator("#earlier li").first.inner_text()
    look(page, "answered")
    verdict = till.bot.evaluate({**till.pay, "input": {"amount": 100}}, approval_id=till.ids[0])
    assert (verdict["blocked"], verdict["denial"]) == (True, "Denied by on-call: Wrong account")


class TestAnAnswerAfterTheSignInHasEnded:
    REASON = 'לא "<b>" 1\u00a0250'

    def sign_in_again(self, page, till):
        expect(page.get_by_role("alert")).to_contain_text("your answer was not given")
        page.fill("[name=key]", till.colleague.key)
        page.press("[name=key]", "Enter")

    def test_it_is_said_so_and_comes_back(self, page, any_till):
        till = any_till
        till.ask(3)
        sign_in(page, till.server, "/inbox")
        page.locator("[name=reason]").first.fill("another")
        page.locator("[name=reason]").last.fill(self.REASON)
        button = live(page, 2, "Deny")
        change(till.server.store, "UPDATE kyvvu_sessions SET expires = 0")
        button.click()
        expect(page.locator("#was-signed-out a")).to_be_focused()
        look(page, "signed-out")
        page.keyboard.press("Enter")
        page.wait_for_selector("[name=key]")
        look(page, "signin-again")
        self.sign_in_again(page, till)
        expect(page.locator(".request").last).to_contain_text("Your denial was not given")
        expect(page.locator("[name=reason]").last).to_be_focused()
        expect(page.locator("[name=reason]").first).to_have_value("another")
        assert till.states() == ["pending"] * 3
        look(page, "come-back")
        live(page, 2, "Deny").press("Enter")
        page.wait_for_selector(".closed")
        assert till.colleague.get(f"/approvals/{till.ids[2]}").json()["reason"] == self.REASON

    @pytest.mark.parametrize("is_settled_meanwhile", [False, True])
    def test_with_no_script_too(self, browser, till, is_settled_meanwhile):
        till.ask(3)
        with browser.new_context(java_script_enabled=False) as context:
            page = context.new_page()
            page.goto(f"{till.server.url}/inbox")
            page.fill("[name=key]", till.colleague.key)
            page.press("[name=key]", "Enter")
            card = page.locator("article").nth(1)
            card.locator("[name=reason]").fill(self.REASON)
            card.locator("[type=checkbox]").check()
            context.clear_cookies()
            card.get_by_text("Approve once").click()
            if is_settled_meanwhile:
                till.colleague.answer(till.ids[1], False)
            self.sign_in_again(page, till)
            expect(card).to_contain_text("was not given")
            if not is_settled_meanwhile:
                card.locator("[type=checkbox]").check()
                card.get_by_text("Approve once").click()
                expect(card).to_contain_text(f"by bob: {self.REASON}")
                expect(card).to_be_in_viewport()
            assert till.states()[1] == ("denied" if is_settled_meanwhile else "approved")

    def test_nothing_is_kept_of_a_form_from_another_site(self, till):
        till.ask()
        nobody, path = till.server.caller(), f"/inbox/{till.ids[0]}"
        for site, is_kept in (("cross-site", False), ("same-origin", True)):
            reply = nobody.post(path, data={"answer": "approve"}, headers={"Sec-Fetch-Site": site})
            assert (reply.status_code, "set-cookie" in reply.headers) == (401, is_kept)
        assert till.states() == ["pending"]

    def test_a_sign_in_in_another_tab_serves_this_one(self, page, till):
        till.ask()
        sign_in(page, till.server, "/inbox")
        token = page.locator(".request [name=token]")
        old = token.input_value()
        page.request.post(f"{till.server.url}/signin", form={"key": till.colleague.key})
        expect(token).not_to_have_value(old)
        live(page).click()
        expect(page.locator(".closed")).to_contain_text("by bob")


def argument(page, name):
    return page.locator(f".arguments dt:text-is('{name}') + dd")


def left_to_right(element, words):
    """The words in the order in which they are drawn."""
    left_of = """(element, word) => {
        const text = element.querySelector("bdi").firstChild, range = new Range();
        range.setStart(text, text.data.indexOf(word));
        range.setEnd(text, text.data.indexOf(word) + word.length);
        return range.getBoundingClientRect().left;
    }"""
    return sorted(words, key=lambda word: element.evaluate(left_of, word))


def test_ordinary_text_reads_as_it_is_and_what_would_deceive_is_marked(page, any_till):
    ordinary = {
        "hebrew": "שלח אל Dana כסף",
        "name_first": "Dana ביקשה החזר",
        "persian": "می\u200cخواهم",  # noqa: RUF001
        "price": "Total 1\u202f250,00\u00a0€",
        "imitation": "aU+202E <mark>b</mark>",
    }
    deceiving = {"file": "a\u202efdp.exe", "to": "p\u0430ypal.com"}
    any_till.show({**ordinary, **deceiving, "text": "100", "number": 100, "list": ["1", 1, None]})
    any_till.show({"nested": {"<img src=x>": ["<img src=x>" * 30]}})
    sign_in(page, any_till.server, "/inbox")
    assert {name: argument(page, name).text_content() for name in ordinary} == ordinary
    assert page.locator("img").count() == 0
    assert page.locator(".arguments mark").all_inner_texts() == ["U+202E", "U+0430"]
    for name in ("hebrew", "name_first"):
        words = ordinary[name].split()
        assert left_to_right(argument(page, name), words) == words[::-1]
    shown = [argument(page, name).inner_text() for name in ("file", "text", "number", "list")]
    assert shown == ["aU+202Efdp.exe", '"100"', "100", '- "1"\n- 1\n- null']
    look(page, "text")


def test_long_values_are_folded_below_what_the_policy_is_about_and_all_works_by_keyboard(
    page, any_till
):
    till, letter = any_till, "Dear customer, thank you for your order.\n" * 500 + "The\u200bend"
    nested = "bottom"
    for _ in range(150):
        nested = {"in": nested}
    arguments = {"letter": letter, "rows": list(range(900)), "deep": nested, "currency": "EUR"}
    values = [{"field": "input.amount", "value": 1500}, {"field": "note", "value": letter}]
    finding = {"reason": "input.amount > 200 is true", "values": values}
    till.show({**arguments, "amount": 1500}, {"name": "Large refunds", "findings": [finding]})
    till.show({f"option_{number}": number for number in range(300)})
    sign_in(page, till.server, "/inbox")
    look(page, "folded")
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.locator("dt").all_inner_texts()[:3] == ["amount", "currency", "letter"]
    assert max(place["height"] for place in places(page)) < 2 * 640
    assert "has hidden characters" in argument(page, "letter").inner_text()

    def tab_to(target):
        for _ in range(30):
            if target.evaluate("element => element === document.activeElement"):
                return
            page.keyboard.press("Tab")
        pytest.fail("Tab does not lead there")

    tab_to(argument(page, "letter").locator("summary"))
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("End")
    expect(argument(page, "letter").get_by_text("U+200B")).to_be_in_viewport()
    tab_to(argument(page, "deep").locator("summary"))
    page.keyboard.press("Enter")
    assert "bottom" in argument(page, "deep").inner_text()
    look(page, "unfolded")
    for text in ("Approve once", "Deny"):
        tab_to(live(page, 0, text))
        page.keyboard.press("Enter")
        page.wait_for_selector(".closed:focus")
    assert till.states() == ["approved", "denied"]


def test_a_python_agent_is_told_why_and_the_argument_of_its_policy_comes_first(page, tmp_path):
    asks = {"name": "Large refunds", "tool": "refund", "when": "input.total > 200", "then": "ask"}
    manifest = tmp_path / write_manifest(asks)
    with serving(tmp_path / "server.db", "-m", manifest) as server, ThreadPoolExecutor() as pool:
        kv = Kyvvu(
            server.url, server.key("bot"), "bot", approver="inbox", approval_timeout_seconds=60
        )
        kv.register_agent(name="Shop")
        refund = kv.step(step_name="refund")(lambda order, total: None)
        sign_in(page, server, "/inbox")
        look(page, "empty")

        def work():
            with kv.task():
                refund("A-17", 1500)

        running = pool.submit(work)
        eventually(lambda: running.result() if running.done() else page.locator("dt").count())
        page.fill("[name=reason]", "Refunded last week")
        assert page.locator("dt").all_inner_texts()[:2] == ["total", "order"]
        live(page, 0, "Deny").click()
        with pytest.raises(KyvvuBlockedError, match=r"Denied by on-call: Refunded last week\.$"):
            running.result()
        assert kv.flush()
