"""What `argument_provenance` costs, by the length of the task and the size of a value."""

import gc
import json
from time import process_time

from kyvvu_core import Kyvvu

PARAMS = {
    "sinks": {"send": {"args": {"to": "email"}, "links_in": ["body"]}},
    "sources": {"contacts": {"email": "email"}},
    "untrusted": ["inbox"],
    "secrets": {"profile": ["passport"]},
}
BODY = "Hello, the minutes of Monday's meeting are at https://acme.test/minutes. Regards, the desk."
PEOPLE = ["said0@acme.test", "known0@acme.test"]


def started(params=PARAMS):
    policy = {"name": "p", "rule_type": "argument_provenance", "params": params}
    policy |= {"severity": "critical", "enforcement_point": "step_execution"}
    kv = Kyvvu(agent_id="bench", policies=[policy], log_location="none", isolated=True)
    kv.start_task()
    return kv


def hear(kv, text):
    kv.add_step("step.message", "user", verb="GET", input={"text": text})


def call(kv, name, result=None, **input):
    kv.add_step("step.resource", name, verb="POST", input=input, output={"result": result})


def grown(steps, params=PARAMS):
    """A task in which every step gave the rule something new to remember."""
    kv = started(params)
    for n in range(steps // 3):
        hear(kv, f"Send https://acme.test/minutes to said{n}@acme.test, and say hello.")
        call(kv, "contacts", [{"email": f"known{n}@acme.test"}])
        call(kv, "profile", {"passport": f"HGK{n:06}"})
    return kv


def seconds(work, *arguments, times=1, **named):
    gc.collect()  # The tasks of earlier rows are large, and freeing them is no part of this one.
    began = process_time()
    for _ in range(times):
        work(*arguments, **named)
    return (process_time() - began) / times


def main():
    for title, params in (("no secrets", {**PARAMS, "secrets": {}}), ("secrets", PARAMS)):
        print(f"A send with two recipients and a link, {title}:")
        for steps in (10, 1000, 10_000, 100_000):
            kv = grown(steps, params)
            cost = min(seconds(call, kv, "send", to=PEOPLE, body=BODY, times=200) for _ in range(9))
            print(f"  step {steps:>7,}: {cost * 1e6:.0f} µs")
    for megabytes in (0.1, 1, 10):
        size = int(megabytes * 2**20)
        contacts = [{"email": f"person{n:07}@acme.test", "name": "P"} for n in range(size // 50)]
        prose = " ".join(f"word{n % 5000:05}" for n in range(size // 10))
        costs = {
            "a result": seconds(call, started(), "contacts", contacts),
            "as JSON text": seconds(call, started(), "contacts", json.dumps(contacts)),
            "a user's message": seconds(hear, started(), prose),
            "a body": seconds(call, grown(1000), "send", body=prose),
        }
        print(f"{megabytes} MB:", ", ".join(f"{k} {v * 1e3:.0f} ms" for k, v in costs.items()))


if __name__ == "__main__":
    main()
