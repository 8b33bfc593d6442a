"""`load_cohort`: builds a cohort from a feature directory and the tables that describe it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bagshift.core.errors import (
    Diagnostics,
    InputError,
    format_count,
    format_names,
    format_problems,
)
from bagshift.core.output_directory import is_store
from bagshift.core.parameters import Parameter
from bagshift.data.cohort import Cohort
from bagshift.data.features.discovery import FeatureFiles, find_feature_files
from bagshift.data.features.files import BagFile, is_empty, parse_geometry_options
from bagshift.data.store import open_store
from bagshift.data.tables.column_aliases import SPLITS_BY_NAME, to_column_key
from bagshift.data.tables.files import TableSource
from bagshift.data.tables.formats import format_cell
from bagshift.data.tables.manifest import Manifest
from bagshift.data.tables.matching import SlideIndex
from bagshift.data.tables.patients import find_patient_candidates, format_unknown_patients_note
from bagshift.data.tables.reading import COLUMN_PARAMETERS, ColumnOptions, read_manifest
from bagshift.data.tables.splits import infer_split_ranks
from bagshift.data.tables.targets import TARGET_COLUMNS, Target, parse_targets


class CohortError(InputError):
    """Loading failed. `problems` lists each message, and `cohort` is the partial result, if any."""

    problems: list[str]
    cohort: Cohort | None


def load_cohort(
    features: str | Path,
    labels: TableSource | None = None,
    *,
    label_column: str | None = None,
    id_column: str | None = None,
    patient_column: str | None = None,
    split_column: str | None = None,
    classes: str | Iterable[object] | None = None,
    ordinal: bool = False,
    task: str | None = None,
    time_column: str | None = None,
    event_column: str | None = None,
    censored_column: str | None = None,
    bag: str = "slide",
    split: str | None = None,
    splits: str | Path | None = None,
    slide_table: TableSource | None = None,
    annotations: str | Path | None = None,
    evidence: str | Path | None = None,
    skip_missing: bool = False,
    skip_other_classes: bool = False,
    skip_several_labels: bool = False,
    step: float | None = None,
    footprint: float | None = None,
    mpp: float | None = None,
    labelled: bool = True,
) -> Cohort:
    """Match a table to a directory of feature files. Features are read only when a bag is accessed.

    Slides with a blank label, and patients without a slide, are left out and counted in `notes`.

    Args:
        features: a directory of feature files, or a store.
        labels: a table of slides or of patients, as a file or a DataFrame. Without it, the cohort
            has no labels.
        label_column: the column of classes or, for regression, of values. It is needed only if
            several columns qualify.
        id_column: the column of slide ids, if its name is not recognised.
        patient_column: the column of patient ids, if its name is not recognised. Naming the column
            of slide ids declares that each slide is from a different patient.
        split_column: the column of train, val and test. No other column then counts as a split.
        classes: the class names, in the order of the model's outputs. In one string, they are
            separated by commas, and a name that holds a comma is in double quotes.
        ordinal: the classes are ordered grades.
        task: "classification", "binary", "multiclass", "ordinal", "regression", "survival" or
            "embedding". Classification needs no value.
        time_column: for survival, the column of times to the event or to censoring.
        event_column: for survival, a column in which 1 means that the event happened.
        censored_column: instead of `event_column`, a column in which 1 means censored.
        bag: "slide", or "patient" to join each patient's slides into one bag.
        split: keep only "train", "val" or "test". The whole table is still checked for leakage.
        splits: a file that lists the slides or patients of each split, such as CLAM's.
        slide_table: STAMP's table of slides, where `labels` is its table of patients.
        annotations: a directory of lesion annotations.
        evidence: a table of evidence labels for instances.
        skip_missing: leave out slides whose file is missing or empty, or whose time is negative.
        skip_other_classes: leave out slides whose label is not among `classes`.
        skip_several_labels: leave out slides that several rows give different labels.
        step: the stride between neighbouring patches. It overrides the files' value.
        footprint: the side of a patch. It overrides the files' value.
        mpp: micrometres per level-0 pixel. It overrides the files' value.
        labelled: False reads a table that has no labels.

    Returns:
        The cohort, sorted by slide id.

    Raises:
        InputError: listing every problem found.
    """
    diagnostics = Diagnostics()
    columns = ColumnOptions(
        *(id_column, patient_column, label_column, split_column),
        *(time_column, event_column, censored_column),
    )
    directory, store, files, geometry = Path(features), None, FeatureFiles(), {}
    with diagnostics.collect_errors():
        geometry = parse_geometry_options(step, footprint, mpp)
    with diagnostics.collect_errors():
        if labels is None and is_store(directory):
            store = open_store(directory)
            store, bag = store.by_slide(), "patient" if store.bag == "patient" else bag
        files = find_feature_files(directory, allow_duplicate_stems=labels is not None)
    diagnostics.problems += _find_option_problems(
        bag, annotations, splits, split_column, slide_table, labels
    )

    manifest = None
    with diagnostics.collect_errors():
        target = _resolve_target(store, task, classes, ordinal, columns, skip_other_classes)
        if labels is None:
            manifest = _list_slides(directory, files, store, columns, labelled, diagnostics)
        elif files:
            manifest = read_manifest(
                *(labels, slide_table, columns, target if labelled else None),
                *(SlideIndex(files), diagnostics),
                with_split=splits is None,
            )
    if manifest is None:
        raise _build_error(diagnostics.problems)

    listed_ids = set(manifest.rows["slide_id"].tolist())
    unlisted_ids = [slide_id for slide_id in files if slide_id not in listed_ids]
    _check_and_filter_split(manifest, store, split, splits, skip_missing, skip_several_labels)
    if not store or task or classes is not None or skip_other_classes:
        with diagnostics.collect_errors():
            manifest.rows = parse_targets(
                *(_format_targets(manifest.rows) if store else manifest.rows, target),
                *(manifest.name, diagnostics),
                flag_column="" if store else event_column or censored_column or "",
                censored=censored_column is not None and not store,
                skip_other_classes=skip_other_classes,
                skip_missing=skip_missing,
            )
    if not files:
        raise _build_error(diagnostics.problems)

    manifest.filter_by_files(files, unlisted_ids, skip_missing)
    cohort = _build_cohort(manifest, target, files, geometry, store)
    has_explicit_split = splits is not None or split_column is not None
    cohort = replace(
        cohort,
        selected_split=split and SPLITS_BY_NAME.get(split.strip().casefold()),
        has_explicit_split=has_explicit_split,
        other_splits=pd.DataFrame() if has_explicit_split else cohort.other_splits,
        annotations=None if annotations is None else Path(annotations).absolute(),
        unlisted_ids=tuple(unlisted_ids),
    )
    with diagnostics.collect_errors():
        cohort = _drop_empty_bags(cohort, files) if skip_missing else cohort
    with diagnostics.collect_errors():
        cohort = cohort.with_evidence(evidence) if cohort and evidence is not None else cohort
    with diagnostics.collect_errors():
        cohort = cohort.by_patient() if bag == "patient" and not diagnostics.problems else cohort
    if diagnostics.problems:
        raise _build_error(diagnostics.problems, cohort)
    return cohort


def _find_option_problems(
    bag: str,
    annotations: str | Path | None,
    splits: str | Path | None,
    split_column: str | None,
    slide_table: TableSource | None,
    labels: TableSource | None,
) -> Iterator[str]:
    if bag not in ("slide", "patient"):
        yield f"{Parameter('bag')} must be slide or patient, not {bag!r}."
    if annotations is not None and not Path(annotations).is_dir():
        yield f"{Parameter('annotations')} must be a directory, and {annotations} is not one."
    if splits is not None and split_column is not None:
        yield f"Give {Parameter('splits')} or {Parameter('split_column')}, not both."
    if slide_table is not None and labels is None:
        yield (
            f"{Parameter('slide_table')} needs the table of patients. Give {Parameter('labels')} "
            "too."
        )


def _resolve_target(
    store: Cohort | None,
    task: str | None,
    classes: str | Iterable[object] | None,
    ordinal: bool,
    columns: ColumnOptions,
    skip_other_classes: bool,
) -> Target:
    """Return the target that the options describe. A store provides their defaults."""
    if store:
        task, ordinal = task or store.task_name, ordinal or store.ordinal
        classes = store.classes if classes is None else classes
    has_times = any((columns.survival_time, columns.event, columns.censored))
    target = Target.from_options(task or None, classes, ordinal, has_times=has_times)
    if skip_other_classes and target.classes is None:
        raise InputError(
            f"{Parameter('skip_other_classes', True)} needs the classes to keep. Give "
            f"{Parameter('classes')}."
        )
    return target


def _list_slides(
    directory: Path,
    files: Mapping[str, Path],
    store: Cohort | None,
    columns: ColumnOptions,
    labelled: bool,
    diagnostics: Diagnostics,
) -> Manifest:
    """Return the manifest of a cohort without a table: a store's rows, or one row per file."""
    origins = dict(store.origins) if store else {}
    if not store and to_column_key(columns.patient_id or "") == to_column_key("slide_id"):
        origins = dict.fromkeys(("slide_id", "patient_id"), "slide_id")
    diagnostics.problems += [
        f"{parameter} names a column of a table. Give {Parameter('labels')} too."
        for role, parameter in COLUMN_PARAMETERS.items()
        if (name := getattr(columns, role))
        and to_column_key(name) != to_column_key(origins.get(role, ""))
    ]
    if store is None:
        rows = pd.DataFrame({role: list(files) for role in origins or ["slide_id"]}, dtype=str)
    else:
        diagnostics.notes += store.notes
        rows = store.table.drop(columns=[] if labelled else list(TARGET_COLUMNS), errors="ignore")
    return Manifest(str(directory), rows, diagnostics, origins=origins)


