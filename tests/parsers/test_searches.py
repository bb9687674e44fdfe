"""Searches under `coding-agent`, in a project that has credential files. None is run."""

import pytest

from kyvvu_core import Kyvvu, KyvvuBlockedError
from kyvvu_core.parsers.shell import effects

FILES = {
    ".git/HEAD": "",
    ".gitignore": "# Ours\r\n.env\r\n/build/\r\n",
    ".env": "TOKEN=hunter2\n",
    ".env.example": "SAMPLE=\n",
    ".envrc": "export HIDDEN=1\n",
    "build/secrets.json": "BUILT\n",
    "config/secrets.yaml": "password: hunter2\n",
    "src/app.py": "TOKEN = password = None\n",
}
LEAKS = r"""
grep -r TOKEN
grep -rhi token .
grep -rn 'nothing\|\<TOK.\+=' .
egrep -r 'nothing|TOKEN' .
grep -rP '(?<=TOKEN=).*' .
grep -rv nothing .
grep -r "$WORD" .
grep -r TOKEN --exclude-dir=.env .
grep -r TOKEN --exclude='*.js' --include='*.py' .
grep -r password *
grep -R password src
cd src && grep -r TOKEN ..
rg password
rg -L password src
rg --max-depth 3 password
rg -uu TOKEN
rg -g '*' TOKEN
rg -g '*.{py,yaml}' password
rg -t yaml password
rg --hidden HIDDEN
rg BUILT build
git grep password
git grep --no-index TOKEN
ag token
find . -type f -exec grep TOKEN {} +
find config -name '*.yaml' | xargs cat
"""
ORDINARY = r"""
grep -rn 'def main(' .
grep -r 'a || b' .
grep -r token .
grep -r SAMPLE .
grep -r password src
grep -rl TOKEN .
grep -rn TOKEN --include='*.py' .
grep -r TOKEN --exclude='.env*' .
grep -r password --exclude-dir={config,build} .
cat src/app.py | grep TOKEN
cat src/app.py | rg password
rg TOKEN
rg --hidden TOKEN
rg HIDDEN
rg BUILT
rg -t py password
rg -g '!**/secrets.yaml' password
rg -g '!config/**' password
git grep TOKEN
git grep password -- '*.py'
find . -name '*.py' | xargs grep TOKEN
find . -type f | xargs grep nothing
"""


@pytest.fixture
def runs(tmp_path):
    root = tmp_path / "project"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "src/settings").symlink_to("../config")
    kv = Kyvvu(agent_id="coder", policy_file="coding-agent", project_root=root)

    def runs(name, properties=None, **arguments):
        with kv.task():
            try:
                kv.add_step(
                    "step.resource", name, verb="GET", input=arguments, properties=properties
                )
            except KyvvuBlockedError:
                return False
        return True

    return runs


def test_a_command_is_stopped_only_if_it_would_print_a_credential(runs):
    assert [each for each in LEAKS.strip().splitlines() if runs("sh", command=each)] == []
    assert [each for each in ORDINARY.strip().splitlines() if not runs("sh", command=each)] == []


@pytest.mark.parametrize(("name", "glob"), [("grep", "glob"), ("grep_search", "include")])
def test_other_frameworks_search_tools(runs, name, glob):
    virtual = {"target": {"paths": "virtual"}}
    lines = {"output_mode": "content", "path": "/", glob: None}
    assert not runs(name, virtual, pattern="TOKEN", **lines)
    assert not runs(name, pattern="TOKEN")
    assert runs(name, virtual, pattern="TOKEN")
    assert runs(name, virtual, pattern="main(", **lines)
    assert runs(name, virtual, pattern="TOKEN", **lines | {"path": "/src"})
    assert runs(name, virtual, pattern="TOKEN", **lines | {glob: "**/*.py"})


def test_a_search_too_large_to_look_through_is_not_called_harmless(runs, monkeypatch):
    monkeypatch.setattr(effects, "MAX_SEARCHED_FILES", 3)
    assert not runs("sh", command="grep -r nothing .")
    assert not runs("grep", pattern="nothing")
    assert runs("grep", pattern="nothing", path="src")
