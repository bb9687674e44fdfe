"""`finds(value, kind)`: whether a card number, an IBAN, a key or a token is inside a value."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any
from urllib.parse import unquote_plus

import re2
from pydantic import AfterValidator

from kyvvu_core.parsers.base import Explained, Parser
from kyvvu_core.vocabulary.step import Context
from kyvvu_core.vocabulary.validation import Place, StrictModel
from kyvvu_core.vocabulary.values import place_text, shorten

# As it is printed: whole, in fours, or as 4-6-5. It is no part of a word or of a fraction.
_CARD = re.compile(
    r"(?<![A-Za-z0-9])(?<![0-9]\.)(?:[0-9]{13,19}"
    r"|[0-9]{4}([ .-]|  | - )(?:[0-9]{6}\1[0-9]{4,5}|[0-9]{4}(?:\1[0-9]{4})+(?:\1[0-9]{1,3})?)"
    r")(?![A-Za-z0-9])"
)
_IBAN = re.compile(r"(?ai)(?<![a-z0-9])(?=(([a-z]{2})[0-9]{2}(?:[ -]?[a-z0-9]){11,31}))")
_ESCAPED_BREAK = re.compile(r"\\[nrt]")
_PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z_-]{0,39}[0-9]?")


def _compiled(patterns: Iterable[str]) -> Any:
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    return re2.compile("|".join(f"(?:{each})" for each in patterns).encode(), options)


def _checked(pattern: str) -> str:
    try:
        if _compiled([pattern]).search(b""):
            raise ValueError("the pattern would be found in any text")
    except re2.error as error:
        raise ValueError(
            f"it is no RE2 pattern: {error.args[0].decode().partition(':')[0]}"
        ) from None
    return pattern


_Patterns = dict[str, Annotated[str, AfterValidator(_checked)]]


class FindsTable(StrictModel):
    """`finds.yaml` says what each key means."""

    tokens: _Patterns = {}
    private_keys: _Patterns = {}
    cards: _Patterns = {}
    iban_lengths: dict[str, int] = {}


class FindsParser(Parser):
    choices = ("card", "iban", "private_key", "token")
    table_model = FindsTable
    examples = (
        "4111111111111111",
        "NL91ABNA0417164300",
        "PuTTY-User-Key-File-3:",
        "AKIA" + "A" * 16,
    )
    reads_secrets = True

    def __init__(self, table: FindsTable) -> None:
        tokens, keys = _compiled(table.tokens.values()), _compiled(table.private_keys.values())
        self._issued, self._iban_lengths = _compiled(table.cards.values()), table.iban_lengths
        self._tests: dict[str, Callable[[str], Any]] = {
            "card": self._has_card,
            "iban": self._has_iban,
            "private_key": lambda text: keys.search(text.encode(errors="replace")),
            "token": lambda text: tokens.search(text.encode(errors="replace")),
        }

    def parse(self, context: Context, *arguments: Any) -> Any:
        value, kind = arguments
        test = self._tests[kind]
        for place, text in _texts_in(value):
            if any(map(test, _readings(text))):
                where = shorten(place_text(map(self._shown, place)), 200) or "the value itself"
                return Explained(True, f"the {kind} is in {where}")
        return False

    def _shown(self, key: str | int) -> str | int:
        """A key may be the very secret."""
        if isinstance(key, int):
            return key
        is_plain = _PLAIN_KEY.fullmatch(key) and not any(test(key) for test in self._tests.values())
        return key if is_plain else "*"

    def _has_card(self, text: str) -> bool:
        numbers = (each for found in _CARD.finditer(text) for each in _card_numbers(found[0]))
        return any(
            _has_check_digit(each) and self._issued.fullmatch(each.encode()) for each in numbers
        )

    def _has_iban(self, text: str) -> bool:
        for written, country in (found.groups() for found in _IBAN.finditer(text)):
            # It may be followed by more words, so it ends at whichever makes it long enough.
            length, iban = self._iban_lengths.get(country.upper(), 0), ""
            for group in re.split("[ -]", written):
                iban += group if len(iban) < length else ""
            if length and len(iban) == length:
                digits = "".join(str(int(each, 36)) for each in iban[4:] + iban[:4])
                if int(digits) % 97 == 1:
                    return True
        return False


def _texts_in(value: Any) -> Iterator[tuple[Place, str]]:
    """Each text, key and whole number at any depth, with its place."""
    pending: list[tuple[Place, Any]] = [((), value)]
    while pending:
        place, item = pending.pop()
        if isinstance(item, dict):
            pending += [((*place, str(key)), part) for key in item for part in (key, item[key])]
        elif isinstance(item, list):
            pending += [((*place, index), each) for index, each in enumerate(item)]
        elif isinstance(item, str):
            yield place, item
        elif type(item) is int or (type(item) is float and item.is_integer()):
            yield place, str(int(item))


def _readings(text: str) -> set[str]:
    """As it stands, and with the escapes of URLs and JSON and the wide forms of digits undone."""
    plain = _ESCAPED_BREAK.sub(" ", unquote_plus(text))
    return {text, plain if plain.isascii() else unicodedata.normalize("NFKC", plain)}


def _card_numbers(written: str) -> list[str]:
    """What may be a card in a run of digits. A parcel's longer number has none inside it."""
    groups = re.findall("[0-9]+", written)
    digits = "".join(groups)
    if len(groups) < 5:
        return [digits]
    if len(digits) % 16 == 0:
        return [digits[at : at + 16] for at in range(0, len(digits), 16)]
    # Its expiry and code may follow, or a year stand before it. Parcel numbers begin with 0 or 9.
    after_a_number = [digits[4:]] if len(digits) == 20 and digits[0] not in "09" else []
    return [digits, digits[:16], *after_a_number] if len(digits) <= 24 else []


def _has_check_digit(number: str) -> bool:
    """Luhn's check."""
    doubled = (sum(divmod(2 * int(digit), 10)) for digit in number[-2::-2])
    return (sum(map(int, number[::-2])) + sum(doubled)) % 10 == 0
