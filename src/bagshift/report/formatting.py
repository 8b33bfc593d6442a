"""Formatting of numbers and user-supplied text, shared by all output formats."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from bagshift.analyses.criteria import MIN_UNANIMOUS_PATIENTS
from bagshift.stats.estimates import FLOAT_TOLERANCE
from bagshift.stats.metrics import METRICS
from bagshift.tasks import resolution  # noqa: F401 (its tasks register their metrics)

type Row = Mapping[str, Any]

UNDEFINED = "undefined"
SIMULATED = "Simulated data: these numbers are not findings about patients."


@dataclass(frozen=True)
class Scale:
    """A metric's name and unit, with methods that format its values."""

    name: str
    title: str
    in_points: bool
    lower_is_better: bool = False

    @classmethod
    def from_name(cls, name: str) -> Self:
        # A saved result may hold a metric that was registered only where it was computed.
        metric = METRICS.get(name)
        if metric is None:
            return cls(name, name, False)
        title = re.sub(r".* \(([A-Z]+)\)$", r"\1", metric.title)  # CCC, of Concordance (CCC).
        return cls(name, title, metric.in_points, metric.better == "lower")

    def to_loss(self, change: float) -> float:
        """Return `change`, signed so that a positive value is a deterioration."""
        return change if self.lower_is_better else -change

    @property
    def factor(self) -> int:
        return 100 if self.in_points else 1

    @property
    def noun(self) -> str:
        """The title as it appears inside a sentence."""
        if not re.fullmatch("(?!Brier|Pearson|Poisson)[A-Z][a-z][a-z -]+", self.title):
            return self.title
        return "the " * self.title.endswith(" rate") + self.title.lower()

    @property
    def label(self) -> str:
        return self.title + " (%)" * self.in_points

    @property
    def change_label(self) -> str:
        return f"Change in {self.noun}" + " (pp)" * self.in_points

    @property
    def unit(self) -> str:
        """The unit of a difference, which is percentage points for a percentage."""
        return " pp" * self.in_points

    def format_level(self, value: float, sign: str = "", brief: bool = False) -> str:
        """Format `value`. Only an exact zero loses its sign, so a rounded bound keeps it."""
        if is_missing(value):
            return UNDEFINED
        brief = brief and not 0 < abs(value) * self.factor < 0.05
        digits = 2 - brief if self.in_points else 3
        text = format(value * self.factor if value else 0.0, f"{sign if value else ''}.{digits}f")
        return text.replace("-", "−")

    def describe_level(self, value: float, brief: bool = False) -> str:
        """Format for a sentence: 99.40%."""
        return self.format_level(value, brief=brief) + "%" * self.in_points

    def format_change(self, value: float, brief: bool = False) -> str:
        return self.format_level(value, "+", brief)

    def format_mean_sd(self, mean: float, sd: float) -> str:
        lacks_sd = is_missing(mean) or is_missing(sd)
        return (
            self.format_level(mean)
            if lacks_sd
            else f"{self.format_level(mean)} ± {self.format_level(sd)}"
        )

    def format_interval(self, low: float, high: float, brief: bool = False) -> str:
        return (
            ""
            if is_missing(low)
            else f"{self.format_change(low, brief)} to {self.format_change(high, brief)}"
        )

    def format_estimate(self, row: Row, brief: bool = False) -> str:
        """Format for a table: −1.20 (−2.00 to −0.50). `brief` drops one decimal."""
        interval = self.format_interval(row["low"], row["high"], brief)
        return self.format_change(row["estimate"], brief) + (f" ({interval})" if interval else "")

    def describe_estimate(self, row: Row) -> str:
        """Format for a sentence: −1.20 pp (95% CI −2.00 to −0.50)."""
        if is_missing(row["estimate"]):
            return UNDEFINED
        interval = self.format_interval(row["low"], row["high"])
        bounds = f" (95% CI {interval})" * bool(interval)
        return f"{self.format_change(row['estimate'])}{self.unit}{bounds}"

    def describe_with_caveat(self, row: Row) -> str:
        """Return `describe_estimate(row)`, with a caveat unless the change is significant."""
        if is_missing(row["estimate"]):
            return f"an undefined amount, as {explain_insignificance(row)}"
        if is_significant(row):
            return self.describe_estimate(row)
        is_evident = is_missing(row["low"]) or row["low"] <= 0 <= row["high"]
        reason = "" if is_evident else f", as {explain_insignificance(row)}"
        return f"{self.describe_estimate(row)}, which is {describe_insignificance(row)}{reason}"

    def format_rounded(self, value: float, decimals: int = 0) -> str:
        """Format with few digits, such as 17 or 1.2, adding decimals for a small value."""
        scaled = value * self.factor
        if not self.in_points:
            return f"{scaled:.{max(3, 2 + decimals)}g}".replace("-", "−")
        decimals = max(decimals, abs(scaled) < 10, 2 * (abs(scaled) < 0.05))
        return f"{round(scaled, decimals) + 0:g}".replace("-", "−")

    def format_magnitude(self, value: float, decimals: int = 0) -> str:
        """Format the absolute value with its unit: 17 pp."""
        return self.format_rounded(abs(value), decimals) + self.unit

    def describe_change(self, value: float, decimals: int = 0) -> str:
        """Format with a verb in place of the sign: falls 17 pp."""
        if self.format_rounded(value, decimals) == "0":
            return "does not change"
        verb = "falls" if value < 0 else "rises"
        return f"{verb} {'' if self.in_points else 'by '}{self.format_magnitude(value, decimals)}"


