"""Writes a small database in the present format. Run it once for each new version of the tables."""

import gzip
import sqlite3
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from server_support import serving

from kyvvu_core import Kyvvu
from kyvvu_core.server.tables import VERSIONS

with tempfile.TemporaryDirectory() as folder:
    with serving(f"{folder}/journal.db") as server:
        bot, person = server.caller("bot"), server.caller("ann", "approver")
        record = {"name": "Stored Bot", "risk_classification": "minimal"}
        bot.call("/register_agent", {"agent_data": record, "context": bot.context})
        bot.evaluate(bot.step(bot.start("open"), "step.exec"))
        bot.call("/end_task", {"task_id": bot.start("ended"), "agent_id": "bot"})
        question = {"id": "stored-request", "arguments": {}, "policies": []}
        bot.call("/approvals", {**bot.step("open", "step.exec"), **question})
        person.answer("stored-request")
        person.get("/")
    # A task that waits in the outbox.
    kv = Kyvvu(server.url, "KvKey-x", agent_id="late", log_location=server.store)
    kv.start_task("unsent")
    kv.flush()
    stored = sqlite3.connect(server.store, isolation_level=None)
    for role in ("agent", "approver"):
        known = sha256(f"KvKey-stored-{role}".encode()).hexdigest()
        stored.execute("UPDATE kyvvu_api_keys SET hash = ? WHERE role = ?", (known, role))
    # The test must not see it tidied away as it ages.
    stored.execute("UPDATE kyvvu_approvals SET asked = 4e9")
    stored.execute("VACUUM INTO ?", (f"{folder}/copy.db",))
    packed = gzip.compress(Path(folder, "copy.db").read_bytes(), mtime=0)
    Path(__file__).with_name(f"version-{len(VERSIONS)}.db.gz").write_bytes(packed)
