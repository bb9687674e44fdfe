"""Eight processes of eight threads spend under two limits, while some of them are killed."""

import multiprocessing
import os
import signal
import threading
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

from kyvvu_core import KyvvuBlockedError

fork = multiprocessing.get_context("fork")
PROCESSES = THREADS = 8
KILLS, CUSTOMERS, CALLS_EACH, TOTAL = 4, 4, 60, 200
POLICIES = [
    {"name": "each", "tool": "pay", "limit": {"max": CALLS_EACH, "per": "input.customer"}},
    {"name": "all", "tool": "pay", "limit": {"max": TOTAL, "sum": "input.amount", "window": "1d"}},
]


def race(new_client):
    """`new_client(number)` is called in each process, and gives a client under `POLICIES`.

    Asserts that no limit is passed, and that only the killed calls leave room unused. Gives the
    number of calls that ran.
    """
    start, deaths = fork.Barrier(PROCESSES), fork.Value("i", KILLS)

    def spend(kv, number):
        @kv.step("step.resource", "POST")
        def pay(customer, amount):
            note("ran.txt", customer)
            # Its other threads die wherever they are, as in the middle of a transaction.
            if number < PROCESSES and deaths.value and next(calls) == 6:
                with deaths.get_lock():
                    dies, deaths.value = deaths.value > 0, max(deaths.value - 1, 0)
                if dies:
                    os.kill(os.getpid(), signal.SIGKILL)

        with kv.task():
            # One customer at a time, so that the first three reach their own limit.
            for customer in range(CUSTOMERS):
                with suppress(KyvvuBlockedError):
                    while True:
                        pay(customer, 1)
        note("done.txt", number)

    def work(number):
        kv = new_client(number)
        if number < PROCESSES:
            start.wait(60)
        threads = [threading.Thread(target=spend, args=(kv, number)) for _ in range(THREADS)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        kv.flush(timeout=30)

    def run(numbers):
        workers = [fork.Process(target=work, args=(number,), daemon=True) for number in numbers]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(120)
        return Counter(worker.exitcode for worker in workers)

    calls = count()
    ends = run(range(PROCESSES))
    assert set(ends) == {0, -signal.SIGKILL}
    ran = notes("ran.txt")
    assert run([PROCESSES]) == {0: 1} and notes("ran.txt") == ran, "A restart found room"
    assert Counter(notes("done.txt").values())[THREADS] >= ends[0] + 1, "A thread raised"
    assert max(ran.values()) <= CALLS_EACH
    assert TOTAL - ends[-signal.SIGKILL] * (THREADS - 1) <= ran.total() <= TOTAL
    return ran.total()


def note(file, value):
    with open(file, "a") as opened:
        opened.write(f"{value}\n")


def notes(file):
    return Counter(Path(file).read_text().split())
