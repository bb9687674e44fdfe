"""The manual's examples run, its links lead somewhere, and it stays short.

Each page runs in a folder that has the manifests of docs/examples. A code block whose first line
is `# name.yaml` is saved under that name. The `python` blocks run as one script, under pytest if
they have tests, and a `text` block after one must be among what that prints. Then each `kyvvu`
or `sed` line of the `sh` blocks runs. A line that ends in `# exits N` must exit with N. A block
that follows `<!-- not run: why -->` is left out.
"""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, kyvvu

from kyvvu_core.rules import RULE_TYPES

DOCS = ROOT / "docs"
EXAMPLES = DOCS / "examples"
MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\s*)?^```(\w*)\n(.*?)^```", re.S | re.M)


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    found = BLOCK.findall(read(page))
    return [
        code for skipped, its_language, code in found if its_language == language and not skipped
    ]


def links(page):
    """Each as the file that it leads to, and the anchor in that."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)", BLOCK.sub("", read(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read(page)), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def run(*command, expected=0):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PYTHONPATH": str(EXAMPLES)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == expected, f"{command[-1]}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@each_of(PAGES)
def test_the_examples_on_a_page_run(page):
    for name in ("refunds.yaml", "shop.yaml"):
        shutil.copy(EXAMPLES / name, name)
    for code in blocks(page, "yaml"):
        if name := re.match(r"# ([\w.-]+\.yaml)\n", code):
            Path(name[1]).write_text(code, encoding="utf-8")
    if script := "\n".join(blocks(page, "python")):
        Path("page.py").write_text(script, encoding="utf-8")
        runner = ["-m", "pytest"] if re.search("^(def test|class Test)", script, re.M) else []
        printed = run(sys.executable, *runner, "page.py")
        for shown in blocks(page, "text"):
            assert " ".join(shown.split()) in " ".join(printed.split())
    for line in re.findall(r"^(?:kyvvu|sed) .*", "".join(blocks(page, "sh")), re.M):
        exits = re.search(r"# exits (\d)", line)
        run("sh", "-c", line, expected=int(exits[1]) if exits else 0)


@each_of(sorted(EXAMPLES.glob("*.py")))
def test_an_example_script_runs(page):
    run(sys.executable, str(page))


def test_the_example_manifests_pass_their_tests():
    result = kyvvu("test", str(EXAMPLES))
    assert result.exit_code == 0, result.stdout


def test_each_recipe_is_a_manifest_that_has_a_test():
    tests = (EXAMPLES / "recipes").glob("*.kyvvu.yaml")
    tested = [read(test.with_name(test.name.replace(".kyvvu", ""))) for test in tests]
    for code in blocks(DOCS / "guides" / "recipes.md", "yaml"):
        assert any(re.sub(r"\A# .*\n", "", code) in manifest for manifest in tested), code


@each_of(PAGES)
def test_the_links_on_a_page_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


def test_the_index_links_to_every_page():
    index = DOCS / "README.md"
    assert set(MANUAL) - {target for target, _ in links(index)} == {index}


@each_of(sorted((DOCS / "guides").glob("*.md")))
def test_a_guide_is_short_and_starts_with_code(page):
    assert len(read(page).split()) < 900
    assert re.match(r"(#+ .*\n\n)+(<!--.*\n)?```", read(page))


def test_the_manual_is_short():
    assert sum(len(read(page).split()) for page in MANUAL) <= 22_000


def test_the_rule_table_lists_exactly_the_rules():
    table = read(DOCS / "reference" / "rules.md").split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*?\|", table, re.M)))
    assert sorted(listed) == sorted(RULE_TYPES)


def test_the_rule_reference_has_each_rule_and_names_only_pages_that_exist():
    printed = kyvvu("rules").stdout
    assert re.findall(r"^## `(\w+)`", printed, re.M) == list(RULE_TYPES)
    assert all((ROOT / page).exists() for page in re.findall(r"[\w/-]+\.md", printed))


@pytest.mark.parametrize(
    "package",
    [
        "kyvvu_claude",
        "kyvvu_core",
        "kyvvu_crewai",
        "kyvvu_langchain",
        "kyvvu_openai",
        "kyvvu_pydantic_ai",
    ],
)
def test_the_api_page_lists_exactly_the_public_names(package):
    section = read(DOCS / "reference" / "api.md").split(f"## `{package}`")[1].split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^[- ] .*", section, re.M)))
    module = importlib.import_module(package)
    assert sorted(listed) == sorted(set(module.__all__) - {"__version__"})
    assert all(hasattr(module, name) for name in module.__all__)
