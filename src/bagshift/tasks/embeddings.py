"""Tasks whose output is an embedding: report retrieval, and label-free embedding drift."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bagshift.data.cohort import Cohort
from bagshift.data.text_embeddings import ReportEmbeddings
from bagshift.stats.metrics import metric
from bagshift.stats.sample import Floats, Ints, PseudoObservations, Sample, Scores, Targets
from bagshift.tasks.base import NO_TARGETS, Task

if TYPE_CHECKING:
    from torch import Tensor

    from bagshift.models.base import MILModel

SLIDE_BATCH_SIZE = 1024


class Gallery:
    """The report embeddings to retrieve from, partitioned by the cohort's `column`, if given."""

    def __init__(self, reports: ReportEmbeddings, cohort: Cohort, column: str | None) -> None:
        ids, cohort_reports = cohort.ids, reports.subset(cohort.ids)
        groups = cohort.column(column).tolist() if column else [""] * len(ids)
        self._locations: dict[str, tuple[str, int]] = {}
        self._partitions = {}
        for group in set(groups):
            members = np.flatnonzero(np.array(groups) == group)
            self._partitions[group] = (
                _normalize(cohort_reports.embeddings[members]),
                cohort_reports.hashes[members],
            )
            self._locations |= {ids[member]: (group, row) for row, member in enumerate(members)}

    def score_queries(self, case_id: str, queries: NDArray) -> NDArray[np.float64]:
        """Return (V, 2): whether the nearest report equals the case's, and the cosine to that."""
        group, row = self._locations[case_id]
        embeddings, hashes = self._partitions[group]
        cosines = _normalize(queries) @ embeddings.T
        return np.column_stack([hashes[cosines.argmax(axis=1)] == hashes[row], cosines[:, row]])


@dataclass(frozen=True)
class Retrieval(Task):
    """Retrieval of each case's report by its embedding. `gallery` scores it during inference."""

    kind, primary, needs_labels, is_scannable = "retrieval", "recall_at_1", False, False
    gallery: Gallery | None = field(default=None, compare=False)

    def outputs(self, model: MILModel, raw: Tensor, slide_id: str) -> Floats:
        assert self.gallery is not None
        return self.gallery.score_queries(slide_id, raw.cpu().numpy())

    @property
    def columns(self) -> list[str]:
        return ["hit", "cosine"]

    def compute_chance_level(self, targets: Targets, slide_count: int) -> float:
        return 1 / slide_count

    def make_ideal_outputs(self, targets: Targets, slide_count: int) -> Floats:
        return np.ones((slide_count, 2))

    def make_pseudo_observations(self, targets: Targets, reference: Floats) -> PseudoObservations:
        return PseudoObservations(
            NO_TARGETS, np.ones((1, 2)), np.array([[0, -1.0]]), np.array([0.5])
        )

    @property
    def card(self) -> dict[str, Any]:
        return {"embeds": True}


@metric("Recall@1", "retrieval", needs_labels=False, better="higher")
def recall_at_1(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.values[..., 0])


@metric("Matched cosine", "retrieval", needs_labels=False, in_points=False, better="higher")
def matched_cosine(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.values[..., 1])


@dataclass(frozen=True)
class Embedding(Task):
    """A slide encoder without a probe. Each view is compared with all slides' reference views."""

    kind, primary, needs_labels, is_scannable = "embedding", "embedding_distance", False, False

    def outputs(self, model: MILModel, raw: Tensor, slide_id: str) -> Floats:
        return _normalize(raw.float().cpu().numpy()).astype(np.float32)

    @property
    def columns(self) -> list[str]:
        return ["distance", "neighbour_changed", "self_lost"]

    def finalize_outputs(self, outputs: Mapping[str, Floats], patients: Ints) -> dict[str, Floats]:
        def compare_views(views: Floats, reference: Floats) -> Floats:
            """Return (S, 3) `columns`, from the (S, E) embeddings of a draw and the reference."""
            nearest, is_mismatched = _find_neighbours(views, reference, patients)
            # For unit vectors, half the squared distance is 1 − cosine, and exactly 0 when equal.
            distance = ((_normalize(views) - _normalize(reference)) ** 2).sum(axis=1) / 2
            return np.column_stack([distance, nearest, is_mismatched & (distance > 0)])

        results = {
            selector: np.array(
                [
                    [compare_views(draw, reference) for draw in draws]
                    for draws, [reference] in zip(embeddings, outputs["reference"], strict=True)
                ]
            )
            for selector, embeddings in outputs.items()
        }
        reference_neighbours = results["reference"][..., 1].copy()
        for result in results.values():
            result[..., 1] = result[..., 1] != reference_neighbours
        return results


def _find_neighbours(
    views: Floats, reference: Floats, patients: Ints
) -> tuple[Ints, NDArray[np.bool_]]:
    """Return each view's nearest slide of another patient, and whether its own is farther."""
    nearest, is_mismatched = [], []
    for start in range(0, len(views), SLIDE_BATCH_SIZE):
        batch = slice(start, start + SLIDE_BATCH_SIZE)
        cosines = views[batch] @ reference.T
        self_cosines = cosines.diagonal(start).copy()
        cosines[patients[batch, None] == patients] = -np.inf
        nearest.append(cosines.argmax(axis=1))
        is_mismatched.append(cosines.max(axis=1) > self_cosines)
    return np.concatenate(nearest), np.concatenate(is_mismatched)


@metric("Cosine distance", "embedding", needs_labels=False, in_points=False, better="lower")
def embedding_distance(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.values[..., 0])


@metric("Nearest-neighbour flip rate", "embedding", needs_labels=False, better="lower")
def neighbour_change(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.values[..., 1])


@metric("Self-retrieval error", "embedding", needs_labels=False, better="lower")
def self_lost(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.values[..., 2])


def _normalize(vectors: NDArray) -> NDArray[np.float64]:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True).astype(np.float64)
    return vectors / np.maximum(norms, 1e-12)
