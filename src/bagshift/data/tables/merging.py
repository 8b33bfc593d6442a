"""Merging the table rows of one slide, or of one patient."""

from collections.abc import Mapping

import pandas as pd
import xxhash

from bagshift.core.errors import raise_problems
from bagshift.core.parameters import Parameter
from bagshift.data.tables.labels import is_blank
from bagshift.data.tables.targets import TARGET_COLUMNS


def merge_rows_by_key(rows: pd.DataFrame, key: str) -> tuple[pd.DataFrame, dict[str, pd.Series]]:
    """Merge the rows that share a value of the column `key`.

    Missing values are ignored, and different values are joined, as in "Radiation; Surgery".

    Returns:
        The merged rows, and for each column with conflicts its joined values, indexed by key.
    """
    first_rows = rows.drop_duplicates(key)
    if len(first_rows) == len(rows):
        return rows, {}
    first_indices = pd.Index(first_rows[key]).get_indexer(pd.Index(rows[key]))
    merged_columns, conflicts = {}, {}
    for column, cells in rows.items():
        if cells.equals(first_rows[column].iloc[first_indices].set_axis(rows.index)):
            continue
        texts = cells.astype(str).fillna("")
        is_present = ~is_blank(texts)
        groups: dict[str, set[str]] = {}
        for name, text in zip(
            rows[key][is_present].tolist(), texts[is_present].tolist(), strict=True
        ):
            groups.setdefault(name, set()).add(text)
        values = {name: "; ".join(sorted(group)) for name, group in groups.items()}
        if joined := {name: values[name] for name, group in groups.items() if len(group) > 1}:
            conflicts[column] = pd.Series(joined)
        merged_columns[column] = first_rows[key].map(values).fillna("").astype(str)
    return first_rows.assign(**merged_columns), conflicts


def merge_patient_rows(table: pd.DataFrame, origins: Mapping[str, str]) -> pd.DataFrame:
    """Return the table of `Cohort.by_patient`. `origins` has the user's column names.

    Raises:
        InputError: if a patient's slides have different targets or splits.
    """
    rows = table.assign(slide_id=table["patient_id"])
    aggregations = {"n_patches": "sum", "has_coords": "all", "fingerprint": _combine_fingerprints}
    for column in rows.columns.intersection(list(aggregations)):
        rows[column] = rows[column].groupby(rows["patient_id"]).transform(aggregations[column])
    rows, conflicts = merge_rows_by_key(rows, "patient_id")
    raise_problems(
        [
            f"The slides of patient {patient!r} differ in {origins.get(column, column)!r} "
            f"({values}), so they cannot be one bag. Correct the table, or use "
            f"{Parameter('bag', 'slide')}."
            for column in (*TARGET_COLUMNS, "split")
            for patient, values in conflicts.get(column, {}).items()
        ]
    )
    return rows.sort_values("slide_id", ignore_index=True)


def _combine_fingerprints(fingerprints: pd.Series) -> str:
    """Return the only fingerprint, or a hash of several that does not depend on their order."""
    first, *others = sorted(fingerprints)
    return xxhash.xxh3_128_hexdigest("".join([first, *others]).encode()) if others else first
