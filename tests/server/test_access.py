import gzip
import json
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import pytest
from journal_support import change, database, log
from server_support import eventually, serving
from support import kyvvu, write_manifest

from kyvvu_core.journal import Locations
from kyvvu_core.server.app import ROUTERS
from kyvvu_core.server.keys import Keys, Role
from kyvvu_core.server.tables import VERSIONS, open_database

AGENT, PEOPLE, APPROVER = {"agent"}, {"viewer", "approver"}, {"approver"}
ROLES = {
    "POST /evaluate": AGENT,
    "POST /record": AGENT,
    "POST /end_task": AGENT,
    "POST /register_agent": AGENT,
    "GET /policies": AGENT,
    "POST /records": AGENT,
    "POST /approvals": AGENT,
    "POST /approvals/{id}/withdraw": AGENT,
    "GET /approvals": PEOPLE,
    "GET /approvals/{id}": AGENT | PEOPLE,
    "POST /approvals/{id}/answer": APPROVER,
    "POST /stop": AGENT | APPROVER,
    "POST /resume": APPROVER,
    "GET /stops": PEOPLE,
    "GET /metrics": PEOPLE,
    "POST /stops": AGENT,
    "POST /switch/{position}": APPROVER,
    "POST /claims/read": AGENT,
    "POST /claims": AGENT,
    "GET /limits": PEOPLE,
    "POST /limits/reset": APPROVER,
    "GET /openapi.json": AGENT | PEOPLE,
    "GET /": PEOPLE,
    "GET /tasks": PEOPLE,
    "GET /task": PEOPLE,
    "GET /agents": PEOPLE,
    "GET /in-force": PEOPLE,
    "GET /acts": PEOPLE,
    "GET /in-use": PEOPLE,
    "POST /in-use/reset": APPROVER,
    "GET /inbox": PEOPLE,
    "POST /inbox/{id}": APPROVER,
    "POST /signout": PEOPLE,
}


def test_the_table_has_every_route():
    routes = [route for router in ROUTERS for route in router.routes]
    found = {f"{method} {route.path}" for route in routes for method in route.methods}
    assert found == {*ROLES, "GET /health", "POST /signin"}


def test_each_role_against_each_route(sqlite_server, name):
    server = sqlite_server
    callers = {role: server.caller(f"{name}-{role}", role) for role in AGENT | PEOPLE}
    strangers = [server.caller(), server.caller(key="KvKey-wrong"), server.caller(name, "approver")]
    server.keys.revoke(name)
    for route, roles in ROLES.items():
        method, path = route.format(id="abcdefgh", position="stop").split()
        for role, caller in callers.items():
            status = caller.request(method, path, content=b"{").status_code
            assert status not in (401, 403, 500) if role in roles else status == 403, (route, role)
        for caller in strangers:
            assert caller.request(method, path, content=b"{").status_code == 401, route
    assert {caller.get("/health").status_code for caller in (*callers.values(), *strangers)} == {
        200
    }
    assert {strangers[0].get(path).status_code for path in ("/docs", "/redoc")} == {404}
    signing_in = {role: caller.key for role, caller in callers.items()} | {"gone": strangers[2].key}
    statuses = {
        role: server.caller().post("/signin", data={"key": key}).status_code
        for role, key in signing_in.items()
    }
    assert statuses == {"agent": 403, "viewer": 303, "approver": 303, "gone": 401}


