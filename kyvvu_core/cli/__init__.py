"""The `kyvvu` command. A subcommand is imported only when it is asked for."""

import gc
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from kyvvu_core.cli import commands
from kyvvu_core.cli.terminal import errors_as_exit
from kyvvu_core.version import __version__


def _added_commands() -> dict[str, Any]:
    """The entry points `kyvvu.commands`. Each names a function or a `typer.Typer`.

    Reading them takes time, so the core's own commands never do.
    """
    from importlib.metadata import entry_points

    return {each.name: each for each in entry_points(group="kyvvu.commands")}


class _Commands(TyperGroup):
    """Finds the subcommands in the `commands` folder, and then those that packages add."""

    modules = {each.name.rstrip("_"): each.name for each in iter_modules(commands.__path__)}

    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(self.modules | _added_commands(), key=lambda name: (name != "try", name))

    def invoke(self, ctx: Any) -> Any:
        with errors_as_exit():
            return super().invoke(ctx)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if name := self.modules.get(cmd_name):
            command = getattr(import_module(f"{commands.__name__}.{name}"), name)
        elif added := _added_commands().get(cmd_name):
            command = added.load()
        else:
            from kyvvu_core.vocabulary.validation import did_you_mean

            hint = did_you_mean(cmd_name, self.list_commands(ctx))
            ctx.fail(f"No such command {cmd_name!r}.{hint}")
        parent = typer.Typer()
        if isinstance(command, typer.Typer):
            # One with a callback, such as `limits`, does something by itself.
            needs_subcommand = command.registered_callback is None
            parent.add_typer(command, name=cmd_name, no_args_is_help=needs_subcommand)
        else:
            parent.command(cmd_name)(command)
        return typer.main.get_group(parent).commands[cmd_name]


app = typer.Typer(
    cls=_Commands,
    help="Stop an AI agent's unsafe step before it runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@errors_as_exit()
def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"kyvvu {__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", "-v", callback=_print_version, is_eager=True, help="Print the version."
)


@app.callback()
def _before_command(version: Annotated[bool, _VERSION] = False) -> None:
    # What was imported stays for good. Searching it for garbage took a fifth of a short command.
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
