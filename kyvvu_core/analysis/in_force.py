"""Which policies were in force when a record was made."""

from collections.abc import Iterable
from functools import lru_cache

from kyvvu_core.journal import policy_sets
from kyvvu_core.journal.database import Database
from kyvvu_core.journal.policy_sets import RecordedPolicy, RecordedSet
from kyvvu_core.policies.manifest import PolicySet, policies_digest


class PoliciesInForce:
    """Asks the journal, and also knows the `given` sets, which an older journal cannot describe."""

    def __init__(self, database: Database, given: Iterable[PolicySet] = ()) -> None:
        self._database = database
        self._given = {policies_digest(each): each for each in given}
        self.policies = lru_cache(maxsize=1024)(self._policies)
        """Those of an agent's set with that digest. None if they are not known."""

    def _policies(self, agent_id: str, digest: str) -> list[RecordedPolicy] | None:
        if digest in self._given:
            described = policy_sets.describe(self._given[digest], agent_id)
            return RecordedSet.model_validate(described).policies
        found = policy_sets.find(self._database, agent_id, digest)
        return found.policies if found else None
