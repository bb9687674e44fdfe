"""The HTTP headers in which the stateless era repeats parts of a request's body."""

import base64

from kyvvu_mcp.protocol import META, Json


def repeated_parts(message: Json, tools: dict[str, Json]) -> dict[str, object]:
    """The value that each header is to have, or None. `tools` are input schemas, by name."""
    params = message.get("params", {})
    if not (version := (params.get("_meta") or {}).get(META + "protocolVersion")):
        return {}
    name = params.get("uri" if message["method"] == "resources/read" else "name")
    parts = {"mcp-protocol-version": version, "mcp-method": message["method"]}
    if name:
        parts["mcp-name"] = name
    schema = tools.get(str(name), {}) if message["method"] == "tools/call" else {}
    for key, each in schema.get("properties", {}).items():
        if isinstance(each, dict) and "x-mcp-header" in each:
            parts[f"mcp-param-{each['x-mcp-header']}"] = (params.get("arguments") or {}).get(key)
    return parts


def spellings(value: object) -> list[str]:
    """How a header may have the value: as it is, if it is plain ASCII, and in base64."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    is_plain = text.isascii() and text.isprintable() and text == text.strip()
    wrapped = f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="
    looks_wrapped = text.startswith("=?base64?") and text.endswith("?=")
    return [text, wrapped] if is_plain and not looks_wrapped else [wrapped]
