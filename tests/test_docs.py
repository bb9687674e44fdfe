"""The manual's examples run.

On each page, in order and in one folder: a code block whose first line is `# name.yaml` is
saved under that name, the `python` blocks run as one script, and then each `kyvvu ...` line
of the `sh` blocks runs. A line that ends in `# exits N` must exit with N. A block that follows
`<!-- not run: why -->` is left out.
"""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, kyvvu

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\s*)?^```(\w*)\n(.*?)^```", re.S | re.M)


def run(*command, expected=0):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    modules = str(ROOT / "docs" / "examples")
    environment = {**os.environ, "PATH": path, "PYTHONPATH": modules}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == expected, f"{command[-1]}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run(page):
    text = page.read_text(encoding="utf-8")
    blocks = [(language, code) for skipped, language, code in BLOCK.findall(text) if not skipped]
    for _, code in blocks:
        if name := re.match(r"# ([\w./-]+\.yaml)\n", code):
            Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(name[1]).write_text(code, encoding="utf-8")
    if script := "\n".join(code for language, code in blocks if language == "python"):
        Path("page.py").write_text(script, encoding="utf-8")
        run(sys.executable, "page.py")
    for code in (code for language, code in blocks if language == "sh"):
        for line in re.findall(r"^kyvvu .*", code, re.M):
            exits = re.search(r"# exits (\d)", line)
            run("sh", "-c", line, expected=int(exits[1]) if exits else 0)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", text)):
        assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize(
    "script", sorted((ROOT / "docs" / "examples").glob("*.py")), ids=lambda path: path.name
)
def test_an_example_script_runs(script):
    """Each asserts what it shows."""
    run(sys.executable, str(script))


def test_the_rule_reference_is_what_the_declarations_give():
    assert (ROOT / "docs" / "rules.md").read_text(encoding="utf-8") == kyvvu("rules").stdout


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
    section = (ROOT / "docs" / "api.md").read_text().split(f"## `{package}`")[1].split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*?\|", section, re.M)))
    module = importlib.import_module(package)
    assert sorted(listed) == sorted(set(module.__all__) - {"__version__"})
    assert all(hasattr(module, name) for name in module.__all__)