def test_a_session_answers_only_through_this_sites_own_form(sqlite_server, name):
    server = sqlite_server
    bot, browser = server.caller(name), server.caller()
    pay = bot.step(bot.start("t"), "step.resource", "pay", verb="POST")
    id = bot.evaluate(pay, ask=True)["approval_id"]
    key = {"key": server.key(f"{name}-ann", "approver"), "next": "//elsewhere.test"}
    foreign = [{"Origin": "http://elsewhere.test"}, {"Sec-Fetch-Site": "same-site"}]
    assert browser.post("/signin", data=key, headers=foreign[0]).status_code == 403
    signed_in = browser.post("/signin", data=key)
    assert signed_in.headers["location"] == "/"
    assert "HttpOnly" in signed_in.headers["set-cookie"]
    assert key["key"] not in signed_in.headers["set-cookie"]
    token = re.search(r'name="token" value="(\w+)"', browser.get("/inbox").text)[1]
    form = {"answer": "approve", "token": token}
    refused = [browser.post(f"/inbox/{id}", data=form, headers=each) for each in foreign]
    refused += [browser.post(f"/inbox/{id}", data={**form, "token": bad}) for bad in ("", "é")]
    assert [response.status_code for response in refused] == [403] * 4
    browser.answer(id, status=401)
    assert bot.get(f"/approvals/{id}").json()["state"] == "pending"
    assert browser.post(f"/inbox/{id}", data=form).status_code == 303
    assert bot.get(f"/approvals/{id}").json()["by"] == f"{name}-ann"

    cookies = dict(browser.cookies)
    browser.post("/signout", data=form)
    browser.cookies = cookies
    assert browser.get("/").status_code == 401
    browser.cookies.clear()
    browser.post("/signin", data=key)
    change(server.store, "UPDATE kyvvu_sessions SET expires = expires - 12 * 3600")
    assert browser.get("/").status_code == 401
    browser.cookies.clear()
    browser.post("/signin", data=key)
    assert browser.get("/").status_code == 200
    server.keys.revoke(f"{name}-ann")
    assert browser.get("/").status_code == 401


def test_keys_are_printed_once_listed_and_revoked(store):
    def keys(*arguments):
        return kyvvu("keys", *arguments, "--log-location", store)

    first, second = (keys("create", "Zoë", "--role", "approver").stdout for _ in range(2))
    assert re.fullmatch(r"KvKey-\w+\n", first)
    assert keys("revoke", first[6:14]).exit_code == 0
    listed = json.loads(keys("list", "--json").stdout)
    assert [(key["name"], bool(key["revoked"])) for key in listed] == [
        ("Zoë", True),
        ("Zoë", False),
    ]
    assert "Did you mean 'Zoë'" in keys("revoke", "Zoe").stderr
    assert second[6:14] in keys("revoke", "Zoë").stdout
    assert keys("list").stdout.count("revoked") == 2
    assert keys("create", "a\x1b", "--role", "agent").exit_code == 1
    assert not any(first[14:-1].encode() in path.read_bytes() for path in Path().glob("journal*"))


@pytest.mark.parametrize(
    ("store", "remembered_by"),
    [("postgresql", "the server"), ("sqlite", "the command")],
    indirect=["store"],
)
def test_a_restore_revives_no_revoked_key(store, remembered_by):
    """The server and `kyvvu keys` have different home folders here."""
    with serving(store) as server:
        leaked, kept = server.key("leaked", "viewer"), server.key("kept", "viewer")
        if remembered_by == "the server":
            server.keys.revoke("leaked")
            eventually(lambda: list(server.home.glob(".kyvvu/revoked-keys/*")))
            server.kill()
        else:
            server.kill()
            kyvvu("keys", "revoke", "leaked", "--log-location", store)
        change(store, "UPDATE kyvvu_api_keys SET revoked = NULL")
        if remembered_by == "the command":
            assert "revoked" in kyvvu("keys", "list", "--log-location", store).stdout
        server.start()
        assert [server.caller(key=key).get("/").status_code for key in (leaked, kept)] == [401, 200]


def test_a_key_is_revoked_though_that_cannot_be_noted_at_home(store, tmp_path, caplog):
    (tmp_path / "home/.kyvvu").touch()
    keys = Keys(open_database(Locations.read([store])))
    secret = keys.create("bot", Role.agent)
    keys.revoke("bot")
    assert keys.find(secret) is None
    assert "a restored backup would bring them back" in caplog.text


