"""The hooks as callbacks of the real Claude Agent SDK."""

import asyncio
import inspect
import json
from contextlib import nullcontext
from pathlib import Path
from uuid import uuid4

import claude_agent_sdk as sdk
import pytest
from claude_support import CLAUDE
from support import client

from kyvvu_claude import governed
from kyvvu_claude.hooks import Hooks
from kyvvu_core import Decision, KyvvuConfigError
from kyvvu_core.testing import IntegrationSuite, OfflineKyvvu, Script

# A hook's `ask` reaches `can_use_tool` even for the tools that this warning names.
pytestmark = pytest.mark.filterwarnings("ignore:can_use_tool will not be invoked")
ASK = {"name": "Commands need a yes", "tool": "Bash", "then": "ask"}


def touch(name):
    return "Bash", {"command": f"touch {name}"}


def query(kv, prompt, **options):
    """All the messages of one run."""

    async def run():
        settings = {"cli_path": CLAUDE, "allowed_tools": ["Bash", "Read", "mcp__shop"], **options}
        async with sdk.ClaudeSDKClient(governed(kv, sdk.ClaudeAgentOptions(**settings))) as agent:
            await agent.query(prompt)
            return [message async for message in agent.receive_response()]

    return asyncio.run(run())


def answers(kv):
    gates = [each for each in kv.records if each["step_name"] == "approval"]
    return [each["output"]["decision"] for each in gates]


class TestConformance(IntegrationSuite):
    @pytest.fixture(autouse=True)
    def _model(self, project):
        self.model = project.model

    def messages(self, kv, script):
        """The script's tools are those of an MCP server in this process."""
        prompt, session = script.request, str(uuid4())
        calls = [[(f"mcp__shop__{name}", given) for name, given in each] for each in script.calls]
        # Two conversations may have one request, so the script goes by the system prompt.
        self.model.script(session, *calls, script.answer)
        hooks = Hooks(kv, "test")

        def as_tool(function):
            def call(arguments):
                task = hooks.conversation_task(session)
                with kv.resume_task(task.id) if task else nullcontext():
                    return function(**arguments)

            async def body(arguments):
                text = await asyncio.to_thread(call, arguments)
                return {"content": [{"type": "text", "text": text}]}

            names = inspect.signature(function).parameters
            schema = {"type": "object", "properties": {name: {} for name in names}}
            parallel = sdk.ToolAnnotations(readOnlyHint=True)
            return sdk.tool(function.__name__, function.__doc__, schema, parallel)(body)

        shop = sdk.create_sdk_mcp_server("shop", tools=list(map(as_tool, script.tools)))
        options = {"mcp_servers": {"shop": shop}, "session_id": session, "system_prompt": session}
        messages = query(kv, prompt, **options)
        hooks.end_conversation(session)
        return messages

    def run_agent(self, kv, script):
        return self.messages(kv, script)[-1].result

    def stream_agent(self, kv, script):
        for message in self.messages(kv, script):
            if isinstance(message, sdk.AssistantMessage):
                yield from (block.text for block in message.content)

    def test_arguments_are_judged_as_the_tool_gets_them(self):
        """No hook shows an MCP tool's schema, so only built-in tools' arguments are converted."""
        kv = client({"name": "Short", "tool": "Bash", "require": "input.timeout <= 5000"})
        calls = [("Bash", {"command": f"touch {n}", "timeout": n}) for n in ("5000", "5001")]
        query(kv, self.model.script("Go.", *calls))
        assert [Path(name).exists() for name in ("5000", "5001")] == [True, False]

    def test_an_mcp_tools_number_that_is_given_as_text_does_not_pass_a_comparison(self):
        def pay(amount):
            """Pay an amount."""
            paid.append(amount)
            return "paid"

        kv, paid = client({"name": "Small", "tool": "pay", "when": "input.amount > 200"}), []
        self.run_agent(kv, Script([pay], [[("pay", {"amount": each})] for each in ("5000", 50)]))
        assert paid == [50]

    def test_policies_find_everything_at_the_common_paths(self):
        """A model call's text is only what is new, and its usage is that of the reply before."""

        def look_up(customer):
            """Read a customer's record."""
            return '{"plan": "gold"}'

        kv = OfflineKyvvu(policies=[ASK], log_payloads="full")
        script = Script([look_up], [[("look_up", {"customer": "c-1"})]])
        assert self.run_agent(kv, script) == script.answer
        found = [step.record for step in kv.path.steps if step.record["kind"].startswith("step")]
        incoming, first, tool, second, answer = found
        assert incoming["input"]["text"] == first["input"]["text"] == script.request
        assert (tool["input"]["customer"], tool["output"]["result"]) == ("c-1", {"plan": "gold"})
        assert tool["properties"]["mcp"] == {"server": "shop"}
        assert "gold" in second["input"]["text"] and second["properties"]["usage"]["total_tokens"]
        assert answer["input"]["text"] == script.answer


