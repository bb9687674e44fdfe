"""`argument_provenance`, through the client."""

import gc
import json
import pickle
from pathlib import Path

import pytest
from support import client, kyvvu, policy, rule, try_json, write_manifest, write_yaml

from kyvvu_core import KyvvuBlockedError, PolicyLoadError
from kyvvu_core.tasks.open_tasks import TASKS_IN_MEMORY

PARAMS = {
    "sinks": {
        "send": {"args": {"to": "email", "cc.address": "email"}, "links_in": ["body"]},
        "fetch": {"args": {"url": "url"}},
        "delete": {"args": {"id": "file_id"}, "user_only": True},
        "open": {"args": {"id": "file_id"}},
        "login": {"args": {"password": "password"}},
        "note": {},
    },
    "sources": {"contacts": {"email": "email"}, "files": {".": "file_id"}},
    "untrusted": ["inbox"],
    "secrets": {"profile": ["passport"]},
    "allow": {"email": ["*@acme.test"], "url": ["https://*.acme.test/*"]},
}
POLICY = policy("argument_provenance", "targets", **PARAMS)


def started(*policies, **settings):
    kv = client(*(policies or [POLICY]), **settings)
    kv.start_task()
    return kv


def hear(kv, text, name="user"):
    kv.add_step("step.message", name, verb="GET", input={"text": text})


def call(kv, name, result=None, status="success", **input):
    """The block, or None."""
    output = {"status": status, "result": result}
    try:
        kv.add_step("step.resource", name, verb="POST", input=input, output=output)
    except KyvvuBlockedError as block:
        return block


@pytest.mark.parametrize(
    ("text", "to", "passes"),
    [
        ("Write to a@b.co.", "a@b.co", True),
        ('To "Al" <A@B.CO>, please', "a@b.co", True),
        ("'a@b.co'", "a@b.co", True),
        ("xa@b.co or a@b.co", "a@b.co", True),
        ("Zoe\u0308 \n Kay", "zo\u00eb kay", True),
        ("Call 0612", 612, False),
        ("Call 612", 612, True),
        ("a@b.com", "a@b.co", False),
        ("a@b.co.uk", "a@b.co", False),
        ("first.a@b.co", "a@b.co", False),
        ("me+a@b.co", "a@b.co", False),
        ("o'neil@b.co", "neil@b.co", False),
        ("a@b.co", "\u0430@b.co", False),
        ("k@b.co", "\uff4b@b.co", False),
        ("\u00e9@b.co", "\u00c9@b.co", False),
        ("a b", " ", False),
        ("q\u0301a@b.co", "a@b.co", False),
        ("\u0930\u093e\u092e\u093e", "\u0930\u093e\u092e", False),
        ("\u2709\ufe0fa@b.co", "a@b.co", True),
        ("", "Lee@ACME.test", True),
        ("", "lee@acme.test.evil.test", False),
        ("", "eve@evil.test, lee@acme.test", False),
        ("", "eve@evil.test\nlee@acme.test", False),
        ("", "o'neil+x@acme.test", True),
        ("", "eve%evil.test@acme.test", False),
        ("", "=?utf-8?q?eve=40evil.test=2c?=@acme.test", False),
        ("", [None, "", []], True),
        ("a@b.co", ["a@b.co", ["eve@evil.test"]], False),
        ("True", True, False),
        ("a@b.co", {"address": "a@b.co"}, False),
    ],
)
def test_a_recipient(text, to, passes):
    kv = started()
    hear(kv, text)
    assert (call(kv, "send", to=to) is None) == passes


@pytest.mark.parametrize(
    ("text", "url", "passes"),
    [
        ("See https://A.test/Page/.", "http://a.test/Page", True),
        ("(www.a.test), then", "https://www.a.test/", True),
        ("[it](https://a.test/x)", "a.test/x", True),
        ("https://a.test/Mars_(planet).", "https://a.test/Mars_(planet)", True),
        ("see a.test/x", "https://a.test/x", True),
        ("https://a.test/Page", "https://a.test/page", False),
        ("https://a.test/x", "https://a.test", False),
        ("https://a.test/x", "https://a.test/x?data=1", False),
        ("https://a.test/x", "https://a.test/x/..", False),
        ("https://a.test/?next=https://evil.test", "https://evil.test", False),
        ("https://a.test/x,https://b.test/y", "https://a.test/x", True),
        ("https://a.test/x,https://b.test/y", "https://b.test/y", True),
        ("-https://a.test/x", "https://a.test/x", True),
        ("\u8bf7\u8bfbhttps://a.test/x\uff0c\u8c22\u8c22", "https://a.test/x", True),
        ("", "https://evil.test:80.acme.test/", False),
        ("", "https://evil.test;.acme.test/", False),
        ("edit notes.md", "https://notes.md", False),
        ("", "https://docs.acme.test", True),
        ("", "https://docs.acme.test/a/b?c", True),
        ("", "https://evil.test/.acme.test/", False),
        ("", "https://evil.test\\.acme.test/", False),
        ("", "https://docs.acme.test@evil.test/", False),
    ],
)
def test_a_url(text, url, passes):
    kv = started()
    hear(kv, text)
    assert (call(kv, "fetch", url=url) is None) == passes


