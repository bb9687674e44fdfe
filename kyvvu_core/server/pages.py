"""The pages. They run in FastAPI's threads, apart from decisions."""

from __future__ import annotations

import time
from itertools import groupby, islice
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import ValidationError

from kyvvu_core.journal.reading import TaskFilter
from kyvvu_core.server import unsent
from kyvvu_core.server.access import key_of, problems, router_for, service_of
from kyvvu_core.server.browser import COOKIE, checked_form, local_path, page, session_key
from kyvvu_core.server.keys import SESSION_SECONDS, Role
from kyvvu_core.server.models import ApprovalId, StopOrder
from kyvvu_core.server.overview import PERIODS, overview
from kyvvu_core.server.timeline import STEPS_A_PAGE, timeline

TASKS_A_PAGE = 50
REQUESTS_A_PAGE = 20
_AGES = {"1h": 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}
Name = Annotated[str, Query(max_length=300, pattern=r"^[^\x00]*$")]
Position = Annotated[int, Query(ge=0, le=2**53)]
Shown = Annotated[list[ApprovalId], Query(default_factory=list, max_length=100)]
Form = Annotated[dict[str, str], Depends(checked_form)]

people = router_for(Role.viewer, Role.approver, identify=session_key, include_in_schema=False)
approvers = router_for(Role.approver, identify=session_key, include_in_schema=False)
anyone = APIRouter(include_in_schema=False)
ROUTERS = (people, approvers, anyone)


def _page(request: Request, name: str, **values: Any) -> Response:
    service = service_of(request)
    return page(request, name, waiting=service.inbox.count(), status_now=service.status(), **values)


@people.get("/")
def overview_page(
    request: Request, period: Literal["24h", "7d", "30d"] = "24h", agent: Name = ""
) -> Response:
    service = service_of(request)
    is_counted = service.tally.catch_up(0.3)
    figures = overview(service.reader.database, period, agent)
    return _page(
        request,
        "overview",
        figures=figures,
        is_counted=is_counted,
        period=period,
        periods=PERIODS,
        agent=agent,
    )


@people.get("/tasks")
def tasks_page(
    request: Request,
    agent: Name = "",
    verdict: Literal["", "allow", "warn", "block"] = "",
    since: Literal["", "1h", "24h", "7d", "30d"] = "",
    id: Name = "",
    after: Position = 0,
) -> Response:
    wanted = TaskFilter(
        agent.strip() or None,
        verdict or None,
        time.time() - _AGES[since] if since else None,
        task_id=id.strip() or None,
    )
    service = service_of(request)
    found = service.reader.tasks(wanted, newest_first=True, after=after or None)
    tasks = list(islice(found, TASKS_A_PAGE + 1))
    return _page(
        request,
        "tasks",
        tasks=tasks[:TASKS_A_PAGE],
        has_more=len(tasks) > TASKS_A_PAGE,
        filters={"agent": agent, "verdict": verdict, "since": since, "id": id},
        agents=service.keys.agent_ids(),
    )


@people.get("/task")
def task_page(
    request: Request, agent: Name, id: Name, step: Position = 0, after: Position = 0
) -> Response:
    service, wanted = service_of(request), TaskFilter(agent, task_id=id, with_pruned=True)
    if not (task := next(service.reader.tasks(wanted), None)):
        raise HTTPException(404, "The server has no such task. Its records may be on their way.")
    chain = service.reader.chain(task)
    if step > STEPS_A_PAGE // 2 and not task.pruned:
        start = chain.head_before(min(step, task.steps), task.length)
    else:
        start = chain.head_at(after)
    earlier = start.length and max(start.steps + 1 - STEPS_A_PAGE, 1)
    steps, settled = timeline(chain, start), service.inbox.settled(REQUESTS_A_PAGE, (agent, id))
    stops = service.switch.of_task(agent, id)
    return _page(
        request, "task", task=task, timeline=steps, earlier=earlier, settled=settled, stops=stops
    )


