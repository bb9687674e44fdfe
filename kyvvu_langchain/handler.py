"""`KyvvuLangChainHandler`: LangChain's callbacks, as the steps of a task."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config

from kyvvu_core import (
    ActionKind,
    Kyvvu,
    KyvvuRunner,
    KyvvuWarning,
    Step,
    Tool,
    captured,
    default_template,
    setting,
)
from kyvvu_langchain import chains, patches, tools
from kyvvu_langchain.dispatch import Work, callback, ending
from kyvvu_langchain.frames import Caller, ToolCaller, unreadable
from kyvvu_langchain.graph_api import GraphCallbackHandler, GraphInterrupt
from kyvvu_langchain.messages import asks_for_tools, prompt_text, reply_text, usage_properties
from kyvvu_langchain.origins import (
    Origin,
    begin_work,
    calling_run,
    calling_task,
    nearest_origins,
    outer_origins,
)
from kyvvu_langchain.overlap import conversations
from kyvvu_langchain.placement import place, turn_block
from kyvvu_langchain.runs import Event, Run, Runs
from kyvvu_langchain.streaming import UNSENT, Release, event_text, token_text
from kyvvu_langchain.threads import END, START, thread_key
from kyvvu_langchain.turn import ERROR, Turn

_TOOL_START = {"event": "on_tool_start", "kind": "step.resource", "verb": "POST"}
_TOOLS_UNJUDGED = (
    "A model asked for a tool, but only the model has the Kyvvu handler, so its tools run "
    "unjudged. Pass the handler in the config of the outermost call, or use handler.governing()."
)
_runs_of_client: weakref.WeakKeyDictionary[Kyvvu, Runs] = weakref.WeakKeyDictionary()
_creating = threading.Lock()


class KyvvuLangChainHandler(KyvvuRunner, GraphCallbackHandler):
    """Pass it in `config={"callbacks": [handler]}`. One handler serves any number of runs."""

    template_name = "langchain"
    template_package = "kyvvu_langchain.templates"
    boundary_contexts = {
        ActionKind.task_start: (START,),
        ActionKind.task_end: (END,),
        ActionKind.task_error: (ERROR,),
    }
    arguments_key = "tool_args"
    framework = "langchain"
    raise_error = True
    run_inline = True
    _added_for: Origin | None = None

    def __init__(self, kv: Kyvvu, template: object = default_template) -> None:
        super().__init__(kv, template)
        patches.install(self)
        with _creating:
            if kv not in _runs_of_client:
                runs = _runs_of_client[kv] = Runs()
                kv.runner.find_tasks_with(partial(calling_task, runs))
                kv.runner.watch_decorated_steps(partial(_note_write, kv.runner))
        self.runs = _runs_of_client[kv]

    def __deepcopy__(self, memo: object) -> KyvvuLangChainHandler:
        """A copy of a config is governed by the same client."""
        return self

    @contextmanager
    def governing(self) -> Iterator[None]:
        """Govern every run that starts in this block, whatever callbacks it is given."""
        if calling_run(self.runs):
            yield
            return
        with self._under_way(), setting(outer_origins, (Origin(self, None), *outer_origins.get())):
            yield

    @contextmanager
    def _under_way(self) -> Iterator[None]:
        block = object()
        if task := self.current_task():
            begin_work(self.runs, block, task.id)
        try:
            yield
        finally:
            conversations.end(block)

    @contextmanager
    def turn(self, thread_id: object) -> Iterator[str]:
        """Like `kv.task()`, but in the thread's task, which stays open. Gates lapse after it."""
        turn = Turn(self, None)
        turn.name_thread(thread_id)
        turn.open()
        with self.making_current(turn.act()), setting(turn_block, turn), self._under_way():
            turn.lapse("turn_start")
            try:
                yield turn.task.id
            finally:
                turn.is_open = False
                turn.lapse("turn_end")

    def end_thread(self, thread_id: object) -> None:
        """End a thread's task, if it has one. Its next turn has no history."""
        if task := self.keyed_task(thread_key(str(thread_id))):
            self.close_task(task, END)

    def on_behalf_of(self, origin: Origin) -> KyvvuLangChainHandler:
        """The handler for a call that this origin's code makes without passing one on."""
        if not origin.via_thread and (origin.run_id is None or origin.run):
            return self
        added = copy(self)
        added._added_for = origin
        return added

    def _enter(self, event: Event, is_tool: bool = False) -> Run | None:
        run = place(self, self.runs, event, self._added_for)
        if run and is_tool:
            run.is_tool = run.in_tool = True
            run.begin_work()
        return run

    @callback
    def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> Work:
        if run := self._enter(event):
            yield from chains.start(run, serialized, inputs, event)

    @callback
    def on_chat_model_start(self, serialized: Any, messages: Any, **event: Any) -> Work:
        sent = [message for conversation in messages for message in conversation]
        prompts = [prompt_text(message.content) for message in sent]
        return self._start_model(serialized, prompts, sent, event)

    @callback
    def on_llm_start(self, serialized: Any, prompts: list[str], **event: Any) -> Work:
        return self._start_model(serialized, prompts, prompts, event)

    def _start_model(self, serialized: Any, prompts: list[str], sent: Any, event: Event) -> Work:
        if not (run := self._enter(event)):
            return
        if not run.parent:
            turn = run.turn
            turn.inputs, turn.speaks = sent, not (turn.joined or turn.is_nested)
            is_inside_a_run = event.get("parent_run_id") or var_child_runnable_config.get()
            is_own_handler = bool(is_inside_a_run) or not Caller(event).passes_on(self)
            is_governed = any(each.handler.runs is self.runs for each in nearest_origins())
            run.is_governed_alone = is_own_handler and not is_governed
        run.releases = None if UNSENT in (event.get("tags") or ()) else {}
        yield run.stop
        task = run.start_step()
        about, metadata = serialized or {}, run.metadata or {}
        name = about.get("name") or (about.get("id") or ["model"])[-1]
        settings = event.get("invocation_params") or {}
        model = settings.get("model") or settings.get("model_name") or name
        context = {"event": "on_llm_start", "kind": "step.model", "name": name}
        context |= {
            "serialized": serialized,
            "model": metadata.get("ls_model_name") or model,
            "provider": metadata.get("ls_provider"),
        }
        run.step = self.begin_step(task, self._describe(run, event, context, {"prompts": prompts}))

    @callback
    def on_tool_start(self, serialized: Any, input_str: str, **event: Any) -> Work:
        if not (run := self._enter(event, is_tool=True)):
            return
        name = (serialized or {}).get("name") or event.get("name") or "tool"
        call = ToolCaller(name, input_str, event)
        yield run.stop
        task, tool = run.start_step(), call.tool
        if call.is_unreadable:
            raise unreadable("a tool's arguments")
        arguments = tools.arguments(call)
        own = tools.classification(name, tool.metadata if tool else run.metadata)
        declared = tool and tools.declaration(tool, self.kyvvu, call.is_async)
        if declared:
            name, own = declared.step_name or name, declared.as_tool(arguments, own)
        context = {**_TOOL_START, "name": name, "serialized": serialized}
        input = {**arguments, "input": input_str}
        step = self._describe(run, event, context, input, own, is_tool=True)
        if declared:
            declared.stand_in(step, arguments)
        graph, node = run.graph, run.node
        run.step = graph.begin_tool(step, call, node) if graph else self.begin_step(task, step)
        run.tool_call = call
        if declared and run.step is not step:
            declared.stand_in(run.step, arguments)
        if graph and node and step.verb != "GET":
            with graph.lock:
                node.add_write(run, name, run.is_saved)

    @callback
    def on_retriever_start(self, serialized: Any, query: str, **event: Any) -> Work:
        if not (run := self._enter(event, is_tool=True)):
            return
        yield run.stop
        task = run.start_step()
        context = {"event": "on_retriever_start", "kind": "step.resource", "verb": "GET"}
        context |= {"name": "retriever", "retriever": event.get("name") or "retriever"}
        own = tools.classification(context["retriever"], run.metadata)
        step = self._describe(run, event, context, {"query": query}, own, is_tool=True)
        run.step = self.begin_step(task, step)

    @callback
    def on_custom_event(self, name: str, data: Any, **event: Any) -> Work:
        run = self.runs.known.get(event["run_id"]) or calling_run(self.runs)
        metadata = event.get("metadata")
        if run is None or (metadata is not None and run.last_event is metadata):
            return
        run.last_event = metadata
        yield None
        context = {"event": "on_custom_event", "kind": "step.unknown", "name": name, "data": data}
        self.record_step(run.turn.task, self._describe(run, event, context, {"data": data}))

    @callback
    def on_llm_new_token(self, token: Any, **event: Any) -> Work:
        return self._release(event["run_id"], "tokens", token_text(token, event.get("chunk")))

    @callback
    def on_stream_event(self, event: Any, **details: Any) -> Work:
        return self._release(details["run_id"], "events", event_text(event))

    def _release(self, run_id: UUID, channel: str, text: str) -> Work:
        run = self.runs.live(run_id)
        if not text or run is None or (releases := run.releases) is None:
            return
        run.pieces_heard += 1
        if (run.pieces_heard - 1) % run.listeners == 0:
            yield None
            if channel not in releases:
                releases[channel] = Release(run.turn, run.step)
            releases[channel].add(text)

    @ending
    def on_chain_end(self, outputs: Any, **event: Any) -> Work:
        if run := self.runs.take(event["run_id"]):
            yield from chains.end(run, outputs, event.get("inputs"))

    @ending
    def on_llm_end(self, response: LLMResult, **event: Any) -> Work:
        if (run := self.runs.take(event["run_id"])) and (step := run.step):
            yield run.close
            text = reply_text(response)
            self.finish_step(step, text, properties=usage_properties(response))
            if " " in text:
                # It may come back as a human message: a summary, or one agent's words to another.
                self.kyvvu.recent_answers.add(text)
            if run.is_governed_alone and asks_for_tools(response):
                warnings.warn(_TOOLS_UNJUDGED, KyvvuWarning, stacklevel=1)
            # A model that does not stream hands a streamed run its whole text at once.
            if text and run.releases == {} and run.turn.is_streamed and not run.in_tool:
                Release(run.turn, step).add(text)
            run.finish(text)

    @ending
    def on_tool_end(self, output: Any, **event: Any) -> Work:
        if (run := self.runs.take(event["run_id"])) and (step := run.step) and run.tool_call:
            result, has_failed = tools.outcome(run.tool_call, output)
            yield run.close
            if has_failed:
                self.fail_step(step, str(result))
            elif step.output is None:  # Or the tool's own `@kv.step` has finished it.
                self.finish_step(step, result)
            run.finish(result)

    @ending
    def on_retriever_end(self, documents: Any, **event: Any) -> Work:
        if (run := self.runs.take(event["run_id"])) and (step := run.step):
            yield run.close
            self.finish_step(step, {"documents_retrieved": len(documents)})
            run.finish(documents)

    @ending
    def on_chain_error(self, error: BaseException, **event: Any) -> Work:
        if run := self.runs.take(event["run_id"]):
            if run.step or run.own_graph or not run.parent:
                yield None
            if run.step and (usage := usage_properties(event.get("response"))):
                run.step.late_properties = captured(usage)
            run.fail(error)

    on_llm_error = on_tool_error = on_retriever_error = on_chain_error

    def on_interrupt(self, event: Any) -> None:
        if (run := self.runs.live(event.run_id)) and run.own_graph:
            run.own_graph.interrupts = event.interrupts

    def on_resume(self, event: Any) -> None:
        if (run := self.runs.live(event.run_id)) and run.own_graph:
            run.own_graph.resumes = run.turn.resumes = True

    def _describe(
        self,
        run: Run,
        event: Event,
        context: dict[str, Any],
        input: Mapping[str, Any],
        tool: Tool | None = None,
        is_tool: bool = False,
    ) -> Step:
        metadata, tags = event.get("metadata") or {}, event.get("tags") or []
        context["task_id"], context["metadata"], context["tags"] = run.turn.task.id, metadata, tags
        properties: dict[str, Any] = {"tags": captured(sorted(tags, key=str))} if tags else {}
        if node := metadata.get("langgraph_node"):
            properties["langgraph"] = {"node_name": captured(node)}
        return self.build_step(
            context, input, properties=properties, is_tool=is_tool, tool=tool, step_run_id=run.id
        )


def _note_write(runner: KyvvuRunner, step: Step) -> None:
    """A node that has run this would run it again if an approver paused the node."""
    if step.verb == "GET" or step.kind in ("step.model", "step.gate"):
        return
    try:
        for origin in nearest_origins():
            if (run := calling_run(origin.handler.runs)) and run.graph and run.node:
                with run.graph.lock:
                    run.node.add_write(None, step.step_name, run.is_saved)
    except GraphInterrupt:
        runner.fail_step(step, "Its node paused before it ran")
        raise
