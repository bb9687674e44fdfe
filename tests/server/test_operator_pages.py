"""An operator's way to an answer, in a real browser: on SQLite, and on two PostgreSQL servers."""

import time
from contextlib import ExitStack, suppress
from typing import NamedTuple
from unittest.mock import patch

import pytest
import yaml
from browser_support import look, sign_in
from journal_support import database, log
from playwright.sync_api import expect
from server_support import MEMORY_KEY, Server, eventually, serving
from support import policy, write_yaml

from kyvvu_core import Kyvvu, KyvvuBlockedError
from kyvvu_core.journal import Locations
from kyvvu_core.journal.record import timestamp
from kyvvu_core.server.tables import open_database
from kyvvu_core.server.tally import Tally

NO_DELETING = "No deleting after a secret"
LARGE = "Large refunds need a manager"
DAILY = "Three refunds a customer a day"
WATCHED = "Watch exports"
POLICIES = [
    policy(
        "tainted_path_block",
        NO_DELETING,
        taint_kind="step.credential",
        target_kinds=["step.resource"],
        target_verb="DELETE",
    ),
    {"name": "Note deletions", "tool": "delete", "then": "warn"},
    {"name": "Note searches", "tool": "search", "then": "warn"},
    {"name": LARGE, "tool": "pay", "when": "input.amount > 100", "then": "ask"},
    {"name": DAILY, "tool": "refund", "limit": {"max": 3, "per": "user.id", "window": "1d"}},
    {"name": WATCHED, "tool": "export", "mode": "shadow"},
    policy("field_not_empty", "Says what it is for", "low", "agent_registration", field="purpose"),
]
TOOLS = {"secret": ("step.credential", "GET"), "delete": ("step.resource", "DELETE")}
HOUR = 3600
pytestmark = pytest.mark.filterwarnings("ignore::kyvvu_core.KyvvuWarning")


class Fleet(NamedTuple):
    """Agents talk to `server`, and people look at `shown`."""

    server: Server
    shown: Server
    manifest: object

    def agent(self, name):
        """It writes to the servers' journal itself, which is quickest."""
        settings = {"policy_file": self.manifest, "log_location": self.server.store}
        return Kyvvu(agent_id=name, approver=lambda _: True, memory_key=MEMORY_KEY, **settings)

    def open(self, page, path):
        eventually(lambda: "being counted" not in self.shown.caller("v", "viewer").get("/").text)
        sign_in(page, self.shown, path)


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def fleet(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    manifest = folder / "shop.yaml"
    manifest.write_text(yaml.safe_dump({"name": "shop", "policies": POLICIES}))
    is_pair = request.param == "postgresql"
    store = request.getfixturevalue("postgres").new_database() if is_pair else folder / "journal.db"
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(store, "-m", manifest)) for _ in range(1 + is_pair)]
        yield Fleet(servers[0], servers[-1], manifest)


def run(kv, task_id, *tools, user=None, at=None):
    with ExitStack() as stack:
        if at:
            stack.enter_context(patch("time.time", lambda: at))
        if user:
            stack.enter_context(kv.acting_for({"id": user}))
        stack.enter_context(kv.task(task_id))
        for tool in tools:
            step = kv.step(*TOOLS.get(tool, ("step.resource", "GET")), step_name=tool)
            with suppress(KyvvuBlockedError):
                step(lambda amount: "done")(500)


def follow(page, selector):
    with page.expect_navigation():
        page.click(selector)


def listed(page):
    return page.locator("a.task").all_inner_texts()


def leads_to(page, selector):
    follow(page, selector)
    tasks = listed(page)
    page.go_back()
    return tasks


def rows(page):
    return page.locator(".steps > li").evaluate_all("rows => rows.map(row => row.id)")


