"""`kyvvu template`."""

from __future__ import annotations

from typing import Annotated

import typer

from kyvvu_core.events.template import BUNDLED_TEMPLATES, template_path
from kyvvu_core.loading.settings import one_of

app = typer.Typer(no_args_is_help=True, add_completion=False)


@app.callback()
def template() -> None:
    """Inspect the built-in templates."""


@app.command()
def show(name: Annotated[str, typer.Argument(help=", ".join(BUNDLED_TEMPLATES))]) -> None:
    """Print a built-in template."""
    typer.echo(template_path(one_of("template", name, BUNDLED_TEMPLATES)).read_bytes(), nl=False)
