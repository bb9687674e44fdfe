"""Each key's share of the server, and wrong keys."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from journal_support import exported
from server_support import eventually, serving

from kyvvu_core.server import shares, wrong_keys


@pytest.fixture(scope="module")
def server(manifest, tmp_path_factory):
    store = tmp_path_factory.mktemp("shares") / "journal.db"
    with serving(store, "-m", manifest, "--key-share", 0.01) as server:
        yield server


def test_a_key_over_its_share_gets_429_and_the_others_are_served(server, bot, name):
    other = server.caller(f"{name}-other")
    small = other.step(other.start("t"), "step.message", verb="GET")
    large = bot.step(bot.start("t"), "step.message", verb="GET", input={"rows": [[0]] * 100_000})
    statuses = []
    while 429 not in statuses:
        assert len(statuses) < 200 and not other.run(small)["blocked"]
        reply = bot.post("/evaluate", json={"intended": large, "context": bot.context})
        statuses.append(reply.status_code)
    assert set(statuses) == {200, 429} and int(reply.headers["Retry-After"]) >= 1
    assert not other.run(small)["blocked"]
    assert bot.get("/policies").status_code == 200  # It still hears of a stop.
    assert f"{name!r} has used more than its share" in server.said
    assert bot.key not in server.said
    metrics = server.caller("prometheus", "viewer").get("/metrics").text
    assert 'kyvvu_limited_requests_total{role="agent"} 0' not in metrics


def test_a_key_that_is_alone_is_held_to_its_rate(manifest, tmp_path):
    with serving(tmp_path / "server.db", "-m", manifest, "--key-rate", 1) as server:
        bot = server.caller("bot")

        def start(number):
            return bot.post("/record", json={"step": bot.step(f"t{number}", "task.start")})

        with ThreadPoolExecutor(30) as pool:
            replies = list(pool.map(start, range(30)))
        refused = [reply for reply in replies if reply.status_code == 429]
        assert refused and all(int(reply.headers["Retry-After"]) >= 1 for reply in refused)
        assert "than its rate allows" in refused[0].text and "rate allows" in server.said
        assert bot.get("/policies").status_code == 200  # It still hears of a stop.
        eventually(lambda: start(30).status_code == 200)
        assert len(exported(server.store)) == 31 - len(refused)


def test_a_keys_requests_in_progress_are_limited_and_released(server, bot, name):
    head = f"POST /evaluate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {bot.key}\r\n"
    step = bot.step(bot.start("t"), "step.message", verb="GET")
    with ExitStack() as unfinished:
        for _ in range(shares.MAX_REQUESTS):
            line = unfinished.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            line.sendall(f"{head}Content-Length: 100\r\n\r\n{{".encode())
        eventually(lambda: bot.post("/evaluate", content=b"{").status_code == 429)
        assert "in progress" in bot.evaluate(step, 429)["detail"]
        server.caller(f"{name}-other").start("t")
    eventually(lambda: bot.post("/evaluate", content=b"{").status_code == 422)
    bot.run(step)
    kinds = [record["kind"] for record in exported(server.store, "--agent", name)]
    assert kinds == ["task.start", "step.message"]


def key(id):
    return SimpleNamespace(id=id, name=id, role="agent")


def test_bodies_in_progress_are_limited_by_size_but_one_alone_is_not():
    share = shares.Shares(0.25, 3000).of(key("a"), has_body=True)
    with ExitStack() as requests:
        for size in (2 * shares.MAX_BYTES, 100):
            requests.enter_context(share.in_progress(size))
        with pytest.raises(shares.OverShare):
            requests.enter_context(share.in_progress(2**20))
    with share.in_progress(2**20), share.in_progress(2**20):
        pass


def test_a_key_has_the_whole_server_until_another_wants_it(monkeypatch):
    clock = SimpleNamespace(now=100.0, cpu=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.cpu)
    monkeypatch.setattr(shares, "time", fake)
    server = shares.Shares(0.25, 3000)

    async def in_thread(work, *arguments):
        return work(*arguments)

    def request(id, seconds):
        def work():
            clock.now, clock.cpu = clock.now + seconds, clock.cpu + seconds

        asyncio.run(server.of(key(id), has_body=True).run(100, in_thread, work))

    for _ in range(10):
        request("loud", 3)
    request("quiet", 0)
    request("loud", 3)
    with pytest.raises(shares.OverShare) as refusal:
        request("loud", 0)
    clock.now += int(refusal.value.headers["Retry-After"])
    assert refusal.value.headers["Retry-After"] == "9"
    request("quiet", 0)
    request("loud", 0)


def test_wrong_keys_are_logged_and_slowed_and_a_right_one_is_served(server, bot):
    wrong = server.caller(key=f"{bot.key[:-1]}x")
    assert server.caller().post("/signin", data={"key": wrong.key}).status_code == 401
    assert "a wrong or revoked key came from 127.0.0.1" in server.said
    with ThreadPoolExecutor(10) as pool:
        paths = ["/evaluate", "/records"] * wrong_keys.FREE_TRIES
        assert set(pool.map(lambda path: wrong.post(path).status_code, paths)) == {401}
    began = time.monotonic()
    assert wrong.get("/metrics").status_code == 401
    assert time.monotonic() - began >= 0.2
    bot.start("t")
    assert server.said.count("wrong") == 2 and "they are slowed" in server.said
    assert bot.key[14:-1] not in server.said
