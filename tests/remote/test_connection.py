"""The client, against something on loopback that does not answer as a Kyvvu server would."""

import gzip
import logging
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from server_support import eventually
from support import kyvvu

from kyvvu_core import Kyvvu, KyvvuConfigError
from kyvvu_core.remote import link
from kyvvu_core.remote.connection import Connection, Unreachable

KEY = "KvKey-secret"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.requestline, self.headers))
        with suppress(OSError):
            for part in self.server.reply:
                self.wfile.write(part)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    do_CONNECT = do_GET


@pytest.fixture
def stub(monkeypatch):
    """It keeps each request, and sends the parts of its `reply`. Nothing else can be reached."""
    for name in ("no_proxy", "NO_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
    look_up = socket.getaddrinfo

    def only_loopback(host, *more):
        assert host == "127.0.0.1"
        return look_up(host, *more)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.reply = [], [b"HTTP/1.0 200 OK\r\n\r\n{}"]
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_localhost_is_not_looked_up_and_netrc_and_the_users_log_are_left_alone(
    stub, tmp_path, monkeypatch, caplog
):
    (tmp_path / "netrc").write_text("default login ann password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    caplog.set_level(logging.INFO)
    assert Connection(f"http://localhost:{stub.server_port}/kyvvu/", KEY).call("/policies") == {}
    [(line, headers)] = stub.seen
    assert (line, headers["Authorization"]) == ("GET /kyvvu/policies HTTP/1.1", f"Bearer {KEY}")
    assert headers["Host"] == f"localhost:{stub.server_port}"
    assert caplog.text == ""


def test_a_redirect_is_not_followed(stub):
    stub.reply = [b"HTTP/1.0 307 Moved\r\nLocation: /elsewhere\r\n\r\n"]
    with pytest.raises(Unreachable, match="307"):
        Connection(stub.url, KEY).call("/policies")
    assert len(stub.seen) == 1


def test_a_proxy_gets_a_tunnel_and_no_key_and_nothing_for_loopback(stub, monkeypatch):
    monkeypatch.setenv("https_proxy", stub.url.removeprefix("http://"))
    monkeypatch.setenv("no_proxy", "fd00::/8")  # httpx's own reading of it raises.
    stub.reply = [b"HTTP/1.0 403 No\r\n\r\n"]
    for url in ("https://kyvvu.test", stub.url.replace("http", "https")):
        with pytest.raises(Unreachable):
            Connection(url, KEY).call("/policies", seconds=1)
    [(line, headers)] = stub.seen
    assert line == "CONNECT kyvvu.test:443 HTTP/1.1"
    assert KEY not in str(headers)


@pytest.mark.parametrize(
    ("name", "value"), [("SSL_CERT_FILE", "absent.pem"), ("https_proxy", "ftp://ann:pa55@x.test")]
)
def test_a_bad_variable_is_named(stub, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(KyvvuConfigError, match=name.upper()) as error:
        Connection("https://kyvvu.test", KEY)
    assert "pa55" not in str(error.value)


def endless(part):
    yield b"HTTP/1.0 200 OK\r\n\r\n"
    while True:
        yield part


@pytest.mark.parametrize(("part", "seconds"), [(b" " * 2**20, 600), (b" ", 1)], ids=["big", "slow"])
def test_a_reply_that_never_ends_is_an_outage(stub, part, seconds):
    stub.reply = endless(part)
    with pytest.raises(Unreachable, match=r"too large or too slow|ReadTimeout"):
        Connection(stub.url, KEY).call("/policies", seconds=seconds)


def test_a_reply_is_never_unpacked(stub):
    stub.reply = [b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n", gzip.compress(b"{}")]
    with pytest.raises(Unreachable, match="not Kyvvu's answer"):
        Connection(stub.url, KEY).call("/policies")
    assert stub.seen[0][1]["Accept-Encoding"] == "identity"


def test_the_constructor_does_not_wait_for_a_slow_lookup(sqlite_server, name, monkeypatch):
    resolved, look_up = threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *what: resolved.wait(60) and look_up(*what))
    monkeypatch.setattr(link, "FIRST_FETCH_SECONDS", 0.05)
    kv = Kyvvu(sqlite_server.url, sqlite_server.key(name), policy_ttl_seconds=3600)
    assert kv.policy_load_state == "unavailable"
    assert "has not answered in time" in kv.policy_status().stale_cause
    resolved.set()
    eventually(lambda: kv.policy_load_state == "enforcing")
    kv._link._stop()


@pytest.mark.parametrize("command", ["stop --agent a", "stop --list", "resume --agent a", "limits"])
@pytest.mark.parametrize("reply", [b"{}", b'{"ok": true}'])
def test_a_command_that_another_service_answers_fails_and_leaves_the_journal_alone(
    stub, command, reply
):
    with Kyvvu(agent_id="a").task():
        pass
    stub.reply = [b"HTTP/1.0 200 OK\r\n\r\n" + reply]
    result = kyvvu(*command.split(), env={"KV_API_URL": stub.url, "KV_API_KEY": KEY})
    assert (result.exit_code, result.stdout) == (1, "")
    assert f"{stub.url} did not answer as a Kyvvu server does" in result.stderr
    assert kyvvu("stop", "--list").stdout == "Nothing is stopped.\n"
