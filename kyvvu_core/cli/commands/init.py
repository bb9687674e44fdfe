"""`kyvvu init`: a first project, copied from the `scaffold` folder."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from kyvvu_core.cli.terminal import fail, say

# Packaged under plain names, since build tools skip dot files and would import `agent.py`.
_FILES = {
    "agent.py": "agent.py.txt",
    "policies.yaml": "policies.yaml",
    "policies.kyvvu.yaml": "tests.yaml",
    "README.md": "README.md",
    ".env.example": "env.txt",
    ".gitignore": "gitignore.txt",
}
_ESSENTIAL = ("agent.py", "policies.yaml", "policies.kyvvu.yaml")


def init(
    directory: Annotated[Path, Argument(help="Where to write the project.")] = Path(),
) -> None:
    """Write a small offline agent, its policies and their test. Never overwrites a file."""
    there = [name for name in _FILES if os.path.lexists(directory / name)]
    if taken := [name for name in there if name in _ESSENTIAL]:
        fail(f"{directory / taken[0]} already exists, so nothing was written.")
    directory.mkdir(parents=True, exist_ok=True)
    for name in _FILES.keys() - there:
        with open(directory / name, "xb") as file:
            file.write((Path(__file__).parents[1] / "scaffold" / _FILES[name]).read_bytes())
    # Only now, so that a closed pipe cannot leave half a project.
    for name in _FILES:
        say(str(directory / name), "kept   " if name in there else "wrote  ")
    say()
    say(f"python {shlex.quote((directory / 'agent.py').as_posix())}", "Run it:  ", whole=True)
    test = shlex.quote((directory / "policies.kyvvu.yaml").as_posix())
    say(f"kyvvu test {test}", "Test it: ", whole=True)
