"""A step under policies with expressions, beside one under the rules of `steps.py`.

There are 100 policies, ten for each of ten tools, so ten select each step. Three of the ten look up
an order. Each of the tools' calls is timed around step 50 of its task, or after 100,000 orders.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from pathlib import Path

import steps_worker
import workload
import yaml

from kyvvu_core import Kyvvu, KyvvuBlockedError

TOOLS = (
    "refund cancel_order exchange_item apply_discount send_voucher change_address "
    "upgrade_shipping add_warranty split_payment reorder"
).split()
STEPS, ORDERS_A_PAGE = 100, 1000


def policies_for(tool, n):
    """`n` makes each differ from the same policy for another tool."""
    written = [
        {"require": f"input.amount > 0 && input.amount <= {5000 + n}"},
        {"when": f"input.amount > {980 + n}", "then": "ask"},
        {"require": f'input.currency in ["EUR", "USD", "GBP", "X{n}"]'},
        {"require": f"size(input.text) <= {500 + n}"},
        {"require": f'!input.text.contains("rm -rf") && !input.text.contains("secret-{n}")'},
        {"require": f'input.url.startsWith("https://api.corp.test/") || input.url == "lab-{n}"'},
        {"when": 'input.currency != "EUR"', "require": f"input.amount <= {2000 + n}"},
        {"require": f"input.amount <= order(input.order_id).total + {n}.0"},
        {"require": f'order(input.order_id).status in ["paid", "delivered", "stage-{n}"]'},
        {"when": f"input.amount > {500 + n}", "require": "!order(input.order_id).disputed"},
    ]
    return [{"name": f"{tool} {i}", "tool": tool, **each} for i, each in enumerate(written)]


def shop_manifest():
    orders = {"tool": "list_orders", "each": "result", "key": "item.id", "value": "item"}
    policies = [each for n, tool in enumerate(TOOLS) for each in policies_for(tool, n)]
    return {"name": "shop", "remember": {"order": orders}, "policies": policies}


class Shop:
    """A client whose tasks remember this many orders."""

    def __init__(self, manifest, orders):
        self.kv = Kyvvu(agent_id="bench", policy_file=manifest, log_location="none")
        self.orders = orders

        def body(order_id, amount, currency, text, url):
            pass

        self.tools = {
            name: self.kv.step("step.resource", "POST", step_name=name)(body) for name in TOOLS
        }

    def start_task(self):
        @self.kv.step("step.resource", "GET")
        def list_orders(first):
            numbers = range(first, min(first + ORDERS_A_PAGE, self.orders))
            order = {"total": 1000, "status": "paid", "disputed": False}
            return [{"id": f"o-{number}", **order} for number in numbers]

        self.task_id = self.kv.start_task()
        for first in range(0, self.orders, ORDERS_A_PAGE):
            list_orders(first)

    def time_steps(self, seed):
        """The CPU seconds that the steps took, and which of them were blocked."""
        rng, blocked = random.Random(seed), []
        calls = [
            (
                self.tools[rng.choice(TOOLS)],
                (f"o-{int(rng.random() * self.orders)}", round(rng.uniform(1, 1015), 2)),
                (rng.choice(["EUR", "EUR", "USD"]), text, url),
            )
            for _, text, url in workload.calls(STEPS, seed)
        ]
        self.kv.resume_task(self.task_id)
        began = time.process_time()
        for index, (tool, order, rest) in enumerate(calls):
            try:
                tool(*order, *rest)
            except KyvvuBlockedError:
                blocked.append(index)
        return time.process_time() - began, blocked


def measure(rounds, tasks, folder):
    """Microseconds a step in each round, for each row, and the share of steps that were blocked."""
    rules_file, shop_file = Path(folder, "rules.yaml"), Path(folder, "shop.yaml")
    rules_file.write_text(yaml.safe_dump({"name": "rules", "policies": workload.policies(100)}))
    shop_file.write_text(yaml.safe_dump(shop_manifest()))
    rules = steps_worker.warmed_up("kyvvu_core", str(rules_file), "none")
    fresh, few, many = Shop(shop_file, 10), Shop(shop_file, 10), Shop(shop_file, 100_000)
    few.start_task()
    many.start_task()
    gc.collect()
    times, blocks = {"rules": [], "fresh": [], "few": [], "many": []}, 0
    for number in range(rounds):
        # Its first step is left out, so that starting and ending a task are timed on neither side.
        timed = steps_worker.measure(rules, history=51, timed=STEPS, tasks=tasks, seed=number)
        times["rules"].append(timed["microseconds"])
        verdicts = []
        for name, shop in {"fresh": fresh, "few": few, "many": many}.items():
            results = []
            for task in range(tasks):
                if shop is fresh:
                    shop.start_task()
                seconds, blocked = shop.time_steps(f"{number} {task}")
                if shop is fresh:
                    shop.kv.end_task()
                results.append((seconds, blocked))
            times[name].append(sum(each for each, _ in results) / (tasks * STEPS) * 1e6)
            verdicts.append([blocked for _, blocked in results])
        assert verdicts[0] == verdicts[1] == verdicts[2]
        blocks += sum(map(len, verdicts[0]))
    return times, blocks / (rounds * tasks * STEPS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tasks", type=int, default=5, help="of 100 steps, in each round")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        times, blocked = measure(options.rounds, options.tasks, folder)
    median = {name: statistics.median(each) for name, each in times.items()}
    print("| A step | Costs | Beside | Costs | Ratio |\n|---|--:|---|--:|--:|")
    for text, row, other_text, other in [
        ("under 100 policies with expressions", "fresh", "100 rules", "rules"),
        ("with 100,000 values remembered", "many", "10 values", "few"),
    ]:
        one, two = median[row], median[other]
        print(f"| {text} | {one:.1f} µs | {other_text} | {two:.1f} µs | {one / two:.2f} |")
    print(f"\n{blocked:.1%} of the steps under expressions were blocked.")


if __name__ == "__main__":
    main()
