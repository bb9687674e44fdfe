"""A step's cost where it could jump: other interfaces, odd inputs, and ten times the size."""

import asyncio
import contextlib
import gc
import random
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import workload
from pydantic import BaseModel

from kyvvu_core import Kyvvu, KyvvuBlockedError

URL = "https://api.corp.test/v1/items"
STEPS = 2000


class Line(BaseModel):
    sku: str
    count: int


class Order(BaseModel):
    customer: str
    lines: list[Line]


def client(policies=None):
    policies = workload.policies(100) if policies is None else policies
    policies = [each for each in policies if each["rule_type"] != "max_consecutive_same_type"]
    kv = Kyvvu(
        agent_id="bench",
        declared_tools=list(workload.TOOLS),
        policies=policies,
        log_location="none",
        isolated=True,
    )
    kv.start_task()
    return kv


def tool(kv):
    return kv.step("step.resource", "GET", step_name="search_docs")(lambda text, url=URL: None)


def timed(label, steps, work, *arguments):
    work(*arguments)
    gc.collect()  # Or one case pays for a collection of what all the earlier ones left.
    began = time.process_time()
    work(*arguments)
    print(f"| {label} | {(time.process_time() - began) / steps * 1e6:,.1f} µs |", flush=True)


def each(label, function, values):
    def work():
        for value in values:
            with contextlib.suppress(KyvvuBlockedError):
                function(value)

    timed(label, len(values), work)


def denying(count, severity="critical"):
    return [
        {
            "name": f"pattern {number}",
            "rule_type": "not",
            "params": {
                "condition": {
                    "rule_type": "field_matches_regex",
                    "params": {
                        "field": "input.text",
                        "pattern": rf"(?i)\bword{number}\b|key{number}=\w+",
                    },
                }
            },
            "severity": severity,
            "enforcement_point": "step_execution",
        }
        for number in range(count)
    ]


def overlapping(count):
    @client().step("step.resource", "GET", step_name="search_docs")
    async def search(text, url=URL):
        await asyncio.sleep(0)

    async def at_once():
        for _ in range(max(STEPS // count, 1)):
            await asyncio.gather(*(search("x") for _ in range(count)))

    timed(
        f"async, {count:,} at once, with asyncio's own cost",
        max(STEPS, count),
        lambda: asyncio.run(at_once()),
    )


def threaded(texts, count):
    kv = client()
    search, task_id = tool(kv), kv.current_task_id
    with ThreadPoolExecutor(count, initializer=kv.resume_task, initargs=[task_id]) as pool:
        shares = [texts[start::count] for start in range(count)]
        timed(
            f"{count} threads on one task",
            len(texts),
            lambda: list(pool.map(lambda share: list(map(search, share)), shares)),
        )


def main():
    warnings.simplefilter("ignore")
    rng = random.Random(0)
    texts = [text.replace("rm -rf", "") for _, text, _ in workload.calls(STEPS, 0)]
    print("| At about 100 policies | Each step |\n|---|--:|")
    each("`@kv.step`", tool(client()), texts)
    kv, host = client(), {"target": {"host": URL}}
    each(
        "`add_step`",
        lambda text: kv.add_step(
            "step.resource", "search_docs", verb="GET", input={"text": text}, properties=host
        ),
        texts,
    )
    each(
        "`add_step`, properties that differ on every call",
        lambda number: kv.add_step(
            "step.resource",
            "search_docs",
            verb="GET",
            properties={
                "target": {"host": f"h{rng.random()}.corp.test"},
                "cost": rng.random(),
                "data": {"classification": str(rng.random())},
            },
        ),
        texts,
    )
    for count in (1, 1000, 10_000):
        overlapping(count)
    threaded(texts * 5, 32)
    each("every step blocked", tool(client()), [f"rm -rf {text}" for text in texts])
    for lines in (10, 100):
        orders = [
            Order(customer=text, lines=[Line(sku=f"s{n}", count=n) for n in range(lines)])
            for text in texts[:100]
        ]
        each(f"a pydantic model with {lines} more inside, under patterns", tool(client()), orders)
    for count in (100, 1000):
        each(f"{count:,} patterns", tool(client(denying(count))), texts)
    search = tool(client(denying(1000, "low")))
    each(
        "1,000 patterns, another three matching on every call",
        lambda _: search(" ".join(f"word{rng.randrange(1000)}" for _ in range(3))),
        texts[:300],
    )
    for turns in (100, 1000):
        chat = [{"role": "user", "content": text} for text in texts[:turns]]
        think = client().step("step.model", step_name="think")(lambda text: None)
        each(f"a conversation of {turns:,} messages sent again, under patterns", think, [chat] * 50)


if __name__ == "__main__":
    main()