@people.get("/in-force")
def policies_page(request: Request) -> Response:
    service = service_of(request)
    policies = service.source.policies or ()
    manifests = [(name, list(each)) for name, each in groupby(policies, lambda p: p.manifest_name)]
    return _page(request, "policies", manifests=manifests)


@people.get("/agents")
def agents_page(request: Request) -> Response:
    service = service_of(request)
    stops = service.switch.stops.listed(None)
    return _page(
        request,
        "agents",
        agents=list(service.agents.listed(service.reader.database)),
        # Those of whole agents first, and then the newest.
        stops=sorted(stops, key=lambda stop: (bool(stop.target.task_id), -stop.act.at)),
        agent_ids=service.keys.agent_ids(),
    )


@people.get("/inbox")
def inbox_page(
    request: Request, shown: Shown, skip: Position = 0, answered: ApprovalId | None = None
) -> Response:
    """The page's script names the cards that are `shown`, and gets only what is new to it.

    With no script, the request that was just `answered` keeps its place among the others.
    """
    inbox, may_answer = service_of(request).inbox, key_of(request).role == Role.approver
    known = [each for each in map(inbox.find, shown) if each]
    cards = [each for each in known if each.state != "pending"]
    still_waiting = [each for each in known if each.state == "pending"]
    room = max(REQUESTS_A_PAGE - len(still_waiting), 0)
    pending = inbox.pending(room, skip, may_answer, without=shown)
    cards += pending
    unsent_answer = unsent.read(request) if may_answer and not shown else None
    for id in {answered, unsent_answer and unsent_answer.id} - {each.id for each in cards}:
        if id and (found := inbox.find(id, may_answer)):
            cards.append(found)
    response = _page(
        request,
        "inbox",
        cards=sorted(cards, key=lambda each: each.asked),
        still_waiting=still_waiting,
        on_page=len(still_waiting) + len(pending),
        skip=skip,
        unsent=unsent_answer,
        settled=inbox.settled(REQUESTS_A_PAGE),
    )
    return unsent.forget(response) if unsent_answer else response


@approvers.post("/inbox/{id}")
def answer(id: ApprovalId, form: Form, request: Request) -> Response:
    if form.get("answer") not in ("approve", "deny"):
        raise HTTPException(422, "The answer must be approve or deny")
    reason = _reason(form)
    service_of(request).inbox.answer(id, key_of(request), form["answer"] == "approve", reason)
    return unsent.forget(RedirectResponse(f"/inbox?answered={id}#request-{id}", 303))


@approvers.post("/switch/{position}")
def switch(position: Literal["stop", "resume"], form: Form, request: Request) -> Response:
    try:
        order = StopOrder(
            agent_id=form.get("agent", ""),
            task_id=form.get("task", "").strip() or None,
            reason=_reason(form),
        )
    except ValidationError as error:
        raise HTTPException(422, problems(error.errors())) from None
    switch = service_of(request).switch
    (switch.stop if position == "stop" else switch.resume)(order, key_of(request))
    return RedirectResponse(local_path(form.get("next", "/agents")), 303)


def _reason(form: dict[str, str]) -> str:
    return form.get("reason", "").replace("\0", "").strip()[:500]


@anyone.post("/signin")
def sign_in(form: Form, request: Request) -> Response:
    keys, target = service_of(request).keys, local_path(form.get("next", "/"))
    key = keys.find(form.get("key", "").strip())
    if key is None:
        return page(request, "signin", 401, next=target, error="That key is unknown or revoked.")
    if key.role == Role.agent:
        return page(request, "signin", 403, next=target, error="An agent's key cannot sign in.")
    response = RedirectResponse(target, 303)
    response.set_cookie(
        COOKIE,
        keys.sign_in(key),
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="lax",
        # Behind a proxy that ends TLS, only the browser knows the scheme.
        secure=request.headers.get("origin", request.url.scheme).startswith("https"),
    )
    return response


@people.post("/signout", dependencies=[Depends(checked_form)])
def sign_out(request: Request) -> Response:
    service_of(request).keys.sign_out(request.cookies.get(COOKIE, ""))
    response = RedirectResponse("/", 303)
    response.delete_cookie(COOKIE)
    return response
