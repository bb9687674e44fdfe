"""`kyvvu template`: the templates that come with Kyvvu."""

from typing import Annotated

from typer import Argument, Typer, echo

from kyvvu_core.events.built_in import template_packages, template_path
from kyvvu_core.loading.settings import one_of

template = Typer(help="Inspect the built-in templates.")


@template.command()
def show(name: Annotated[str, Argument(help="decorator, or an integration's name")]) -> None:
    """Print a built-in template."""
    echo(template_path(one_of("template", name, template_packages())).read_bytes(), nl=False)
