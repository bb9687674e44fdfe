"""The inbox, signing in, and every form. Pages run in FastAPI's threads, apart from decisions."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import ValidationError

from kyvvu_core.journal.counts import CountFilter, reset_count
from kyvvu_core.journal.operator import Act
from kyvvu_core.server import unsent
from kyvvu_core.server.access import key_of, problems, router_for, service_of
from kyvvu_core.server.browser import COOKIE, checked_form, link, local_path, page, session_key
from kyvvu_core.server.keys import SESSION_SECONDS, Role
from kyvvu_core.server.models import ApprovalId, StopOrder

REQUESTS_A_PAGE = 20
Name = Annotated[str, Query(max_length=300, pattern=r"^[^\x00]*$")]
Position = Annotated[int, Query(ge=0, le=2**53)]
Shown = Annotated[list[ApprovalId], Query(default_factory=list, max_length=100)]
Form = Annotated[dict[str, str], Depends(checked_form)]

people_router = partial(
    router_for, Role.viewer, Role.approver, identify=session_key, include_in_schema=False
)
people = people_router()
approvers = router_for(Role.approver, identify=session_key, include_in_schema=False)
anyone = APIRouter(include_in_schema=False)
ROUTERS = (people, approvers, anyone)


def full_page(request: Request, name: str, **values: Any) -> Response:
    """With what every page says: how many calls wait, and what is stopped."""
    service = service_of(request)
    # Those of whole agents first, and then the newest.
    stops = sorted(
        service.switch.stops.listed(None), key=lambda it: (bool(it.target.task_id), -it.act.at)
    )
    return page(request, name, waiting=service.inbox.waiting()[0], all_stops=stops, **values)


@people.get("/inbox")
def inbox_page(
    request: Request, shown: Shown, skip: Position = 0, card: ApprovalId | None = None
) -> Response:
    """The page's script names the cards that are `shown`, and gets only what is new to it.

    The `card` that a link names is among them, even if it is settled or would be on a later page.
    """
    inbox, may_answer = service_of(request).inbox, key_of(request).role == Role.approver
    known = [each for each in map(inbox.find, shown) if each]
    cards = [each for each in known if each.state != "pending"]
    still_waiting = [each for each in known if each.state == "pending"]
    room = max(REQUESTS_A_PAGE - len(still_waiting), 0)
    pending = inbox.pending(room, skip, may_answer, without=shown)
    cards += pending
    unsent_answer = unsent.read(request) if may_answer and not shown else None
    for id in {card, unsent_answer and unsent_answer.id} - {each.id for each in cards}:
        if id and (found := inbox.find(id, may_answer)):
            cards.append(found)
    response = full_page(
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
    return unsent.forget(RedirectResponse(f"/inbox?card={id}#request-{id}", 303))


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
    if position == "resume":
        switch.resume(order, key_of(request))
    elif not switch.stop(order, key_of(request)).is_known:
        name = order.task_id or order.agent_id
        detail = (
            f"It is stopped, but nothing of {name} is on record yet. Check that the id is right."
        )
        return page(request, "problem", detail=detail, back="/agents")
    return RedirectResponse(local_path(form.get("next", "/agents")), 303)


@approvers.post("/in-use/reset")
def reset(form: Form, request: Request) -> Response:
    act = Act.now(key_of(request).name, _reason(form))
    reset_count(service_of(request).reader.database, CountFilter(id=form.get("id")), act)
    return RedirectResponse(link("/acts", id=act.task_id), 303)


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