def test_one_click_leads_to_a_block_and_paging_misses_nothing(page, fleet, name):
    tools = ["pay"] * 40 + ["secret"] + ["search"] * 25 + ["pay"] * 60 + ["delete", "read"]
    run(fleet.agent(name), "long", *tools)
    fleet.open(page, f"/task?agent={name}&id=long")
    look(page, "task")
    first = page.locator("#findings li").first
    expect(first).to_contain_text(f"{NO_DELETING} · It ")
    follow(page, "#findings li >> nth=0 >> text=Step 128, delete")
    expect(page.locator("li:target")).to_be_in_viewport()
    expect(page.locator("li:target")).to_contain_text(timestamp(time.time())[:8])
    look(page, "block")
    follow(page, "li:target >> text=step 42, secret")
    expect(page.locator("li:target")).to_contain_text("secret")

    follow(page, ".fired >> text=Note searches")
    found = page.locator("#findings li a").all_inner_texts()
    while page.locator("text=More findings").count():
        follow(page, "text=More findings")
        found += page.locator("#findings li a").all_inner_texts()
    assert found == [f"Step {seq}, search" for seq in range(43, 68)]

    forwards = rows(page)
    while page.locator("text=Later steps").count():
        follow(page, "text=Later steps")
        forwards += rows(page)
    assert [row for row in forwards if "step" in row] == [f"step-{n}" for n in range(1, 131)]
    assert len(set(forwards)) == len(forwards) >= 230
    follow(page, "text=First steps")
    follow(page, "text=Last steps")
    backwards = rows(page)
    while page.locator("text=Earlier steps").count():
        follow(page, "text=Earlier steps")
        backwards = rows(page) + backwards
    assert backwards[-1] == "step-130"
    assert set(backwards) == set(forwards)


def test_a_step_with_no_outcome_says_so(page, fleet, name):
    bot = fleet.server.caller(name)
    bot.evaluate(bot.step(bot.start("t"), "step.model"))
    fleet.open(page, f"/task?agent={name}&id=t")
    assert page.locator(".steps .pill").all_inner_texts() == ["running"]
    bot.call("/end_task", {"task_id": "t", "agent_id": name})
    page.reload()
    assert page.locator(".steps .pill").all_inner_texts() == ["never finished"]


def test_each_figure_and_bar_leads_to_its_tasks(page, fleet, name):
    kv, now = fleet.agent(name), time.time()
    run(kv, "earlier", "search", at=now - 5 * HOUR)
    run(kv, "last-week", "secret", "delete", at=now - 100 * HOUR)
    run(kv, "both", "secret", "delete")
    run(kv, "exported", "export", "export")
    fleet.open(page, f"/?agent={name}")
    look(page, "overview-agent")
    assert [page.inner_text(f"#{each}") for each in ("allow", "warn", "block")] == ["9", "2", "1"]
    assert leads_to(page, "#block") == leads_to(page, f"text={NO_DELETING}") == ["both"]
    assert leads_to(page, "#allow") == ["exported", "both", "earlier"]
    assert leads_to(page, "tr:has-text('Note deletions') .count a") == ["both"]
    assert leads_to(page, "tr:has-text('Note searches') svg a") == ["earlier"]
    assert leads_to(page, ".chart rect.warn") == ["earlier"]
    assert leads_to(page, ".chart rect.block") == ["both"]
    expect(page.locator("#shadow tr")).to_contain_text(["block", WATCHED])
    assert page.inner_text("#shadow td.count") == "2"
    assert leads_to(page, "#shadow .count a") == ["exported"]

    # A warning on a step that was also blocked counts in both places.
    follow(page, "#warn")
    assert listed(page) == ["both", "earlier"]
    assert page.locator("td.count.warn").all_inner_texts() == ["1", "1"]
    metrics = fleet.shown.caller("v", "viewer").get("/metrics").text
    assert "warned_too" not in metrics and 'action="would_block"' in metrics
    page.goto(f"{fleet.shown.url}/?period=7d")
    look(page, "overview")
    assert leads_to(page, f"tr:has(a:text-is('{name}')) .count.block a") == ["both", "last-week"]
    follow(page, "nav >> text=Policies")
    look(page, "policies")
    follow(page, f"li:has-text('{WATCHED}') >> text=would block")
    follow(page, "a.task:text-is('exported')")
    assert page.locator("#findings .pill.shadow").all_inner_texts()[-2:] == ["would block"] * 2