def is_missing(value: float | None) -> bool:
    """Return whether `value` is NaN or None, which is how JSON stores NaN."""
    return value is None or math.isnan(value)


def is_significant(row: Row) -> bool:
    """Return whether the interval excludes zero. A zero-width interval does not count.

    A row of a comparison holds its own result, which is adjusted, as `significant`.
    """
    if "significant" in row:
        return bool(row["significant"])
    if is_missing(row["estimate"]) or is_missing(row["low"]):
        return False
    low, high = row["low"], row["high"]
    excludes_zero = low > 0 if row["estimate"] > 0 else high < 0 and row["estimate"] < 0
    return bool(excludes_zero and high - low >= FLOAT_TOLERANCE)


def is_significant_loss(scale: Scale, row: Row) -> bool:
    """Return whether the change in `row` is a deterioration whose interval excludes zero."""
    is_unanimous = (
        row["patients"] >= MIN_UNANIMOUS_PATIENTS
        and abs(row["high"] - row["low"]) < FLOAT_TOLERANCE
    )
    return (is_significant(row) or is_unanimous) and scale.to_loss(row["estimate"]) > 0


def describe_insignificance(row: Row) -> str:
    return "not tested" if is_missing(row["low"]) else "not significant"


def explain_insignificance(row: Row) -> str:
    """Return why the change in `row` is not significant."""
    if is_missing(row["estimate"]):
        return row.get("undefined") or "it is undefined"
    if is_missing(row["low"]):
        return "there is no interval"
    if row["high"] - row["low"] < FLOAT_TOLERANCE:
        return "the interval has no width"
    if row["low"] <= 0 <= row["high"]:
        return "the interval includes zero"
    return "the estimate lies outside its interval"


def format_percent(fraction: float) -> str:
    """Format `fraction`, showing 0% and 100% only if they are exact."""
    if is_missing(fraction):
        return UNDEFINED
    if 0 < fraction < 0.0005:
        return "<0.1%"
    if 0.9995 <= fraction < 1 - FLOAT_TOLERANCE:
        return ">99.9%"
    return (
        f"{fraction:.0%}" if fraction == 0 or fraction >= 1 - FLOAT_TOLERANCE else f"{fraction:.1%}"
    )


def format_whole_percent(fraction: float) -> str:
    """Format `fraction` without decimals, unless it is below 1% or above 99%."""
    return f"{fraction:.0%}" if 0.01 <= fraction <= 0.99 else format_percent(fraction)


def format_rate(row: Row, missing: str = "") -> str:
    """Format `rate` between `low` and `high`, or return `missing` if it is undefined."""
    rate, low, high = (format_percent(row[name]) for name in ("rate", "low", "high"))
    return missing if is_missing(row["rate"]) else f"{rate} ({low} to {high})"


def format_p_value(p_value: float) -> str:
    """Round up to three decimals, so that one above 0.05 never reads as it. Undefined is ""."""
    if is_missing(p_value):
        return ""
    return "<0.001" if p_value < 0.001 else f"{math.ceil(p_value * 1000) / 1000:.3f}"


def format_patch_count(mean: float) -> str:
    return f"{mean:,.0f}" if mean >= 10 or mean == round(mean) else f"{mean:.1f}"


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def join_words(items: Iterable[str], conjunction: str = "and") -> str:
    *first, last = items
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def escape_unprintable(text: str) -> str:
    """Replace control characters, which corrupt terminals and SVG, by their code points."""
    return "".join(char if char.isprintable() else format_code_point(char) for char in text)


def format_code_point(character: str) -> str:
    return f"[U+{ord(character):04X}]"
