"""Every command works in a console that is not UTF-8."""

import json
import os
import subprocess
import sys

import pytest
from support import client, policy, write_manifest, write_yaml

from kyvvu_core.cli import _Commands

NAME = "é→日本"
# One process runs them all. Any exception but an exit ends it with a traceback.
RUN_EACH = """
import json, sys
from kyvvu_core.__main__ import main
for arguments, expected in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as exit:
        assert exit.code == expected, (arguments, exit.code)
"""


def run_each(commands, **environment):
    done = subprocess.run(
        [sys.executable, "-c", RUN_EACH, json.dumps(commands)],
        env={**os.environ, "KV_LOG_LOCATION": "j.db", **environment},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done


@pytest.fixture(autouse=True)
def _files_and_a_journal():
    write_manifest(
        policy("execution_max_steps", NAME, kind="step.exec", max_steps=0), file="m.yaml"
    )
    write_yaml("s.yaml", {"steps": [{"step_name": NAME, "kind": "step.exec", "expect": "allow"}]})
    kv = client(log_location="j.db", policy_file="cost-control")
    with kv.task("t"):
        kv.add_step("step.exec", NAME)


@pytest.mark.parametrize("encoding", ["ascii", "cp437", "cp1252"])
def test_what_the_console_cannot_show_is_escaped(encoding):
    showing_the_name = [
        (["try", "-m", "m.yaml", "--steps", "s.yaml"], 0),
        (["test", "s.yaml", "-m", "m.yaml"], 1),
        (["check", "m.yaml", "--save", "paths"], 0),
        (["diff", "cost-control", "m.yaml"], 1),
        (["replay", "-m", "m.yaml"], 1),
        (["log", "show", "t"], 0),
        (["log", "export"], 0),
        (["keys", "create", NAME, "--role", "viewer"], 0),
        (["keys", "list"], 0),
        (["init", NAME], 0),
    ]
    plain = [([name], 0) for name in ("--help", "manifests", "rules", "schema")]
    helps = [([name, "--help"], 0) for name in _Commands.modules]
    done = run_each([*showing_the_name, *plain, *helps], PYTHONIOENCODING=encoding)
    shown = done.stdout.decode(encoding)
    assert "no account, no API key, no network" in shown
    assert "\\u2192\\u65e5\\u672c was stopped before it ran" in shown


def test_input_that_the_locale_cannot_hold_gets_a_message():
    steps = [{"step_name": "x", "kind": "step.exec", "expect": "allow"}]
    write_yaml("t.yaml", {"manifests": [NAME], "paths": [{"name": "p", "steps": steps}]})
    undecoded = os.fsencode(NAME).decode("ascii", "surrogateescape")
    commands = [
        (["test", "t.yaml"], 1),
        (["try", "-m", undecoded], 1),
        (["try", "--steps", undecoded], 1),
        (["init", undecoded], 0),
        (["log", "list", "--agent", undecoded], 1),
        (["keys", "create", undecoded, "--role", "viewer"], 1),
        (["keys", "revoke", undecoded], 1),
        (["rules", undecoded], 1),
        ([undecoded], 2),
    ]
    done = run_each(commands, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.stderr.count(b"Error") == len(commands) - 1


def test_a_long_blank_text_is_printed_in_a_narrow_console():
    write_manifest({"name": "p", "kind": "step.exec", "description": " " * 80}, file="m.yaml")
    done = run_each([(["try", "-m", "m.yaml", "--steps", "s.yaml"], 0)], COLUMNS="60")
    assert b"The same step, after an approval gate" in done.stdout
