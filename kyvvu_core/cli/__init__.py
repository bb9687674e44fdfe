"""The `kyvvu` command. One module holds a command."""

from __future__ import annotations

from typing import Annotated

import typer

from kyvvu_core import __version__
from kyvvu_core.cli import doctor, init, reference, template, trial

app = typer.Typer(
    help="Stop an AI agent's unsafe step before it runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("try")(trial.try_policies)
app.command()(init.init)
app.command()(doctor.doctor)
app.command()(reference.rules)
app.add_typer(template.app, name="template")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"kyvvu {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", "-v", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None: ...