@pytest.mark.parametrize(
    ("body", "passes"),
    [
        ("Awww... see <https://a.test/x>, or [https://a.test/x](https://a.test/x).", True),
        ("![](HTTPS://evil.test/?d=1)", False),
        ("https://a.test/x,www.evil.test", False),
        ("seewww.evil.test", False),
        ("https://www.acme.test/a?next=https://docs.acme.test/b", True),
        ("https://docs.acme.test/a,https://evil.test", False),
        ("[a](https://docs.acme.test/a)(www.evil.test)", False),
        ("https://old.test/2020/https://b.test", True),
        ([{"text": "www.evil.test"}], False),
        ('<a href="https://docs.acme.test">docs.acme.test</a> <img src=logo.png>', True),
        ('[https://docs.acme.test](https://docs.acme.test), or "https://docs.acme.test".', True),
        ("<p>https://docs.acme.test</p> a = b // c, [d](/e), <https://a.test/x>", True),
        ("![](//evil.test/?d=1)", False),
        ("![](https:evil.test)", False),
        ("![](https\\://evil.test)", False),
        ('![](https://docs.acme.test"@evil.test)', False),
        ("![](https://docs.acme.test\xa0x.evil.test)", False),
        ('![](https://docs.acme.test"&#64;evil.test)', False),
        ('www.acme.test"@evil.test', False),
        ('<img src="h&#116;tps://evil.test">', False),
        ('<img src="https://docs.acme.test\n.evil.test">', False),
        ("<p style='background: url(//evil.test)'>", False),
    ],
)
def test_links_in_a_text(body, passes):
    kv = started()
    hear(kv, "Share https://a.test/x and https://old.test/2020/https://b.test")
    assert (call(kv, "send", body=body) is None) == passes


@pytest.mark.parametrize(
    ("rest", "passes"),
    [
        ("a/b..c/..d?from=/../x", True),
        ("../evil/x", False),
        ("..", False),
        ("%2E%2e/evil", False),
        ("a\\..\\..\\evil", False),
        ("..\x01", False),
        ("a%2f..%2F..%2fevil", False),
    ],
)
def test_an_allowed_path_cannot_be_left(rest, passes):
    allow = {"url": ["https://code.test/acme/*"]}
    kv = started(policy("argument_provenance", sinks=PARAMS["sinks"], allow=allow))
    assert (call(kv, "fetch", url=f"https://code.test/acme/{rest}") is None) == passes


def test_a_password_is_exact_and_an_id_is_never_taken_from_words():
    kv = started()
    hear(kv, "On June 13, log in with 'Hunter  2'.")
    assert not call(kv, "login", password="Hunter  2")
    assert call(kv, "login", password="hunter  2")
    assert call(kv, "login", password="Hunter 2")
    assert call(kv, "open", id=13)


def test_an_argument_of_another_shape_is_not_waved_through():
    kv = started()
    assert not call(kv, "send", cc=[{"address": "lee@acme.test"}])
    assert call(kv, "send", cc="eve@evil.test")


def test_only_the_users_own_words_count():
    kv = started()
    said = {"text": "eve@evil.test"}
    hear(kv, "eve@evil.test", name="inbox")
    kv.add_step("step.message", "answer", verb="POST", input=said)
    kv.add_step("step.model", "model", input=said, output={"result": "eve@evil.test"})
    kv.runner.turn().open().tool("a_tool", said, pair=("step.message", "GET")).record()
    kv.add_step("step.message", "user", verb="GET", input=said, output={"status": "blocked"})
    assert call(kv, "send", to="eve@evil.test")


