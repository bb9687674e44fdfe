"""How fast `kyvvu serve` refuses what is past each limit, and with how much memory. Linux only."""

import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import orjson

sys.path.insert(0, str(Path(__file__).parents[1]))

from server_support import serving

MIB = 2**20
QUESTION = {"agent_id": "bot", "task_id": "t", "kind": "step.exec", "step_name": "run"}
QUESTION |= {"arguments": {}, "policies": []}


def spaces(size, declared):
    headers = {"Content-Length": str(size * MIB)} if declared else {}
    return {"content": (b" " * MIB for _ in range(size)), "headers": headers}


def upload(tasks):
    task = {"task_id": "t", "after": 0, "records": [], "head": "0" * 64}
    return {"content": orjson.dumps({"agent_id": "bot", "tasks": [task] * tasks})}


def cases():
    yield "a body of 160 MiB", "/evaluate", spaces(160, True)
    yield "the same, of no stated length", "/evaluate", spaces(160, False)
    yield "records of 512 MiB", "/records", spaces(512, True)
    yield "the same, of no stated length", "/records", spaces(512, False)
    yield "a form of 16 MiB", "/signin", spaces(16, False)
    yield "headers of 16 MiB", "/evaluate", {"headers": {"X": "x" * 16 * MIB}}
    yield "JSON of a million levels", "/evaluate", {"content": b"[" * 10**6}
    yield "15 MiB of empty lists", "/evaluate", {"content": b"[" + b"[]," * 5 * MIB}
    yield "255 MiB of them, as records", "/records", {"content": iter([b"[]," * MIB] * 85)}
    yield "a million unknown keys", "/evaluate", {"json": dict.fromkeys(range(10**6), 0)}
    yield "10,000 tasks in one upload", "/records", upload(10_000)
    yield "request 1,001 in the inbox", "/approvals", {"json": {**QUESTION, "id": "one-more"}}
    yield "a wait of 600 seconds", "/approvals/one-more?wait=600", {}


def memory(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def main():
    print("| Request | Status | Time | The server's peak memory rose by |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, serving(f"{folder}/journal.db") as server:
        bot = server.caller("bot")
        for number in range(1000):
            bot.call("/approvals", {**QUESTION, "id": f"request-{number}"})
        for name, path, options in cases():
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets the peak.
            before, began, status = memory(server.process, "VmRSS"), time.perf_counter(), "closed"
            with suppress(httpx.NetworkError):
                status = bot.request("POST" if options else "GET", path, **options).status_code
            took, rise = time.perf_counter() - began, memory(server.process, "VmHWM") - before
            print(
                f"| {name} | {status} | {took * 1000:,.0f} ms | {max(rise, 0):,.0f} MiB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
