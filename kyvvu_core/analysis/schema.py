"""JSON Schemas of the files that users write, from the models that check them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from kyvvu_core.behavior import VERBS_BY_KIND, Verb
from kyvvu_core.manifest import PolicyEntry
from kyvvu_core.rules.base import Rule
from kyvvu_core.template import TemplateFile
from kyvvu_core.trial.steps_file import StepsFile
from kyvvu_core.trial.suite import SuiteFile
from kyvvu_core.values import JsonObject


class _Generator(GenerateJsonSchema):
    """Says what `StrictModel` and the validators accept beyond the declared types."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """A null counts as left out."""
        found = super().default_schema(schema)
        if "type" not in found and "$ref" not in found:
            return found
        default = {"default": found.pop("default")} if "default" in found else {}
        return {"anyOf": [found, {"type": "null"}], **default}

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        """Words that may have any letter case, and names that may be numbers."""
        found = super().function_before_schema(schema)
        if "enum" in found:
            words = ("".join(f"[{c}{c.upper()}]" for c in word) for word in found["enum"])
            return {"anyOf": [found, {"type": "string", "pattern": f"^({'|'.join(words)})$"}]}
        return {**found, "type": ["string", "number"]} if found.get("type") == "string" else found


def manifest_schema(rule_types: Iterable[type[Rule]]) -> JsonObject:
    rules = list(rule_types)
    models = [(model, "validation") for model in (PolicyEntry, *rules)]
    references, schema = models_json_schema(models, schema_generator=_Generator)  # type: ignore[arg-type]
    params = []
    for rule in rules:
        reference = references[rule, "validation"]
        needs_params = any(field.is_required() for field in rule.model_fields.values())
        then = (
            {"properties": {"params": reference}, "required": ["params"]}
            if needs_params
            else {"properties": {"params": {"anyOf": [reference, {"type": "null"}]}}}
        )
        params.append(_when("rule_type", rule.rule_type, then))
    definitions = schema["$defs"]
    definitions["Params"] = {"allOf": params}
    for use in ("PolicyEntry", "Child"):
        definitions[use]["properties"]["rule_type"] = {"enum": [rule.rule_type for rule in rules]}
        definitions[use]["allOf"] = [{"$ref": "#/$defs/Params"}]
    policies = {"type": "array", "items": references[PolicyEntry, "validation"]}
    return {
        "type": "object",
        "properties": {"name": {"type": "string"}, "description": {}, "policies": policies},
        "required": ["name", "policies"],
        **schema,
    }


def _path_schema(model: type[StepsFile | SuiteFile]) -> JsonObject:
    schema = model.model_json_schema(schema_generator=_Generator)
    step = schema["$defs"]["TrialStep"]
    step["properties"]["verb"] = {"enum": [*map(str, Verb), None]}
    step["allOf"] = [
        _when(
            "kind",
            str(kind),
            {
                "properties": {"verb": {"enum": list(map(str, verbs)) or [None]}},
                **({"required": ["verb"]} if verbs else {}),
            },
        )
        for kind, verbs in VERBS_BY_KIND.items()
    ]
    return schema


def _when(key: str, value: str, then: JsonObject) -> JsonObject:
    return {"if": {"properties": {key: {"const": value}}, "required": [key]}, "then": then}


def file_schema(sort: str, rule_types: Iterable[type[Rule]]) -> JsonObject:
    makers: dict[str, Callable[[], JsonObject]] = {
        "manifest": lambda: manifest_schema(rule_types),
        "template": lambda: TemplateFile.model_json_schema(schema_generator=_Generator),
        "steps": lambda: _path_schema(StepsFile),
        "test": lambda: _path_schema(SuiteFile),
    }
    return {"$schema": _Generator.schema_dialect, **makers[sort](), "title": f"Kyvvu {sort} file"}
