"""Lets an integration that serves HTTP accept the keys that `kyvvu keys` makes."""

from collections.abc import Callable

from kyvvu_core.journal import Locations
from kyvvu_core.loading.settings import Settings, read_environment


def agent_key_checker() -> Callable[[str], str | None]:
    """A function that gives the name of an active `agent` key, and None for any other text.

    The keys are those in the journal that `KV_LOG_LOCATION` names, or in the default one.
    """
    # Imported late, since every program imports this module and few call it.
    from kyvvu_core.server.keys import Keys, Role
    from kyvvu_core.server.tables import open_database

    locations = Locations.read(Settings(read_environment()).several("log_location", None))
    keys = Keys(open_database(locations))
    keys.keep_revoked()

    def name_of(secret: str) -> str | None:
        key = keys.find(secret)
        return key.name if key and key.role == Role.agent else None

    return name_of
