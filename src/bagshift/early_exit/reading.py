"""Applying a stopping rule to one slide. `predict` and audits both read through `apply_rule`."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.early_exit.input_range import compute_feature_scales
from bagshift.early_exit.priority import FunctionPriority, Priority
from bagshift.early_exit.rule import ReadingOrder, Rule
from bagshift.early_exit.sequential_test import (
    ScoreRequests,
    compute_margins,
    is_decided,
    read_until_decided,
)
from bagshift.selection.base import Selector
from bagshift.selection.geometry import iter_even_orders
from bagshift.selection.parser import selector
from bagshift.selection.sampled import Reference
from bagshift.selection.sampler import Sampler
from bagshift.selection.spatial import Core, make_even_order_key
from bagshift.selection.views import Rows
from bagshift.stats.sample import Floats

CORE_WIDTH_TOLERANCE = 1.1
"""A real biopsy core spreads a little on the glass."""


class Reading(NamedTuple):
    """What a rule did with one draw of one slide.

    Attributes:
        rows: the rows of the reference bag that it read, ascending.
        is_answered: False if a rule for a fixed view abstains.
        out_of_range: why the bag is too unlike the calibration slides for an early answer, or "".
    """

    rows: Rows
    is_answered: bool = True
    out_of_range: str = ""


def apply_rule(
    rule: Rule,
    sampler: Sampler,
    draws: Sequence[str],
    get_features: Callable[[Rows], NDArray[np.float32]],
    priorities: Floats | None = None,
    selected: bool = False,
) -> ScoreRequests[list[Reading]]:
    """Request the scores of the views that the rule needs, and return its reading of each draw.

    A bag that is out of the rule's `input_range` is read in full, which cannot raise the risk. A
    rule for a fixed view abstains instead.

    Args:
        rule: the stopping rule.
        sampler: the slide's.
        draws: their names.
        get_features: returns the features of rows that have already been scored.
        priorities: from `compute_priorities`.
        selected: for a rule with a fixed view, the bag is that view already.
    """
    input_range = rule.input_range
    size_problem = (
        input_range.describe_patch_count(sampler.size) if input_range and not selected else ""
    )

    def describe_range(rows: Rows) -> str:
        if input_range is None:
            return ""
        # A bag that is no larger than the fixed view, such as a biopsy core, is no whole slide.
        if size_problem and len(rows) < sampler.size:
            return size_problem
        [scale] = compute_feature_scales(get_features(rows), [np.arange(len(rows))])
        return input_range.describe_feature_scale(scale)

    if rule.view is not None:
        views = draw_fixed_views(get_view_selector(rule, selected), sampler, draws)
        scores = (yield views)[:, None]
        decided = is_decided(compute_margins(scores), scores.argmax(axis=-1), rule.limits_at())
        return [
            Reading(
                rows, bool(is_clear) and len(rows) >= rule.smallest_view and not problem, problem
            )
            for rows, [is_clear], problem in zip(
                views, decided, map(describe_range, views), strict=True
            )
        ]
    if size_problem:
        return [Reading(sampler.whole, out_of_range=size_problem)] * len(draws)
    orders = draw_reading_orders(sampler, draws, rule.order, priorities)
    views = yield from read_until_decided(orders, rule.limits_at())
    if any(len(rows) == sampler.size for rows in views):
        yield [sampler.whole]  # The last round needs no evidence, so it has not been requested.
    return [
        Reading(sampler.whole if (problem := describe_range(rows)) else rows, out_of_range=problem)
        for rows in views
    ]


def compute_priorities(rule: Rule, priority: Priority | None, sampler: Sampler) -> Floats | None:
    """Return each reference row's priority, or None if the rule was calibrated without any.

    Raises:
        InputError: if `priority` is not the rule's, or cannot score this slide.
    """
    if priority is None:
        rule.check_priority(None)
        return None
    if isinstance(priority, FunctionPriority):  # The wrong function is refused before it runs.
        rule.check_priority(priority.identify(sampler.bag.id))
    scores, records = priority.score_bag(sampler.bag)
    for record in records:
        rule.check_priority(record)
    return sampler.take_reference_rows(scores)


def draw_reading_orders(
    sampler: Sampler, draws: Sequence[str], order: ReadingOrder, priorities: Floats | None = None
) -> list[Rows]:
    """Return all rows, in each draw's order. The first n of an even order are `even(n)`.

    With `priorities`, the highest come first, and `order` only breaks their ties.
    """
    keys = [make_even_order_key(sampler.stream, sampler.bag.id, draw) for draw in draws]
    coords = sampler.coords if order == "even" else None
    orders = iter_even_orders(coords, sampler.size, keys, sampler.parts)
    if priorities is None:
        return list(orders)
    return [rows[np.argsort(-priorities[rows], kind="stable")] for rows in orders]


def draw_fixed_views(view: Selector, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
    """Return the selector's views. Tissue that is no wider than a core is that core already."""
    if isinstance(view, Core) and len(sampler.spans) == 1:
        width_um = np.ptp(sampler.bag.micrometres(), axis=0).max()
        if width_um <= 1000 * view.millimetres * CORE_WIDTH_TOLERANCE:
            return [sampler.whole] * len(draws)
    if not view.applies(sampler):
        raise InputError(f"{view} does not apply to slide {sampler.bag.id!r}. Leave that one out.")
    return sampler.views(view, draws)


def get_view_selector(rule: Rule, selected: bool) -> Selector:
    """Return the selector that draws a rule's fixed view. A rule's file never makes code run."""
    if selected or rule.view is None:
        return Reference()
    if "custom" in re.findall(r"(\w+)\s*\(", rule.view.lower()):
        raise InputError(
            f"The rule is for {rule.view}, and does not hold that function. Give `predict` bags "
            f"that are those views already, with {Parameter('selected', True)}."
        )
    return selector(rule.view)
