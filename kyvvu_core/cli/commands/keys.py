"""`kyvvu keys`: who may use the server."""

from typing import Annotated

from typer import Argument, Option, Typer, echo

from kyvvu_core.cli.options import AsJson, LogLocation, locations
from kyvvu_core.cli.terminal import print_json, print_table, say
from kyvvu_core.journal.record import timestamp
from kyvvu_core.server.keys import Key, Keys, Role
from kyvvu_core.server.tables import open_database
from kyvvu_core.vocabulary.values import JsonObject

keys = Typer(help="Create, list and revoke the keys of `kyvvu serve`.")


def _open_keys(log_location: str | None) -> Keys:
    stored = Keys(open_database(locations(log_location), full_sync=True))
    stored.keep_revoked()
    return stored


@keys.command()
def create(
    name: Annotated[str, Argument(help="An agent's agent_key, or a person's name.")],
    role: Annotated[Role, Option(help="An approver is a viewer who can also answer.")],
    group: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A group that the approver is in. Repeatable."),
    ] = None,
    log_location: LogLocation = None,
) -> None:
    """Print a new key. Only its hash is stored, so it cannot be shown again."""
    echo(_open_keys(log_location).create(name, role, group or ()))


@keys.command("list")
def list_keys(as_json: AsJson = False, log_location: LogLocation = None) -> None:
    """List the keys. A key's id is the first 8 characters after KvKey-."""
    found = _open_keys(log_location).all()
    if as_json:
        return print_json(list(map(_as_json, found)))
    heading, rows = ("ID", "ROLE", "CREATED", "STATE", "NAME"), map(_row, found)
    print_table("{:<8}  {:<8}  {:<10}  {:<7}  {}", heading, rows, "There are no keys yet.")


def _row(key: Key) -> tuple[str, ...]:
    state = "active" if key.revoked is None else "revoked"
    groups = f" ({', '.join(key.groups)})" if key.groups else ""
    return key.id, key.role, timestamp(key.created)[:10], state, key.name + groups


def _as_json(key: Key) -> JsonObject:
    times = {"created": timestamp(key.created), "revoked": key.revoked and timestamp(key.revoked)}
    return {"id": key.id, "name": key.name, "role": key.role, "groups": key.groups, **times}


@keys.command()
def revoke(
    which: Annotated[str, Argument(metavar="NAME|ID", help="As `kyvvu keys list` shows it.")],
    log_location: LogLocation = None,
) -> None:
    """Revoke the key with that id, or every key of that name. Its sessions end too."""
    for key in _open_keys(log_location).revoke(which):
        say(f"Revoked {key.id}, the {key.role} key of {key.name}.")
