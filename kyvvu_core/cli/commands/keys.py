"""`kyvvu keys`."""

from __future__ import annotations

from typing import Annotated

import typer

from kyvvu_core.cli.journal_options import LogLocation, locations
from kyvvu_core.cli.terminal import AsJson, print_json, say
from kyvvu_core.journal.record import timestamp
from kyvvu_core.server.keys import Keys, Role
from kyvvu_core.server.tables import open_database

app = typer.Typer(no_args_is_help=True, add_completion=False)


@app.callback()
def keys() -> None:
    """Create, list and revoke the keys of `kyvvu serve`."""


def _keys(log_location: str | None) -> Keys:
    return Keys(open_database(locations(log_location), full_sync=True))


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="An agent's agent_key, or a person's name.")],
    role: Annotated[Role, typer.Option(help="An approver is a viewer who can also answer.")],
    log_location: LogLocation = None,
) -> None:
    """Print a new key. Only its hash is stored, so it cannot be shown again."""
    typer.echo(_keys(log_location).create(name, role))


@app.command("list")
def list_keys(as_json: AsJson = False, log_location: LogLocation = None) -> None:
    """List the keys. A key's id is the first 8 characters after KvKey-."""
    found = _keys(log_location).all()
    if as_json:
        return print_json(
            [
                {
                    "id": key.id,
                    "name": key.name,
                    "role": key.role,
                    "created": timestamp(key.created),
                    "revoked": key.revoked and timestamp(key.revoked),
                }
                for key in found
            ]
        )
    say("ID        ROLE      CREATED     STATE    NAME" if found else "There are no keys yet.")
    for key in found:
        state = "active" if key.revoked is None else "revoked"
        created = timestamp(key.created)[:10]
        say(f"{key.id}  {key.role:<8}  {created}  {state:<7}  {key.name}", whole=True)


@app.command()
def revoke(
    which: Annotated[str, typer.Argument(metavar="NAME|ID", help="As `kyvvu keys list` shows it.")],
    log_location: LogLocation = None,
) -> None:
    """Revoke the key with that id, or every key of that name. Its sessions end too."""
    for key in _keys(log_location).revoke(which):
        say(f"Revoked {key.id}, the {key.role} key of {key.name}.")
