"""How many samples to keep."""

import math
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from fractions import Fraction

from dataselect.errors import DataselectError, UsageError, counted

SMALLEST_RATIO = Decimal("1e-18")  # selects nothing from any pool, and keeps exact arithmetic quick


@dataclass(frozen=True)
class Budget:
    """A share of the candidates, a number of samples, or with neither, all of them."""

    ratio: Decimal | None = None
    count: int | None = None

    @classmethod
    def parse(cls, ratio: str | float | Decimal | None, count: int | None) -> "Budget":
        if ratio is not None and count is not None:
            raise UsageError("--ratio and --count both set the size of the selection: give one of them.")
        if count is not None and count < 1:
            raise UsageError(f"--count {count} keeps nothing: give 1 or more.")
        return cls(None if ratio is None else _parse_ratio(str(ratio).strip()), count)

    @property
    def given(self) -> bool:
        return self.ratio is not None or self.count is not None

    def of(self, candidates: int) -> int:
        """The number to keep. A count is a ceiling: with fewer candidates, all of them are kept."""
        if self.ratio is None:
            return min(self.count or candidates, candidates)
        kept = math.floor(Fraction(self.ratio) * candidates)
        if kept == 0:
            raise DataselectError(
                f"--ratio {self.ratio:f} of {counted(candidates, 'sample')} rounds down to none: "
                "raise it, or use --count."
            )
        return kept


def _parse_ratio(text: str) -> Decimal:
    ratio = _decimal(text)
    if ratio is not None and SMALLEST_RATIO <= ratio <= 1:
        return ratio
    raise UsageError(f"--ratio is a share above 0 and at most 1, not {text!r}: {_way_out(text)}.")


def _way_out(text: str) -> str:
    percent = _decimal(text.removesuffix("%"))
    if percent is not None and SMALLEST_RATIO <= percent <= 100:
        return f"for {percent:f} % use --ratio {(percent / 100).normalize():f}"
    if percent is not None and percent > 100:
        return "for a number of samples use --count"
    return "for 30 % use --ratio 0.3"


def _decimal(text: str) -> Decimal | None:
    try:
        number = Decimal(text)
    except InvalidOperation:
        return None
    return number if number.is_finite() else None
