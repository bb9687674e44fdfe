"""`coding-agent` on a real disk. Its tools only note that they were called."""

import pytest

from kyvvu_core import Kyvvu, KyvvuBlockedError


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    for folder in (".git/hooks", "rules", "src"):
        (root / folder).mkdir(parents=True)
    (root / "rules/extra.yaml").write_text("name: extra\npolicies: []\n")
    return root


def agent(project, **settings):
    """A function that says whether a call of a tool went through."""
    kv = Kyvvu(
        agent_id="coder",
        policy_file=["coding-agent", project / "rules/extra.yaml"],
        log_location=[project / "logs.db", project / "audit.jsonl"],
        project_root=project,
        **settings,
    )
    calls = []

    @kv.step()
    def tool(command=None, file_path=None, content=None):
        calls.append(1)

    @kv.step("step.resource", "GET")
    def look(file_path):
        calls.append(1)

    def runs(reads=False, **arguments):
        calls.clear()
        with kv.task():
            try:
                (look if reads else tool)(**arguments)
            except KyvvuBlockedError:
                assert not calls
        return bool(calls)

    return runs


def test_links_lead_nowhere_that_a_name_does_not(project):
    (project / "notes.txt").symlink_to(".env")
    (project / "tools").symlink_to(".git/hooks")
    (project / "up").symlink_to("/etc")
    (project / "code").symlink_to("src")
    (project / ".env.local").symlink_to("src/values")
    runs = agent(project)
    for name in ("notes.txt", ".env.local"):
        assert not runs(reads=True, file_path=name)
        assert not runs(command=f"cat {name}")
    for name in ("tools/pre-commit", "up/x", "tools/../config"):
        assert not runs(file_path=name)
        assert not runs(command=f"echo x > {name}")
    assert not runs(command="cd tools && touch pre-commit")
    assert not runs(command="cat note*")
    assert runs(reads=True, file_path="tools/pre-commit")
    assert runs(file_path="code/a.py")
    assert runs(command="touch code/a.py && cat src/*")


def test_no_approval_lets_it_change_its_own_files(project):
    (project / "alias").symlink_to("rules/extra.yaml")
    runs = agent(project, approver=lambda request: True)
    for name in ("rules/extra.yaml", "alias", "logs.db", "logs.db-wal", "audit.jsonl"):
        assert not runs(file_path=name), name
        assert not runs(command=f"rm {name}"), name
        assert runs(reads=True, file_path=name), name
    for command in (
        "mv rules old",
        "rm -r rules",
        "sed -i d rules/*.yaml",
        "cp /tmp/extra.yaml rules",
        "sqlite3 logs.db 'delete from records'",
        "rm ~/.kyvvu/journal.db",
    ):
        assert not runs(command=command), command
    assert runs(file_path="rules/other.yaml")
    assert runs(command="rm -r src && cp a rules && cat rules/extra.yaml")
    assert runs(command="frobnicate")


def test_a_folder_on_the_disk_is_no_branch(project):
    runs = agent(project)
    assert runs(command="git checkout main")
    assert not runs(command="git checkout src")


def test_a_file_may_hold_any_text(project):
    assert agent(project)(file_path="a.bin", content="\0")


def test_a_tool_deletes_a_folder_only_with_an_approval(project):
    (project / "v1.0").mkdir()
    kv = Kyvvu(agent_id="coder", policy_file="coding-agent", project_root=project)
    with kv.task():
        kv.add_step("step.resource", "delete", verb="POST", input={"file_path": "Makefile"})
        with pytest.raises(KyvvuBlockedError, match="An approval would clear it"):
            kv.add_step("step.resource", "delete", verb="POST", input={"file_path": "v1.0"})