def test_the_filters(page, fleet, name):
    kv, day = fleet.agent(name), 1_700_000_000 // 86400 * 86400
    run(kv, "a_1", "read", user="ann", at=day + 600)
    run(kv, "ab2", "search", user="anna", at=day + 1800)
    run(kv, "Ab3", "pay", user=7)
    fleet.server.caller(name).start("open")
    fleet.open(page, "/tasks")
    look(page, "tasks")

    def found(**fields):
        page.goto(f"{fleet.shown.url}/tasks?agent={name}")
        for field, value in fields.items():
            choose = page.select_option if field in ("state", "verdict") else page.fill
            choose(f"[name={field.strip('_')}]", value)
        follow(page, "button:text-is('Filter')")
        return listed(page)

    assert (found(id="a"), found(id="a_")) == (["ab2", "a_1"], ["a_1"])
    assert (found(user="ann"), found(user="7")) == (["a_1"], ["Ab3"])
    assert (found(policy="Note searches"), found(policy=LARGE)) == (["ab2"], ["Ab3"])
    assert found(policy="Note searches", verdict="block") == []
    assert found(state="open") == ["open"]
    assert found(from_=timestamp(day + 900)[:16], to=timestamp(day + HOUR)[:16]) == ["ab2"]
    assert page.input_value("[name=from]") == timestamp(day + 900)[:16]
    with kv.runner.turn("chat:order-7"):
        pass
    assert len(found(id="order-7")) == 1 and found(id="order-8") == []
    page.goto(f"{fleet.shown.url}/tasks?agent={name}&to={timestamp(day)[:10]}")
    assert listed(page) == ["ab2", "a_1"]
    assert page.goto(f"{fleet.shown.url}/tasks?from=soon").status == 422
    assert "`from` must be a time" in page.inner_text("main")


def test_agents_shows_its_own_block_and_those_that_never_registered(page, fleet, name):
    own = policy("field_not_empty", "Has an owner", point="agent_registration", field="owner_id")
    server = fleet.server
    kv = Kyvvu(server.url, server.key(name), name, policies=[own], log_location="own.db")
    with pytest.raises(KyvvuBlockedError):
        kv.register_agent(name="Accounts")
    assert kv.flush()
    server.key(f"{name}-keyed")
    run(fleet.agent(f"{name}-direct"), "t", "search")
    fleet.open(page, "/agents")
    look(page, "agents")

    def row(agent):
        return page.locator(".agents > li", has=page.locator(f"a:text-is('{agent}')"))

    expect(row(name).locator(".end .pill")).to_have_text("blocked")
    served, its_own = row(name).locator(".why").all_inner_texts()
    assert served.startswith("Says what it is for\nIt ") and "purpose" in served
    assert "owner_id" in its_own and "found this itself" in its_own
    expect(row(f"{name}-keyed")).to_contain_text("never registered")
    assert leads_to(page, f"li:has(a:text-is('{name}-direct')) >> text=3 decisions") == ["t"]


def test_limits_and_the_stop_switch_and_their_record(page, fleet, name):
    kv = fleet.agent(name)
    run(kv, "for-bob", "refund", user="bob")
    run(kv, "for-ann", *["refund"] * 4, user="ann")
    run(kv, "operator:disguised", "read")
    fleet.open(page, f"/in-use?agent={name}")
    assert page.locator(".counts .end").all_inner_texts() == ["3 of 3 in 1d", "1 of 3 in 1d"]
    assert "Set to zero" not in fleet.shown.caller("v", "viewer").get("/in-use").text
    page.click("summary >> nth=0")
    look(page, "limits")
    page.fill("[name=per]", "ann")
    follow(page, "button:text-is('Filter')")
    page.click("summary")
    page.fill("[name=reason]", "A test order")
    follow(page, "text=Set to zero")
    expect(page.locator(".acts")).to_contain_text(f"{DAILY}, which had 3 used")
    run(kv, "again", "refund", user="ann")

    bot = fleet.server.caller(name)
    step = bot.step(bot.start("open"), "step.model")
    page.goto(f"{fleet.shown.url}/?agent={name}")
    follow(page, "text=Stop agent")
    look(page, "stopped")
    eventually(lambda: bot.evaluate(step)["blocked"])
    follow(page, "text=Its tasks")
    expect(page.locator(".note.top.warn")).to_have_text(f"1 agent stopped: {name}")
    assert listed(page) == ["open", "again", "operator:disguised", "for-ann", "for-bob"]
    assert page.locator("td .pill").all_inner_texts()[:2] == ["stopped", "ended"]
    assert page.locator("td.count.block").count() == 2
    steps = sum(map(int, page.locator("td:nth-child(4)").all_inner_texts()))
    page.go_back()
    follow(page, "text=Resume agent")
    assert page.inner_text(".figures b >> nth=0") == str(steps)
    follow(page, "text=Earlier stops")
    assert page.locator(".acts .pill").all_inner_texts() == ["resume", "stop", "reset"]
    expect(page.locator(".acts")).to_contain_text("by on-call: A test order")
    look(page, "acts")


