"""The pages that find a task, and show its steps."""

from __future__ import annotations

from itertools import islice
from typing import Annotated, Literal

from fastapi import HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, ConfigDict, Field

from kyvvu_core.journal.operator import ACT_PREFIX
from kyvvu_core.journal.reading import TaskFilter
from kyvvu_core.server import search, timeline
from kyvvu_core.server.access import service_of
from kyvvu_core.server.browser import link
from kyvvu_core.server.pages import REQUESTS_A_PAGE, Name, Position, full_page, people_router

TASKS_A_PAGE = 50
FINDINGS_A_PAGE = 10
ACTS_A_PAGE = 50
Would = Literal["shadow", "would_stop", "would_block", "would_ask", "would_warn"]

router = people_router()


class Filters(BaseModel):
    """The form above the list of tasks."""

    model_config = ConfigDict(str_strip_whitespace=True)

    agent: Name = ""
    id: Name = ""
    user: Name = ""
    policy: Name = ""
    state: Literal["", "open", "ended", "failed"] = ""
    verdict: Literal["", "block", "warn", "allow", "some_allowed", Would] = ""
    start: Name = Field("", alias="from")
    to: Name = ""
    after: Position = 0

    def search(self) -> search.Search:
        since = search.moment("from", self.start)
        before = search.moment("to", self.to, ends_range=True)
        if since is not None and before is not None and before <= since:
            raise HTTPException(422, "The range of time ends before it begins")
        named = (self.agent, self.id, self.user, self.state, self.verdict, self.policy)
        return search.Search(*named, since, before)


@router.get("/tasks")
def tasks_page(request: Request, filters: Annotated[Filters, Query()]) -> Response:
    service, wanted = service_of(request), filters.search()
    is_counted = service.tally.refresh()
    tasks = search.find_tasks(service.reader, wanted, filters.after, TASKS_A_PAGE + 1)
    still_open = (task for task in tasks if task.state == "open")
    return full_page(
        request,
        "tasks",
        tasks=tasks[:TASKS_A_PAGE],
        has_more=len(tasks) > TASKS_A_PAGE,
        stopped={
            it.number for it in still_open if service.shown_stops.of_task(it.agent_id, it.task_id)
        },
        is_counted=is_counted,
        filters=filters.model_dump(by_alias=True, exclude={"after"}),
        wanted=wanted,
        after=filters.after,
        agents=service.keys.agent_ids(),
        policies=sorted({policy.name for policy in service.source.policies or ()}),
    )


@router.get("/task")
def task_page(
    request: Request,
    agent: Name,
    id: Name,
    step: Position = 0,
    record: Position = 0,
    after: Position = 0,
    before: Position = 0,
    policy: Name = "",
    skip: Position = 0,
) -> Response:
    """The steps around a `step` or a `record`, or those `after` or `before` a record.

    `policy` and `skip` choose the findings that are listed above them.
    """
    service, wanted = service_of(request), TaskFilter(agent, task_id=id, with_pruned=True)
    database = service.reader.database
    if not (task := next(service.reader.tasks(wanted), None)):
        raise HTTPException(404, "The server has no such task. Its records may be on their way.")
    acts = search.acts(database, ACTS_A_PAGE, agent, about=id)
    if id.startswith(ACT_PREFIX) and any(act.id == id for act in acts):
        return RedirectResponse(link("/acts", agent=agent, id=id), 303)

    chain = service.reader.chain(task)
    if step:
        record = chain.head_before(min(step, task.steps), task.length).length + 1
    if record:
        after = timeline.start_around(chain, record)
    elif before:
        after = timeline.start_before(chain, before)
    service.tally.refresh()
    found = list(islice(search.findings(database, task, policy), skip, skip + FINDINGS_A_PAGE + 1))
    return full_page(
        request,
        "task",
        task=search.with_all_warnings(database, task),
        timeline=timeline.timeline(chain, after),
        findings=found[:FINDINGS_A_PAGE],
        findings_a_page=FINDINGS_A_PAGE,
        has_more_findings=len(found) > FINDINGS_A_PAGE,
        fired=search.policies_of(database, task),
        policy=policy,
        skip=skip,
        settled=service.inbox.settled(REQUESTS_A_PAGE, (agent, id)),
        stops=service.shown_stops.of_task(agent, id),
        acts=acts,
    )


@router.get("/acts")
def acts_page(request: Request, agent: Name = "", id: Name = "", after: Position = 0) -> Response:
    acts = search.acts(service_of(request).reader.database, ACTS_A_PAGE + 1, agent, after, id)
    has_more = len(acts) > ACTS_A_PAGE
    return full_page(request, "acts", acts=acts[:ACTS_A_PAGE], has_more=has_more, agent=agent)
