"""Joining extra table columns to slides that have already been audited."""

from collections.abc import Sequence

import pandas as pd

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.tables.columns import (
    choose_patient_column,
    choose_slide_column,
    get_named_column,
)
from bagshift.data.tables.files import TableSource, open_table
from bagshift.data.tables.matching import SlideIndex
from bagshift.data.tables.merging import merge_rows_by_key
from bagshift.data.tables.patients import is_patient_column, normalize_patient_id, to_patient_key


def read_columns(
    labels: TableSource,
    slides: pd.DataFrame,
    names: Sequence[str],
    *,
    include_others: bool = False,
    id_column: str | None = None,
) -> pd.DataFrame:
    """Return columns of a table of slides or of patients, as text, aligned with `slides`.

    Args:
        labels: a path or a DataFrame. It need not contain labels.
        slides: has the columns `slide_id` and `patient_id`. A slide without a row gets "".
        names: the required columns, matched without case. The result uses these names.
        include_others: whether to also return the table's other columns.
        id_column: the table's id column, if it cannot be inferred.

    Raises:
        InputError: if a required column is missing, or no row matches `slides`.
    """
    table = open_table(labels, expect=[id_column, *names])
    if include_others:
        names = [*names, *filter(table.find_columns, table.cells.columns)]
    names = list(dict.fromkeys(names))
    index = SlideIndex(set(slides["slide_id"]))
    id_column = choose_slide_column(table, id_column, index.matches_any)
    columns = table.cells[[get_named_column(table, name, "labels") for name in names]]
    columns = columns.set_axis(list(names), axis=1).reset_index(drop=True)

    patient_keys = slides["patient_id"].map(_to_join_key)
    lists_slides = index.matches_any(table.cells[id_column])
    if not lists_slides and slides["slide_id"].equals(slides["patient_id"]):
        id_column = choose_patient_column(table, None) or id_column  # The bags are patients.
    references = table.cells[id_column].reset_index(drop=True)
    if not lists_slides or (
        is_patient_column(id_column) and references.map(_to_join_key).isin(patient_keys).any()
    ):
        slide_keys, row_keys = patient_keys, references.map(_to_join_key)
    else:
        slide_keys = slides["slide_id"]
        row_keys = references.map(index.find_slides).explode().dropna()
    if not row_keys.isin(slide_keys).any():
        raise InputError(
            f"{table.name} names none of the audited slides or patients. Its column {id_column!r} "
            f"has {format_names(references, 3)}, and the slides are "
            f"{format_names(slides['slide_id'], 3)}. Check {Parameter('id_column')}."
        )
    keyed_rows = columns.loc[row_keys.index].assign(**{"": row_keys.tolist()})
    merged_rows, _ = merge_rows_by_key(keyed_rows.reset_index(drop=True), "")
    return merged_rows.set_index("").reindex(slide_keys, fill_value="").set_axis(slides.index)


def _to_join_key(patient_id: str) -> str:
    return to_patient_key(normalize_patient_id(patient_id))
