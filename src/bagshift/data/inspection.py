"""Summarizing a cohort's tables, feature files and annotations, and listing all their problems."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bagshift.core.errors import Diagnostics, format_count, format_names
from bagshift.core.parameters import Parameter
from bagshift.core.progress import track_progress
from bagshift.data.annotations import (
    describe_missing_annotations,
    find_annotation_file,
    read_annotations,
)
from bagshift.data.cohort import Cohort
from bagshift.data.features.header import Header, find_feature_dim_conflicts
from bagshift.data.header_scan import read_source_header
from bagshift.data.lesions import measure_lesions
from bagshift.data.loading import CohortError, load_cohort
from bagshift.data.tables.files import TableSource
from bagshift.data.tables.labels import is_index, sort_labels

type Summary = list[tuple[str, str]]
"""Pairs of a heading and its formatted value."""

MAX_LISTED_VALUES = 20
FILE_OPTIONS = ("annotations", "step", "footprint", "mpp")
ROLE_NAMES = {
    "slide_id": "ids",
    "patient_id": "patients",
    "label": "labels",
    "survival_time": "times",
    "survival_event": "events",
    "split": "splits",
}


@dataclass(frozen=True)
class Inspection:
    facts: Summary
    problems: list[str]
    notes: tuple[str, ...] = ()


def inspect_cohort(
    features: str | Path,
    labels: TableSource | None = None,
    *,
    groups: Mapping[str, Iterable[str]] | None = None,
    **options: Any,
) -> Inspection:
    """Read every table, bag and annotation file as an audit would. Problems are listed, not raised.

    Args:
        features: as for `load_cohort`.
        labels: as for `load_cohort`.
        groups: additional annotation groups, under "tumour", "exclusion" and "ignore".
        options: the other keywords of `load_cohort`.
    """
    cohort, problems = _try_load_cohort(features, labels, **options)
    diagnostics = Diagnostics(problems, list(cohort.notes) if cohort else [])
    summary = _summarize_table(cohort, diagnostics) if cohort else []
    if not cohort:
        # The feature files are checked even if the table is invalid.
        file_options = {name: options[name] for name in FILE_OPTIONS if name in options}
        cohort, _ = _try_load_cohort(features, **file_options)
    if cohort:
        slides = cohort.by_slide()
        summary = summary or [("Slides", f"{len(slides):,}")]
        summary = _add_file_summary(summary, slides, groups or {}, diagnostics)
    return Inspection(summary, list(dict.fromkeys(diagnostics.problems)), tuple(diagnostics.notes))


def _try_load_cohort(*arguments: Any, **options: Any) -> tuple[Cohort | None, list[str]]:
    try:
        return load_cohort(*arguments, **options), []
    except CohortError as error:
        return error.cohort, error.problems


def _summarize_table(cohort: Cohort, diagnostics: Diagnostics) -> Summary:
    table = cohort.table
    patient_count = f"{table['patient_id'].nunique():,}" if cohort.patients_known else "unknown"
    summary = [("Slides", f"{len(cohort.by_slide()):,}"), ("Patients", patient_count)]
    if cohort.bag == "patient":
        summary.append(("Bags", "one for each patient"))
    if roles := [f"{ROLE_NAMES[role]} from {column!r}" for role, column in cohort.origins.items()]:
        summary.append(("Columns", ", ".join(roles)))
    if "survival_time" in table:
        events = table["survival_event"]
        counts = f"{format_count(events.sum(), 'event')}, {(~events).sum():,} censored"
        summary.append(("Survival", f"{counts}; times {_format_range(table['survival_time'])}"))
    elif "label" in table and table["label"].dtype == float:
        summary.append(("Labels", _format_range(table["label"])))
    else:
        summary.append(("Labels", _format_value_counts(table.get("label", ()))))
    summary.append(("Splits", _format_value_counts(table.get("split", ()))))
    has_text_labels = not all(map(is_index, cohort.label_values()))
    if has_text_labels and cohort.classes is None and not diagnostics.problems:
        diagnostics.notes.append(
            f"The labels are text, so an audit needs {Parameter('classes')}, in the order of the "
            "model's outputs, unless the checkpoint names them."
        )
    if columns := cohort.split_columns:
        bag_count = cohort.split_marks().isin(["train", "val"]).sum()
        diagnostics.notes.append(
            f"{format_count(bag_count, 'bag')} marked for training or validation in "
            f"{format_names(columns)}. A gate passes only on held-out slides."
        )
    return summary


def _add_file_summary(
    summary: Summary, cohort: Cohort, groups: Mapping[str, Iterable[str]], diagnostics: Diagnostics
) -> Summary:
    """Read every bag and annotation file, and return `summary` with their description added."""
    headers: dict[str, Header] = {}
    steps, footprints, step_warnings = [], [], []
    annotation_files = _find_annotation_files(cohort, diagnostics)
    for slide_id in track_progress(cohort.ids, "Reading bags", len(cohort)):
        with diagnostics.collect_errors():
            headers[slide_id] = read_source_header(cohort.sources[slide_id])
            bag = cohort[slide_id]
            if bag.step is not None:
                origin = "inferred" if bag.step_inferred else "stored or given"
                steps.append((bag.step, f"{bag.unit}, {origin}"))
            if bag.footprint is not None:
                origin = "assumed equal to the step" if bag.footprint_assumed else "stored or given"
                footprints.append((bag.footprint, f"{bag.unit}, {origin}"))
            if bag.step_doubt:
                step_warnings.append(bag.step_doubt)
            if slide_id in annotation_files:
                measure_lesions(bag, annotation_files[slide_id], **groups)
    feature_dims = {slide_id: header.n_features for slide_id, header in headers.items()}
    diagnostics.problems += find_feature_dim_conflicts(feature_dims)
    if step_warnings:
        slide_count = format_count(len(step_warnings), "slide")
        diagnostics.notes.append(f"{step_warnings[0]} ({slide_count} in all.)")
    if not headers:
        return summary
    ids_without_coords = [slide_id for slide_id, header in headers.items() if not header.has_coords]
    coords_count = len(headers) - len(ids_without_coords)
    if coords_count and ids_without_coords:
        diagnostics.notes.append(
            f"Windows need coordinates, and {format_names(ids_without_coords)} have none."
        )
    coords_text = f"in {coords_count:,} of {len(headers):,} files"
    sizes = [header.n_patches for header in headers.values()]
    return [
        ("Format", ", ".join(sorted({header.format_name for header in headers.values()}))),
        *summary,
        ("Patches", f"min {min(sizes):,}, median {np.median(sizes):,.0f}, max {max(sizes):,}"),
        ("Feature dim", ", ".join(map(str, sorted(set(feature_dims.values()))))),
        ("Coordinates", coords_text if coords_count else "none"),
        ("Step", _format_lengths(steps)),
        ("Footprint", _format_lengths(footprints)),
        *_summarize_annotations(annotation_files, diagnostics),
    ]


def _find_annotation_files(cohort: Cohort, diagnostics: Diagnostics) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    if cohort.annotations is None or not cohort.annotations.is_dir():
        return paths
    for slide_id in cohort.ids:
        with diagnostics.collect_errors():
            if path := find_annotation_file(cohort.annotations, slide_id):
                paths[slide_id] = path
    if not paths:
        diagnostics.problems.append(describe_missing_annotations(cohort.annotations, cohort.ids[0]))
    return paths


def _summarize_annotations(paths: Mapping[str, Path], diagnostics: Diagnostics) -> Summary:
    files = []
    for path in paths.values():
        with diagnostics.collect_errors():
            files.append(read_annotations(path))
    counts = (
        f"{len(files):,} files, {sum(file.repaired_count for file in files):,} polygons repaired, "
        f"{sum(file.skipped_count for file in files):,} skipped"
    )
    groups = _format_value_counts(group for file in files for group in file.groups)
    return [("Annotations", counts), ("Annotation groups", groups)] if paths else []


def _format_range(values: pd.Series) -> str:
    return f"min {values.min():g}, median {values.median():g}, max {values.max():g}"


def _format_value_counts(values: Iterable[str]) -> str:
    counts = Counter(values)
    entries = [f"{value or '(none)'}: {counts[value]:,}" for value in sort_labels(counts)]
    omitted_count = len(entries) - MAX_LISTED_VALUES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(entries[:MAX_LISTED_VALUES]) + suffix or "none"


def _format_lengths(lengths: list[tuple[float, str]]) -> str:
    """Format the range of the lengths that share each description."""
    parts = []
    for description in sorted({text for _, text in lengths}):
        values = [value for value, text in lengths if text == description]
        low, high = f"{min(values):g}", f"{max(values):g}"
        span = low if low == high else f"{low} to {high}"
        parts.append(f"{span} {description} ({len(values):,} of {len(lengths):,} slides)")
    return "; ".join(parts) or "unknown"
