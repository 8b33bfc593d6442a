"""The prediction for the window at every anchor of one slide."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bagshift.config.audit import ScanSettings
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.selection.geometry import Coords
from bagshift.selection.rng import sample_uniform_rows
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows, Views
from bagshift.stats.sample import Floats, Mask, compute_margin
from bagshift.tasks.base import Task

ROWS_PER_BATCH = 1 << 18


@dataclass(frozen=True, eq=False)
class Scan:
    """One model's prediction for the window at each anchor of one slide.

    A is the number of anchors, and K the number of outputs. Row indices refer to the stored bag.
    """

    slide_id: str
    """The id of the scanned slide."""
    size: int
    """The number of patches in a window."""
    task: Task
    """The model's task, with its decision threshold."""
    anchors: Rows
    """(A,) each window's anchor row: every row of the reference bag if `exact`, else a sample."""
    coords: Coords
    """(A, 2) each anchor's top-left corner."""
    outputs: Floats
    """(A, K) each window's logits or, for regression and survival, its value."""
    whole: Floats
    """(K,) the outputs for the full reference bag."""
    target: int | None
    """The decision that `margins` refer to: the label's, else the reference bag's.

    None if the task makes no decision.
    """
    aim: float
    """If `target` is None, the value that `margins` refer to: the label, else `whole[0]`."""
    exact: bool
    """False if the anchors are a sample, so that the true worst window may be worse."""
    worst_rows: Rows
    """The row indices of the window with the lowest margin."""
    retention: float
    """The fraction of windows that contain a tumour patch. NaN without annotated tumour."""

    @property
    def probabilities(self) -> Floats:
        """(A, classes) each window's probabilities, or (A, 1) values."""
        return self.task.to_probabilities(self.outputs)

    @property
    def reference(self) -> Floats:
        """(classes,) the reference bag's probabilities, or its (1,) value."""
        return self.task.to_probabilities(self.whole)

    @cached_property
    def margins(self) -> Floats:
        """(A,) positive where a window's decision is `target`. Without one, −|value − `aim`|."""
        if self.target is None:
            return -np.abs(self.outputs[:, 0] - self.aim)
        return self.task.compute_margins(self.outputs, self.target)

    @property
    def flipped(self) -> Mask:
        """(A,) whether each window's decision differs from the reference bag's."""
        if self.target is None:
            return np.zeros(len(self.anchors), dtype=bool)
        return self.task.decide(self.outputs) != self.task.decide(self.whole)

    @property
    def flip_probability(self) -> float:
        """The mean of `flipped`. NaN if the task makes no decision."""
        return np.nan if self.target is None else float(self.flipped.mean())

    @cached_property
    def extremes(self) -> list[int]:
        """The indices into `anchors` of the worst and the best window.

        Logit margins break ties between saturated probabilities.
        """
        tie_breakers = self.margins
        if self.target is not None:
            tie_breakers = compute_margin(
                self.task.compute_decision_scores(self.outputs), self.target
            )
        indices = []
        for sign in (1, -1):
            tied = np.flatnonzero(sign * self.margins == (sign * self.margins).min())
            indices.append(int(tied[(sign * tie_breakers[tied]).argmin()]))
        return indices

    @property
    def worst_anchor(self) -> int:
        """The anchor row of the window with the lowest margin."""
        return int(self.anchors[self.extremes[0]])


def scan_slide(
    slide: EncodedSlide, settings: ScanSettings, target: int | None = None
) -> list[Scan]:
    """Return a scan for each of the fold's models, which share one neighbour search.

    `target` is the decision to measure margins for. By default it is the label's or, without a
    label, each model's reference decision.
    """
    sampler, models, size = slide.sampler, slide.fold.models, settings.size
    anchors = sampler.whole
    has_cheap_views = all(
        model.has_cheap_views(state) for model, state in zip(models, slide.states, strict=True)
    )
    if settings.anchors < sampler.size > size and not has_cheap_views:
        [anchors] = sample_uniform_rows(sampler.keys("scan", ["0"]), sampler.size, settings.anchors)

    def predict_views(views: Views) -> Floats:
        return np.stack([slide.predict_views(index, views) for index in range(len(models))])

    reference_outputs = predict_views(Views.from_rows([sampler.whole]))
    outputs = np.repeat(reference_outputs, len(anchors), axis=1)
    has_tumour = np.ones(len(anchors), dtype=bool)
    if size < sampler.size or len(sampler.spans) > 1:
        for indices, windows in _iter_window_batches(sampler, anchors, size):
            outputs[:, indices] = predict_views(windows)
            if slide.tumour_mask is not None:
                has_tumour[indices] = np.logical_or.reduceat(
                    slide.tumour_mask[windows.rows], windows.offsets[:-1]
                )
    is_annotated = slide.tumour_mask is not None and slide.tumour_mask.any()
    scans = []
    for index, (model_outputs, [reference]) in enumerate(
        zip(outputs, reference_outputs, strict=True)
    ):
        task, decision = slide.fold.get_decision_task(index), target
        if decision is None and task.decisions:
            true_decisions = task.get_true_decisions(slide.target)
            decision = int(task.decide(reference) if true_decisions is None else true_decisions[0])
        scan = Scan(
            slide_id=sampler.bag.id,
            size=size,
            task=task,
            anchors=sampler.stored[anchors],
            coords=sampler.coords[anchors],
            outputs=model_outputs,
            whole=reference,
            target=decision,
            aim=float(slide.target[0] if slide.target.shape == (1,) else reference[0]),
            exact=len(anchors) == sampler.size,
            worst_rows=np.arange(0),
            retention=has_tumour.mean() if is_annotated else np.nan,
        )
        [worst] = sampler.windows(anchors[scan.extremes[:1]], size)
        scans.append(replace(scan, worst_rows=sampler.stored[worst]))
    return scans


def _iter_window_batches(
    sampler: Sampler, anchors: Rows, size: int
) -> Iterator[tuple[Rows, Views]]:
    """Yield indices into `anchors` with their windows, about `ROWS_PER_BATCH` rows at a time."""
    if len(anchors) < sampler.size:
        yield np.arange(len(anchors)), Views.from_rows(sampler.windows(anchors, size))
        return
    tiles: list[tuple[Rows, Rows]] = []
    for tile in sampler.iter_windows(size):
        tiles.append(tile)
        if len(tiles) * tile[1].size >= ROWS_PER_BATCH:
            yield _concatenate_tiles(tiles)
            tiles = []
    if tiles:
        yield _concatenate_tiles(tiles)


def _concatenate_tiles(tiles: list[tuple[Rows, Rows]]) -> tuple[Rows, Views]:
    indices, blocks = zip(*tiles, strict=True)
    sizes = np.repeat([block.shape[1] for block in blocks], [len(block) for block in blocks])
    rows = np.concatenate([block.ravel() for block in blocks])
    return np.concatenate(indices), Views(rows, np.r_[0, sizes.cumsum()])