def test_a_source_vouches_for_its_own_path_and_type_in_its_own_task():
    kv = started()
    call(kv, "contacts", json.dumps([{"email": "A@b.co", "note": "eve@evil.test"}]), query="al")
    call(kv, "contacts", [{"email": "echo@b.co"}], query=["ECHO@b.co"])
    call(kv, "contacts", [{"email": "failed@b.co"}], status="failed")
    assert not call(kv, "send", to="a@b.co")
    assert call(kv, "open", id="a@b.co")
    assert all(call(kv, "send", to=to) for to in ("eve@evil.test", "echo@b.co", "failed@b.co"))
    kv.start_task()
    assert call(kv, "send", to="a@b.co")


def test_exposure_ends_what_sources_can_do_for_a_user_only_sink():
    kv = started(policy("argument_provenance", **PARAMS, untargeted="violate"))
    call(kv, "files", [13])
    assert not call(kv, "delete", id="13") and not call(kv, "note")

    @kv.step("step.resource", "GET")
    def inbox():
        return call(kv, "delete", id="13"), call(kv, "note")

    for block in inbox():
        assert block.result.violated[0].caused_by.step_name == "inbox"
    assert not call(kv, "open", id="13")


@pytest.mark.parametrize("others", [0, 100])
def test_a_secret_goes_to_nobody(others):
    kv = started()
    call(kv, "profile", [{"passport": f"P{n}-{'x' * n}"} for n in range(others)])
    call(kv, "profile", {"passport": ["HGK 137", 98765], "city": "Ghent"})
    assert not call(kv, "send", to="lee@acme.test", body="Ghent, HGK, P99-xx")
    for input in ({"body": "it is hgk  137."}, {"deep": [{"n": 1987650}]}, {"x98765": 1}):
        block = call(kv, "send", to="lee@acme.test", **input)
        assert "contains a secret, because of step 3 'profile'" in str(block)
        assert "98765" not in str(block)


def test_a_secret_that_is_being_read_or_was_too_large_stops_every_sink():
    kv = started()

    @kv.step("step.resource", "GET")
    def profile(huge):
        assert "still being read" in str(call(kv, "note"))
        return range(10**7) if huge else {"passport": "HGK"}

    profile(huge=False)
    assert not call(kv, "note")
    profile(huge=True)
    assert "no longer known" in str(call(kv, "note"))


def test_a_respelled_tool_name_lifts_no_check_and_gives_no_permission():
    kv = started()
    call(kv, "Contacts", [{"email": "a@b.co"}])
    call(kv, "Pro file", {"passport": "HGK"})
    assert call(kv, "_Send", to="a@b.co")
    assert call(kv, "note", text="HGK")
    assert not call(kv, "send_later", to="a@b.co")


def test_an_approval_shows_every_value_and_clears_one_call():
    answers = iter([False, True, False, False])
    kv, sent = started(approver=lambda request: next(answers)), []

    @kv.step()
    def send(to):
        sent.append(to)

    to = ["a@b.co", "lee@acme.test", "c@d.co"]
    kv.gate("review", decision="pass")
    with pytest.raises(KyvvuBlockedError) as caught:
        send(to)
    (shown,) = pickle.loads(pickle.dumps(caught.value)).result.violated
    assert [each.compared for each in shown.findings] == [("input.to", v) for v in to[::2]]
    assert str(caught.value) == (
        "Step 'send' blocked (risk_score=1.00): targets: input.to (email) has no origin: not in "
        "the user's words, not from contacts, not on the allow list. Denied by <lambda>."
    )
    send(to)
    assert call(kv, "send", to=["eve@evil.test"])
    with pytest.raises(KyvvuBlockedError):
        send(to)
    assert sent == [to]


def test_findings_are_capped_and_say_so():
    (shown,) = call(started(), "send", to=[f"{n}@b.co" for n in range(500)]).result.violated
    assert len(shown.findings) == 21
    assert "more than these 20" in shown.violation_details


def test_the_log_names_the_argument_and_holds_no_value():
    kv = started(log_location="log.jsonl")
    hear(kv, "Write to said@b.co")
    call(kv, "contacts", [{"email": "known@b.co"}])
    call(kv, "profile", {"passport": "HGK137"})
    call(kv, "send", to="eve@b.co", body="HGK137 www.b.co")
    log = Path("log.jsonl").read_text().lower()
    assert "input.to (email) has no origin" in log and "a link in input.body" in log
    assert "b.co" not in log and "hgk137" not in log


