"""Holds long conversations, with Kyvvu and without. Each line on stdin is a round."""

import asyncio
import gc
import os
import random
import statistics
import sys
import time
from contextvars import copy_context
from functools import cache, partial
from pathlib import Path

import jobs
import workload

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", PYDANTIC_AI_NO_VERSION_CHECK="1")
sys.path.append(str(Path(__file__).parents[2] / "docs" / "examples"))
ROLES = ("user", "assistant")
IN_A_TASK_BLOCK = ("decorator", "langgraph", "openai_agents", "pydantic_ai")
_random = random.Random(0)
_open_tasks = []


def said():
    """200 characters that were never said before."""
    return f"{_random.getrandbits(40):x} {' '.join(_random.choices(workload.WORDS, k=50))}"[:200]


def decorator(kv, turns):
    """Like each of the following, it gives a function that takes one more turn."""
    history = [{"role": role, "content": said()} for _ in range(turns) for role in ROLES]

    def ask(messages, model="m"):
        return said()

    ask = kv.step("step.model")(ask) if kv else ask

    def turn():
        history.append({"role": "user", "content": said()})
        history.append({"role": "assistant", "content": ask(history)})

    return turn


def langchain(kv, turns, wrapped=lambda model: model, **configurable):
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage, HumanMessage

    from kyvvu_langchain import KyvvuLangChainHandler

    config = {"callbacks": [KyvvuLangChainHandler(kv) if kv else BaseCallbackHandler()]}
    config["configurable"] = configurable or {"thread_id": said()}
    runnable = wrapped(GenericFakeChatModel(messages=iter(said, None)))
    history = [sort(said()) for _ in range(turns) for sort in (HumanMessage, AIMessage)]

    def turn():
        history.append(HumanMessage(said()))
        history.append(runnable.invoke(history, config))

    return turn


def langchain_with_no_thread(kv, turns):
    """Each turn is a task of its own, which remembers nothing of the last."""
    return langchain(kv, turns, thread_id=None)


def langgraph(kv, turns):
    """The whole history is also the run's input, and its output."""
    from langgraph.graph import START, MessagesState, StateGraph

    class InGraph:
        def __init__(self, model):
            graph = StateGraph(MessagesState)
            graph.add_node("think", lambda state: {"messages": [model.invoke(state["messages"])]})
            self.graph = graph.add_edge(START, "think").compile()

        def invoke(self, history, config):
            return self.graph.invoke({"messages": history}, config)["messages"][-1]

    return langchain(kv, turns, InGraph, thread_id=None)


def openai_agents(kv, turns):
    import agents
    from openai.types.responses import ResponseOutputMessage

    from kyvvu_openai import KyvvuOpenAIRunner

    class Model(agents.Model):
        async def get_response(self, *arguments, **options):
            content = [{"type": "output_text", "text": said(), "annotations": []}]
            done = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
            usage = agents.Usage(input_tokens=9, output_tokens=9, total_tokens=18)
            return agents.ModelResponse(
                [ResponseOutputMessage(**done, content=content)], usage, None
            )

        stream_response = None

    runner, agent = KyvvuOpenAIRunner(kv) if kv else agents.Runner, agents.Agent("a", model=Model())
    loop = asyncio.new_event_loop()
    history = [{"role": role, "content": said()} for _ in range(turns) for role in ROLES]

    def turn():
        history.append({"role": "user", "content": said()})
        result = loop.run_until_complete(runner.run(agent, history))
        history.append({"role": "assistant", "content": result.final_output})

    return turn


def pydantic_ai(kv, turns):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    from kyvvu_pydantic_ai import KyvvuCapability

    async def reply(messages, info):
        return ModelResponse(
            [TextPart(said())], usage=RequestUsage(input_tokens=9, output_tokens=9)
        )

    agent = Agent(FunctionModel(reply), capabilities=[KyvvuCapability(kv)] if kv else [])
    history, loop = [], asyncio.new_event_loop()
    for _ in range(turns):
        history += ModelRequest.user_text_prompt(said()), ModelResponse([TextPart(said())])

    def turn():
        result = loop.run_until_complete(agent.run(said(), message_history=history))
        history.extend(result.new_messages())

    return turn


def crewai(kv, calls):
    """Its turn is a whole kickoff, in which each model call is sent all the earlier ones."""
    from crewai_tools_worker import crew

    from kyvvu_crewai import KyvvuCrewAIListener

    listener = KyvvuCrewAIListener(kv) if kv else None
    return lambda: listener.kickoff(crew(calls, said())) if kv else crew(calls, said()).kickoff()


@cache
def conversation(framework, length, manifest):
    from kyvvu_core import Kyvvu

    os.environ["KV_POLICY_FILE"] = manifest or ""
    kv = manifest and Kyvvu(agent_id="bench", log_location="none")
    turn = globals()[framework](kv, length)
    if kv and framework in IN_A_TASK_BLOCK:
        context, task = copy_context(), kv.task()
        context.run(task.__enter__)
        _open_tasks.append(task)
        turn = partial(context.run, turn)
    if framework != "crewai":
        for _ in range(64):  # The turns so far would have left as many answers to remember.
            if kv:
                kv.recent_answers.add(said())
        turn()
        turn()
    gc.collect()
    gc.freeze()  # Or a full collection, of the frameworks' modules, would land on some turn.
    return turn


def one_round(_, framework, length, manifest, turns):
    """The median CPU milliseconds of a turn."""
    turn, spent = conversation(framework, length, manifest), []
    for _ in range(turns):
        began = time.process_time()
        turn()
        spent.append(time.process_time() - began)
    return statistics.median(spent) * 1000


if __name__ == "__main__":
    jobs.serve(one_round)
