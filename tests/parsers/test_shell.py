"""`shell(command)`. Every command here is only judged, and none is run."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from expressions_support import block, shop

from kyvvu_core.parsers.functions import Parsers
from kyvvu_core.parsers.shell import syntax
from kyvvu_core.parsers.shell.table import RISKS
from kyvvu_core.vocabulary.errors import PolicyLoadError
from kyvvu_core.vocabulary.step import Context

COMMANDS = yaml.safe_load(Path(__file__).with_name("shell_commands.yaml").read_bytes())
PARSER = Parsers().parser("shell")
HARMLESS = "policies: [{name: p, tool: read, require: 'shell(input.command).risks == []'}]\n"


def shell(*arguments, root="/project"):
    return PARSER.parse(Context("a", project_root=root), *arguments).answer


@pytest.mark.parametrize("sort", COMMANDS)
def test_each_command_is_of_its_sort(sort):
    def is_right(answer):
        if sort == "unknown":
            return answer["unknown"] and answer["risks"] == list(RISKS)
        if sort == "harmless":
            return not answer["risks"]
        return sort in answer["risks"] and not answer["unknown"]

    answers = {command: shell(command) for command in COMMANDS[sort]}
    assert {command: each for command, each in answers.items() if not is_right(each)} == {}


def test_the_programs_and_files():
    answer = shell("cd src && sudo env A=1 grep -n 'a b' x.py ../y.py | tee /tmp/out > \"$PWD/z\"")
    names = [each["name"] for each in answer["programs"]]
    assert names == ["cd", "sudo", "env", "grep", "tee"]
    assert answer["programs"][3]["args"] == ["-n", "a b", "x.py", "../y.py"]
    assert answer["reads"] == ["src/x.py", "y.py"]
    assert answer["writes"] == ["/tmp/out", "src/z"]
    assert answer["risks"] == ["privilege"]


def test_a_list_is_one_program_and_a_folder_is_where_it_starts():
    assert shell(["echo", "a; rm -r b"])["risks"] == []
    assert shell(["bash", "-lc", "rm -r b"])["risks"] == ["destroy"]
    assert shell("touch a", "docs")["writes"] == ["docs/a"]
    assert shell("touch a", "/etc")["risks"] == ["outside"]
    assert shell("touch a", "~")["unknown"]


def test_other_roots():
    assert shell("touch a", root=None)["risks"] == []
    assert shell("touch ../a", root=None)["risks"] == ["outside"]
    assert shell("touch src/a", root=r"C:\app")["risks"] == []
    assert shell("touch ../a", root=r"C:\app")["risks"] == ["outside"]
    assert shell("touch ../a", root="/tmp/work/app")["risks"] == ["outside"]
    assert shell("touch a /home/.github/app/b", root="/home/.github/app")["risks"] == []


def test_a_block_says_why():
    kv = shop(HARMLESS)
    assert "risks are destroy, publish" in str(block(kv, "read", command="git push -f"))
    assert "is not in the table" in str(block(kv, "read", command="frobnicate"))


def test_a_manifest_extends_the_table():
    kv = shop(
        HARMLESS
        + """parsers:
  shell:
    programs:
      acme: {operands: read*}
      acme ship: publish
      curl: none
      go get: {options: {-x: text}}
      rm: {with_option: {-v: privilege}}
    files: {credentials: [vault/]}
"""
    )
    assert not block(kv, "read", command="acme a.txt && rm a.txt && curl a.test")
    for command in (
        "acme ship",
        "acme vault/a",
        "rm -v a",
        "rm -r a",
        "rm /etc/a",
        "curl -T .env",
        "go get a",
    ):
        assert block(kv, "read", command=command), command
    assert block(shop(HARMLESS), "read", command="acme a.txt")


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("programs: {acme: destory}", "Did you mean 'destroy'"),
        ("programs: {acme: {operands: reed*}}", "Did you mean 'read'"),
        ("programs: {acme: {operands: read}}", "put * after exactly one role"),
        ("programs: {acme: {options: {o: write}}}", "with their dashes"),
        ("programs: {acme: {with_argument: {'(': ci}}}", "RE2 rejects"),
        ("programs: {acme: {risks: ci}}", "Did you mean 'risk'"),
        ("programs: {'acme | beta': ci}", "no space around"),
        ("files: {credentials: [~/.acme]}", "write the end of a path"),
    ],
)
def test_a_mistake_in_the_table_has_its_place(addition, message):
    with pytest.raises(PolicyLoadError) as refused:
        shop(f"{HARMLESS}parsers:\n  shell:\n    {addition}")
    assert message in str(refused.value)
    assert ".yaml:5]" in str(refused.value)


@pytest.mark.parametrize("piece", ["$(", "(", "{ ", '"$(', "${a:-", "a|", "a=(", "sh -c ", "eval "])
def test_a_megabyte_is_refused_unparsed(piece, mocker):
    parser = mocker.patch.object(syntax, "_idle", [mocker.Mock()])[0]
    assert shell(piece * (2**20 // len(piece)))["unknown"] == "it is too long to follow"
    assert not parser.parse.called


@pytest.mark.parametrize(
    "command",
    [
        "$(" * 5000 + "ls" + ")" * 5000,
        "env " * 5000 + "ls",
        "a=(" * 10_000,
        "echo " + "{a,b}" * 50,
        "a=xx; " + "a=$a$a; " * 100,
        "for a in 1 2 3 4 5 6 7 8 9; do " * 12 + "ls" + "; done" * 12,
        ":() { :|:& }; :",
    ],
    ids=lambda command: command[:12],
)
def test_what_would_grow_without_end_is_unknown(command):
    assert shell(command)["unknown"]


def test_many_wildcards_make_few_spellings():
    assert len(PARSER._knowledge.sorter._spellings(".*/" * 1000)) < 2000
    assert shell("cat ~/.*/id*")["risks"] == ["credentials"]


def test_a_long_file_can_be_written():
    assert shell("cat > a.py <<'EOF'\n" + "print('é', a | b)\n" * 15_000 + "EOF")["risks"] == []


def test_fuzzing_finds_no_crash_and_runs_nothing(monkeypatch, tmp_path):
    for module, name in [(subprocess, "Popen"), (os, "system"), (os, "posix_spawn"), (os, "fork")]:
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("a process was started"))
    commands = [command for each in COMMANDS.values() for command in each]
    pieces = [*"'\"`\\$(){}[]<>|&;#*~=\n\0\ud800é ", "<<", "$(", "${", "--", " -", "\ufdd0"]
    rng = random.Random(17)
    context = Context("a", project_root=str(tmp_path), resolve_links=os.path.realpath)
    before = set(tmp_path.iterdir())
    for _ in range(int(os.environ.get("SHELL_ROUNDS", 4000))):
        text = rng.choice(commands)
        for _ in range(rng.randint(1, 4)):
            at, other = rng.randint(0, len(text)), rng.choice(commands)
            new = rng.choice([rng.choice(pieces), other[rng.randint(0, len(other)) :], ""])
            text = text[:at] + new + text[at + rng.choice([0, 0, 1, 5]) :]
        answer = PARSER.parse(context, text).answer
        assert not answer["unknown"] or answer["risks"] == list(RISKS), text
    assert set(tmp_path.iterdir()) == before


def test_the_parser_is_imported_when_first_needed():
    code = "import sys; from kyvvu_core.api import Kyvvu; sys.exit('tree_sitter' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
