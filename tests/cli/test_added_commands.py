"""A package adds a command through the entry points `kyvvu.commands`."""

import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from kyvvu_core.cli import app

PACKAGE = '''
import gc
from kyvvu_core import missing_extra

def collects():
    print(gc.isenabled())

def greet(name: str):
    """Say hello."""
    print("Hello,", name)

def acme():
    raise missing_extra("kyvvu acme", "acme")
'''


def kyvvu(*arguments):
    return CliRunner().invoke(app, arguments)


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (tmp_path / "adds_commands.py").write_text(PACKAGE)
    (info := tmp_path / "adds_commands-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: adds-commands\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[kyvvu.commands]\n"
        "collects = adds_commands:collects\n"
        "greet = adds_commands:greet\nacme = adds_commands:acme\nrules = adds_commands:acme\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_it_runs_and_is_listed_and_suggested():
    assert kyvvu("greet", "Ann").stdout == "Hello, Ann\n"
    assert "Say hello." in kyvvu("--help").stdout
    assert "'greet'" in kyvvu("gret").stderr


def test_a_missing_extra_says_what_to_install():
    result = kyvvu("acme")
    assert result.exit_code == 1
    assert "kyvvu-suite[acme]" in result.stderr


def test_a_core_command_is_not_replaced_and_reads_no_entry_points(monkeypatch):
    monkeypatch.setattr("kyvvu_core.cli._added_commands", pytest.fail)
    assert kyvvu("rules").exit_code == 0


def test_a_command_runs_with_the_garbage_collector_on(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "kyvvu_core", "collects"],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "True\n", done.stderr
