"""Parse ages and sizes as people write them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from opcache.model.errors import UsageError

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 7 * 86_400}
# A bare `m` is refused: a user who meant months and got minutes would empty the store.
_AGES = {
    **{unit + plural: seconds for unit, seconds in _SECONDS.items() for plural in ("", "s")},
    **{unit[0]: seconds for unit, seconds in _SECONDS.items() if unit != "minute"},
    "min": 60,
}
_SIZES = {
    "b": 1,
    **{prefix + b: 1000**power for power, prefix in enumerate("kmgt", 1) for b in ("", "b")},
    **{prefix + b: 1024**power for power, prefix in enumerate("kmgt", 1) for b in ("i", "ib")},
}


def age(text: str, flag: str) -> float:
    return _quantity(text, _AGES, f"{flag} must be a number and a unit, as in 30min, 12h, 90d or 8w")


def size(text: str, flag: str) -> int:
    return int(_quantity(text, _SIZES, f"{flag} must be a number and a unit, as in 500MB or 2GiB"))


def _quantity(text: str, units: Mapping[str, int], wanted: str) -> float:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) *([a-z]*)", text.strip().lower())
    if not found or (found[2] not in units and (found[2] or float(found[1]))):
        raise UsageError(f"{wanted}, not {text!r}")
    return float(found[1]) * units.get(found[2], 0)
