"""Joining a user's table to a saved audit, and refusing a table that contradicts the audit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from bagshift.core.errors import InputError, format_names, raise_problems
from bagshift.core.parameters import Parameter
from bagshift.data.tables.column_aliases import LABEL_ALIASES, to_column_key
from bagshift.data.tables.extra_columns import read_columns
from bagshift.data.tables.files import TableSource
from bagshift.data.tables.labels import is_blank
from bagshift.data.tables.patients import is_patient_column, normalize_patient_id, to_patient_key
from bagshift.data.tables.splits import SPLITS_BY_RANK, infer_split_ranks
from bagshift.data.tables.targets import TARGET_COLUMNS, find_contradicted_targets
from bagshift.inference.predictions import STANDARD_COLUMNS, Predictions

TARGET_ALIASES = {
    "label": [*LABEL_ALIASES[0], *LABEL_ALIASES[1]],
    "survival_time": ["survival_time", "time"],
    "survival_event": ["survival_event", "event"],
}
"""The columns that are taken for targets, if the audit's own did not come from a table."""


def join_columns(
    predictions: Predictions,
    names: Sequence[str],
    reloaded_names: Sequence[str],
    labels: TableSource | None,
    id_column: str | None,
    check_split: bool,
) -> Predictions:
    """Return `predictions` with exactly the further columns `names`.

    Args:
        predictions: a saved audit's.
        names: the columns that the analysis reads.
        reloaded_names: those of `names` to take from `labels` even if the audit saved them.
        labels: the user's table, if any.
        id_column: its ids.
        check_split: whether its split must agree with the audit's.

    Raises:
        InputError: if a column is unavailable, or the table gives other labels, patients or split.
    """
    slides, origins = predictions.slides, predictions.metadata.origins
    aliases = {original: name for name, original in origins.items() if name in slides}
    saved = {
        to_column_key(alias): name for alias, name in (aliases | {n: n for n in slides}).items()
    }
    sources = {name: saved.get(to_column_key(name)) for name in names}
    required = [
        name
        for name, source in sources.items()
        if source is None or (name in reloaded_names and source not in STANDARD_COLUMNS)
    ]
    if labels is not None:
        table = read_columns(labels, slides, required, include_others=True, id_column=id_column)
        problems = [
            *_find_other_targets(predictions, table),
            *_find_other_patients(predictions, table),
        ]
        raise_problems([*problems, *(_find_other_split(predictions, table) if check_split else ())])
    elif required:
        raise InputError(
            f"The audit did not keep the column {format_names(required)}. Give its table as "
            f"{Parameter('labels')}."
        )
    columns = {
        name: table[name] if name in required else slides[source]
        for name, source in sources.items()
    }
    return replace(predictions, slides=slides.filter(STANDARD_COLUMNS).assign(**columns))


def _find_columns(table: pd.DataFrame, names: Sequence[str]) -> list[str]:
    keys = set(map(to_column_key, names))
    return [column for column in table if to_column_key(column) in keys]


def _describe_contradiction(column: str, slide_ids: pd.Series, claim: str) -> str:
    return (
        f"For {format_names(slide_ids.unique(), 3)}, the column {column!r} in "
        f"{Parameter('labels')} {claim}. Audit again with this table, or give it without that "
        "column."
    )


def _find_other_targets(predictions: Predictions, table: pd.DataFrame) -> Iterator[str]:
    slides, origins = predictions.slides, predictions.metadata.origins
    for target in (target for target in TARGET_COLUMNS if target in slides):
        original = _find_columns(table, [origins[target]]) if target in origins else []
        for column in original or _find_columns(table, TARGET_ALIASES[target]):
            differs = find_contradicted_targets(slides[target], table[column])
            if differs.any():
                slide_ids = slides["slide_id"][differs.index[differs]]
                yield _describe_contradiction(
                    column, slide_ids, "has values that are not those that the audit saved"
                )


def _find_other_patients(predictions: Predictions, table: pd.DataFrame) -> Iterator[str]:
    """A table that joins the audit's patients makes its intervals too narrow."""
    slides, origins = predictions.slides, predictions.metadata.origins
    is_named = origins.get("patient_id") not in (None, origins.get("slide_id"))
    original = _find_columns(table, [origins["patient_id"]]) if is_named else []
    for column in original or filter(is_patient_column, table):
        cells = table[column][~is_blank(table[column])]
        patients = cells.map(normalize_patient_id).map(to_patient_key)
        is_joined = slides["patient_id"][cells.index].groupby(patients).transform("nunique") > 1
        if is_joined.any():
            slide_ids = slides["slide_id"][cells.index[is_joined]]
            yield _describe_contradiction(
                column, slide_ids, "names one patient where the audit counted several"
            )


def _find_other_split(predictions: Predictions, table: pd.DataFrame) -> Iterator[str]:
    metadata, slides = predictions.metadata, predictions.slide_metadata
    if metadata.has_explicit_split:  # Other columns may then hold other folds.
        table = table[_find_columns(table, [metadata.origins.get("split", "")])]
        slides = slides[predictions.get_fold_mask(next(iter(predictions.models)))]
    # The prefix keeps a column that is called "split" from colliding with an internal column.
    ranks = infer_split_ranks(
        table.add_prefix("#").join(predictions.slides[["slide_id", "patient_id"]])
    )
    for column in ranks:
        is_development = ranks[column].to_numpy()[slides.index] >= SPLITS_BY_RANK.index("val")
        if (differs := is_development & ~slides["split"].isin(["train", "val"])).any():
            claim = "marks training or validation slides, which the audit took as held out"
            yield _describe_contradiction(column[1:], slides["slide_id"][differs], claim)
