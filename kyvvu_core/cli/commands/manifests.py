"""`kyvvu manifests`: the manifests that come with Kyvvu."""

from typing import Annotated

from typer import Argument, echo

from kyvvu_core.cli.options import AsJson
from kyvvu_core.cli.terminal import print_json, say
from kyvvu_core.loading.document import parse
from kyvvu_core.loading.settings import one_of
from kyvvu_core.policies.manifest import BASELINE, bundled_manifests
from kyvvu_core.vocabulary.values import JsonObject


def manifests(
    name: Annotated[str | None, Argument(help="Print this manifest.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the ready manifests, or print one."""
    bundled = bundled_manifests()
    if name is not None:
        name = one_of("manifest", name, bundled)
    if as_json:
        print_json(_read(name) if name else list(map(_summary, bundled)))
    elif name:
        echo(bundled[name].read_bytes(), nl=False)
    else:
        column = max(map(len, bundled)) + 2
        for each in map(_summary, bundled):
            about = each["description"].partition(". ")[0].removesuffix(".")
            say(f"{about}.{' (baseline)' * each['baseline']}", each["name"].ljust(column))
        say()
        say("`kyvvu manifests NAME` prints one, with what it needs to know about your tools.")
        say('Use it with `kyvvu try -m NAME`, or Kyvvu(policy_file="NAME").')


def _read(name: str) -> JsonObject:
    manifest: JsonObject = parse(bundled_manifests()[name].read_bytes(), name).data
    return manifest


def _summary(name: str) -> JsonObject:
    manifest = _read(name)
    return {
        "name": name,
        "description": manifest["description"],
        "policies": len(manifest["policies"]),
        "baseline": name in BASELINE,
    }
