"""`kyvvu check --tools`: a manifest against the tools' JSON Schemas."""

import json
import textwrap
from pathlib import Path

import pytest
from support import kyvvu

SCHEMAS = {
    "refund": {
        "type": "object",
        "properties": {
            "amount": {"type": "number"},
            "force": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
            "method": {"type": "string", "enum": ["card", "voucher"]},
            "to": {"$ref": "#/$defs/Address"},
            "extra": {"type": "object"},
        },
        "$defs": {"Address": {"properties": {"city": {}, "next": {"$ref": "#/$defs/Address"}}}},
    },
    "sendEmail": {
        "properties": {
            "body": {"type": "string"},
            "cc": {"type": "array", "items": {"properties": {"address": {"type": "string"}}}},
        }
    },
}
MCP = {"tools": [{"name": name, "inputSchema": each} for name, each in SCHEMAS.items()]}
FUNCTIONS = [{"name": name, "parameters": each} for name, each in SCHEMAS.items()]


def check(manifest, tools=MCP):
    Path("tools.json").write_text(json.dumps(tools, indent="\t"))
    Path("m.yaml").write_text("name: m\n" + textwrap.dedent(manifest).lstrip("\n"))
    return kyvvu("check", "m.yaml", "--tools", "tools.json", "--json", "--seconds", "0.01")


def problems(manifest, tools=MCP):
    result = check(manifest, tools)
    found = json.loads(result.stdout).get("tools", [])
    assert not found or result.exit_code == 1
    return found


@pytest.mark.parametrize(
    "tools",
    [
        MCP,
        {"jsonrpc": "2.0", "id": 1, "result": MCP},
        [{"type": "function", "function": each} for each in FUNCTIONS],
        {"tools": [{"type": "web_search"}, *({"type": "function", **each} for each in FUNCTIONS)]},
    ],
    ids=["MCP", "JSON-RPC", "Chat Completions", "Responses"],
)
def test_a_misspelt_tool_or_argument_is_refused_with_its_place(tools):
    manifest = """
        policies:
          - {name: A, tool: refnud}
          - name: B
            tool: send_email
            when: size(input.bdoy) > 9
    """
    assert problems(manifest, tools) == [
        "policies[0] (A): tool: no tool is named 'refnud'. Did you mean 'refund'? [m.yaml:3]",
        "policies[1] (B): when: no tool that it is about has input.bdoy. Did you mean 'body'? "
        "[m.yaml:6:16]",
    ]


PROVENANCE = "then: block, rule_type: argument_provenance, params: "


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("tool: refund, when: input.body != ''", "has input.body"),
        ("when: input.to.next.ctiy == 'x'", "input.to.next.ctiy. Did you mean 'city'?"),
        ("""when: 'input["amonut"] > 1'""", "Did you mean 'amount'?"),
        ("when: input.amount.cents > 1", "has input.amount.cents"),
        ("when: input.amount == '5'", "input.amount is number, so it cannot be compared with '5'"),
        ("when: input.force == 'true'", "input.force is boolean or null, so"),
        ("when: input.body > 5", "input.body is string, so"),
        ("""when: "input.method in ['card', 'cash']" """, "is 'card' or 'voucher', so it cannot"),
        ("when: step.name == 'refnud'", "no tool is named 'refnud'"),
        ("tool: 'delete_*'", "no tool is named 'delete_*'"),
        (
            "then: block, rule_type: not, params: "
            "{condition: {rule_type: field_not_empty, params: {field: input.bdoy}}}",
            "Did you mean 'body'?",
        ),
        (
            "then: block, rule_type: field_in_list, params: {field: step_name, values: [refnud]}",
            "'refnud'",
        ),
        (PROVENANCE + "{sinks: {send_emial: {links_in: [body]}}}", "Did you mean 'sendEmail'?"),
        (PROVENANCE + "{sinks: {send_email: {args: {cc.adress: email}}}}", "mean 'address'?"),
    ],
)
def test_what_the_schemas_make_impossible_is_refused(keys, expected):
    [problem] = problems(f"policies:\n  - {{name: A, {keys}}}")
    assert expected in problem and "[m.yaml:3" in problem


def test_defines_remember_and_tools_are_checked_too():
    found = problems("""
        tools: {refnud: {verb: POST}}
        define: {large: input.amonut > 9}
        remember:
          mail: {tool: send_email, key: input.bdoy}
        policies:
          - {name: A, tool: refund, when: large}
    """)
    assert [each.partition(" [")[2] for each in found] == [
        "m.yaml:2]",
        "m.yaml:5:33]",
        "m.yaml:3:17]",
    ]


def test_what_may_be_right_is_not_refused():
    assert not problems("""
        policies:
          - {name: A, tool: [refund, "send-*"], when: has(input.body) || input.force == true}
          - {name: B, tool: refund, when: input.extra.any.key == 1 && input.method == "card"}
          - {name: C, tool: agent_response, when: input.text == "x"}
          - {name: D, kind: step.model, tool: writer, when: size(input.messages) > 9}
          - {name: E, when: input.text == "x" || input.amount > 5 || input.to.city == 1}
    """)


@pytest.mark.parametrize(
    ("tools", "expected"),
    [
        (
            [{"name": "get_order"}, {"name": "getOrder"}],
            "one name to a policy. Rename one. [tools.json:5]",
        ),
        ({"functions": 1}, "it has no tools"),
        (["refund"], "a tool must be a mapping with a 'name'. [tools.json:2]"),
        ([{"name": "refund", "inputSchema": "{}"}], "the schema of 'refund' must be a mapping"),
    ],
)
def test_a_bad_tool_list_is_refused(tools, expected):
    result = check("policies: [{name: A, tool: refund}]", tools)
    assert result.exit_code == 2 and expected in result.stderr
