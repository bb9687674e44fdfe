"""A call's arguments by parameter name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from kyvvu_core.events.arguments import signature_of
from kyvvu_core.vocabulary.values import JsonObject

Binder = Callable[[tuple[Any, ...], JsonObject], JsonObject]


def binder(function: Callable[..., Any]) -> Binder:
    """Gives a call's arguments by parameter name, defaults included."""
    if isinstance(function, functools.partial) and function.args:
        # Its signature leaves out the arguments that it holds, and the body gets them all the same.
        whole = binder(functools.partial(function.func, **function.keywords))
        with_held = functools.partial(lambda *args: args, *function.args)  # Fills placeholders.
        return lambda args, kwargs: whole(with_held(*args), kwargs)
    signature = signature_of(function)
    bind = _binder(signature)
    if next(iter(signature.parameters), None) != "self":
        return bind

    def bind_method(args: tuple[Any, ...], kwargs: JsonObject) -> JsonObject:
        arguments = bind(args, kwargs)
        # The object is no argument, and may hold a whole cache. Its plain fields say what it is.
        fields = getattr(arguments["self"], "__dict__", None)
        if isinstance(fields, dict):
            arguments["self"] = {
                name: value
                for name, value in fields.items()
                if isinstance(value, (str, int, float)) and not name.startswith("_")
            }
        return arguments

    return bind_method


def _binder(signature: inspect.Signature) -> Binder:
    parameters = signature.parameters.values()
    names = frozenset(signature.parameters)
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    names_after = [names.difference(positional[:count]) for count in range(len(positional) + 1)]
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    rest = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)

    def bind_fully(args: tuple[Any, ...], kwargs: JsonObject) -> JsonObject:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        # Extra keywords are arguments like any other, so policies find them at `input.<name>`.
        return {**bound.arguments[rest], **bound.arguments} if rest else dict(bound.arguments)

    def bind(args: tuple[Any, ...], kwargs: JsonObject) -> JsonObject:
        if len(args) <= len(positional) and names_after[len(args)].issuperset(kwargs):
            arguments = defaults.copy()
            for index, value in enumerate(args):
                arguments[positional[index]] = value
            if kwargs:
                arguments |= kwargs
            if len(arguments) == len(names):
                return arguments
        return bind_fully(args, kwargs)

    plain = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return bind if all(each.kind in plain for each in parameters) else bind_fully
