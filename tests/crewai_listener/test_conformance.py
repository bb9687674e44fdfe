"""CrewAI passes the conformance suite for integrations."""

import threading

import pytest
from crew_support import Model, agent, call, crew_of, task
from crewai.tools import tool

from kyvvu_core.testing import IntegrationSuite
from kyvvu_crewai import KyvvuCrewAIListener


class TestCrewAI(IntegrationSuite):
    @pytest.fixture(autouse=True)
    def _one_listener_for_each_client(self):
        self.listeners, self.lock = {}, threading.Lock()

    def kickoff(self, kv, script, **options):
        with self.lock:
            if kv not in self.listeners:
                self.listeners[kv] = KyvvuCrewAIListener(kv)
        replies = [[call(name, **given) for name, given in calls] for calls in script.calls]
        model = Model(*replies, script.answer)
        model.usage = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
        work = crew_of(task(agent(model, map(tool, script.tools)), "{request}"), **options)
        return self.listeners[kv].kickoff(work, {"request": script.request})

    def run_agent(self, kv, script):
        return self.kickoff(kv, script).raw

    def stream_agent(self, kv, script):
        return (chunk.content for chunk in self.kickoff(kv, script, stream=True))
