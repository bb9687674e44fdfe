"""What every page shares: sessions, forms that another site cannot send, and rendering."""

from __future__ import annotations

import hmac
import json
import time
from base64 import b64encode
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import jinja2
import yaml
from fastapi import HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from kyvvu_core.approvals.hidden import escape_hidden
from kyvvu_core.journal.record import timestamp
from kyvvu_core.server import markup
from kyvvu_core.server.access import bearer_key, read_body, service_of
from kyvvu_core.server.keys import Key
from kyvvu_core.vocabulary.values import shorten

COOKIE = "kyvvu_session"
MAX_FORM = 16 * 2**10
_FOLDER = Path(__file__).with_name("templates")
_STYLE = "".join((_FOLDER / name).read_text("utf-8") for name in ("style.css", "inbox.css"))
_SCRIPT = (_FOLDER / "inbox.js").read_text(encoding="utf-8")
_STYLE_HASH, _SCRIPT_HASH = (
    b64encode(sha256(text.encode()).digest()).decode() for text in (_STYLE, _SCRIPT)
)
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; "
        f"script-src 'sha256-{_SCRIPT_HASH}'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def session_key(request: Request) -> Key | None:
    """The key of a browser's session, or a bearer key. The REST routes never take a cookie."""
    request.scope["is_page"] = True
    if "authorization" in request.headers or not (token := request.cookies.get(COOKIE)):
        return bearer_key(request)
    request.scope["form_token"] = hmac.new(token.encode(), b"form", sha256).hexdigest()
    return service_of(request).keys.find_session(token)


def is_browser(request: Request) -> bool:
    """A program sends its key in a header. Java's client asks for HTML unless it is told not to."""
    headers = request.headers
    is_program = "authorization" in headers or headers.get("user-agent", "").startswith("Java")
    return "text/html" in headers.get("accept", "") and not is_program


async def checked_form(request: Request) -> dict[str, str]:
    """The fields of a form that one of this server's own pages sent."""
    request.scope["is_page"] = True
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site:
        is_foreign = site not in ("same-origin", "none")
    else:
        is_foreign = bool(origin and origin.partition("://")[2] != request.headers.get("host"))
    fields = dict(parse_qsl((await read_body(request, MAX_FORM)).decode(errors="replace")))
    token = request.scope.get("form_token", "").encode()
    if is_foreign or (token and not hmac.compare_digest(token, fields.get("token", "").encode())):
        raise HTTPException(403, "This form did not come from this site. Open the page again.")
    return fields


def local_path(target: str) -> str:
    """Where to go after signing in: never another site."""
    is_local = target.startswith("/") and target[1:2] not in ("/", "\\")
    return target if is_local and target.isascii() and target.isprintable() else "/"


def _shown(value: Any) -> Any:
    """Characters that hide or reorder text are spelled out. Jinja then escapes the markup.

    This also suits an attribute. Where HTML can stand, the filters `text` and `value` do better.
    """
    if type(value) is not str:
        return value
    return "\n".join(map(escape_hidden, value.replace("\r\n", "\n").split("\n")))


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size * (1 if unit == "min" else 2):
            return f"{round(seconds / size)} {unit}"
    return f"{max(int(seconds), 0)} s"


def link(path: str, **query: object) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER),
    autoescape=True,
    auto_reload=False,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(link=link, style=_STYLE, script=_SCRIPT)
_templates.filters.update(
    number="{:,}".format,
    moment=lambda at: timestamp(at)[:19].replace("T", " "),
    ago=lambda at: f"{_duration(time.time() - at)} ago",
    until=lambda at: _duration(at - time.time()),
    json=lambda value: json.dumps(value, indent=2, ensure_ascii=False, default=str),
    yaml=lambda value: yaml.safe_dump(value, sort_keys=False, allow_unicode=True),
    text=markup.text_html,
    value=markup.value_html,
    ordered_arguments=markup.ordered_arguments,
    cut=lambda value, width=200: shorten(str(value), width),
)


def page(request: Request, name: str, status: int = 200, **values: Any) -> Response:
    key, token = request.scope.get("key"), request.scope.get("form_token", "")
    if key:
        service = service_of(request)
        policies = service.source.policies
        values |= {"status_now": service.status(), "empty": policies and policies.empty}
    html = _templates.get_template(f"{name}.html").render(
        key=key, token=token, page=name, url=request.url, **values
    )
    return HTMLResponse(html.encode(errors="replace"), status, _HEADERS)
