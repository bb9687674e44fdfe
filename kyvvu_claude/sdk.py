"""The hooks as callbacks of the Claude Agent SDK, in the application's own process."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kyvvu_claude.hooks import EVENTS, NO_INLINE_SHELL, Hooks
from kyvvu_claude.settings import is_on
from kyvvu_core import Kyvvu, KyvvuConfigError, in_thread

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeAgentOptions


def governed(kv: Kyvvu, options: ClaudeAgentOptions) -> ClaudeAgentOptions:
    """A copy of `options` under which `kv` judges every step. Hooks that it has are kept."""
    from claude_agent_sdk import HookMatcher

    if "bare" in options.extra_args or is_on((os.environ | options.env).get("CLAUDE_CODE_SIMPLE")):
        raise KyvvuConfigError("With `bare` or CLAUDE_CODE_SIMPLE, Claude Code calls no hook")
    can_prompt = bool(options.can_use_tool or options.permission_prompt_tool_name)
    hooks = Hooks(kv, "claude-agent-sdk", can_prompt)

    def judge(event: Any) -> Any:
        is_fork = options.fork_session and (options.resume or options.continue_conversation)
        if is_fork and not hooks.has_conversation(event["session_id"]):
            # Callbacks get no SessionStart, which is the event that says so.
            hooks.forks.start(event | {"parent": options.resume})
        return hooks.answer(event)

    async def answer(event: Any, *_: object) -> Any:
        return await in_thread(lambda: judge(event))

    ours = HookMatcher(hooks=[answer], timeout=kv.approval_timeout + 60, on_failure="block")
    matchers: dict[Any, list[HookMatcher]] = dict(options.hooks or {})
    matchers |= {event: [*matchers.get(event, ()), ours] for event in EVENTS}
    settings = options.settings or "{}"
    if settings.lstrip().startswith("{"):
        settings = json.dumps({NO_INLINE_SHELL: True, **json.loads(settings)})
    elif NO_INLINE_SHELL not in json.loads(Path(options.cwd or "", settings).read_bytes()):
        raise KyvvuConfigError(f'Add "{NO_INLINE_SHELL}": true to {settings}')
    return replace(options, hooks=matchers, settings=settings)
