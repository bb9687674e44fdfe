"""`kyvvu template`."""

from __future__ import annotations

from typing import Annotated

import typer

from kyvvu_core.cli.terminal import fail
from kyvvu_core.template import BUNDLED_TEMPLATES, template_path
from kyvvu_core.validation import not_one_of

app = typer.Typer(no_args_is_help=True, add_completion=False)


@app.callback()
def template() -> None:
    """Inspect the built-in templates."""


@app.command()
def show(name: Annotated[str, typer.Argument(help=", ".join(BUNDLED_TEMPLATES))]) -> None:
    """Print a built-in template."""
    if name not in BUNDLED_TEMPLATES:
        fail(not_one_of("template", name, BUNDLED_TEMPLATES))
    typer.echo(template_path(name).read_text(encoding="utf-8"), nl=False)
