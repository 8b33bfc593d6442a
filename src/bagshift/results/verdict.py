"""`Verdict`: whether a selector's losses are within a tolerance, as audits store it.

`Verdict.model_dump()` is an entry of `gates` in summary.json.
"""

import math
from typing import Annotated, Literal, get_args

import pandas as pd
from pydantic import BaseModel, BeforeValidator, ConfigDict, computed_field

from bagshift.stats.metrics import METRICS

type Status = Literal["failed", "inconclusive", "passed"]
type OptionalFloat = Annotated[float, BeforeValidator(lambda v: math.nan if v is None else v)]
"""NaN if undefined, which JSON stores as null."""
type OptionalCount = Annotated[int | None, BeforeValidator(lambda v: None if pd.isna(v) else v)]

STATUSES: tuple[Status, ...] = get_args(Status.__value__)
"""From the most severe to the least."""
UNDERPOWERED = "too few patients"
"""The start of `Verdict.reason` if only the sample size prevents a verdict."""


class MetricVerdict(BaseModel):
    """The non-inferiority test of one metric. Changes are the selector's minus the reference's.

    Attributes:
        metric: The metric's name.
        estimate: The change.
        low: The lower end of the change's 95% CI.
        high: The upper end.
        bound: The worst change that the data do not exclude. See `stats.bound`.
        within: Whether `bound` is within the tolerance.
        verdict: The result of the test.
        patients_needed: About how many patients, in total, would bring `bound` within the
            tolerance. None unless the test is inconclusive and a feasible cohort would do so.
        patients: The number of patients that the metric is computed on: for sensitivity, the
            positive ones. None in records of releases before 0.3.
    """

    model_config = ConfigDict(frozen=True)

    metric: str
    estimate: OptionalFloat
    low: OptionalFloat
    high: OptionalFloat
    bound: OptionalFloat
    within: bool = False
    verdict: Status
    patients_needed: OptionalCount = None
    patients: OptionalCount = None

    @property
    def max_loss(self) -> float:
        """`bound` as a loss, which is positive for a deterioration. Infinite if undefined."""
        if math.isnan(self.bound):
            return math.inf
        return METRICS[self.metric].to_loss(self.bound) if self.metric in METRICS else -self.bound


class Verdict(MetricVerdict):
    """One model's verdict under one selector. Inherited fields are the deciding metric's.

    Attributes:
        part: The fold or hospital, or "" if there is only one.
        model: The model's name.
        pooled: Whether several folds were tested together, which approves no single checkpoint.
        selector: The selector expression.
        tolerance: The non-inferiority margin.
        patients: The number of patients in the cohort.
        restricted: The fraction of slides from which the selector removed patches.
        reason: Why the verdict is inconclusive, or "".
        metrics: The test of each criterion.
    """

    part: str = ""
    model: str = ""
    pooled: bool = False
    selector: str
    tolerance: float
    restricted: OptionalFloat = math.nan
    reason: str = ""
    metrics: list[MetricVerdict]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    @property
    def is_underpowered(self) -> bool:
        """Whether only the sample size prevents a verdict."""
        return self.reason.startswith(UNDERPOWERED)

    @property
    def deciding_test(self) -> MetricVerdict:
        """The entry of `metrics` that decided the verdict."""
        return next(test for test in self.metrics if test.metric == self.metric)

    @property
    def sort_key(self) -> tuple[int, float]:
        """Sorts the most severe verdict first, then the one with the least margin left."""
        return STATUSES.index(self.verdict), self.tolerance - self.max_loss