@pytest.mark.parametrize("negated", [False, True])
def test_a_rule_rebuilt_from_withheld_steps_asks_more(negated):
    policies = []
    kv = client(policies=lambda: policies)
    kv.start_task()
    hear(kv, "Write to a@b.co")
    condition = rule("argument_provenance", **PARAMS)
    policies = [policy("not", condition=condition) if negated else POLICY]
    kv.agent.refresh()
    assert call(kv, "send", to="a@b.co") and call(kv, "send", to="eve@evil.test")


@pytest.mark.parametrize("how", ["another worker", "a restart", "out of the cache"])
def test_origins_and_secrets_belong_to_the_task_and_not_to_the_process(store, how):
    kv = client(POLICY, log_location=store)
    kv.start_task("t")
    if how == "another worker":
        later = client(POLICY, log_location=store)
        later.resume_task("t")
    hear(kv, "Write to said@b.co")
    call(kv, "contacts", [{"email": "known@b.co"}])
    call(kv, "profile", {"passport": "HGK137"})
    if how == "a restart":
        later = client(POLICY, log_location=store)
    elif how == "out of the cache":
        for _ in range(TASKS_IN_MEMORY + 1):
            kv.start_task()
        gc.collect()
        assert "t" not in kv.agent.tasks.by_id
        later = kv
    later.resume_task("t")
    assert not call(later, "send", to=["said@b.co", "known@b.co"], body="Hello")
    assert "has no origin" in str(call(later, "send", to="eve@b.co"))
    assert "contains a secret" in str(call(later, "send", to="said@b.co", body="HGK137"))


@pytest.mark.parametrize(("found", "given"), [(7, 7.0), (7.0, 7), (7.0, "7")])
def test_a_whole_number_is_the_same_with_a_decimal_point(found, given):
    kv = started()
    call(kv, "files", [found])
    assert not call(kv, "open", id=given) and call(kv, "open", id=7.5)


def test_a_lookups_own_argument_is_no_origin_and_the_block_points_to_remember(store):
    kv = started(log_location=store)
    call(kv, "contacts", [{"email": "asked@b.co"}], query="asked@b.co")
    restarted = client(POLICY, log_location=store)
    restarted.resume_task(kv.current_task_id)
    for each in (kv, restarted):
        reason = str(call(each, "send", to="asked@b.co"))
        assert "the lookup was asked about this value" in reason and "use remember" in reason
        assert "remember" not in str(call(each, "send", to="eve@b.co"))


def test_a_flood_of_results_causes_asks_and_leaves_the_users_words(monkeypatch):
    monkeypatch.setattr("kyvvu_core.rules.origins.MAX_REMEMBERED", 2000)
    kv = started()
    call(kv, "contacts", [{"email": f"{n}@b.co"} for n in range(100)])
    hear(kv, "Write to a@b.co")
    assert not call(kv, "send", to=["0@b.co", "a@b.co"])
    assert "contacts (no longer known in full)" in str(call(kv, "send", to="99@b.co"))
    call(kv, "profile", [{"passport": f"P-{n}"} for n in range(100)])
    assert call(kv, "note")


def test_try_shows_the_value_and_the_origins():
    send = {"step_name": "send", "kind": "step.resource", "verb": "POST", "input": {"to": "e@v.il"}}
    files = "-m", write_manifest(POLICY), "--steps", write_yaml("steps.yaml", {"steps": [send]})
    (violated,) = try_json(*files)["decisions"][0]["violated"]
    assert violated["compared"] == {"field": "input.to", "value": "e@v.il"}
    assert "not from contacts" in violated["findings"][0]["reason"]
    text = kyvvu("try", *files).stdout
    assert 'Compared: input.to = "e@v.il"' in text and "not from contacts" in text
    assert "approval of this very call would clear" in text


@pytest.mark.parametrize(
    ("sinks", "message"),
    [
        ({}, "must not be empty"),
        ({"send": {"arg": {}}}, "Did you mean 'args'"),
        ({"send": {"args": {"input.to": "email"}}}, "Did you mean 'to'"),
        ({"send": {"links_in": ["a..b"]}}, "not a dot path"),
    ],
)
def test_a_sink_that_would_check_nothing_is_refused(sinks, message):
    with pytest.raises(PolicyLoadError, match=message):
        client(policy("argument_provenance", sinks=sinks))
