"""The user: the person that an agent acts for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from kyvvu_core.vocabulary.capture import checked_object
from kyvvu_core.vocabulary.errors import KyvvuValidationError
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject

USER_SLOT = "user"
"""The slot of `Step.kept` that holds the whole user, for a process that goes on with the work."""


def checked_user(user: Any) -> JsonObject | None:
    """A copy of the mapping that describes a user. None is nobody."""
    if user is None:
        return None
    checked = checked_object(dict(user) if isinstance(user, Mapping) else user, "user")
    if (sort := type(checked.get("id", ""))) not in (str, int):
        raise KyvvuValidationError(f"user.id must be text or an integer, not {sort.__name__}")
    return checked


User = Annotated[JsonObject | None, BeforeValidator(checked_user)]
"""The same, as the field of a model."""


def public_part(user: JsonObject) -> JsonObject:
    """All of a user that goes on record."""
    return {"id": user["id"]} if "id" in user else {}


def with_kept_user(step: Step) -> Step:
    """A restored step with its whole user, if the task's memory has that."""
    if step.lacks_user and USER_SLOT in step.kept:
        return step._replace(user=step.kept[USER_SLOT], lacks_user=False)
    return step
