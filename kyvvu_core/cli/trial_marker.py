"""The opt-in trial marker: a local file with no path, name or content in it, sent nowhere."""

import json
from datetime import datetime, timezone
from pathlib import Path
from uuid import uuid4

from kyvvu_core.loading.settings import home_folder
from kyvvu_core.version import __version__
from kyvvu_core.vocabulary.errors import KyvvuError
from kyvvu_core.vocabulary.values import JsonObject


def path() -> Path:
    return home_folder() / "try-marker.json"


def read() -> JsonObject:
    """The marker. One that is missing or damaged counts as none."""
    try:
        marker = json.loads(path().read_bytes())
    except (KyvvuError, OSError, ValueError):
        return {}
    return marker if isinstance(marker, dict) and type(marker.get("run_count")) is int else {}


def record(policy_source: str, counts: dict[str, int]) -> None:
    before, now = read(), datetime.now(timezone.utc).isoformat()
    marker = {
        "schema": 1,
        "trial_id": before.get("trial_id") or str(uuid4()),
        "first_run_at": before.get("first_run_at") or now,
        "last_run_at": now,
        "run_count": before.get("run_count", 0) + 1,
        "kyvvu_version": __version__,
        "policy_source": policy_source,
        "decisions": counts,
        "blocked": counts["block"] > 0,
        "first_block_at": before.get("first_block_at") or (now if counts["block"] else None),
    }
    path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path().write_text(json.dumps(marker, indent=2) + "\n")


def forget() -> bool:
    existed = path().exists()
    path().unlink(missing_ok=True)
    return existed
