"""The overlap between a cohort's lesion annotations and its patches."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from bagshift.config.audit import LesionGroups
from bagshift.core.errors import Diagnostics, InputError, raise_problems
from bagshift.core.progress import track_progress
from bagshift.data.annotations import describe_missing_annotations, find_annotation_file
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort
from bagshift.data.lesions import measure_lesions
from bagshift.inference.lesion_overlap import LesionOverlap, LesionReader

FILE_COLUMNS = ["slide_id", "repaired", "skipped", "footprint_assumed"]


@dataclass(frozen=True)
class Annotations:
    """Precomputed lesion overlaps, as a `LesionReader`. Training never reads them.

    Attributes:
        files: One row per annotated slide, with `FILE_COLUMNS`. `repaired` and `skipped` count
            invalid polygons.
        overlaps: `slide_id`, `row` and `overlap` of each stored patch that intersects tumour.
    """

    files: pd.DataFrame
    overlaps: pd.DataFrame

    @classmethod
    def from_overlaps(cls, lesions_by_slide: Mapping[str, LesionOverlap]) -> Annotations:
        files = [
            (slide_id, lesions.repaired, lesions.skipped, lesions.footprint_assumed)
            for slide_id, lesions in lesions_by_slide.items()
        ]
        overlaps = [
            pd.DataFrame({"slide_id": slide_id, "row": rows, "overlap": lesions.overlap[rows]})
            for slide_id, lesions in lesions_by_slide.items()
            for rows in [np.flatnonzero(lesions.overlap > 0)]
        ]
        return cls(
            pd.DataFrame(files, columns=FILE_COLUMNS), pd.concat(overlaps, ignore_index=True)
        )

    def __call__(self, bag: Bag) -> LesionOverlap | None:
        return _read_bag_lesions(self._get_slide_lesions, bag)

    def save(self, directory: Path) -> None:
        """Create `directory`, and write one Parquet file per table into it."""
        directory.mkdir(parents=True)
        for field in fields(self):
            getattr(self, field.name).to_parquet(directory / f"{field.name}.parquet", index=False)

    @classmethod
    def load(cls, directory: Path) -> Annotations | None:
        """Return the annotations that `save` wrote, or None if `directory` contains none."""
        paths = [directory / f"{field.name}.parquet" for field in fields(cls)]
        return cls(*map(pd.read_parquet, paths)) if paths[0].exists() else None

    @cached_property
    def _indices_by_slide(self) -> dict[str, np.ndarray]:
        return self.overlaps.groupby("slide_id").indices

    def _get_slide_lesions(self, slide: Bag) -> LesionOverlap | None:
        for _, *metadata in self.files[self.files["slide_id"] == slide.id].itertuples(index=False):
            patches = self.overlaps.take(self._indices_by_slide.get(slide.id, []))
            overlap = np.zeros(len(slide))
            overlap[patches["row"]] = patches["overlap"]
            return LesionOverlap(overlap, *metadata)
        return None


def make_lesion_reader(cohort: Cohort, groups: LesionGroups) -> LesionReader | None:
    """Return a reader of the files in `cohort.annotations`, or None if that is not set.

    Raises:
        InputError: if no slide of `cohort` has an annotation file.
    """
    if (directory := cohort.annotations) is None:
        return None
    slide_ids = [slide_id for bag_id in cohort.ids for slide_id in cohort.members(bag_id)]
    if not any(find_annotation_file(directory, slide_id) for slide_id in slide_ids):
        raise InputError(describe_missing_annotations(directory, slide_ids[0]))
    return partial(_read_bag_lesions, partial(_measure_slide_lesions, directory, groups))


def measure_cohort_lesions(cohort: Cohort, groups: LesionGroups) -> Annotations | None:
    """Return the overlaps of every annotated slide, or None if `cohort` has no annotations.

    Raises:
        InputError: listing every annotation file that cannot be used.
    """
    if (read_lesions := make_lesion_reader(cohort, groups)) is None or cohort.annotations is None:
        return None
    annotated_ids = [
        slide_id for slide_id in cohort.ids if find_annotation_file(cohort.annotations, slide_id)
    ]
    lesions_by_slide, diagnostics = {}, Diagnostics()
    for slide_id in track_progress(annotated_ids, "Lesions", len(annotated_ids)):
        with diagnostics.collect_errors():
            if lesions := read_lesions(cohort[slide_id]):
                lesions_by_slide[slide_id] = lesions
    raise_problems(diagnostics.problems)
    return Annotations.from_overlaps(lesions_by_slide)


def _measure_slide_lesions(
    directory: Path, groups: LesionGroups, slide: Bag
) -> LesionOverlap | None:
    if (path := find_annotation_file(directory, slide.id)) is None:
        return None
    lesions = measure_lesions(slide, path, **dict(groups))
    return LesionOverlap(
        lesions.overlap, lesions.repaired, lesions.skipped, slide.footprint_assumed
    )


def _read_bag_lesions(read_slide_lesions: LesionReader, bag: Bag) -> LesionOverlap | None:
    """Concatenate the overlaps of `bag.slides`. Return None if none of them is annotated."""
    slide_lesions = list(map(read_slide_lesions, bag.slides))
    if not (annotated := list(filter(None, slide_lesions))):
        return None
    overlaps = [
        lesions.overlap if lesions else np.zeros(len(slide))
        for lesions, slide in zip(slide_lesions, bag.slides, strict=True)
    ]
    return LesionOverlap(
        np.concatenate(overlaps),
        sum(lesions.repaired for lesions in annotated),
        sum(lesions.skipped for lesions in annotated),
        any(lesions.footprint_assumed for lesions in annotated),
    )
