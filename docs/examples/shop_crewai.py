"""A support crew. It has no Kyvvu in it, and needs no provider."""

from crewai_offline import scripted  # isort: skip

from crewai import Agent, Crew, Task
from crewai.tools import tool
from shop_tools import get_order, refund, replies


def support_crew(refunds, **task_options):
    clerk = Agent(
        role="Clerk",
        goal="Help customers",
        backstory="You handle refunds.",
        tools=[tool(get_order), tool(refund)],
        llm=scripted(*replies(refunds)),
    )
    task = Task(description="Refund o-1.", expected_output="A note.", agent=clerk, **task_options)
    return Crew(agents=[clerk], tasks=[task])
