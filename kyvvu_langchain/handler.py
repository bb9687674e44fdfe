"""`KyvvuLangChainHandler`: LangChain's callbacks, as the steps of a task."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, cast
from uuid import UUID

from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from kyvvu_core import (
    ActionKind,
    Kyvvu,
    KyvvuConfigError,
    KyvvuRunner,
    Step,
    Task,
    Tool,
    captured,
    default_template,
)
from kyvvu_langchain import tools
from kyvvu_langchain.caller import Caller, ToolCaller, unreadable
from kyvvu_langchain.dispatch import Work, callback, ending
from kyvvu_langchain.graph_api import GraphCallbackHandler
from kyvvu_langchain.messages import prompt_text, reply_text, usage_properties
from kyvvu_langchain.pauses import GraphRun
from kyvvu_langchain.runs import Ending, Run, Runs, WorkingHandler
from kyvvu_langchain.streaming import UNSENT, Release, event_text, token_text
from kyvvu_langchain.threads import END, START, thread_key
from kyvvu_langchain.turn import ERROR, is_resuming

Event = Mapping[str, Any]
"""A callback's keyword arguments."""

_TOOL_START = {"event": "on_tool_start", "kind": "step.resource", "verb": "POST"}
_governor: ContextVar[Any] = ContextVar("kyvvu_governor", default=None)
register_configure_hook(_governor, inheritable=True)
register_configure_hook(cast(Any, WorkingHandler()), inheritable=True)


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

    def __init__(self, kv: Kyvvu, template: object = default_template) -> None:
        super().__init__(kv, template)
        self._runs = Runs.of(kv)

    def __deepcopy__(self, memo: object) -> KyvvuLangChainHandler:
        """A copy of a config is governed by the same client."""
        return self

    @contextmanager
    def governing(self) -> Iterator[None]:
        """Govern every run that starts in this block, whatever callbacks it is given."""
        token = _governor.set(self)
        try:
            yield
        finally:
            _governor.reset(token)

    def end_thread(self, thread_id: object) -> None:
        """End a thread's task, if it has one. Its next turn has no history."""

        def no_task() -> Task:
            raise LookupError

        with suppress(LookupError):
            self.close_task(self.task_for(thread_key(str(thread_id)), no_task), END)

    @callback
    def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> Work:
        if not (run := self._runs.enter(self, event)):
            return
        turn, metadata = run.turn, run.metadata or {}
        is_node = any(tag.startswith("graph:step:") for tag in event.get("tags") or ())
        if is_node and run.graph:
            run.begin_work()
        elif is_node and run.parent and "langgraph_step" in metadata:
            turn.stopped = unreadable("a graph's thread")
        if run.graph and run.graph.is_ready and not turn.stopped:
            thread_id = metadata.get("thread_id")
            if not is_node and thread_id is not None and str(thread_id) != run.graph.thread:
                run.own_thread = str(thread_id) if Caller().has_checkpoints else None
            if not (run.parent and run.parent.own_thread is not None):
                return
        caller = Caller()
        if run.is_root:
            try:
                turn.inputs = caller.real_input(inputs)
            except KyvvuConfigError as error:
                turn.stopped = error
            turn.is_streamed = caller.is_streamed or turn.inputs is not inputs
            turn.speaks = event.get("parent_run_id") not in self._runs.ended
            turn.resumes = is_resuming(inputs) and (caller.is_graph or inputs is not None)
            turn.start_context = {"serialized": serialized}
            run.last_step_tag = caller.last_step_tag
            self._runs.prepare_root(run, caller)
        thread_id = caller.thread_id(metadata)
        if caller.is_graph and not run.graph:
            thread = str(thread_id) if thread_id is not None and caller.has_checkpoints else None
            run.graph = GraphRun(turn, thread, inputs, "langgraph_node" in metadata)
            run.owns_graph = True
            caller.report_pauses_to(self)
        elif not (run.is_root or run.graph or turn.stopped):
            return
        is_batched = caller.is_batched
        del caller
        yield partial(self._runs.stop, run.id)
        try:
            run.start_chain(thread_id)
        except Exception as error:
            if not is_batched:
                raise
            # Raised by the item's first step instead, where it fails that item alone.
            turn.stopped = error

    @callback
    def on_chat_model_start(self, serialized: Any, messages: Any, **event: Any) -> Work:
        sent = [message for conversation in messages for message in conversation]
        prompts = [prompt_text(message.content) for message in sent]
        return self._start_model(serialized, prompts, sent, event)

    @callback
    def on_llm_start(self, serialized: Any, prompts: list[str], **event: Any) -> Work:
        return self._start_model(serialized, prompts, prompts, event)

    def _start_model(self, serialized: Any, prompts: list[str], sent: Any, event: Event) -> Work:
        if not (run := self._runs.enter(self, event)):
            return
        if run.is_root:
            turn = run.turn
            self._runs.prepare_root(run, Caller())
            turn.inputs, turn.speaks = sent, not (turn.joined or turn.is_nested)
        run.releases = None if UNSENT in (event.get("tags") or ()) else {}
        yield partial(self._runs.stop, run.id)
        run.start_step()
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
        step = self._describe(run, event, context, {"prompts": prompts})
        run.step = self.begin_step(run.turn.task, step)

    @callback
    def on_tool_start(self, serialized: Any, input_str: str, **event: Any) -> Work:
        if not (run := self._runs.enter(self, event)):
            return
        name = (serialized or {}).get("name") or event.get("name") or "tool"
        caller = ToolCaller(name)
        if run.is_root:
            self._runs.prepare_root(run, Caller())
        run.in_tool = True
        run.begin_work()
        yield partial(self._runs.stop, run.id)
        run.start_step()
        tool, given, call_id = caller.tool, event.get("inputs"), event.get("tool_call_id")
        if caller.is_unreadable:
            raise unreadable("a tool's arguments")
        call = (name, input_str if given is None else given, call_id)
        arguments = tools.arguments(caller, given, call_id)
        own = tools.classification(name, tool.metadata if tool else run.metadata)
        declared = tool and tools.declaration(tool, self.kyvvu, caller.is_async)
        if declared:
            name, own = declared.step_name or name, declared.as_tool(arguments, own)
        context = {**_TOOL_START, "name": name, "serialized": serialized}
        input = {**arguments, "input": input_str}
        step = self._describe(run, event, context, input, own, is_tool=True)
        if declared:
            declared.stand_in(step, arguments)
        graph, task = run.graph, run.turn.task
        run.step = graph.begin_tool(run, step, *call) if graph else self.begin_step(task, step)
        if declared and run.step is not step:
            declared.stand_in(run.step, arguments)
        run.tool_call = caller, call

    @callback
    def on_retriever_start(self, serialized: Any, query: str, **event: Any) -> Work:
        if not (run := self._runs.enter(self, event)):
            return
        if run.is_root:
            self._runs.prepare_root(run, Caller())
        run.in_tool = True
        run.begin_work()
        yield partial(self._runs.stop, run.id)
        run.start_step()
        context = {"event": "on_retriever_start", "kind": "step.resource", "verb": "GET"}
        context |= {"name": "retriever", "retriever": event.get("name") or "retriever"}
        own = tools.classification(context["retriever"], run.metadata)
        step = self._describe(run, event, context, {"query": query}, own, is_tool=True)
        run.step = self.begin_step(run.turn.task, step)

    @callback
    def on_custom_event(self, name: str, data: Any, **event: Any) -> Work:
        run = self._runs.known.get(event["run_id"]) or self._runs.enclosing()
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
        run = self._runs.live(run_id)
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
        if not (run := self._runs.take(event["run_id"])):
            return
        if run.is_root or run.owns_graph or run.gives_answer:
            yield None
        with Ending(self._runs, run, outputs):
            if run.is_root and run.turn.stopped:
                raise run.turn.stopped
            if run.is_root and event.get("inputs") is not None:
                run.turn.hear_rest(event["inputs"])
            if run.owns_graph:
                run.end_graph(None)
                if run.is_root and run.turn.is_paused:
                    run.turn.speaks = False

    @ending
    def on_llm_end(self, response: LLMResult, **event: Any) -> Work:
        if not (run := self._runs.take(event["run_id"])) or not (step := run.step):
            return
        yield None
        text = reply_text(response)
        with Ending(self._runs, run, text):
            self.finish_step(step, text, properties=usage_properties(response))
            # A model that does not stream hands a streamed run its whole text at once.
            if text and run.releases == {} and run.turn.is_streamed and not run.in_tool:
                Release(run.turn, run.step).add(text)

    @ending
    def on_tool_end(self, output: Any, **event: Any) -> Work:
        if not (run := self._runs.take(event["run_id"])) or not (step := run.step):
            return
        assert run.tool_call
        result, has_failed = tools.outcome(run.tool_call[0], output)
        yield None
        with Ending(self._runs, run, result):
            if step.output is not None:
                return  # The tool's own `@kv.step` has finished it.
            if has_failed:
                self.fail_step(step, str(result))
            else:
                self.finish_step(step, result)

    @ending
    def on_retriever_end(self, documents: Any, **event: Any) -> Work:
        if (run := self._runs.take(event["run_id"])) and (step := run.step):
            yield None
            with Ending(self._runs, run, documents):
                self.finish_step(step, {"documents_retrieved": len(documents)})

    @ending
    def on_chain_error(self, error: BaseException, **event: Any) -> Work:
        if run := self._runs.take(event["run_id"]):
            if run.is_root or run.owns_graph or run.step:
                yield None
            if run.step and (usage := usage_properties(event.get("response"))):
                run.step.late_properties = captured(usage)
            self._runs.fail(run, error)

    on_llm_error = on_tool_error = on_retriever_error = on_chain_error

    def on_interrupt(self, event: Any) -> None:
        run = self._runs.live(event.run_id)
        if run and run.owns_graph and run.graph:
            run.graph.pause(event.interrupts)

    def on_resume(self, event: Any) -> None:
        run = self._runs.live(event.run_id)
        if run and run.owns_graph and run.graph:
            run.graph.resumes = run.turn.resumes = True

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
        run_id = str(run.id) if self._hooks.builds_properties else ""
        return self.build_step(
            context, input, properties=properties, is_tool=is_tool, tool=tool, step_run_id=run_id
        )
