import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support import kyvvu, write_manifest, write_yaml

import kyvvu_core


def test_init_writes_an_agent_that_runs_and_never_overwrites():
    Path("hello").mkdir()
    Path("hello/README.md").write_text("mine")
    assert kyvvu("init", "hello").exit_code == 0
    done = subprocess.run([sys.executable, "hello/agent.py"], capture_output=True, text=True)
    said = [line.split(":")[0] for line in done.stdout.splitlines()]
    assert (said, done.stderr) == (["searched", "blocked", "mailed dana@acme.test", "reply"], "")
    assert kyvvu("test").stdout == "6 passed, 0 failed; 5 of 5 step policies fired.\n"

    Path("hello/agent.py").write_text("mine")
    assert kyvvu("init", "hello").exit_code == 1
    assert Path("hello/agent.py").read_text() == Path("hello/README.md").read_text() == "mine"


@pytest.mark.parametrize("name", ["decorator", "crewai", "langchain"])
def test_a_shown_template_loads(name):
    shown = kyvvu("template", "show", name).stdout
    assert kyvvu_core.load_template(write_yaml("t.yaml", shown)).name == name


def test_an_unknown_template_lists_the_known_ones():
    result = kyvvu("template", "show", "crew")
    assert result.exit_code == 1
    assert "crewai, decorator, langchain" in result.stderr


def test_doctor_runs_every_check_and_fails_on_what_would_not_enforce():
    assert kyvvu("doctor").exit_code == 0
    for manifest in ("absent.yaml", write_manifest()):
        result = kyvvu(
            "doctor",
            "--json",
            env={"KV_POLICY_FILE": manifest, "KV_LOG_LOCATION": f"{__file__}/x.jsonl"},
        )
        failed = [
            check["name"]
            for check in json.loads(result.stdout)["checks"]
            if check["status"] == "fail"
        ]
        assert (result.exit_code, failed) == (1, ["Policies", "Trace sink"])


def test_doctor_says_when_it_checked_only_the_baseline():
    own = write_yaml("m.yaml", {"name": "m", "policies": [{"name": "p", "tool": "delete"}]})
    assert "This is the baseline" in kyvvu("doctor").stdout
    assert "baseline" not in kyvvu("doctor", env={"KV_POLICY_FILE": str(own)}).stdout


def versions():
    return json.loads(kyvvu("doctor", "--json").stdout)["checks"][1]


def test_doctor_lists_what_the_extras_name():
    listed = versions()["detail"].split(", ")
    assert f"langchain-core {version('langchain-core')}" in listed
    assert f"crewai {version('crewai')}" in listed
    assert not any(each.startswith("pytest") for each in listed)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("other", "top_level.txt", "kyvvu_core"),
        ("other", "entry_points.txt", "[console_scripts]\nkyvvu = other:main"),
        ("kyvvu_crewai", "RECORD", ""),
    ],
)
def test_doctor_fails_if_another_distribution_uses_our_names(name, file, content, monkeypatch):
    folder = Path(f"site/{name}-1.2.dist-info")
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.2\n")
    (folder / file).write_text(content)
    monkeypatch.syspath_prepend(folder.parent.absolute())
    check = versions()
    assert (check["status"], check["detail"].split(", ")[1]) == ("fail", f"{name} 1.2")


def test_a_mistyped_command_or_bundled_name_gets_a_hint():
    assert "Did you mean 'try'?" in kyvvu("tri").stderr
    assert "Did you mean the bundled 'payments'?" in kyvvu("try", "-m", "payment").stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("```yaml\nname: m\npolicies: []\n```\n", "remove the Markdown fence"),
        ("name:\xa0m\npolicies: []\n", "no-break spaces"),
    ],
)
def test_a_pasted_file_that_breaks_is_told_why(content, cause):
    Path("m.yaml").write_text(content, encoding="utf-8")
    assert cause in kyvvu("try", "-m", "m.yaml").stderr


def into_a_closed_pipe(*arguments):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "kyvvu_core", *arguments]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    return done.returncode, done.stderr


@pytest.mark.parametrize("arguments", [["diff", "payments", "payments"], ["--version"]])
def test_a_closed_pipe_is_quiet_and_is_not_taken_for_a_result(arguments):
    assert into_a_closed_pipe(*arguments) == (141, b"")


def test_a_closed_pipe_leaves_no_half_project():
    assert into_a_closed_pipe("init", "piped") == (141, b"")
    kyvvu("init", "whole")
    assert sorted(os.listdir("piped")) == sorted(os.listdir("whole"))


def test_ctrl_c_while_the_command_loads_prints_no_traceback():
    Path("typer.py").write_text("raise KeyboardInterrupt")
    done = subprocess.run([sys.executable, "-m", "kyvvu_core", "try"], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_version():
    assert kyvvu("--version").stdout == f"kyvvu {kyvvu_core.__version__}\n"


def test_the_core_imports_no_framework():
    script = "import sys; from kyvvu_core import *; Kyvvu(log_location='none'); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"crewai", "langchain_core", "typer", "httpx", "fastapi", "psycopg"} & set(modules)


def test_an_empty_template_and_an_endless_chain_of_them_are_refused():
    for number in range(60):
        write_yaml(f"t{number}.yaml", f"extends: t{number + 1}.yaml\nrules: []")
    with pytest.raises(kyvvu_core.TemplateError, match="more than 50 templates"):
        kyvvu_core.load_template("t0.yaml")
    with pytest.raises(kyvvu_core.TemplateError, match="with a 'rules' list"):
        kyvvu_core.load_template(write_yaml("empty.yaml", ""))
