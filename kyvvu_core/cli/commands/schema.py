"""`kyvvu schema`."""

from __future__ import annotations

from enum import Enum
from typing import Annotated

import typer

from kyvvu_core.analysis.schema import file_schema
from kyvvu_core.cli.terminal import errors_as_exit, print_json
from kyvvu_core.plugins import installed_plugins, plugin_manager, rule_types

app = typer.Typer(add_completion=False)


class FileSort(str, Enum):
    manifest = "manifest"
    template = "template"
    steps = "steps"
    test = "test"


@app.command()
def schema(
    sort: Annotated[FileSort, typer.Argument(help="The sort of file.")] = FileSort.manifest,
) -> None:
    """Print a JSON Schema, so that an editor can complete and check a file."""
    with errors_as_exit():
        print_json(
            file_schema(sort.value, rule_types(plugin_manager(installed_plugins())).values())
        )
