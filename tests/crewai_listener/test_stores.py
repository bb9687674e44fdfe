"""Memory and knowledge are steps, once each, and can be refused."""

import json

import pytest
from crew_support import Model, agent, call, crew_of, task
from crewai import Memory
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewai.knowledge.storage.base_knowledge_storage import BaseKnowledgeStorage
from crewai.knowledge.storage.factory import set_knowledge_storage_factory
from support import forbid, policy, rule

from kyvvu_core import KyvvuBlockedError

ANALYSIS = {"memories": ["Acme pays late."], "suggested_scope": "/", "importance": 0.5}


@pytest.fixture
def embedded():
    return []


@pytest.fixture
def memory(embedded, tmp_path):
    def embed(texts):
        embedded.extend(texts)
        return [[1.0, float(len(text)), 0.5] for text in texts]

    llm = Model(json.dumps(ANALYSIS)).llm
    return Memory(llm=llm, embedder=embed, storage=str(tmp_path / "memory"))


@pytest.fixture
def knowledge():
    class Shelf(BaseKnowledgeStorage):
        texts: list = []

        def save(self, documents):
            self.texts += documents

        def search(self, query, **options):
            return [{"content": text} for text in self.texts]

        def reset(self):
            self.texts = []

        asave, asearch, areset = save, search, reset

    set_knowledge_storage_factory(lambda embedder, name: Shelf())
    yield {"knowledge_sources": [StringKnowledgeSource(content="Acme banks in Basel.")]}
    set_knowledge_storage_factory(None)


def own_steps(listener):
    return [(each["step_name"], each["verb"]) for each in listener.kinds("step.self")]


def test_memory_is_read_and_written_once_for_each_use(govern, memory):
    listener = govern()
    model = Model(call("search_memory", queries=["a", "b"]), call("save_to_memory", contents=["x"]))
    model.replies.append("Done.")
    listener.kickoff(crew_of(task(agent(model)), memory=memory))
    read, write = ("search_memory", "GET"), ("save_to_memory", "POST")
    assert own_steps(listener) == [read, read, write, write]
    assert listener.names()[-2] == "crew_output"
    assert listener.kinds("step.resource") == []


@pytest.mark.parametrize(
    ("verb", "text"), [("GET", "Do the job."), ("POST", "Acme pays late.")], ids=["read", "write"]
)
def test_a_refused_use_of_memory_reaches_no_embedder(verb, text, govern, memory, embedded):
    listener = govern(forbid(rule("current_is", kind="step.self", verb=verb)))
    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(crew_of(task(agent(Model("Done."))), memory=memory))
    assert text not in embedded


def test_saving_in_the_background_does_not_make_a_gate_stale(govern, memory):
    fresh = {"required_kind": "step.gate", "target_kinds": ["step.message"], "target_verb": "POST"}
    listener = govern(policy("step_directly_preceded_by", **fresh))
    work = task(agent(Model("Done.")), callback=lambda _: listener.gate("ok", decision="pass"))
    assert listener.kickoff(crew_of(work, memory=memory)).raw == "Done."


def test_knowledge_is_written_and_read_and_taints_the_task(govern, knowledge, tools):
    taint = {"taint_kind": "step.resource", "taint_verb": "GET", "target_verb": "POST"}
    listener = govern(policy("tainted_path_block", target_kinds=["step.resource"], **taint))
    worker = agent(Model("Where does Acme bank?", call("pay", amount=1)), tools, **knowledge)
    with pytest.raises(KyvvuBlockedError, match="search_knowledge"):
        listener.kickoff(crew_of(task(worker)))
    write, read, _ = listener.kinds("step.resource")
    assert (write["step_name"], write["input"]["sources"]) == (
        "save_to_knowledge",
        ["Acme banks in Basel."],
    )
    assert "Basel" in json.dumps(read["output"]["result"])
    assert tools.paid == []
