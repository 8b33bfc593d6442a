"""The inputs of a metric: weighted slides (`Sample`) and their predictions (`Scores`).

Shapes throughout: M models, D draws, S slides, C classes, K outputs, R weightings.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Mask = NDArray[np.bool_]
type Targets = NDArray[Any]


@dataclass(frozen=True, eq=False)
class PseudoObservations:
    """P worst-case patients, which `stats.bound` adds to a cohort as a prior.

    Attributes:
        targets: (P, ...) their targets.
        reference_outputs: (P, K) their correct outputs on the reference view.
        selector_outputs: (P, K) their worst-case outputs under the selector.
        weights: (P,) their Dirichlet parameters. An observed patient's is 1.
    """

    targets: Targets
    reference_outputs: Floats
    selector_outputs: Floats
    weights: Floats


class TaskProtocol(Protocol):
    """The members of `tasks.base.Task` that statistics use. They are documented there."""

    @property
    def classes(self) -> tuple[str, ...]: ...
    @property
    def positive(self) -> int: ...
    @property
    def has_positive_class(self) -> bool: ...
    @property
    def competing_classes(self) -> Mask: ...
    def to_probabilities(self, outputs: Floats) -> Floats: ...
    def to_ranking(self, outputs: Floats) -> Floats: ...
    def to_scalar(self, values: Floats) -> Floats: ...
    def decide(self, outputs: Floats) -> Ints: ...
    def get_true_decisions(self, targets: Targets) -> Ints | None: ...
    def get_tracked_values(self, scores: Scores, targets: Targets) -> Floats: ...
    def get_dispersion_values(self, scores: Scores, targets: Targets) -> Floats: ...
    def select_slides(self, slide_indices: Ints) -> Self: ...
    def make_pseudo_observations(
        self, targets: Targets, reference: Floats
    ) -> PseudoObservations: ...


@dataclass(frozen=True, eq=False)
class Sample:
    """Labelled slides under R weightings. The observed cohort is a column of ones.

    Attributes:
        task: The task that `labels` belong to.
        labels: The task's targets, such as (S,) class indices. Empty for an unlabelled cohort.
        weights: (S, R) each slide's weight in each weighting.
    """

    task: TaskProtocol
    labels: Targets
    weights: Floats

    def mean(self, values: NDArray) -> Floats:
        """Return the weighted mean over slides, from (..., S) `values` to (..., R)."""
        return self.sum(values) / self.total_weight

    def sum(self, values: NDArray) -> Floats:
        """Return the weighted sum over slides, from (..., S) `values` to (..., R)."""
        rows = values.reshape(-1, values.shape[-1]).astype(np.float64, copy=False)
        return (rows @ self.weights).reshape(*values.shape[:-1], -1)

    @cached_property
    def total_weight(self) -> Floats:
        """(R,) the sum of each weighting."""
        return self.weights.sum(axis=0)

    @cached_property
    def nan_if_constant(self) -> Floats:
        """(R,) NaN where all slides with a positive weight have the same label, and 1 elsewhere."""
        has_weight = self.weights > 0
        differs = self.labels[:, None] != self.labels[has_weight.argmax(axis=0)]
        return np.where((differs & has_weight).any(axis=0), 1.0, np.nan)

    @cached_property
    def is_class(self) -> Mask:
        """(C, S) the one-hot labels."""
        return np.arange(len(self.task.classes))[:, None] == self.labels

    @cached_property
    def class_totals(self) -> Floats:
        """(C, R) the total weight of each class."""
        return self.sum(self.is_class)

    @cached_property
    def class_balanced(self) -> Sample:
        """The same slides, reweighted so that each class present has a total weight of 1."""
        totals = np.where(self.class_totals > 0, self.class_totals, 1)
        return Sample(self.task, self.labels, self.weights / totals[self.labels])


@dataclass(frozen=True, eq=False)
class Scores:
    """The models' predictions under one selector.

    Attributes:
        task: The task, with the models' thresholds.
        outputs: (M, D, S, K) the outputs that the task stores: logits, for classes.
        reference_scores: The same models and slides on the reference view. None if these scores
            are the reference view's.
        fold_indices: (S,) the fold whose model predicted each slide. None for a single fold.
    """

    task: TaskProtocol
    outputs: Floats
    reference_scores: Scores | None = None
    fold_indices: Ints | None = None

    @property
    def reference(self) -> Scores:
        """The scores on the reference view, which may be these."""
        return self.reference_scores or self

    @cached_property
    def values(self) -> Floats:
        """(M, D, S, K) the outputs on their reported scale: probabilities, for classes."""
        return self.task.to_probabilities(self.outputs)

    @cached_property
    def decisions(self) -> Ints:
        """(M, D, S) the index of each decision."""
        return self.task.decide(self.outputs)

    @cached_property
    def value(self) -> Floats:
        """(M, D, S) the prediction as a scalar: an expected grade, a value or a risk."""
        return self.task.to_scalar(self.values)

    @cached_property
    def ranking(self) -> Floats:
        """(M, D, S, K) a monotonic transform of `values` that does not saturate."""
        return self.task.to_ranking(self.outputs)

    @cached_property
    def _cache(self) -> dict[Hashable, Any]:
        return {}

    def call_cached[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(self, *arguments)`, cached across blocks of resamples."""
        key = (
            function,
            *(
                (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
                for value in arguments
            ),
        )
        if key not in self._cache:
            self._cache[key] = function(self, *arguments)
        return self._cache[key]

    def get_probability(self, class_indices: Ints) -> Floats:
        """Return the (M, D, S) probability of each slide's class in `class_indices`."""
        return gather_columns(self.values, class_indices)

    def compute_probability_margin(self, class_indices: Ints) -> Floats:
        """Return that probability minus the highest of any other class, (M, D, S)."""
        return compute_margin(self.values, class_indices)


def gather_columns(values: Floats, columns: Ints | int) -> Floats:
    """Return each row's entry in `columns`, from (..., K) `values` to (...)."""
    index = np.broadcast_to(columns, values.shape[:-1])[..., None]
    return np.take_along_axis(values, index, axis=-1)[..., 0]


def compute_margin(values: Floats, columns: Ints | int) -> Floats:
    """Return each row's entry in `columns` minus its largest other one, from (..., K) to (...)."""
    is_selected = np.asarray(columns)[..., None] == np.arange(values.shape[-1])
    return gather_columns(values, columns) - np.where(is_selected, -np.inf, values).max(axis=-1)
