"""One agent's wait for a decision while another key floods the server, and heeds no 429."""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles

import orjson

sys.path.insert(0, str(Path(__file__).parents[1]))

from server_support import Caller, serving

SETTLING_SECONDS, MEASURED_SECONDS = 4, 6
FLOODS = {
    "none": (0, {}),
    "steps of 8 MB of text": (16, {"text": "lorem ipsum " * 700_000}),
    "steps of 100,000 values": (16, {"rows": [{"n": "cell"}] * 50_000}),
    "small steps": (64, {"text": "hello"}),
}


def flood(url, key, label, until):
    """The status of each reply."""
    connections, payload = FLOODS[label]

    def send(number):
        with Caller(url, "loud", key) as bot:
            step = bot.step(f"task-{number}", "step.model", input=payload)
            bot.post("/record", json={"step": bot.step(step["task_id"], "task.start")})
            body, statuses = orjson.dumps({"intended": step, "context": bot.context}), []
            while time.time() < until:
                statuses.append(bot.post("/evaluate", content=body).status_code)
            return statuses

    with ThreadPoolExecutor(connections or 1) as pool:
        return [status for each in pool.map(send, range(connections)) for status in each]


def waits_until(bot, task, until):
    """Milliseconds of each decision, at 20 a second."""
    step, waits = bot.step(bot.start(task), "step.model"), []
    while time.time() < until or len(waits) < 2:
        began = time.perf_counter()
        bot.evaluate(step)
        waits.append((time.perf_counter() - began) * 1000)
        time.sleep(0.05)
    return waits


def main():
    print("| The flood | Median | p90 | Longest | Its 200s | Its 429s |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(1) as other_process:
        for number, label in enumerate(FLOODS):
            with serving(f"{folder}/{number}.db") as server:
                quiet, settled = server.caller("quiet"), time.time() + SETTLING_SECONDS
                until = settled + MEASURED_SECONDS
                loud = (server.url, server.key("loud"), label, until)
                flooding = other_process.apply_async(flood, loud)
                waits_until(quiet, "settling", settled)
                waits, statuses = waits_until(quiet, "measured", until), flooding.get()
            assert set(statuses) <= {200, 429}, set(statuses)
            figures = (median(waits), quantiles(waits, n=10, method="inclusive")[8], max(waits))
            times = " | ".join(f"{each:,.0f} ms" for each in figures)
            print(f"| {label} | {times} | {statuses.count(200)} | {statuses.count(429)} |")


if __name__ == "__main__":
    main()
