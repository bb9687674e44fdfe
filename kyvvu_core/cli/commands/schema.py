"""`kyvvu schema`: JSON Schemas of the files that users write, from the models that check them."""

from typing import Annotated, Any, Literal

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from typer import Argument

from kyvvu_core.cli.terminal import print_json
from kyvvu_core.events.template import TemplateFile
from kyvvu_core.plugins.manager import installed_plugins, plugin_manager, rule_types
from kyvvu_core.policies.entries import Header, PolicyEntry, as_code
from kyvvu_core.trial.steps_file import StepsFile
from kyvvu_core.trial.suite import SuiteFile
from kyvvu_core.vocabulary.behavior import VERBS_BY_KIND, Verb
from kyvvu_core.vocabulary.values import JsonObject


def _has(*keys: str) -> JsonObject:
    return {"required": list(keys), "properties": {key: {"not": {"type": "null"}} for key in keys}}


# What `PolicyEntry` checks in code.
_ONE_THING = {
    "anyOf": [
        _has(key) for key in ("rule_type", "require", "limit", "when", "tool", "kind", "verb")
    ],
    "not": {
        "anyOf": [
            _has("require", "rule_type"),
            _has("require", "limit"),
            _has("limit", "rule_type"),
            _has("then", "severity"),
        ]
    },
    "allOf": [
        {"if": _has("rule_type"), "then": {"anyOf": [_has("severity"), _has("then")]}},
        {"if": _has("params"), "then": _has("rule_type")},
        {
            "if": _has("approvers"),
            "then": {"required": ["then"], "properties": {"then": {"const": "ask"}}},
        },
    ],
}


def schema(
    file: Annotated[
        Literal["manifest", "template", "steps", "test"], Argument(help="The type of file.")
    ] = "manifest",
) -> None:
    """Print a JSON Schema, so that an editor can complete and check a file."""
    if file == "manifest":
        found = _manifest_schema()
    elif file == "template":
        found = TemplateFile.model_json_schema(schema_generator=_Generator)
    else:
        found = _path_schema(StepsFile if file == "steps" else SuiteFile)
    print_json({"$schema": _Generator.schema_dialect, **found, "title": f"Kyvvu {file} file"})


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
        """One for a list, words in any letter case, and text that YAML may read as a value."""
        found = super().function_before_schema(schema)
        if found.get("type") == "array":
            return {"anyOf": [found["items"], found]}
        if "enum" in found:
            words = ("".join(f"[{c}{c.upper()}]" for c in word) for word in found["enum"])
            return {"anyOf": [found, {"type": "string", "pattern": f"^({'|'.join(words)})$"}]}
        is_code = schema["function"]["function"] is as_code
        if "pattern" in found:
            return found
        types = ["string", "number", *["boolean"] * is_code]
        return {**found, "type": types} if found.get("type") == "string" else found


def _manifest_schema() -> JsonObject:
    rules = rule_types(plugin_manager(installed_plugins())).values()
    models = [(model, "validation") for model in (Header, PolicyEntry, *rules)]
    references, schema = models_json_schema(models, schema_generator=_Generator)  # type: ignore[arg-type]
    params = []
    for rule in rules:
        reference = references[rule, "validation"]
        needs_params = any(field.is_required() for field in rule.model_fields.values())
        allowed = reference if needs_params else {"anyOf": [reference, {"type": "null"}]}
        params.append(_when("rule_type", rule.rule_type, "params", allowed, needs_params))
    definitions = schema["$defs"]
    definitions["Params"] = {"allOf": params}
    for use in ("PolicyEntry", "Child"):
        definitions[use]["properties"]["rule_type"] = {"enum": [rule.rule_type for rule in rules]}
        definitions[use]["allOf"] = [{"$ref": "#/$defs/Params"}]
    definitions["PolicyEntry"]["allOf"].append(_ONE_THING)
    definitions["LimitEntry"]["not"] = _has("sum", "sum_after")
    header = definitions.pop("Header")
    policies = {"type": "array", "items": references[PolicyEntry, "validation"]}
    header["properties"] |= {"description": {}, "policies": policies}
    return {**header, **schema}


def _path_schema(model: type[StepsFile | SuiteFile]) -> JsonObject:
    schema = model.model_json_schema(schema_generator=_Generator)
    step = schema["$defs"]["TrialStep"]
    step["properties"]["verb"] = {"enum": [*Verb, None]}
    step["allOf"] = [
        _when("kind", kind, "verb", {"enum": list(verbs) or [None]}, bool(verbs))
        for kind, verbs in VERBS_BY_KIND.items()
    ]
    return schema


def _when(key: str, value: str, other: str, schema: JsonObject, is_required: bool) -> JsonObject:
    """Where `key` has this value, the `other` key has this schema."""
    return {
        "if": {"properties": {key: {"const": value}}, "required": [key]},
        "then": {"properties": {other: schema}, "required": [other] * is_required},
    }