def test_the_switch_says_when_it_has_stopped_nothing(page, fleet, name):
    bot, person = fleet.server.caller(name), fleet.shown.caller("v", "viewer")
    bot.call("/stop", {"agent_id": name, "task_id": bot.start("over")})
    bot.call("/end_task", {"agent_id": name, "task_id": "over"})
    assert person.get(f"/stops?agent_id={name}").json()["stops"] == []
    fleet.open(page, "/agents")
    assert name not in "".join(page.locator(".stops").all_inner_texts())
    for task, words in [("over", "has ended"), ("mistyped", "nothing of mistyped is on record")]:
        page.select_option("select[name=agent]", name)
        page.fill("input[aria-label=Task]", task)
        follow(page, "button:text-is('Stop')")
        expect(page.locator(".door")).to_contain_text(words)
        look(page, "problem")
        follow(page, "text=Go back")
    expect(page.locator(".stops")).to_contain_text("mistyped")


def test_no_address_gives_a_browser_json(page, fleet):
    paths = fleet.shown.caller("v", "viewer").get("/openapi.json").json()["paths"]
    paths = [path.replace("{id}", "some-request") for path in paths]
    paths += ["/openapi.json", "/metrics", "/signin", "/signout", "/inbox/x", "/task", "/a/b"]
    for is_signed_in in (False, True):
        if is_signed_in:
            fleet.open(page, "/")
        for path in paths:
            reply = page.request.get(fleet.shown.url + path, headers={"Accept": "text/html"})
            assert reply.headers["content-type"].startswith("text/html"), path
    page.goto(f"{fleet.shown.url}/limits")
    expect(page.locator("h1")).to_have_text("Limits in use")
    page.goto(f"{fleet.shown.url}/health")
    expect(page.locator("main")).to_contain_text("Its policies are in force")
    java = {"Accept": "text/html, image/gif, */*; q=.2", "User-Agent": "Java/21"}
    assert fleet.shown.caller().get("/health", headers=java).json()["loaded"]


def test_an_empty_server_and_the_state_of_its_manifest(page, store, tmp_path):
    manifest = tmp_path / write_yaml("shop.yaml", {"name": "shop", "policies": POLICIES[:1]})
    paths = ("/", "/tasks", "/agents", "/in-force", "/in-use", "/acts", "/inbox", "/absent")
    with serving(store, "-m", manifest, "--allow-ungoverned") as server:
        sign_in(page, server)
        for path in paths[:3]:
            page.goto(server.url + path)
            assert "kyvvu keys create my-agent --role agent" in page.inner_text("main")
            assert f'api_url="{server.url}"' in page.inner_text("main")
            assert page.locator(".note").count() == 0
        look(page, "empty")
        for state, words, change in [
            ("stale_cache", "A manifest is broken", {"policies": [{"name": "x", "tol": "y"}]}),
            ("shadow", "shadow mode is on", {"mode": "shadow", "policies": POLICIES[:1]}),
            (
                "none_configured",
                "every step runs",
                {"policies": [POLICIES[0] | {"enabled": False}]},
            ),
        ]:
            write_yaml("shop.yaml", {"name": "shop", **change})
            health = server.caller()
            eventually(lambda: health.get("/health").json()["load_state"] == state)  # noqa: B023
            for path in paths:
                html = page.request.get(server.url + path, headers={"Accept": "text/html"}).text()
                assert words in html, path
                assert "stale_cache" not in html and "none_configured" not in html
            page.goto(f"{server.url}/in-force")
            expect(page.locator(".note.top")).to_contain_text(words)
            look(page, state)


def test_an_empty_manifest_among_others_is_named(manifest, tmp_path):
    empty = tmp_path / write_yaml("later.yaml", {"name": "later", "policies": []})
    with serving(tmp_path / "server.db", "-m", manifest, "-m", empty) as server:
        html = server.caller("v", "viewer").get("/tasks").text
    assert "A manifest is empty" in html and f"others: {empty}<" in html


def test_pruning_takes_a_task_and_its_user_out_of_the_index(store):
    run(Kyvvu(agent_id="a", policies=[], log_location=store), "t", "read", user="ann", at=1e9)
    tables = open_database(Locations.read([store]))

    def sizes():
        assert Tally(tables).catch_up(60)
        names = ("task_effects", "task_users", "tally")
        return [len(database(store).rows(f"SELECT * FROM kyvvu_{name}")) for name in names]

    assert sizes() == [1, 1, 1]
    log(store, "prune", "--older-than", "1d")
    assert sizes() == [0, 0, 1]
