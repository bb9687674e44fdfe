"""`kyvvu doctor`: what an agent started here would enforce, and where it would record."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from importlib.metadata import distributions
from typing import NamedTuple

import typer

from kyvvu_core import Kyvvu, __version__
from kyvvu_core.cli import trial_marker
from kyvvu_core.cli.journal_options import locations
from kyvvu_core.cli.terminal import AsJson, print_json, say
from kyvvu_core.loading.settings import Settings, read_environment
from kyvvu_core.plugins.manager import installed_plugins
from kyvvu_core.vocabulary.errors import KyvvuError

app = typer.Typer(add_completion=False)
_CLASHING = ("kyvvu", "kyvvu-engine", "kyvvu-cli", "kyvvu-core", "kyvvu-crewai", "kyvvu-langchain")
_FRAMEWORKS = ("crewai", "langchain-core", "langgraph")


class Diagnosis(NamedTuple):
    status: str
    detail: str
    remedy: str | None = None


def _python() -> Diagnosis:
    return Diagnosis("ok", platform.python_version())


def _versions() -> Diagnosis:
    names = (*_CLASHING, *_FRAMEWORKS)
    found = {name: each.version for name in names for each in distributions(name=name)}
    detail = ", ".join(map(" ".join, {"kyvvu-suite": __version__, **found}.items()))
    if found.keys().isdisjoint(_CLASHING):
        return Diagnosis("ok", detail)
    remedy = "The other kyvvu packages use the same names: use a new environment."
    return Diagnosis("fail", detail, remedy)


def _dotenv() -> Diagnosis:
    variables = ", ".join(sorted(read_environment())) or "no KV_ variable is set"
    if os.path.isfile(".env"):
        return Diagnosis("ok", f"found; {variables}")
    return Diagnosis("info", f"none here; {variables}")


def _plugins() -> Diagnosis:
    names = [getattr(each, "__name__", type(each).__name__) for each in installed_plugins()]
    return Diagnosis("ok", ", ".join(names)) if names else Diagnosis("info", "none installed")


def _server() -> Diagnosis:
    settings = Settings(read_environment())
    if not (url := settings.get("api_url", None)):
        return Diagnosis("info", "none: KV_API_URL is not set")
    from kyvvu_core.remote.link import Link

    link = Link(url, settings.get("api_key", None))
    link.greet(settings.get("agent_key", None))
    if failure := link.served().failure:
        return Diagnosis("fail", failure, "Start `kyvvu serve`, or correct KV_API_URL.")
    return Diagnosis("ok", f"{link.served().url} knows the key as that of {link.feed.agent_key!r}")


def _policies() -> Diagnosis:
    status = Kyvvu(log_location="none").policy_status()
    counts = f"{status.policies_offered} offered, {status.policy_count} enforcing"
    detail = f"{status.source}: {counts} (state={status.load_state})"
    if status.stale_cause:
        effect = "A cached set enforces." if status.loaded else "Every step would be blocked."
        return Diagnosis(
            "warn" if status.loaded else "fail", detail, f"{effect} {status.stale_cause}"
        )
    if not status.policy_count:
        return Diagnosis("fail", detail, "Nothing is enforced. Point KV_POLICY_FILE at a manifest.")
    return Diagnosis("ok", detail)


def _log() -> Diagnosis:
    return Diagnosis("ok", locations(None).inspect())


def _trial() -> Diagnosis:
    marker = trial_marker.read()
    return Diagnosis("info", f"{marker['run_count']} recorded" if marker else "no marker")


_CHECKS = {
    "Python": _python,
    "Versions": _versions,
    ".env": _dotenv,
    "Plugins": _plugins,
    "Server": _server,
    "Policies": _policies,
    "Trace sink": _log,
    "Local trial": _trial,
}


def _run(check: Callable[[], Diagnosis]) -> Diagnosis:
    try:
        return check()
    except KyvvuError as error:
        return Diagnosis("fail", str(error))


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check the installation, settings, server, policies and log. Exits 1 if a check fails."""
    diagnoses = {name: _run(check) for name, check in _CHECKS.items()}
    statuses = [diagnosis.status for diagnosis in diagnoses.values()]
    if as_json:
        checks = [{"name": name, **diagnosis._asdict()} for name, diagnosis in diagnoses.items()]
        print_json(
            {"failed": statuses.count("fail"), "warned": statuses.count("warn"), "checks": checks}
        )
    else:
        for name, diagnosis in diagnoses.items():
            lead = f"{diagnosis.status:<6}{name:<13}"
            for line in filter(None, [*diagnosis.detail.split("\n"), diagnosis.remedy]):
                say(line, lead)
                lead = " " * len(lead)
    raise typer.Exit(int("fail" in statuses))
