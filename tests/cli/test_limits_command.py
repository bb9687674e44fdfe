"""`kyvvu limits`, on a journal."""

import json
import time
from datetime import datetime

from journal_support import exported, log
from stop_support import acts
from support import client, kyvvu

from kyvvu_core import KyvvuBlockedError

POLICIES = [
    {"name": "Once", "tool": "refund", "limit": {"max": 1, "per": "input.order"}},
    {"name": "Daily", "tool": "refund", "limit": {"max": 50, "sum": "2.5", "window": "1d"}},
    {"name": "Shared", "tool": "refund", "limit": {"max": 9, "scope": "all"}},
]


def refunds(kv, order):
    try:
        with kv.task():
            kv.add_step("step.resource", "refund", verb="POST", input={"order": order})
    except KyvvuBlockedError:
        return False
    return True


def limits(store, *arguments, code=0):
    result = kyvvu("limits", *arguments, "--log-location", store)
    assert result.exit_code == code, result.output
    return result


def test_it_shows_what_is_used_and_frees_one_count_on_record(store):
    kv, other = (client(*POLICIES, log_location=store, agent_id=each) for each in ("a", "b"))
    kv.start_task()
    kv.end_task()
    assert limits(store).stdout == "Nothing is used.\n"
    assert refunds(kv, "A-1") and refunds(kv, 7) and refunds(other, "A-1")
    listed = json.loads(limits(store, "--agent", "a", "--json").stdout)
    used = sorted((each["policy"], each["used"]) for each in listed)
    assert used == [("Daily", "5.0"), ("Once", "1"), ("Once", "1"), ("Shared", "3")]
    daily, shared = (next(it for it in listed if it["policy"] == p) for p in ("Daily", "Shared"))
    frees_at = datetime.fromisoformat(daily["frees_at"].replace("Z", "+00:00")).timestamp()
    assert abs(frees_at - time.time() - 86400) < 600 and shared["frees_at"] is None
    assert "5.0 of 50 in 1d" in limits(store).stdout

    order = ("reset", "--policy", "Once", "--key")
    assert "More than one" in limits(store, *order, "A-1", code=1).stderr
    assert "No count" in limits(store, *order, "A-2", code=1).stderr
    assert "Name the count" in limits(store, "reset", code=1).stderr
    limits(store, "--agent", "b", "reset", code=2)
    assert not refunds(kv, "A-1")
    limits(store, *order, "A-1", "--agent", "a", "--by", "dana", "--reason", "timed out")
    assert [refunds(kv, "A-1"), refunds(kv, 7), refunds(other, "A-1")] == [True, False, False]
    limits(store, *order, "7")
    assert refunds(kv, 7)
    assert "had used 5" in limits(store, "reset", shared["id"][:12]).stdout
    records = exported(store)
    first, _, last = (said for _, said in acts(records))
    assert (first["by"], first["reason"], first["policy"]) == ("dana", "timed out", "Once")
    assert last["count"] == shared["id"] and "A-1" not in str(records)
    log(store, "verify")
