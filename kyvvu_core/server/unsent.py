"""An answer that came after its sign-in had ended. It is shown again, and never given by itself.

The browser keeps it in a cookie. In a link, anyone could make one up for an approver to follow.
"""

from __future__ import annotations

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Literal

from fastapi import Request, Response
from pydantic import BaseModel

from kyvvu_core.server.models import ApprovalId

NOT_GIVEN = "You were signed out, so your answer was not given. Sign in to come back to it."
_COOKIE = "kyvvu_unsent"
_PATH = "/inbox"
_KEPT_SECONDS = 3600


class UnsentAnswer(BaseModel):
    id: ApprovalId
    answer: Literal["approve", "deny"]
    reason: str


def in_form(request: Request, form: dict[str, str]) -> UnsentAnswer | None:
    """The answer, if this is the form of a card."""
    fields = {**form, **request.path_params, "reason": form.get("reason", "")[:500]}
    try:
        return UnsentAnswer.model_validate(fields)
    except ValueError:
        return None


def keep(answer: UnsentAnswer, response: Response) -> Response:
    packed = urlsafe_b64encode(answer.model_dump_json().encode()).decode()
    response.set_cookie(
        _COOKIE, packed, _KEPT_SECONDS, path=_PATH, httponly=True, samesite="strict"
    )
    return response


def read(request: Request) -> UnsentAnswer | None:
    try:
        return UnsentAnswer.model_validate_json(urlsafe_b64decode(request.cookies[_COOKIE]))
    except (KeyError, ValueError):
        return None


def forget(response: Response) -> Response:
    response.delete_cookie(_COOKIE, _PATH)
    return response
