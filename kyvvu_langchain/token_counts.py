"""In a governed run a model's tokens are estimated, since providers count by sending the text."""

from __future__ import annotations

import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import convert_to_messages
from langchain_core.utils.function_calling import convert_to_openai_tool

from kyvvu_core import text_of
from kyvvu_langchain.models import message_text
from kyvvu_langchain.origins import origins

Function = Callable[..., Any]

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 3
_IMAGE_BLOCK = re.compile("'type': 'image")


def install() -> None:
    """Patch each model class, and those that are defined later."""
    BaseLanguageModel.__pydantic_init_subclass__ = classmethod(_patch_class)  # type: ignore[assignment,method-assign]
    _patch_class(BaseLanguageModel)


def _patch_class(cls: type[Any], /, **options: Any) -> None:
    for name, estimate in (
        ("get_num_tokens", _text_tokens),
        ("get_num_tokens_from_messages", _message_tokens),
    ):
        if isinstance(getattr(cls, name), FunctionType):
            _patch(cls, name, estimate)
    for subclass in cls.__subclasses__():
        _patch_class(subclass)


def _patch(cls: type[Any], name: str, estimate: Function) -> None:
    count = getattr(cls, name)
    if hasattr(count, "kyvvu_estimates") or count.__module__.startswith("langchain_core."):
        return
    original = FunctionType(count.__code__, count.__globals__, None, None, count.__closure__)
    original.__defaults__, original.__kwdefaults__ = count.__defaults__, count.__kwdefaults__
    is_openais = count.__module__.startswith("langchain_openai.")

    def governed(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        # OpenAI's class has a tokenizer of its own, but fetches images to measure them.
        may_send = not is_openais or _IMAGE_BLOCK.search(repr([args, kwargs]))
        if may_send and origins():
            return estimate(*args, **kwargs)
        return original(model, *args, **kwargs)

    def forward(*args: Any, kyvvu_governed: Any, **kwargs: Any) -> Any:
        return kyvvu_governed(*args, **kwargs)

    def forward_with_cell(*args: Any, kyvvu_governed: Any, **kwargs: Any) -> Any:
        # The branch that is never taken gives this code its one closure cell.
        return kyvvu_governed(*args, **kwargs) if kyvvu_governed else governed

    # An agent that was built before any handler holds the bound method, so the function itself
    # must change. Its new code needs as many closure cells as its old: `super()` takes one.
    cells = len(count.__closure__ or ())
    if cells > 1:
        count = governed
        setattr(cls, name, count)
    else:
        count.__code__ = (forward_with_cell if cells else forward).__code__
        count.__defaults__, count.__kwdefaults__ = None, {"kyvvu_governed": governed}
    count.__wrapped__, count.kyvvu_estimates = original, True


def _text_tokens(text: Any, *_: Any, **__: Any) -> int:
    return len(str(text).encode(errors="replace")) // _BYTES_PER_TOKEN + 1


def _message_tokens(messages: Any, tools: Any = None, *_: Any, **__: Any) -> int:
    texts = [message_text(each) for each in convert_to_messages(messages)]
    schemas = [t if isinstance(t, dict) else convert_to_openai_tool(t) for t in tools or ()]
    return _text_tokens(text_of([texts, schemas])) + _TOKENS_PER_MESSAGE * len(texts)
