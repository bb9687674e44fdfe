"""`kyvvu rules`: the rule reference, from the declarations."""

import inspect
import json
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, echo

from kyvvu_core.loading.settings import one_of
from kyvvu_core.rules import RULE_TYPES
from kyvvu_core.rules.base import Rule
from kyvvu_core.vocabulary.behavior import ActionKind, Verb

_INTRODUCTION = """\
# Rules

A rule passes or is violated. docs/reference/rules.md explains fields, filters, targets and
which earlier steps count.
"""
_TYPE_NAMES = {"string": "text", "object": "filter", "boolean": "true or false"}


def rules(
    rule_type: Annotated[str | None, Argument(help="Show only this rule type.")] = None,
) -> None:
    """Print the rule reference as Markdown."""
    if rule_type is None:
        echo("\n".join([_INTRODUCTION, *map(_entry, RULE_TYPES.values())]), nl=False)
    else:
        echo(_entry(RULE_TYPES[one_of("rule type", rule_type, RULE_TYPES)]), nl=False)


def _entry(rule: type[Rule]) -> str:
    point = "Works at both enforcement points.\n\n" * rule.at_registration
    table = "\n".join(["| Param | Type | Default |", "|---|---|---|", *_rows(rule)])
    return f"## `{rule.rule_type}`\n\n{inspect.getdoc(rule)}\n\n{point}{table}\n"


def _rows(rule: type[Rule]) -> Iterator[str]:
    schemas = rule.model_json_schema()["properties"]
    for name, field in sorted(
        rule.model_fields.items(), key=lambda item: not item[1].is_required()
    ):
        default = field.get_default(call_default_factory=True)
        shown = "required" if field.is_required() else f"`{json.dumps(default)}`" if default else ""
        yield f"| `{name}` | {_type_text(schemas[name])} | {shown} |"


def _type_text(schema: dict[str, Any]) -> str:
    schema = schema.get("anyOf", [schema])[0]
    choices = schema.get("enum") or ([schema["const"]] if "const" in schema else None)
    if choices == list(ActionKind) or choices == list(Verb):
        return "kind" if choices == list(ActionKind) else "verb"
    if choices:
        return " or ".join(f"`{choice}`" for choice in choices)
    if schema.get("type") == "array":
        return f"{'non-empty ' * ('minItems' in schema)}list of {_type_text(schema['items'])}"
    if isinstance(inner := schema.get("additionalProperties"), dict) and inner:
        return f"{'non-empty ' * ('minProperties' in schema)}mapping to {_type_text(inner)}"
    if "maximum" in schema:
        return f"integer, {schema['minimum']} to {schema['maximum']}"
    if "minimum" in schema:
        return f"integer, at least {schema['minimum']}"
    name = schema.get("type", "mapping" if "$ref" in schema else "any value")
    return str(_TYPE_NAMES.get(name, name))
