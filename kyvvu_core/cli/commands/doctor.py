"""`kyvvu doctor`: what an agent started here would enforce, and where it would record."""

import platform
import re
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr, suppress
from importlib import metadata
from io import StringIO
from typing import NamedTuple

from typer import Exit

from kyvvu_core.cli import trial_marker
from kyvvu_core.cli.options import AsJson, locations
from kyvvu_core.cli.terminal import print_json, say
from kyvvu_core.cli.trial_report import status_text
from kyvvu_core.client.kyvvu import Kyvvu
from kyvvu_core.journal.memory_key import key_file, load_key
from kyvvu_core.journal.sealed_memory import check_key
from kyvvu_core.journal.stops import Stop, StoredStops
from kyvvu_core.loading.settings import Settings, has_dotenv, read_environment
from kyvvu_core.plugins.manager import installed_plugins
from kyvvu_core.policies.manifest import BASELINE
from kyvvu_core.version import __version__
from kyvvu_core.vocabulary.errors import KyvvuError, NoJournal
from kyvvu_core.vocabulary.values import shorten

_OUR_NAME = "kyvvu-suite"


class Diagnosis(NamedTuple):
    status: str
    detail: str
    remedy: str | None = None


def doctor(as_json: AsJson = False) -> None:
    """Check the installation, settings, server, policies and log. Exits 1 if a check fails."""
    diagnoses = {
        "Python": Diagnosis("ok", platform.python_version()),
        "Versions": _versions(),
        ".env": _run(_dotenv),
        "Plugins": _run(_plugins),
        "Server": _run(_server),
        "Policies": _run(_policies),
        "Trace sink": _run(lambda: Diagnosis("ok", locations(None).inspect())),
        "Stops": _run(_stops),
        "Task memory": _run(_memory),
        "Local trial": _run(_trial),
        **_added_checks(),
    }
    statuses = [diagnosis.status for diagnosis in diagnoses.values()]
    failed, warned = statuses.count("fail"), statuses.count("warn")
    if as_json:
        checks = [{"name": name, **diagnosis._asdict()} for name, diagnosis in diagnoses.items()]
        print_json({"failed": failed, "warned": warned, "checks": checks})
    else:
        for name, diagnosis in diagnoses.items():
            lead = f"{diagnosis.status:<6}{name:<13}"
            for line in filter(None, [*diagnosis.detail.split("\n"), diagnosis.remedy]):
                say(line, lead)
                lead = " " * len(lead)
    raise Exit(1 if failed else 0)


def _run(check: Callable[[], Diagnosis]) -> Diagnosis:
    try:
        return check()
    except (KyvvuError, OSError) as error:
        return Diagnosis("fail", str(error))


def _added_checks() -> dict[str, Diagnosis]:
    """The entry points `kyvvu.checks`. Each gives what it found, None if nothing, or raises."""
    diagnoses = {}
    for entry in metadata.entry_points(group="kyvvu.checks"):
        try:
            if found := entry.load()():
                diagnoses[entry.name] = Diagnosis("ok", found)
        except (KyvvuError, OSError) as error:
            diagnoses[entry.name] = Diagnosis("fail", str(error))
    return diagnoses


def _versions() -> Diagnosis:
    """Lists what our extras name, and whatever else installs one of our packages or our command."""
    requirements = "\n".join(metadata.requires(_OUR_NAME) or ())
    optional = re.findall(r"^([\w.-]+).*extra == .(?!test\b)", requirements, re.MULTILINE)
    owners = metadata.packages_distributions()
    packages = [package for package, names in owners.items() if _OUR_NAME in names]
    scripts = metadata.entry_points(group="console_scripts", name="kyvvu")
    others = [name for package in packages for name in (package, *owners[package])]
    clashing = _installed([*others, *(script.dist.name for script in scripts if script.dist)])
    detail = ", ".join([f"{_OUR_NAME} {__version__}", *clashing, *_installed(optional)])
    if clashing:
        remedy = "The other kyvvu packages use the same names: use a new environment."
        return Diagnosis("fail", detail, remedy)
    return Diagnosis("ok", detail)


def _installed(names: Iterable[str]) -> list[str]:
    found = (each for name in {*names} - {_OUR_NAME} for each in metadata.distributions(name=name))
    return sorted({f"{each.name} {each.version}" for each in found})


def _dotenv() -> Diagnosis:
    variables = ", ".join(sorted(read_environment())) or "no KV_ variable is set"
    if has_dotenv():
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
    link.fetch_first(settings.get("agent_key", None))
    if (fetched := link.latest_policies()).failure:
        return Diagnosis("fail", fetched.failure, "Start `kyvvu serve`, or correct KV_API_URL.")
    return Diagnosis("ok", f"{fetched.url} knows the key as that of {link.feed.agent_key!r}")


def _client() -> Kyvvu:
    with redirect_stderr(StringIO()):  # What it says at start is in the diagnoses.
        return Kyvvu(log_location="none")


def _policies() -> Diagnosis:
    status = _client().policy_status()
    detail = f"{status.source}: {status_text(status)}"
    if status.stale_cause:
        effect = "A cached set enforces." if status.loaded else "Every step would be blocked."
        return Diagnosis(
            "warn" if status.loaded else "fail", detail, f"{effect} {status.stale_cause}"
        )
    if not status.policy_count:
        return Diagnosis("fail", detail, "Nothing is enforced. Point KV_POLICY_FILE at a manifest.")
    if status.shadow_notice:
        return Diagnosis("warn", detail, f"Note that {status.shadow_notice}")
    if status.source == ", ".join(BASELINE):
        remedy = "This is the baseline. To check your own manifest, set KV_POLICY_FILE."
        return Diagnosis("ok", detail, remedy)
    return Diagnosis("ok", detail)


def _stops() -> Diagnosis:
    """Those of the server if there is one, or else of the journal."""
    stops: list[Stop] = []
    with suppress(KyvvuError):  # Another check says why.
        if Settings(read_environment()).get("api_url", None):
            stops = _client().agent.journal.stops.served().stops
        elif (where := locations(None)).store:
            stops = StoredStops(where.database(create=False)).listed(None)
        if not stops:
            return Diagnosis("ok", "nothing is stopped")
        names = shorten("; ".join(str(stop.target) for stop in stops), 300)
        return Diagnosis("warn", f"stopped: {names}", "`kyvvu stop --list` says by whom, and why.")
    return Diagnosis("info", "none could be read")


def _memory() -> Diagnosis:
    try:
        needs_memory = _client().agent.program.has_memory
    except KyvvuError:
        return Diagnosis("info", "not checked, since the policies did not load")
    if not needs_memory:
        return Diagnosis("info", "the policies need none")
    if not (where := locations(None)).store:
        return Diagnosis("ok", "in this process only, so it needs no key")
    setting = Settings(read_environment()).get("memory_key", None)
    key = load_key(setting) if setting or key_file().exists() else None
    with suppress(NoJournal):
        check_key(where.database(create=False), key)
    return Diagnosis("ok", f"sealed with {'KV_MEMORY_KEY' if setting else key_file()}")


def _trial() -> Diagnosis:
    marker = trial_marker.read()
    return Diagnosis("info", f"{marker['run_count']} recorded" if marker else "no marker")
