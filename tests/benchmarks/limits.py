"""A step under a daily sum: beside Dogwood's decision, and after ten claims and a million."""

import itertools
import random
import sys
import time
from decimal import Decimal
from pathlib import Path
from statistics import median

import jobs

ACCOUNTS, CLAIMS, MANY = 50, 1000, 1_000_000
DOGWOOD_SCHEMA = """namespace Agent {
    entity User; entity Bank;
    type TransferInput = {account: String, amount: Long};
    action "Transfer" appliesTo {principal: User, resource: Bank, context: {input: TransferInput}};
}"""
DOGWOOD_POLICY = """permit (principal, action, resource);
forbid (principal, action == Agent::Action::"Transfer", resource) when temporal {
    exists (total: Long). ((sum a for (a: Long), (t: Timepoint). where (formerly within 24h (
        Agent::Action::"Transfer"::request{input.account: context.input.account, input.amount: a}
        && tp(t)))) == total && total > 5000)
};"""


def our_transfer(store="none", most=5000):
    """A client in a task, and its function that says whether a transfer ran."""
    from kyvvu_core import Kyvvu, KyvvuBlockedError

    limit = {"max": most, "sum": "input.amount", "per": "input.account", "window": "1d"}
    policy = {"name": "daily", "tool": "transfer", "limit": limit}
    kv = Kyvvu(agent_id="bench", policies=[policy], log_location=store)
    kv.start_task()

    @kv.step("step.resource", "POST")
    def transfer(account, amount):
        return True

    def ran(account, amount):
        try:
            return transfer(account, amount)
        except KyvvuBlockedError:
            return False

    return kv, ran


def their_transfer():
    from dogwood.native import NativeAuthorizer

    ask = NativeAuthorizer(DOGWOOD_POLICY, DOGWOOD_SCHEMA).authorize_request
    parties = ("Agent::Action::Transfer", 'Agent::User::"u"', 'Agent::Bank::"b"')
    return lambda account, amount: ask(*parties, {"account": account, "amount": amount}) == "Allow"


def one_round(engine, seed):
    """The 100 calls around the 1,000th are timed. Two pass the limit, each on a new account."""
    rng = random.Random(seed)
    transfer = our_transfer()[1] if engine == "kyvvu_core" else their_transfer()
    calls = [(f"a{rng.randrange(ACCOUNTS)}", rng.randint(1, 99)) for _ in range(CLAIMS + 50)]
    calls[-70], calls[-20] = ("large", 5001), ("larger", 9000)
    verdicts = list(itertools.starmap(transfer, calls[:-100]))
    began = time.process_time()
    verdicts += itertools.starmap(transfer, calls[-100:])
    return {"microseconds": (time.process_time() - began) / 100 * 1e6, "verdicts": verdicts}


def beside_dogwood(options, folder):
    from side_by_side import workers

    with workers(Path(__file__).name, options, folder) as pair:
        rounds = [[worker(seed=seed) for worker in pair] for seed in range(options.rounds)]
    if any(one["verdicts"] != other["verdicts"] or all(one["verdicts"]) for one, other in rounds):
        raise SystemExit("Verdicts differ, or nothing was blocked")
    ours, theirs = (median(pair[side]["microseconds"] for pair in rounds) for side in (0, 1))
    print(
        f"After {CLAIMS:,} claims, Dogwood's decision: {theirs:.1f} µs. "
        f"Our whole step: {ours:.1f} µs, {theirs / ours:.1f}x (target 5x)"
    )


def with_claims(store, count):
    """A transfer whose one account has that many claims in its window.

    A million steps would take minutes, so all but the first claim are put straight in the ledger.
    """
    kv, transfer = our_transfer(store, most=10**12)
    transfer("a", 1)
    journal_store, first = kv.agent.journal.store, time.time() - 3600
    if store == "none":
        [held] = journal_store.ledger._counts.values()
        held.__init__()
        for number in range(count):
            held.add(Decimal(1), first + number / 1000, 86_400)
    else:
        change = journal_store.database.change
        change("DELETE FROM kyvvu_claims")
        change(
            f"""INSERT INTO kyvvu_claims WITH RECURSIVE numbers (n) AS
                (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count - 1})
            SELECT id, {first} + n / 1000.0, CAST(n AS TEXT) FROM numbers, kyvvu_counts"""
        )
        change("UPDATE kyvvu_counts SET total = ?", str(count))
    stopped = kv.runner.turn().open().tool("transfer", {"account": "a", "amount": 10**12}).check()
    assert stopped.violated[0].findings[0].values[-1].value == count
    return transfer


def after_a_million(name, stores, rounds, steps=100):
    def microseconds(transfer):
        began = time.perf_counter()
        assert all(transfer("a", 1) for _ in range(steps))
        return (time.perf_counter() - began) / steps * 1e6

    pair = [with_claims(store, count) for store, count in zip(stores, (10, MANY), strict=True)]
    times = [list(map(microseconds, pair)) for _ in range(3 * rounds)]
    few, many = map(median, zip(*times, strict=True))
    print(
        f"{name}, wall time: {few:.1f} µs after ten claims, {many:.1f} µs after a million, "
        f"{many / few:.2f}x (target 1.3x at most)"
    )


def main():
    sys.path.append(str(Path(__file__).parents[1]))
    import postgres_server
    from side_by_side import setting

    with setting(__doc__, peer="dogwood-py==0.0.12") as (options, folder):
        beside_dogwood(options, folder)
        after_a_million("Memory", ["none", "none"], options.rounds)
        after_a_million("SQLite", [str(folder / "a.db"), str(folder / "b.db")], options.rounds)
        if postgres_server.BINARIES:
            with postgres_server.running(options="") as server:
                stores = [server.new_database(), server.new_database()]
                after_a_million("PostgreSQL", stores, options.rounds)


if __name__ == "__main__":
    # It is its own worker, in our environment and in Dogwood's.
    jobs.serve(one_round) if sys.argv[1:] in (["kyvvu_core"], ["kyvvu"]) else main()
