"""Kyvvu stops an AI agent's unsafe step before it runs, judged on the path of its task.

The public names are listed in `api`. They load on first use, so that pytest and the command
line start without them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kyvvu_core.version import __version__ as __version__

if TYPE_CHECKING:
    from kyvvu_core.api import *  # noqa: F403
else:

    def __getattr__(name):
        if name == "__all__" or not name.startswith("_"):
            api = import_module("kyvvu_core.api")
            if name == "__all__" or name in api.__all__:
                return globals().setdefault(name, getattr(api, name))
        raise AttributeError(f"module 'kyvvu_core' has no attribute {name!r}")

    def __dir__():
        return ["__version__", *__getattr__("__all__")]