def test_servers_that_start_together_make_the_tables_once(store):
    if "://" in store:
        database = Locations.read([store]).database(create=True)
        [(name,)] = database.rows("SELECT current_database()")
        change(store, f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    with ThreadPoolExecutor(6) as pool:
        opened = list(pool.map(open_database, [Locations.read([store])] * 6))
    assert [each.rows("SELECT * FROM kyvvu_uploads_taken") for each in opened] == [[]] * 6


def test_the_first_start_serves_the_baseline_and_says_how_to_sign_in(tmp_path):
    with serving(tmp_path / "journal.db") as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert "kyvvu keys create YOUR_NAME --role approver" in server.said
        assert "owasp-agentic-default" in server.said
        health = server.caller().get("/health").json()
        assert (health["load_state"], health["governed"]) == ("enforcing", True)
        assert "Cannot listen" in kyvvu("serve", "--port", server.port).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-m", "absent.yaml"], "cannot read the file"),
        (["-m", "manifest.yaml"], "--allow-ungoverned"),
        (["--log-location", "none"], "must name a store"),
        (["--tls-cert", "manifest.yaml"], "Cannot use the certificate"),
    ],
)
def test_it_does_not_start_on_a_bad_setting(options, cause):
    write_manifest()
    result = kyvvu("serve", *options)
    assert (result.exit_code, cause in result.stderr) == (1, True)


@pytest.mark.parametrize("version", range(1, len(VERSIONS) + 1))
def test_a_stored_database_is_read_and_a_newer_one_refused(manifest, tmp_path, version):
    """`python tests/server/make_stored.py` made it."""
    store = tmp_path / "stored.db"
    store.write_bytes(
        gzip.decompress(Path(__file__).with_name(f"version-{version}.db.gz").read_bytes())
    )
    with serving(store, "-m", manifest) as server:
        bot = server.caller("bot", key="KvKey-stored-agent")
        person = server.caller("ann", key="KvKey-stored-approver")
        assert "Stored Bot" in person.get("/agents").text
        assert bot.evaluate(bot.step("open", "step.exec"))["blocked"]
        bot.call("/end_task", {"task_id": "ended", "agent_id": "bot"}, 409)
        outcome = person.get("/approvals/stored-request").json()["outcome"]
        assert outcome == ("not_run" if version >= 3 else "unknown")
        assert bot.get("/approvals/stored-request").json()["by"] == "ann"
        assert person.get("/task?agent=bot&id=open").status_code == 200
        assert person.get("/").status_code == 200
        eventually(lambda: "being counted" not in person.get("/tasks").text)
        assert ">ended</a>" in person.get("/tasks?verdict=some_allowed").text
    log(store, "verify")
    open_database(Locations.read(["new.db"]))
    tables = "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL"
    assert set(database("new.db").rows(tables)) <= set(database(str(store)).rows(tables))
    with sqlite3.connect(store) as stored:
        assert (
            stored.execute("SELECT sum(count) FROM kyvvu_tally WHERE policy = ''").fetchone()[0]
            == 6
        )
    change(str(store), "UPDATE kyvvu_server_schema SET version = 99")
    assert "upgrade Kyvvu" in kyvvu("keys", "list", "--log-location", store).stderr


def test_a_request_that_waits_through_an_upgrade_can_be_answered(manifest, store):
    Locations.read([store]).database(create=True).ensure_tables("server", VERSIONS[:2])
    key = ("id", "bot", "agent", "bot", sha256(b"KvKey-old").hexdigest(), 0)
    change(store, "INSERT INTO kyvvu_api_keys VALUES (?, ?, ?, ?, ?, ?, NULL)", *key)
    waiting = "'old-request', 'bot', 't', 'pay', 4e9, 4e9, 'pending', NULL, NULL, NULL, NULL"
    change(store, f"INSERT INTO kyvvu_approvals VALUES ({waiting})")
    with serving(store, "-m", manifest) as server:
        server.caller("ann", "approver").answer("old-request")
        bot = server.caller("bot", key="KvKey-old")
        assert bot.get("/approvals/old-request").json()["state"] == "approved"


def test_the_openapi_document_says_which_routes_need_a_key(sqlite_server, name):
    document = sqlite_server.caller(name).get("/openapi.json").json()
    assert document["components"]["securitySchemes"] == {
        "key": {"type": "http", "scheme": "bearer"}
    }
    for path, methods in document["paths"].items():
        for operation in methods.values():
            assert operation.get("security") == (None if path == "/health" else [{"key": []}])
