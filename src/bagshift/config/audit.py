"""The settings of an audit, a scan and a plan, shared by Python, the CLI and params.yaml."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from bagshift.config.keywords import KeywordSettings
from bagshift.core.settings import Settings
from bagshift.selection.parser import selector
from bagshift.selection.presets import DEFAULT_REPEATS

MAX_DRAWS = 10_000
MAX_REPLICATES = 100_000
MAX_DRAWS_TIMES_REPLICATES = 20_000_000
GATE_KEY_PATTERN = re.compile(r"(?P<selector>.*\)|\w+)\s*:\s*(?P<metric>\w+)\s*", re.DOTALL)
THRESHOLD_CRITERION_PATTERN = re.compile(
    r"youden|(sensitivity|specificity)=(0?\.\d*[1-9]\d*|1(\.0*)?)"
)
UNBOUNDED_METRICS = ("mae", "absolute_shift", "log_loss")
"""Metrics whose tolerance may be 1 or more."""


class Gate(NamedTuple):
    """A non-inferiority test of `metric` under `selector`, with margin `tolerance`."""

    selector: str
    metric: str | None
    """None means the task's default gate metrics."""
    tolerance: float

    @classmethod
    def from_key(cls, key: str, tolerance: float) -> Gate:
        """Parse a key of `max_drop`: `SELECTOR` or `SELECTOR:METRIC`."""
        match = GATE_KEY_PATTERN.fullmatch(key)
        if match is None:
            return cls(key, None, tolerance)
        return cls(match["selector"], match["metric"].lower(), tolerance)

    @property
    def key(self) -> str:
        return f"{self.selector}:{self.metric}" if self.metric else self.selector


def _normalize_selector(expression: str) -> str:
    """Return the canonical form of `expression`, without importing a `custom()` function."""
    if "custom(" in expression:
        return re.sub(r"\s*([(),])\s*", r"\1", expression.strip()).replace(",", ", ")
    return str(selector(expression))


def _check_fraction(tolerance: float) -> float:
    if not 0 <= tolerance < 1:
        raise ValueError(f"{tolerance:g} is not a fraction. For 5 points, write 0.05.")
    return tolerance


def _parse_gates(max_drop: Any, info: ValidationInfo) -> dict[str, float]:
    """Normalize a mapping or a list of pairs. A duplicate gate keeps the lowest tolerance."""
    if info.context == "stored":  # A saved audit must load without the user's selector classes.
        return dict(max_drop)
    if not isinstance(max_drop, Mapping | list):
        raise ValueError("give each selector with its tolerance, as in {'window(128)': 0.05}.")
    tolerances: dict[str, float] = {}
    for spec, raw_tolerance in max_drop.items() if isinstance(max_drop, Mapping) else max_drop:
        try:
            raw_key = spec if isinstance(spec, str) else str(selector(spec))
            gate = Gate.from_key(raw_key, float(raw_tolerance))
        except TypeError:
            raise ValueError(
                f"{spec!r}: {raw_tolerance!r} is not a selector with a tolerance."
            ) from None
        if gate.metric not in UNBOUNDED_METRICS or gate.tolerance < 0:
            _check_fraction(gate.tolerance)
        key = gate._replace(selector=_normalize_selector(gate.selector)).key
        tolerances[key] = min(gate.tolerance, tolerances.get(key, gate.tolerance))
    return tolerances


def _parse_threshold(raw_value: Any) -> float | str | None:
    """Return a finite number, or a normalized criterion such as `sensitivity=0.95`."""
    if raw_value is None:
        return None
    criterion = str(raw_value).replace(" ", "").lower()
    if THRESHOLD_CRITERION_PATTERN.fullmatch(criterion):
        return criterion
    with suppress(ValueError, TypeError):
        if math.isfinite(number := float(raw_value)):
            return number
    raise ValueError(f"{raw_value!r} is not a number, youden, or a level such as sensitivity=0.95.")


def _wrap_string(raw_value: Any) -> Any:
    return [raw_value] if isinstance(raw_value, str) else raw_value


SelectorExpression = Annotated[str, AfterValidator(lambda expression: str(selector(expression)))]
Tolerance = Annotated[float, AfterValidator(_check_fraction)]
DrawCount = Annotated[int, Field(ge=1, le=MAX_DRAWS)]
Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_string)]


class ScanSettings(KeywordSettings):
    """The windows of a blind-spot scan."""

    size: PositiveInt = Field(default=128, description="The number of patches in a window.")
    anchors: PositiveInt = Field(
        default=256,
        description="The number of windows to sample if each one costs a forward pass.",
    )