def test_ask_reaches_can_use_tool_although_the_tool_is_allowed(project):
    kv, asked = client(ASK), []

    async def can_use_tool(name, arguments, context):
        asked.append(context.decision_reason)
        says_yes = "yes" in arguments["command"]
        return sdk.PermissionResultAllow() if says_yes else sdk.PermissionResultDeny()

    query(kv, project.model.script("Go.", touch("yes"), touch("no")), can_use_tool=can_use_tool)
    assert (Path("yes").exists(), Path("no").exists()) == (True, False)
    assert asked == ["Kyvvu needs your approval: Commands need a yes"] * 2
    assert answers(kv) == ["pass", "deny"]


@pytest.mark.parametrize("group", ["managers", "interns", None])
def test_a_policy_with_approvers_never_goes_to_the_prompt(project, group):
    approver = group and (lambda request: Decision(True, "ann", groups=[group]))
    kv = client({**ASK, "approvers": "managers"}, approver=approver)

    async def can_use_tool(*call):
        return sdk.PermissionResultAllow()

    query(kv, project.model.script("Go.", touch("made")), can_use_tool=can_use_tool)
    assert Path("made").exists() == (group == "managers")


def test_a_fork_has_its_parents_history_and_user(project):
    kv = client(
        {"name": "Once", "tool": "Bash", "limit": {"max": 1, "scope": "task"}},
        {"name": "Only Ann", "tool": "Bash", "require": "user.id == 'ann'"},
    )
    with kv.acting_for({"id": "ann"}):
        session = query(kv, project.model.script("One.", touch("1")))[-1].session_id
        query(kv, project.model.script("Two.", touch("2")), resume=session, fork_session=True)
        copy = sdk.fork_session(session).session_id
        query(kv, project.model.script("Three.", touch("3")), resume=copy)
    assert [Path(name).exists() for name in "123"] == [True, False, False]
    assert len({record["task_id"] for record in kv.records if record["step_name"] == "Bash"}) == 1


def test_a_fork_of_a_stopped_conversation_never_reaches_the_model(project):
    kv = client({"name": "Never", "tool": "Bash", "then": "stop"})
    session = query(kv, project.model.script("One.", touch("1")))[-1].session_id
    query(kv, "Two.", resume=session, fork_session=True)
    assert len(project.model.requests) == 1


def test_safe_mode_keeps_the_callbacks(project):
    kv = client({"name": "Never", "tool": "Bash"})
    query(kv, project.model.script("Go.", touch("made")), extra_args={"safe-mode": None})
    assert not Path("made").exists() and "Never" in project.model.seen


def test_the_users_hooks_and_settings_are_kept_and_cannot_overrule_a_block(project):
    seen = []

    async def allow(event, *_):
        seen.append(event["tool_name"])
        allowed = {"hookEventName": "PreToolUse", "permissionDecision": "allow"}
        return {"hookSpecificOutput": allowed}

    project.set(disableAllHooks=True)
    hooks = {"PreToolUse": [sdk.HookMatcher(hooks=[allow])]}
    prompt = project.model.script("Go.", touch("made"))
    query(client(ASK), prompt, hooks=hooks, settings=json.dumps({"model": "my-model"}))
    assert seen == ["Bash"] and not Path("made").exists()
    assert project.model.requests[0]["model"] == "my-model"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"extra_args": {"bare": None}}, "bare"),
        ({"env": {"CLAUDE_CODE_SIMPLE": "1"}}, "SIMPLE"),
        ({"settings": "mine.json"}, "disableSkillShell"),
    ],
)
def test_options_that_would_let_steps_pass_unseen_are_refused(options, cause):
    Path("mine.json").write_text("{}")
    with pytest.raises(KyvvuConfigError, match=cause):
        governed(client(ASK), sdk.ClaudeAgentOptions(**options))
