"""A study's cohorts: loaded from the user's files, and reopened from its stores.

A study is versioned and shared, and a label table may hold names or reports, so only the columns
that a parameter names are saved. They are saved outside the stores, so that naming another column
does not repeat `ingest`.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from bagshift.config.study import (
    EVALUATION_ONLY_FIELDS,
    CohortSource,
    DataSection,
    ExclusionCriteria,
)
from bagshift.core.errors import InputError, format_names
from bagshift.data.cohort import Cohort
from bagshift.data.header_scan import scan_headers
from bagshift.data.loading import load_cohort
from bagshift.data.store import open_store
from bagshift.data.tables.column_aliases import RESERVED_COLUMNS
from bagshift.study import layout
from bagshift.tasks.resolution import infer_cohort_task

type Cohorts = dict[str | None, Cohort]
"""The main cohort under None, and each external one by its name. Each has one bag a slide."""


def load_main_cohort(data: DataSection, group_column: str | None = None) -> Cohort:
    """Return the main cohort after `data.exclude`, with its class order resolved."""
    cohort = load_cohort(
        **_get_load_arguments(data),
        **data.model_dump(include={"task", "classes", "ordinal", "split_column", "splits"}),
        skip_several_labels=data.exclude.several_labels,
        labelled=data.reports is None,
    )
    cohort = _apply_exclusions(cohort, data.exclude, group_column)
    if not (labels := cohort.label_values()):
        return cohort
    # The order matters only for grades, and for which of two classes is positive.
    is_unordered = cohort.classes is None and not cohort.ordinal and len(labels) > 2
    classes = tuple(labels) if is_unordered else infer_cohort_task(cohort).classes
    return replace(cohort, classes=classes)


def load_source_cohorts(data: DataSection, group_column: str | None) -> Cohorts:
    """Return all cohorts from the user's files. External ones take the main one's task."""
    main = load_main_cohort(data, group_column)
    task_arguments: dict[str, Any] = {
        "task": main.task_name,
        "classes": main.classes,
        "ordinal": main.ordinal,
    }
    cohorts: Cohorts = {None: main}
    for name, source in data.external.items():
        cohorts[name] = load_cohort(**_get_load_arguments(source) | task_arguments)
    return cohorts


def group_into_bags(cohort: Cohort, data: DataSection) -> Cohort:
    """Return `cohort` with one bag a slide or one a patient, as `data.bag` says."""
    return cohort.by_patient() if data.bag == "patient" else cohort


def drop_extra_columns(cohort: Cohort) -> Cohort:
    table = cohort.table[[column for column in cohort.table if column in RESERVED_COLUMNS]]
    return replace(cohort, table=table, other_splits=pd.DataFrame())


def save_extra_columns(
    cohort: Cohort, columns: Iterable[str], directory: Path, external_name: str | None
) -> None:
    names = {str(cohort.column(column).name) for column in columns} - set(RESERVED_COLUMNS)
    path = directory / _get_columns_file_name(external_name)
    cohort.table[["slide_id", *sorted(names)]].to_parquet(path, index=False)


def open_cohort(external_name: str | None = None, table: pd.DataFrame | None = None) -> Cohort:
    """Return a stored cohort, with the extra columns of `table`, or by default the saved ones."""
    if table is None:
        table = pd.read_parquet(layout.COLUMNS / _get_columns_file_name(external_name))
    cohort = open_store(layout.get_store_directory(external_name))
    columns = table.set_index("slide_id").drop(columns=list(RESERVED_COLUMNS), errors="ignore")
    if missing_ids := [slide_id for slide_id in cohort.ids if slide_id not in columns.index]:
        raise InputError(
            f"The labels no longer list {format_names(missing_ids)}. Run `dvc repro` again."
        )
    return replace(cohort, table=cohort.table.join(columns, on="slide_id"))


def _get_columns_file_name(external_name: str | None) -> str:
    return "main.parquet" if external_name is None else f"external-{external_name}.parquet"


def _get_load_arguments(source: CohortSource) -> dict[str, Any]:
    return source.model_dump(include=set(CohortSource.model_fields) - set(EVALUATION_ONLY_FIELDS))


def _apply_exclusions(
    cohort: Cohort, criteria: ExclusionCriteria, group_column: str | None
) -> Cohort:
    if min_patches := criteria.bags_under:
        is_small = scan_headers(cohort)["n_patches"] < min_patches
        cohort = _exclude_rows(cohort, is_small, f"with fewer than {min_patches} instances")
    if (min_patients := criteria.classes_under) and cohort.label_values():
        labels = cohort.table["label"]
        if group_column:
            labels = cohort.column(group_column) + ": " + labels
        is_rare = cohort.table["patient_id"].groupby(labels).transform("nunique") < min_patients
        reason = (
            f"of classes with under {min_patients} ({format_names(sorted({*labels[is_rare]}))})"
        )
        cohort = _exclude_rows(cohort, is_rare, reason)
    return cohort


def _exclude_rows(cohort: Cohort, row_mask: pd.Series, reason: str) -> Cohort:
    if row_mask.all():
        raise InputError(f"data.exclude leaves nothing: all are cases {reason}.")
    if not row_mask.any():
        return cohort
    cohort = cohort.subset(cohort.table["slide_id"][~row_mask])
    return replace(cohort, notes=(*cohort.notes, f"Excluded {row_mask.sum()} cases {reason}."))