class PlanSettings(KeywordSettings):
    """The search space of a patch-budget plan."""

    tolerance: Tolerance = Field(description="The largest acceptable loss in any tested metric.")
    sizes: tuple[PositiveInt, ...] = Field(
        default=tuple(2**exponent for exponent in range(2, 13)),
        min_length=1,
        description="The budgets and window sizes to try.",
    )
    repeats: tuple[PositiveInt, ...] = Field(
        default=DEFAULT_REPEATS,
        min_length=1,
        description="The numbers of windows to try in a union.",
    )
    window: PositiveInt = Field(
        default=128, description="The number of patches in each window of a union."
    )


class LesionGroups(Settings):
    """Annotation group names, in addition to those that are recognised by default."""

    tumour: Names = Field(default=(), description="An annotation group that marks tumour.")
    exclusion: Names = Field(
        default=(), description="An annotation group that marks non-tumour inside a lesion."
    )
    ignore: Names = Field(default=(), description="An annotation group to ignore.")


class AnalysisSettings(KeywordSettings):
    """The settings that need only predictions, so that `analyse` can change them."""

    metrics: Names = Field(
        default=(),
        description="Additional metrics for a classifier: auprc, f1, accuracy, brier or ece.",
    )
    bootstrap: int = Field(
        default=2000,
        ge=0,
        le=MAX_REPLICATES,
        description="The number of patient-level bootstrap resamples; 0 for no intervals.",
    )
    level: Literal["slide", "patient"] = Field(
        default="slide", description="Score each slide, or each patient's mean prediction."
    )
    strata: Names = Field(
        default=(), description="Columns to stratify the bootstrap by, instead of the task's own."
    )
    by: Names = Field(default=(), description="Columns that define subgroups for the metrics.")
    stage: str | None = Field(
        default=None, description="The column with each positive slide's stage."
    )
    mean_prediction: bool = Field(
        default=False, description="Also score the prediction averaged over draws and seeds."
    )
    max_drop: Annotated[dict[str, float], BeforeValidator(_parse_gates)] = Field(
        default_factory=dict,
        description="Release gates: the largest acceptable loss under a selector, in the task's "
        "default metrics or, with `selector:metric`, in one metric.",
    )
    held_out: bool = Field(
        default=False, description="Declare that the models never saw these slides or patients."
    )

    @property
    def columns(self) -> tuple[str, ...]:
        """The table columns that the audit reads. Its results store no others."""
        return tuple(dict.fromkeys([*self.strata, *self.by, *filter(None, [self.stage])]))

    @property
    def gates(self) -> list[Gate]:
        return [Gate.from_key(key, tolerance) for key, tolerance in self.max_drop.items()]


class EvaluationSettings(AnalysisSettings):
    """The analysis and inference settings that params.yaml has under `evaluate`."""

    draws: DrawCount = Field(
        default=10, description="The number of views that each selector draws of each slide."
    )
    seed: int = Field(
        default=0, ge=0, description="The random seed of the draws and of the bootstrap."
    )
    cap_check: bool = Field(default=False, description="Also predict on the uncapped bags.")
    controls: bool = Field(
        default=True, description="Add a count-matched random control for each selector."
    )
    positive: str | None = Field(default=None, description="The positive class of a binary task.")
    threshold: Annotated[float | str | None, BeforeValidator(_parse_threshold)] = Field(
        default=None,
        description="The decision threshold: a probability, value or risk. For a binary task, "
        "`youden` or `sensitivity=0.95` chooses it on validation slides.",
    )
    groups: LesionGroups = Field(
        default=LesionGroups(),
        description="Additional annotation group names, under `tumour`, `exclusion` or `ignore`.",
    )
    scan: ScanSettings | None = Field(
        default=None, description="Also predict on every window, given its `size` and `anchors`."
    )
    allow_seen: bool = Field(
        default=False,
        description="Continue although slide ids or the table's split indicate training slides.",
    )

    @model_validator(mode="after")
    def _check_resample_limit(self) -> Self:
        if self.draws * self.bootstrap > MAX_DRAWS_TIMES_REPLICATES:
            raise ValueError(
                f"{self.draws:,} draws with {self.bootstrap:,} bootstrap resamples exceed the "
                f"limit of {MAX_DRAWS_TIMES_REPLICATES:,} for their product. Lower one of them."
            )
        return self


class AuditSettings(EvaluationSettings):
    """All settings of an audit, as stored in its summary."""

    cap: PositiveInt | None = Field(
        default=None,
        description="The maximum number of patches in a reference bag, as in the model's training.",
    )

    def with_changes(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        return self.from_keywords(self.model_dump() | dict(changes))
