"""`/metrics`, read with Prometheus's own parser."""

from journal_support import change
from prometheus_client.parser import text_string_to_metric_families
from server_support import eventually, serving
from support import EXEC_NEEDS_GATE

from kyvvu_core.server import metrics


def scrape(viewer):
    """Each sample's value, by its name and the values of its labels in alphabetical order."""
    families = text_string_to_metric_families(viewer.get("/metrics").raise_for_status().text)
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_decisions_and_waiting_calls_are_counted(server, bot, name):
    viewer, task = server.caller("prometheus", "viewer"), bot.start("t")
    for _ in range(2):
        bot.run(bot.step(task, "step.exec"))
    bot.run(bot.step(task, "step.model"))
    id = bot.evaluate(bot.step(task, "step.exec"), ask=True)["approval_id"]
    change(server.store, "UPDATE kyvvu_approvals SET asked = asked - 500 WHERE id = ?", id)
    eventually(lambda: scrape(viewer).get(("kyvvu_decisions_total", "allow", name)) == 2)
    samples = scrape(viewer)
    assert samples["kyvvu_decisions_total", "block", name] == 2
    assert samples["kyvvu_violations_total", "block", name, EXEC_NEEDS_GATE["name"]] == 2
    assert samples["kyvvu_approvals_waiting",] >= 1
    assert samples["kyvvu_approvals_oldest_age_seconds",] >= 500
    assert samples["kyvvu_load_state", "enforcing"] == 1
    bot.post(f"/approvals/{id}/withdraw")


def test_labels_are_bounded_and_a_broken_manifest_shows(manifest, tmp_path):
    own = tmp_path / "own.yaml"
    own.write_text(manifest.read_text())
    with serving(tmp_path / "journal.db", "-m", own) as server:
        viewer, in_force = server.caller("prometheus", "viewer"), EXEC_NEEDS_GATE["name"]
        assert scrape(viewer)["kyvvu_approvals_oldest_age_seconds",] == 0
        rows = [(1, "bot", f'made "up" \\{number}') for number in range(100)]
        rows += [(2, "bot", in_force), *((3, f"agent-{number}", "") for number in range(300))]
        values = ", ".join(["(?, ?, ?, 'block', 1)"] * len(rows))
        change(server.store, f"INSERT INTO kyvvu_tally VALUES {values}", *sum(rows, ()))
        own.write_text("policies: [")
        eventually(lambda: scrape(viewer)["kyvvu_load_state", "stale_cache"])
        samples = scrape(viewer)
    agents = {key[2]: count for key, count in samples.items() if key[0] == "kyvvu_decisions_total"}
    policies = {key[3]: n for key, n in samples.items() if key[0] == "kyvvu_violations_total"}
    assert (len(agents), sum(agents.values())) == (metrics.MAX_AGENTS, 300)
    assert (len(policies), sum(policies.values())) == (metrics.MAX_UNKNOWN_POLICIES + 2, 101)
    assert policies[in_force] == policies['made "up" \\0'] == 1
