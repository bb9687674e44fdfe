import time

import pytest
from journal_support import exported, log
from limit_race import POLICIES, TOTAL, race
from support import client

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_processes_that_race_and_are_killed_use_a_limit_exactly(store):
    kv = client(*POLICIES, log_location=store)
    race(lambda number: kv)
    calls = [each for each in exported(store) if each["step_name"] == "pay"]
    assert sum(each["meta"]["kyvvu.eval"]["action"] == "allow" for each in calls) == TOTAL
    ledger = kv.agent.journal.store.ledger
    for policy in ("each", "all"):
        assert sum(count.used for count in ledger.counts(time.time(), policy)) == TOTAL
    log(store, "verify")
