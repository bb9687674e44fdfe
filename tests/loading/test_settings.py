"""Settings from the environment and `.env`, and a user with no home folder."""

import os
import pwd
import threading
from pathlib import Path

import pytest
from server_support import serving
from support import EXEC_NEEDS_GATE, kyvvu, write_manifest

from kyvvu_core import Kyvvu, KyvvuConfigError


def test_an_argument_beats_the_environment_which_beats_dotenv(monkeypatch):
    Path(".env").write_bytes(
        b"\xef\xbb\xbfKV_ENVIRONMENT=staging\r\nKV_AGENT_KEY=file\r\nKV_DECLARED_TOOLS=a, b\r\n"
    )
    monkeypatch.setenv("KV_AGENT_KEY", "from-shell")
    kv = Kyvvu()
    assert (kv.environment, kv.agent_key, kv.declared_tools) == (
        "staging",
        "from-shell",
        ["a", "b"],
    )
    assert Kyvvu(agent_key="given").agent_key == "given"
    assert Kyvvu(isolated=True).environment == "production"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_dotenv_loads_as_editors_save_it(encoding, line_end):
    text = "KV_AGENT_KEY=café\nKV_POLICY_FILE='payments'\n"
    Path(".env").write_text(text, encoding=encoding, newline=line_end)
    kv = Kyvvu()
    assert (kv.agent_key, kv.policy_status().source) == ("café", "payments")


@pytest.mark.parametrize(
    ("encoding", "key"), [("utf-16", "café"), ("utf-16-le", "cafe"), ("cp1252", "café")]
)
def test_a_dotenv_in_another_encoding_is_refused_with_the_cause(encoding, key):
    Path(".env").write_text(f"KV_AGENT_KEY={key}\r\n", encoding=encoding)
    with pytest.raises(KyvvuConfigError, match=r"\.env.*Save it as UTF-8"):
        Kyvvu()


def test_a_dotenv_that_is_a_pipe_is_read_once_for_all_clients():
    os.mkfifo(".env")
    threading.Thread(target=Path(".env").write_text, args=["KV_POLICY_FILE=payments"]).start()
    assert [Kyvvu().policy_status().source for _ in range(2)] == ["payments", "payments"]


def test_an_edited_dotenv_is_read_again():
    for key in ("one", "two"):
        Path(".env").write_text(f"KV_AGENT_KEY={key}")
        assert Kyvvu().agent_key == key


def test_a_virtual_environment_named_dotenv_is_no_settings_file():
    os.mkdir(".env")
    assert Kyvvu().environment == "production"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("A=1\n\nKV_POLICY_FILE: m.yaml\n", r"\.env:3"),
        ("KV_POLICY_FILES=m.yaml", "mean KV_POLICY_FILE"),
        ("KV_POLICY=m.yaml", "mean KV_POLICY_FILE"),
        ("KV_POLICY_FILE", "NAME=value"),
        ('$env:KV_POLICY_FILE="m.yaml"', "NAME=value"),
        ("\u200bKV_POLICY_FILE=m.yaml", "NAME=value"),
        ("KV_POLICY_FILE=payments\nKV_POLICY_FILE=cost-control", r"twice.*\.env:2"),
        ("KV_POLICY_FILE=${NOT_SET_ANYWHERE}", "comes to nothing"),
    ],
)
def test_a_dotenv_that_would_lose_a_setting_is_refused(content, cause):
    Path(".env").write_text(content, encoding="utf-8")
    with pytest.raises(KyvvuConfigError, match=cause):
        Kyvvu()


def test_a_dotenv_may_have_lower_case_names_comments_and_other_products_settings():
    Path(".env").write_text(
        "# KV_POLICY_FILE\nKV_URL=a\nKV_URL=b\nMY_KV_STORE\nNOTE='see\nKV_X'\n"
        "KV_POLICY_FILE=\nexport kv_policy_file=payments\n"
    )
    assert Kyvvu().policy_status().source == "payments"


@pytest.fixture
def no_home(monkeypatch):
    """As for a container's user, who has neither `HOME` nor a line in `/etc/passwd`."""
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Set HOME.*KV_LOG_LOCATION"),
        ({"log_location": "~/a.db"}, "~/a.db.*Set HOME"),
        ({"log_location": "~/a.jsonl"}, "~/a.jsonl.*Set HOME"),
        ({"log_location": "none", "policy_file": "~/m.yaml"}, "~/m.yaml.*Set HOME"),
        ({"log_location": "none", "project_root": "~"}, "Set HOME"),
    ],
)
def test_what_needs_a_home_folder_says_what_to_set(no_home, settings, message):
    with pytest.raises(KyvvuConfigError, match=message):
        Kyvvu(**settings)
    assert not Path("~").exists()


def test_nothing_else_needs_a_home_folder(no_home, monkeypatch, tmp_path):
    monkeypatch.setenv("KV_LOG_LOCATION", "journal.db")
    for command in (["try"], ["try", "--record-trial"], ["doctor"]):
        assert kyvvu(*command).exit_code == 0
    manifest = write_manifest(EXEC_NEEDS_GATE, file=tmp_path / "m.yaml")
    with serving(tmp_path / "server.db", "-m", manifest) as server:
        kv = Kyvvu(server.url, server.key("bot"), agent_id="bot")
        with kv.task():
            kv.add_step("step.model")
        assert kv.policy_load_state == "enforcing"
        assert kv.flush(30)
        kv._link._stop()
