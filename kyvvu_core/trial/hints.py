"""Signs that a manifest or a steps file does not do what its author meant."""

import re
from collections.abc import Iterable, Iterator, Sequence

from kyvvu_core.policies.manifest import Policy
from kyvvu_core.rules.base import field_path
from kyvvu_core.vocabulary.step import Step, risk_class
from kyvvu_core.vocabulary.values import nested_values

_EXAMPLE_HOST = re.compile(
    r"(?<![a-z0-9-])(?:[a-z0-9-]{1,63}\.){0,8}example\.(?:com|net|org)(?![\w-]|\.\w)"
    r"|(?:\A|(?<=://)|(?<=@))(?:[a-z0-9-]{1,63}\.){1,8}example(?![\w-]|\.\w)"
)
_NOT_HOSTS = ("field", "property_path", "description", "label", "name")


def placeholder_hosts(policies: Iterable[Policy]) -> Iterator[str]:
    """Warns of hosts that RFC 2606 reserves for examples, in plain text or in a pattern."""
    for policy in policies:
        values = list(nested_values(policy.written.get("params")))
        prose = [each.get(key) for each in values if isinstance(each, dict) for key in _NOT_HOSTS]
        skipped = {text for text in prose if isinstance(text, str)}
        texts = (each for each in reversed(values) if isinstance(each, str) and each not in skipped)
        hosts = [host for text in texts for host in _EXAMPLE_HOST.findall(_unescaped(text))]
        for host in dict.fromkeys(hosts):
            yield (
                f"Policy '{policy.name}' contains placeholder host '{host}'; replace it before use."
            )


def _unescaped(text: str) -> str:
    return re.sub(r"\\[a-zA-Z]", " ", text).replace("\\.", ".").replace("[.]", ".").lower()


def unknown_class(written: str) -> Iterator[str]:
    if written.lower() != risk_class(written):
        yield (
            f"Risk classification {written!r} is unknown, so the agent runs as unclassified, "
            "and every class restriction binds it."
        )


def unresolved_paths(policies: Iterable[Policy], steps: Sequence[Step]) -> Iterator[str]:
    """Warns of each field that a policy reads and that none of the steps has."""
    for policy in policies:
        for path in dict.fromkeys(policy.rule.paths()):
            parts = field_path(path)
            if len(parts) > 1 and all(step.value(parts) is None for step in steps):
                yield (
                    f"Policy '{policy.name}' reads '{path}', which resolved on none of the trial "
                    "steps. Check its spelling, or add a step that carries it."
                )
