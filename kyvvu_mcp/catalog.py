"""What the servers offer, as one list of each sort, and which server a name belongs to."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from kyvvu_mcp import pins
from kyvvu_mcp.arguments import InputSchema
from kyvvu_mcp.protocol import BAD_PARAMS, META, Json, RpcError, logger
from kyvvu_mcp.servers import Server

LISTS = {
    "tools/list": ("tools", "name"),
    "prompts/list": ("prompts", "name"),
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}
"""For each method, the key of its items, and the key that names an item."""
FRESH_SECONDS = 30
"""An older list is fetched again before it is used, since not every server announces changes."""
PATIENCE_SECONDS = 60


class UnknownName(RpcError):
    """No server offers it."""


@dataclass
class Offer:
    """A tool, prompt or resource, under the name that its server gave it."""

    server: Server
    name: str
    definition: Json
    is_trusted: bool = True

    @property
    def full_name(self) -> str:
        return f"{self.server.name}__{self.name}"

    @cached_property
    def schema(self) -> InputSchema:
        return InputSchema(self.definition.get("inputSchema", {}))


async def ask_briefly(server: Server, method: str, params: Json) -> Json:
    """For a greeting or a list. Those take no work, so a server that stays silent has failed."""
    try:
        return await asyncio.wait_for(_all_pages(server, method, params), PATIENCE_SECONDS)
    except asyncio.TimeoutError:
        raise server.failure(f"did not answer {method} in time") from None


async def ask_all(servers: list[Server], method: str, params: Json) -> list[Json | BaseException]:
    asking = (ask_briefly(server, method, params) for server in servers)
    return await asyncio.gather(*asking, return_exceptions=True)


async def _all_pages(server: Server, method: str, params: Json) -> Json:
    page = result = await server.ask(method, params)
    while cursor := page.pop("nextCursor", None):
        page = await server.ask(method, {**params, "cursor": cursor})
        result[LISTS[method][0]] += page[LISTS[method][0]]
    return result


def _has_text(item: object, key: str) -> bool:
    return isinstance(item, dict) and isinstance(item.get(key), str)


class Catalog:
    def __init__(self, servers: list[Server]) -> None:
        self.servers = servers
        self.offers: dict[str, dict[str, Offer]] = {method: {} for method in LISTS}
        """For each list, its items by the names that the host knows."""
        self.fresh_until: dict[str, float] = {}

    async def fetch(self, method: str, meta: Json) -> Json:
        """The result of a list method. A server that fails keeps the names that it had."""
        items, key = LISTS[method]
        meta = {name: value for name, value in meta.items() if name.startswith(META)}
        results = await ask_all(self.servers, method, {"_meta": meta} if meta else {})
        if not (answered := [each for each in results if isinstance(each, dict)]):
            raise next(each for each in results if isinstance(each, BaseException))
        found: list[Offer] = []
        for server, result in zip(self.servers, results, strict=True):
            if isinstance(result, BaseException):
                found += [each for each in self.offers[method].values() if each.server is server]
                continue
            named = (each for each in result.get(items) or () if _has_text(each, key))
            listed = {each[key]: Offer(server, each[key], each) for each in named}
            found += listed.values()
            for name, tool in listed.items() if items == "tools" else ():
                server.schemas[name] = tool.definition.get("inputSchema", {})
                tool.is_trusted = pins.is_trusted(server, tool.definition)
                if not tool.is_trusted:
                    logger.warning("kyvvu: the tool %r has changed. Run `kyvvu mcp trust`.", name)
        uses = Counter(each.name for each in found if key == "name")
        self.offers[method] = offers = {
            each.full_name if uses[each.name] > 1 else each.name: each for each in found
        }
        self.fresh_until[method] = time.monotonic() + FRESH_SECONDS
        shown = [{**each.definition, key: name} for name, each in offers.items() if each.is_trusted]
        return {**answered[0], items: shown}

    async def find(self, method: str, name: str, meta: Json) -> Offer:
        """What the host means by a name in that list."""
        if len(self.servers) == 1 and method != "tools/list":
            return Offer(self.servers[0], name, {})
        if method == "prompts/list" and "tools/list" not in self.fresh_until:
            with suppress(RpcError):  # Its name may also be that of another server's tool.
                await self.fetch("tools/list", meta)
        offer = self.offers[method].get(name)
        if not (offer and offer.is_trusted and time.monotonic() < self.fresh_until.get(method, 0)):
            await self.fetch(method, meta)
        if offer := self.offers[method].get(name):
            return offer
        if method == "resources/list":
            await self.fetch("resources/templates/list", meta)
            for template, offer in self.offers["resources/templates/list"].items():
                if name.startswith(template.partition("{")[0]):
                    return Offer(offer.server, name, {})
        raise UnknownName(f"No server has {name!r} among its {LISTS[method][0]}", BAD_PARAMS)
