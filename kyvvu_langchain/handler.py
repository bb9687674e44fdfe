"""`KyvvuLangChainHandler`: LangChain's callbacks, as the steps of a task."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config

from kyvvu_core import (
    ActionKind,
    Call,
    HistoryOutOfReach,
    Kyvvu,
    KyvvuRunner,
    default_template,
    setting,
)
from kyvvu_langchain import chains, models, patches, pieces, tools
from kyvvu_langchain.dispatch import Work, callback, end_callback
from kyvvu_langchain.frames import Caller, ToolCaller, unreadable
from kyvvu_langchain.langgraph_api import GraphCallbackHandler
from kyvvu_langchain.origins import (
    Origin,
    begin_work,
    calling_run,
    calling_scope,
    calling_task,
    nearest_origins,
    outer_origins,
)
from kyvvu_langchain.overlap import conversations
from kyvvu_langchain.placement import place, turn_block
from kyvvu_langchain.runs import Event, Run, Runs
from kyvvu_langchain.turn import RunTurn, thread_key, with_advice

_runs_of_client: weakref.WeakKeyDictionary[Kyvvu, Runs] = weakref.WeakKeyDictionary()
_creating = threading.Lock()


class KyvvuLangChainHandler(KyvvuRunner, GraphCallbackHandler):
    """Pass it in `config={"callbacks": [handler]}`. One handler serves any number of runs."""

    template_name = "langchain"
    template_package = "kyvvu_langchain.templates"
    boundary_contexts = {
        ActionKind.task_start: ({"event": "on_chain_start", "name": "chain"},),
        ActionKind.task_end: ({"event": "on_chain_end", "name": "chain"},),
        ActionKind.task_error: ({"event": "on_chain_error", "name": "chain"},),
    }
    turn_events = {
        "incoming": {"event": "on_message_in"},
        "answer": {"event": "on_message_out"},
        "idle": {"event": "on_turn_end"},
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
                kv.runner.find_scopes_with(partial(calling_scope, runs))
                kv.runner.watch_decorated_steps(_note_write)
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
    def turn(self, thread_id: object) -> Iterator[str]:  # type: ignore[override]
        """Like `kv.task()`, but in the thread's task, which stays open. Gates lapse after it."""
        try:
            with (
                RunTurn(self, None, thread_id) as turn,
                setting(turn_block, turn),
                self._under_way(),
            ):
                yield turn.task.id
        except HistoryOutOfReach as error:
            raise with_advice(error) from None

    def end_thread(self, thread_id: object) -> None:
        """End a thread's task, if it has one. Its next turn has no history."""
        self.end_conversation(thread_key(thread_id))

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
        return self._start_model(serialized, sent, event)

    @callback
    def on_llm_start(self, serialized: Any, prompts: list[str], **event: Any) -> Work:
        return self._start_model(serialized, prompts, event)

    def _start_model(self, serialized: Any, sent: list[Any], event: Event) -> Work:
        if not (run := self._enter(event)):
            return
        turn = run.turn
        if not run.parent:
            turn.inputs, turn.has_messages = sent, not (turn.joined or turn.is_nested)
        is_alone = not run.parent and self._governs_only_the_model(event)
        yield run.stop
        name, context = models.described(serialized, event)
        details = run.prepare_step(event, context)
        prompts, text = models.texts_sent(turn, sent, event.get("invocation_params") or {})
        call = turn.model(name, text, {"prompts": prompts}, **details)
        call.admit()
        run.model = models.ModelCall(turn, call, event, is_alone)

    def _governs_only_the_model(self, event: Event) -> bool:
        if any(each.handler.runs is self.runs for each in nearest_origins()):
            return False
        is_inside_a_run = event.get("parent_run_id") or var_child_runnable_config.get()
        return bool(is_inside_a_run) or not Caller(event).passes_on(self)

    @callback
    def on_tool_start(self, serialized: Any, input_str: str, **event: Any) -> Work:
        if not (run := self._enter(event, is_tool=True)):
            return
        name = (serialized or {}).get("name") or event.get("name") or "tool"
        caller = ToolCaller(name, input_str, event)
        yield run.stop
        details = run.prepare_step(event, {"event": "on_tool_start", "serialized": serialized})
        if caller.is_unreadable:
            raise unreadable("a tool's arguments")
        tool, graph, node = caller.tool, run.graph, run.node
        make_call = partial(
            run.turn.tool,
            name,
            tools.arguments(caller),
            function=tool and tools.function(tool, caller.is_async),
            tool=tools.classification(name, tool.metadata if tool else run.metadata),
            extra_input={"input": input_str},
            **details,
        )
        if graph:
            call = graph.admit_tool(make_call, caller, node)
        else:
            (call := make_call()).admit()
        run.call, run.tool_caller = call, caller
        if graph and node and call.step.verb != "GET":
            with graph.lock:
                node.add_write(run, call.step.step_name, run.is_saved)

    @callback
    def on_retriever_start(self, serialized: Any, query: str, **event: Any) -> Work:
        if not (run := self._enter(event, is_tool=True)):
            return
        yield run.stop
        name = event.get("name") or "retriever"
        details = run.prepare_step(event, {"event": "on_retriever_start", "retriever": name})
        details |= {"is_tool": True, "tool": tools.classification(name, run.metadata)}
        call = run.turn.call("step.resource", "GET", "retriever", {"query": query}, **details)
        call.admit()
        run.call = call

    @callback
    def on_custom_event(self, name: str, data: Any, **event: Any) -> Work:
        run = self.runs.known.get(event["run_id"]) or calling_run(self.runs)
        metadata = event.get("metadata")
        if run is None or (metadata is not None and run.last_custom_event is metadata):
            return
        run.last_custom_event = metadata
        yield None
        details = run.prepare_step(event, {"event": "on_custom_event", "data": data})
        run.turn.call("step.unknown", None, name, {"data": data}, **details).record()

    @callback
    def on_llm_new_token(self, token: Any, **event: Any) -> Work:
        texts = pieces.token_texts(token, event.get("chunk"))
        return self._judge_piece(event["run_id"], "tokens", *texts)

    @callback
    def on_stream_event(self, event: Any, **details: Any) -> Work:
        return self._judge_piece(details["run_id"], "events", *pieces.event_texts(event))

    def _judge_piece(self, run_id: UUID, source: str, text: str, arguments: str) -> Work:
        model = run.model if (run := self.runs.live(run_id)) else None
        if run and model and (text := text + arguments if model.is_parsed else text):
            is_first_to_hear = model.pieces_reported % run.handler_count == 0
            model.pieces_reported += 1
            if is_first_to_hear:
                yield None
                model.judge_piece(source, text)

    @end_callback
    def on_chain_end(self, outputs: Any, **event: Any) -> Work:
        if run := self.runs.take(event["run_id"]):
            yield from chains.end(run, outputs, event.get("inputs"))

    @end_callback
    def on_llm_end(self, response: LLMResult, **event: Any) -> Work:
        if (run := self.runs.take(event["run_id"])) and (model := run.model):
            is_free = model.is_free(response)  # Now, while a batch's items are still in order.
            yield run.close
            is_passed_on = (run.turn.is_streamed and not run.in_tool) or models.is_relayed()
            run.finish(model.complete(response, is_free, is_passed_on))

    @end_callback
    def on_tool_end(self, output: Any, **event: Any) -> Work:
        if (run := self.runs.take(event["run_id"])) and (call := run.call) and run.tool_caller:
            result, has_failed = tools.outcome(run.tool_caller, output)
            yield run.close
            if has_failed:
                call.fail(str(result))
            elif call.is_running:  # Or the tool's own `@kv.step` has completed it.
                call.complete(result)
            run.finish(result)

    @end_callback
    def on_retriever_end(self, documents: Any, **event: Any) -> Work:
        if (run := self.runs.take(event["run_id"])) and (call := run.call):
            yield run.close
            call.complete({"documents_retrieved": len(documents)})
            run.finish(documents)

    @end_callback
    def on_chain_error(self, error: BaseException, **event: Any) -> Work:
        if run := self.runs.take(event["run_id"]):
            if run.call or run.model or run.own_graph or not run.parent:
                yield None
            run.fail(error, event.get("response"))

    on_llm_error = on_tool_error = on_retriever_error = on_chain_error

    def on_interrupt(self, event: Any) -> None:
        if (run := self.runs.live(event.run_id)) and run.own_graph:
            run.own_graph.interrupts = event.interrupts

    def on_resume(self, event: Any) -> None:
        if (run := self.runs.live(event.run_id)) and run.own_graph:
            run.own_graph.resumes = run.turn.resumes = True


def _note_write(call: Call) -> None:
    """A node that has run this would run it again if an approver paused the node."""
    step = call.step
    if step.verb == "GET" or step.kind in ("step.model", "step.gate"):
        return
    for origin in nearest_origins():
        if (run := calling_run(origin.handler.runs)) and run.graph and run.node:
            with run.graph.lock:
                run.node.add_write(None, step.step_name, run.is_saved)
