"""`kyvvu template`: the templates that come with Kyvvu."""

from typing import Annotated

from typer import Argument, Typer, echo

from kyvvu_core.events.template import BUNDLED_TEMPLATES, template_path
from kyvvu_core.loading.settings import one_of

template = Typer(help="Inspect the built-in templates.")


@template.command()
def show(name: Annotated[str, Argument(help=", ".join(BUNDLED_TEMPLATES))]) -> None:
    """Print a built-in template."""
    echo(template_path(one_of("template", name, BUNDLED_TEMPLATES)).read_bytes(), nl=False)