def _check_and_filter_split(
    manifest: Manifest,
    store: Cohort | None,
    split: str | None,
    splits: str | Path | None,
    skip_missing: bool,
    skip_several_labels: bool,
) -> None:
    """Check all of `manifest` for leakage between splits, and then filter it to `split`."""
    manifest.normalize_splits()
    manifest.merge_duplicate_slides(skip_several_labels)
    if store:
        manifest.unknown_patients, manifest.split_ranks = store.unknown_patients, store.other_splits
    else:
        manifest.assign_patients()
        manifest.split_ranks = infer_split_ranks(manifest.rows)
    if splits is not None:
        with manifest.diagnostics.collect_errors():
            manifest.apply_split_file(Path(splits), split, skip_missing)
    manifest.check_splits()
    if splits is None or "split" in manifest.rows:
        with manifest.diagnostics.collect_errors():
            manifest.filter_by_split(split)


def _format_targets(rows: pd.DataFrame) -> pd.DataFrame:
    """Convert a store's parsed targets to text, so that they can be parsed for another task."""
    return rows.assign(
        **{name: rows[name].map(format_cell) for name in TARGET_COLUMNS if name in rows}
    )


def _build_cohort(
    manifest: Manifest,
    target: Target,
    files: Mapping[str, Path],
    geometry: Mapping[str, float],
    store: Cohort | None,
) -> Cohort:
    """Return the cohort of `manifest`. `geometry` overrides the values that `files` store."""
    table = manifest.rows.sort_values("slide_id", ignore_index=True)
    slide_ids = table["slide_id"].tolist()
    hashes = [None] * len(table) if store is None else table["fingerprint"].tolist()
    sources = {
        slide_id: BagFile(files[slide_id], id=slide_id, fingerprint=fingerprint, **geometry)
        for slide_id, fingerprint in zip(slide_ids, hashes, strict=True)
    }
    cohort = Cohort(
        table,
        sources,
        target.classes,
        target.ordinal,
        notes=tuple(dict.fromkeys(manifest.diagnostics.notes)),
        origins=manifest.origins,
        task_name=target.task,
        unknown_patients=manifest.unknown_patients,
        other_splits=manifest.split_ranks,
        development_sources={
            slide_id: (split, BagFile(files[slide_id]))
            for slide_id, split in manifest.development_splits.items()
            if slide_id in files and slide_id not in sources
        },
    )
    if store:
        return replace(cohort, patient_candidates=store.patient_candidates)
    if cohort.patients_known:
        return cohort
    candidates = find_patient_candidates(cohort.table.drop(columns=cohort.other_splits.columns))
    unknown_ids = [slide_id for slide_id in cohort.ids if slide_id in cohort.unknown_patients]
    note = format_unknown_patients_note(unknown_ids, len(cohort), candidates)
    return replace(cohort, patient_candidates=candidates, notes=(*cohort.notes, note))


def _drop_empty_bags(cohort: Cohort, files: Mapping[str, Path]) -> Cohort:
    empty_ids = [slide_id for slide_id in cohort.ids if is_empty(files[slide_id])]
    if not empty_ids:
        return cohort
    names = format_names(empty_ids)
    if len(empty_ids) == len(cohort):
        raise InputError(f"Every bag is empty: {names}. Extract the features again.")
    note = f"Skipped {format_count(len(empty_ids), 'slide')} with an empty bag: {names}."
    return replace(cohort.subset(set(cohort.ids) - set(empty_ids)), notes=(*cohort.notes, note))


def _build_error(problems: list[str], cohort: Cohort | None = None) -> CohortError:
    error = CohortError(format_problems(problems))
    error.problems, error.cohort = problems, cohort
    return error
