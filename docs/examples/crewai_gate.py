"""A real crew is stopped before a forbidden tool runs, and a gate lets the tool through."""

from crewai_offline import scripted

# isort: split
from crewai import Agent, Crew, Task
from crewai.tools import tool

from kyvvu_core import Kyvvu, KyvvuBlockedError
from kyvvu_crewai import KyvvuCrewAIListener

deleted = []


@tool
def delete_customer(customer_id: str) -> str:
    """Delete a customer's record for good."""
    deleted.append(customer_id)
    return "deleted"


@tool
def ask_supervisor(question: str) -> str:
    """Ask the supervisor for permission."""
    listener.gate("supervisor", decision="pass")  # A real one would ask a person first.
    return "approved"


def crew_that(*replies):
    clerk = Agent(
        role="Clerk",
        goal="Keep the records tidy",
        backstory="You look after the customer database.",
        tools=[delete_customer, ask_supervisor],
        llm=scripted(*replies),
    )
    task = Task(description="Remove customer c-1.", expected_output="A report.", agent=clerk)
    return Crew(agents=[clerk], tasks=[task])


kv = Kyvvu(
    agent_id="records",
    log_location="none",
    tools={"delete_customer": {"verb": "DELETE"}},
    policies=[
        {
            "name": "Deletes need a gate",
            "rule_type": "step_requires_gate",
            "params": {"target_kinds": ["step.resource"], "target_verb": "DELETE"},
            "severity": "critical",
            "enforcement_point": "step_execution",
        }
    ],
)
listener = KyvvuCrewAIListener(kv)
delete = ("delete_customer", {"customer_id": "c-1"})

try:
    listener.kickoff(crew_that(delete, "Done."))
except KyvvuBlockedError as block:
    print("Without a gate:", block)
assert listener.is_blocked
assert deleted == []

ask = ("ask_supervisor", {"question": "May I delete c-1?"})
print("With a gate:", listener.kickoff(crew_that(ask, delete, "Done.")))
assert deleted == ["c-1"]
