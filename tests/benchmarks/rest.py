"""Decisions over REST, ours beside Kyvvu 0.23's `kyvvu serve`. Stops if any verdict differs.

A decision is one /evaluate and, if the step is allowed, its /record. Ours checks a key on each
request and stores each record in SQLite. The peer has no keys, and its log is off.
"""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median, quantiles

import orjson
import workload
from side_by_side import setting, write_manifest

sys.path.insert(0, str(Path(__file__).parents[1]))

from postgres_server import free_port
from server_support import eventually, serving

STEPS = 100
CONTEXT = {
    "agent_id": "bench",
    "risk_classification": "minimal",
    "agent_allowed_tools": list(workload.TOOLS),
}


@contextmanager
def peer_serving(python, manifest, folder):
    port = free_port()
    environment = {name: value for name, value in os.environ.items() if name[:3] != "KV_"}
    environment |= {"HOME": str(folder), "KV_POLICY_FILE": manifest, "KV_LOG_LOCATION": "none"}
    command = [Path(python).absolute().with_name("kyvvu"), "serve", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, cwd=folder, **quiet) as process:

        def listens():
            assert process.poll() is None, "The peer needs its `serve` extra"
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return True

        try:
            eventually(listens)
            yield port
        finally:
            process.kill()


def run_task(port, key, task_id):
    """The policies that blocked each step, and the seconds that each /evaluate took."""
    headers = f"Host: bench\r\nAuthorization: Bearer {key}\r\nContent-Type: application/json"
    names = {"agent_id": "bench", "task_id": task_id}
    verdicts, waits = [], []
    # A bare socket, since an HTTP library would take a large share of the cores from the servers.
    with socket.create_connection(("127.0.0.1", port)) as line, line.makefile("rb") as replies:

        def post(path, **body):
            content = orjson.dumps(body)
            head = f"POST {path} HTTP/1.1\r\n{headers}\r\nContent-Length: {len(content)}\r\n\r\n"
            line.sendall(head.encode() + content)
            status, *fields = iter(replies.readline, b"\r\n")
            [length] = [each[15:] for each in fields if each.startswith(b"content-length:")]
            reply = replies.read(int(length))
            assert b" 200 " in status, reply
            return reply

        post("/record", step={**names, "kind": "task.start", "step_name": "begin"}, context=CONTEXT)
        for name, text, url in workload.calls(STEPS, task_id):
            kind, verb, properties, _ = workload.TOOLS[name]
            step = {**names, "kind": kind, "verb": verb, "step_name": name}
            step["properties"] = {
                **properties,
                "target": {**properties.get("target", {}), "host": url},
            }
            step["input"] = {"text": text, "url": url, "region": "eu"}
            began = time.perf_counter()
            reply = post("/evaluate", intended=step, context=CONTEXT)
            waits.append(time.perf_counter() - began)
            verdict = orjson.loads(reply)
            verdicts.append(sorted(p["name"] for p in verdict["policies"] if p["violated"]))
            if not verdict["blocked"]:
                output = {"status": "success", **({"decision": "pass"} if name == "review" else {})}
                post("/record", step={**step, "action_id": verdict["action_id"], "output": output})
        post("/end_task", **names)
    return verdicts, waits


def measure(port, key, clients, label):
    tasks = [f"{label}-{number}" for number in range(max(clients, 4))]
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        verdicts, waits = zip(*pool.map(lambda task: run_task(port, key, task), tasks), strict=True)
    rate = len(tasks) * STEPS / (time.perf_counter() - began)
    return verdicts, rate, [wait for task in waits for wait in task]


def summary(rounds):
    waits = [wait for _, _, each in rounds for wait in each]
    return median(rate for _, rate, _ in rounds), quantiles(waits, n=100)[98] * 1000


def main():
    with setting(__doc__, "kyvvu[serve]", "httptools", "uvloop") as (options, folder):
        print("| Policies | Clients | Kyvvu 0.23 | Ours | Ratio | Its p99 | Our p99 | Ratio |")
        print("|--:|--:|--:|--:|--:|--:|--:|--:|")
        for count in (15, 100):
            manifest = write_manifest(folder, count)
            with (
                serving(folder / f"{count}.db", "-m", manifest) as ours,
                peer_serving(options.peer, manifest, folder) as peer_port,
            ):
                ports, key = (peer_port, int(ours.port)), ours.key("bench")
                for port in ports:
                    run_task(port, key, "warm-up")
                for clients in (1, 8):
                    rounds = [
                        [measure(port, key, clients, f"{clients}-{seed}") for port in ports]
                        for seed in range(options.rounds)
                    ]
                    if any(theirs[0] != mine[0] for theirs, mine in rounds):
                        raise SystemExit("Verdicts differ")
                    (peer, peer_p99), (rate, p99) = map(summary, zip(*rounds, strict=True))
                    print(
                        f"| {count} | {clients} | {peer:,.0f}/s | {rate:,.0f}/s "
                        f"| {rate / peer:.1f}x | {peer_p99:.1f} ms | {p99:.1f} ms "
                        f"| {peer_p99 / p99:.1f}x |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
