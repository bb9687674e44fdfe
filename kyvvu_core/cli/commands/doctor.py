"""`kyvvu doctor`: what an agent started here would enforce, and where it would record."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple

import typer

from kyvvu_core import Kyvvu, __version__
from kyvvu_core.cli import trial_marker
from kyvvu_core.cli.terminal import print_json, say
from kyvvu_core.errors import KyvvuError
from kyvvu_core.journal import Locations
from kyvvu_core.plugins import installed_plugins
from kyvvu_core.settings import Settings, read_environment

app = typer.Typer(add_completion=False)
_CLASHING = ("kyvvu", "kyvvu-engine", "kyvvu-cli", "kyvvu-core", "kyvvu-crewai", "kyvvu-langchain")
_FRAMEWORKS = ("crewai", "langchain-core", "langgraph")


class Finding(NamedTuple):
    status: str
    detail: str
    remedy: str | None = None


def _python() -> Finding:
    return Finding("ok", platform.python_version())


def _versions() -> Finding:
    from importlib.metadata import distributions

    found = {
        name: each.version
        for name in (*_CLASHING, *_FRAMEWORKS)
        for each in distributions(name=name)
    }
    detail = ", ".join(
        f"{name} {version}" for name, version in {"kyvvu-suite": __version__, **found}.items()
    )
    if any(name in found for name in _CLASHING):
        return Finding(
            "fail", detail, "The other kyvvu packages use the same names: use a new environment."
        )
    return Finding("ok", detail)


def _dotenv() -> Finding:
    variables = ", ".join(sorted(read_environment())) or "no KV_ variable is set"
    return (
        Finding("ok", f"found; {variables}")
        if os.path.isfile(".env")
        else Finding("info", f"none here; {variables}")
    )


def _plugins() -> Finding:
    names = [getattr(each, "__name__", type(each).__name__) for each in installed_plugins()]
    return Finding("ok", ", ".join(names)) if names else Finding("info", "none installed")


def _server() -> Finding:
    settings = Settings(read_environment())
    if not (url := settings.get("api_url", None)):
        return Finding("info", "none: KV_API_URL is not set")
    from kyvvu_core.remote.link import Link

    link = Link(url, settings.get("api_key", None))
    link.greet(settings.get("agent_key", None))
    if failure := link.served().failure:
        return Finding("fail", failure, "Start `kyvvu serve`, or correct KV_API_URL.")
    return Finding("ok", f"{link.served().url} knows the key as that of {link.feed.agent_key!r}")


def _policies() -> Finding:
    status = Kyvvu(log_location="none").policy_status()
    counts = f"{status.policies_offered} offered, {status.policy_count} enforcing"
    detail = f"{status.source}: {counts} (state={status.load_state})"
    if status.stale_cause:
        effect = "A cached set enforces." if status.loaded else "Every step would be blocked."
        return Finding(
            "warn" if status.loaded else "fail", detail, f"{effect} {status.stale_cause}"
        )
    if not status.policy_count:
        return Finding("fail", detail, "Nothing is enforced. Point KV_POLICY_FILE at a manifest.")
    return Finding("ok", detail)


def _log() -> Finding:
    locations = Settings(read_environment()).several("log_location", None)
    return Finding("ok", Locations.read(locations).inspect())


def _trial() -> Finding:
    marker = trial_marker.read()
    return Finding("info", f"{marker['run_count']} recorded" if marker else "no marker")


_CHECKS: Mapping[str, Callable[[], Finding]] = {
    "Python": _python,
    "Versions": _versions,
    ".env": _dotenv,
    "Plugins": _plugins,
    "Server": _server,
    "Policies": _policies,
    "Trace sink": _log,
    "Local trial": _trial,
}


def _run(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except KyvvuError as error:
        return Finding("fail", str(error))


@app.command()
def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Emit JSON instead of a report.")] = False,
) -> None:
    """Check the installation, settings, server, policies and log. Exits 1 if a check fails."""
    findings = {name: _run(check) for name, check in _CHECKS.items()}
    statuses = [finding.status for finding in findings.values()]
    if as_json:
        checks = [{"name": name, **finding._asdict()} for name, finding in findings.items()]
        print_json(
            {"failed": statuses.count("fail"), "warned": statuses.count("warn"), "checks": checks}
        )
    else:
        for name, finding in findings.items():
            lead = f"{finding.status:<6}{name:<13}"
            for line in filter(None, [*finding.detail.split("\n"), finding.remedy]):
                say(line, lead)
                lead = " " * len(lead)
    raise typer.Exit(int("fail" in statuses))
