"""`SdkRunner`: the settings of an integration whose turns can pause."""

from __future__ import annotations

from typing import Literal

from kyvvu_core.events.template import default_template
from kyvvu_core.integration.client_base import ClientBase
from kyvvu_core.integration.runner import KyvvuRunner
from kyvvu_core.vocabulary.errors import KyvvuConfigError


class SdkRunner(KyvvuRunner):
    """A blocked tool ends its run; with `on_blocked_tool="tell_agent"`, the first three do not.

    A tool call that a person could clear goes to the client's approver, or with `on_ask="pause"`
    pauses the run.
    """

    def __init__(
        self,
        kyvvu: ClientBase,
        template: object = default_template,
        *,
        on_blocked_tool: Literal["stop", "tell_agent"] = "stop",
        on_ask: Literal["approver", "pause"] = "approver",
    ) -> None:
        if on_ask not in ("approver", "pause"):
            raise KyvvuConfigError(f"on_ask must be 'approver' or 'pause'; got {on_ask!r}")
        self.set_on_blocked_tool(on_blocked_tool)
        self.pauses_to_ask = on_ask == "pause"
        super().__init__(kyvvu, template)
