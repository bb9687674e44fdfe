"""What the servers offer, as one list of each sort, and which server a name belongs to."""

import asyncio
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property

from kyvvu_core import folded_names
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
    fresh_until: float = field(default_factory=lambda: time.monotonic() + FRESH_SECONDS)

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
        self._owners: dict[str, set[Server]] = {}
        """The servers that have a tool, by each form of its short and its long name."""

    async def start(self) -> None:
        async with AsyncExitStack() as started:
            for server in self.servers:
                await server.start()
                started.push_async_callback(server.close)
            started.pop_all()

    async def aclose(self) -> None:
        await asyncio.gather(*(server.close() for server in self.servers))

    async def fetch(self, method: str, meta: Json, only: Server | None = None) -> Json:
        """The result of a list method. A server that fails or is not asked keeps its names."""
        items, key = LISTS[method]
        meta = {name: value for name, value in meta.items() if name.startswith(META)}
        asked = [only] if only else self.servers
        results = await ask_all(asked, method, {"_meta": meta} if meta else {})
        pairs = zip(asked, results, strict=True)
        answered = {server: result for server, result in pairs if isinstance(result, dict)}
        if not answered:
            raise next(each for each in results if isinstance(each, BaseException))
        found = [each for each in self.offers[method].values() if each.server not in answered]
        for server, result in answered.items():
            named = (each for each in result.get(items) or () if _has_text(each, key))
            listed = {each[key]: Offer(server, each[key], each) for each in named}
            found += listed.values()
            for name, tool in listed.items() if items == "tools" else ():
                server.schemas[name] = tool.definition.get("inputSchema", {})
                tool.is_trusted = pins.is_trusted(server, tool.definition)
                if not tool.is_trusted:
                    logger.warning("kyvvu: the tool %r has changed. Run `kyvvu mcp trust`.", name)
        # Long names count too, or one server could take the calls that are meant for another.
        uses = Counter(name for each in found for name in (each.name, each.full_name))
        self.offers[method] = offers = {
            each.full_name if key == "name" and uses[each.name] > 1 else each.name: each
            for each in found
        }
        if items == "tools":
            self._owners = defaultdict(set)
            for tool in found:
                for form in folded_names(tool.name) | folded_names(tool.full_name):
                    self._owners[form].add(tool.server)
        shown = [{**each.definition, key: name} for name, each in offers.items() if each.is_trusted]
        return {**next(iter(answered.values())), items: shown}

    def is_shared(self, offer: Offer) -> bool:
        """Whether a manifest could mean another server's tool by its name."""
        owners = (self._owners.get(form, set()) for form in folded_names(offer.name))
        return any(each - {offer.server} for each in owners)

    def expire(self, server: Server) -> None:
        """Have the server's lists fetched again before they are next used."""
        for offer in (each for offers in self.offers.values() for each in offers.values()):
            if offer.server is server:
                offer.fresh_until = 0

    async def find(self, method: str, name: str, meta: Json) -> Offer:
        """What the host means by a name in that list."""
        if len(self.servers) == 1 and method != "tools/list":
            return Offer(self.servers[0], name, {})
        if method == "prompts/list" and not self.offers["tools/list"]:
            with suppress(RpcError):  # Its name may also be that of another server's tool.
                await self.fetch("tools/list", meta)
        offer = self.offers[method].get(name)
        if not (offer and offer.is_trusted and time.monotonic() < offer.fresh_until):
            # Only its own server is asked, so that a busy one does not hold up the others' calls.
            await self.fetch(method, meta, offer.server if offer else None)
        if offer := self.offers[method].get(name):
            return offer
        if method == "resources/list":
            await self.fetch("resources/templates/list", meta)
            templates = self.offers["resources/templates/list"].items()
            by_prefix = {template.partition("{")[0]: each.server for template, each in templates}
            if fitting := [prefix for prefix in by_prefix if name.startswith(prefix)]:
                return Offer(by_prefix[max(fitting, key=len)], name, {})
        raise UnknownName(f"No server has {name!r} among its {LISTS[method][0]}", BAD_PARAMS)
