"""What each event says. Only names go in, as a finding or a reason could quote an argument."""

from __future__ import annotations

import re
import string
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote

import orjson

from kyvvu_core.journal.record import timestamp
from kyvvu_core.vocabulary.values import JsonObject, printable, shorten

BLOCKED = "step.blocked"
_MAX_POLICIES = 10
_FULLWIDTH = {mark: chr(ord(mark) + 0xFEE0) for mark in string.punctuation}
_LOOKALIKES = {**_FULLWIDTH, ".": "\N{ONE DOT LEADER}", "\N{IDEOGRAPHIC FULL STOP}": " "}
# An underscore inside a word is no emphasis, in Slack or in Markdown.
_MAY_BE_MARKUP = re.compile(r"[^\w ,'-]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")


class Event(NamedTuple):
    id: str
    type: str
    agent_id: str
    body: bytes
    awaits: str | None = None
    """The request whose answer is still to be announced."""


class Request(NamedTuple):
    """A row of the inbox."""

    id: str
    agent_id: str
    task_id: str
    step_name: str
    asked: float
    expires: float
    state: str
    answered_by: str | None


def inert(text: str) -> str:
    """Text that a chat shows as it is: no mention, link, emoji or formatting.

    Slack and Teams share no way to escape, so each mark becomes one that only looks like it.
    """
    shown = shorten(printable(text), 100)
    return _MAY_BE_MARKUP.sub(lambda found: _LOOKALIKES.get(found[0], found[0]), shown)


def _in_link(value: object) -> str:
    """`quote` leaves two marks that a chat could take for formatting."""
    return quote(str(value), safe="").replace("_", "%5F").replace("~", "%7E")


class Events:
    def __init__(self, public_url: str) -> None:
        self._url = public_url.rstrip("/")

    def requested(self, request: Request) -> Event:
        text = (
            f"Approval needed: {inert(request.agent_id)} wants to run {inert(request.step_name)}."
        )
        data = {**_about(request), "expires": timestamp(request.expires)}
        card = _in_link(request.id)
        data["url"] = f"{self._url}/inbox?card={card}#request-{card}"
        event = _event("approval.requested", [request.id, request.asked], request.asked, text, data)
        return event._replace(awaits=request.id)

    def settled(self, request: Request, at: float) -> Event:
        by = f" by {inert(request.answered_by)}" if request.answered_by else ""
        call = f"{inert(request.step_name)} of the agent {inert(request.agent_id)}"
        data = {**_about(request), "state": request.state, "by": request.answered_by}
        data["url"] = self._task_link(request.agent_id, request.task_id)
        text = f"{request.state.capitalize()}{by}: {call}."
        return _event("approval.settled", [request.id, request.asked], at, text, data)

    def blocked(self, agent_id: str, task_id: str, position: int, entry: JsonObject) -> Event:
        seq, name = entry["seq"], entry["name"]
        enforced = (each for each in entry.get("violated", ()) if each.get("mode") != "shadow")
        policies = [shorten(each["name"], 300) for each in enforced][:_MAX_POLICIES]
        data = {"agent_id": agent_id, "task_id": task_id, "step_name": name, "seq": seq}
        data["policies"] = policies
        data["url"] = self._task_link(agent_id, task_id, seq)
        why = f" It violates: {'; '.join(map(inert, policies))}." if policies else ""
        text = f"Blocked: {inert(name)} of the agent {inert(agent_id)}.{why}"
        return _event(BLOCKED, [task_id, position, entry["at"]], entry["at"], text, data)

    def stopped(self, id: str, at: float, agent_id: str, task_id: str | None, by: str) -> Event:
        what = f"task {inert(task_id)} of the agent" if task_id else "the agent"
        data = {"agent_id": agent_id, "task_id": task_id, "by": by, "url": f"{self._url}/agents"}
        text = f"Stopped: {what} {inert(agent_id)}, by {inert(by)}."
        return _event("task.stopped" if task_id else "agent.stopped", [id], at, text, data)

    def _task_link(self, agent_id: str, task_id: str, seq: int = 0) -> str:
        step = f"&step={seq}#step-{seq}" if seq else ""
        return f"{self._url}/task?agent={_in_link(agent_id)}&id={_in_link(task_id)}{step}"


def _about(request: Request) -> JsonObject:
    return {
        "agent_id": request.agent_id,
        "task_id": request.task_id,
        "step_name": request.step_name,
        "approval_id": request.id,
    }


def _event(type: str, names: list[object], at: float, text: str, data: JsonObject) -> Event:
    """Its id comes from what it is about, so each process that finds it gives it the same one."""
    id = sha256(orjson.dumps([type, data["agent_id"], *names])).hexdigest()[:32]
    body = {"type": type, "timestamp": timestamp(at), "text": f"{text} {data['url']}", "data": data}
    return Event(f"msg_{id}", type, data["agent_id"], orjson.dumps(body))
