"""Split assignments: split files, TransMIL's fold tables, and other columns that imply a split."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.tables.column_aliases import (
    PATIENT_ALIASES,
    RESERVED_COLUMNS,
    SLIDE_ALIASES,
    SPLIT_ALIASES,
    SPLITS_BY_NAME,
)
from bagshift.data.tables.columns import find_column_by_alias, find_split_candidates
from bagshift.data.tables.files import TextTable, open_table
from bagshift.data.tables.labels import (
    BOOLEAN_VALUES,
    MISSING_VALUES,
    is_blank,
    is_index,
    to_label_key,
)

VAL_AND_TEST = "val and test"
"""The split of a slide in a test column that only repeats the validation column."""
SPLITS_BY_RANK = ("", "test", "val", "train")
"""In order of increasing exposure to training. If columns disagree, the highest rank applies."""
SPLIT_WORDS = {
    "train": re.compile(r"train(ing|ed|val|set|ingset)?"),
    "val": re.compile(r"val(id|idate|idation|set)?|dev(el|elopment)?|tun(e|ing)"),
    "test": re.compile(r"test(ing|set)?"),
}
ANY_SPLIT_WORD = re.compile("|".join(word.pattern for word in SPLIT_WORDS.values()), re.IGNORECASE)
SPLIT_COLUMN_HINT = re.compile(r"split|fold|set\b|partition|phase|role|usage", re.IGNORECASE)
FLAG_VALUES = BOOLEAN_VALUES | {"x": True}
FILLER_WORDS = ("is", "in", "set", "fold", "split")
MAX_DISTINCT_VALUES = 200
"""A column with more distinct values than this holds ids or free text."""
MAX_SPLIT_NAME_WORDS = 4


@dataclass(frozen=True)
class SplitFile:
    """The content of a split file.

    Attributes:
        entries: pairs of a slide or patient id, as in the file, and its split.
        lists_patients: whether the header identifies the ids as patients.
    """

    entries: list[tuple[str, str]]
    lists_patients: bool = False


def read_split_file(path: Path) -> SplitFile:
    """Read a file with a column per split, as CLAM and TransMIL write, or with a row per id.

    Raises:
        InputError: if the table has neither layout.
    """
    table = open_table(path, expect=("train", "val", "test"))
    if len(_find_per_split_columns(table)) < 2:
        return _parse_long_format(table)
    rows = _merge_repeated_validation(_parse_wide_format(table))
    return SplitFile(list(zip(rows["slide_id"], rows["split"], strict=True)))


def melt_fold_table(table: TextTable) -> TextTable:
    """Convert TransMIL's `train, train_label, val, ...` to a row per slide. Return others as is."""
    splits = _find_per_split_columns(table)
    if len(splits) < 2:
        return table
    labels = {name: table.find_columns(f"{name}_label", f"{name}_labels") for name in splits}
    if not all(labels.values()):
        if len(table.cells.columns) - len(splits) > 1:
            return table
        _reject_descriptor(table)
        raise InputError(
            f"{table.name} is a split file, without labels. Give it as {Parameter('splits')}."
        )
    rows = pd.concat(
        table.cells[[column, labels[column][0]]]
        .set_axis(["slide_id", "label"], axis=1)
        .assign(split=split)
        for column, split in splits.items()
    )
    return replace(table, cells=_merge_repeated_validation(rows[~is_blank(rows["slide_id"])]))


def _find_per_split_columns(table: TextTable) -> dict[str, str]:
    """Return the split of each column whose header is a split name."""
    return {
        column: split
        for name, split in SPLITS_BY_NAME.items()
        for column in table.find_columns(name)
    }


def _merge_repeated_validation(rows: pd.DataFrame) -> pd.DataFrame:
    """If every test slide is also a validation slide, keep one `VAL_AND_TEST` row for each."""
    slide_ids = rows["slide_id"].str.removesuffix(".0")
    is_test, is_val = rows["split"] == "test", rows["split"] == "val"
    if not is_test.any() or not slide_ids[is_test].isin(slide_ids[is_val]).all():
        return rows
    is_repeated = is_val & slide_ids.isin(slide_ids[is_test])
    return rows.assign(split=rows["split"].mask(is_repeated, VAL_AND_TEST))[~is_test]


def _reject_descriptor(table: TextTable) -> None:
    """Raise `InputError` for CLAM's descriptor file, which has slide counts by class and split."""
    split_columns = list(_find_per_split_columns(table))
    values = set(map(to_label_key, table.cells[split_columns].to_numpy().ravel())) - {""}
    row_names = table.cells.drop(columns=split_columns).to_numpy()[:, :1].ravel()
    has_counts = all(map(is_index, values)) and not values <= BOOLEAN_VALUES.keys()
    if "_descriptor." in table.name or (has_counts and not all(map(is_index, row_names))):
        raise InputError(
            f"{table.name} counts the slides in each split, and does not name them. Give "
            f"{Parameter('splits')} the file splits_N.csv or splits_N_bool.csv beside it."
        )


def _parse_long_format(table: TextTable) -> SplitFile:
    slide_column = find_column_by_alias(table, SLIDE_ALIASES, "slide ids")
    id_column = slide_column or find_column_by_alias(table, PATIENT_ALIASES, "patients")
    split_column = find_column_by_alias(table, (*SPLIT_ALIASES, ("role",)), "splits")
    candidates = [split_column] if split_column else find_split_candidates(table)
    if id_column is None or len(candidates) != 1:
        raise InputError(
            f"{table.name} is not a split file: its columns are "
            f"{format_names(table.cells.columns, 8)}. It needs the columns train, val and test, "
            "or slide_id (or patient_id) and a column with those values. For a column of the "
            f"label table, use {Parameter('split_column')}."
        )
    rows = table.cells[~is_blank(table.cells[candidates[0]])]
    names = rows[candidates[0]].str.casefold()
    if invalid_names := set(names) - SPLITS_BY_NAME.keys():
        raise InputError(
            f"{table.name}: write train, val or test, not {format_names(sorted(invalid_names))}."
        )
    entries = list(zip(rows[id_column], names.map(SPLITS_BY_NAME), strict=True))
    return SplitFile(entries, lists_patients=slide_column is None)


def _parse_wide_format(table: TextTable) -> pd.DataFrame:
    """Return `slide_id` and `split` from per-split columns that hold ids, or Boolean flags."""
    _reject_descriptor(table)
    splits, cells = _find_per_split_columns(table), table.cells
    rows = pd.concat(
        (pd.DataFrame({"slide_id": cells[name], "split": split}) for name, split in splits.items()),
        ignore_index=True,
    )
    other_columns = [column for column in cells.columns if column not in splits]
    keys = rows["slide_id"].map(to_label_key)
    values = set(keys) - {""}
    if not other_columns or not (values <= BOOLEAN_VALUES.keys() or values & {"true", "false"}):
        return rows[~is_blank(rows["slide_id"])]
    if invalid_values := values - BOOLEAN_VALUES.keys():
        raise InputError(
            f"{table.name}: write True or False, not {format_names(sorted(invalid_values))}."
        )
    id_column = find_column_by_alias(table, SLIDE_ALIASES + PATIENT_ALIASES, "slide ids")
    is_member = keys.map(lambda key: BOOLEAN_VALUES.get(key, False)).astype(bool)
    slide_ids = cells[id_column or other_columns[0]].tolist()
    return rows.assign(slide_id=slide_ids * len(splits))[is_member]


def infer_split_ranks(table: pd.DataFrame) -> pd.DataFrame:
    """Return indices into `SPLITS_BY_RANK`, by slide id, for each extra column that implies splits.

    A training or validation rank extends to all slides of the same patient.
    """
    columns = {}
    for column, cells in table.drop(columns=list(RESERVED_COLUMNS), errors="ignore").items():
        if splits := _map_values_to_splits(str(column), cells.unique().tolist()):
            ranks = cells.map({value: SPLITS_BY_RANK.index(splits[value]) for value in splits})
            patient_ranks = ranks.groupby(table["patient_id"]).transform("max")
            is_exposed = patient_ranks >= SPLITS_BY_RANK.index("val")
            columns[column] = patient_ranks.where(is_exposed, ranks).astype("int8")
    return pd.DataFrame(columns, index=table.index).set_axis(table["slide_id"])


def _map_values_to_splits(column: str, values: list[str]) -> dict[str, str]:
    """Return the split that each value implies, or {} if `column` does not describe splits."""
    if len(values) > MAX_DISTINCT_VALUES or not all(isinstance(value, str) for value in values):
        return {}
    column_split = _parse_split_name(column)
    if not column_split and not ANY_SPLIT_WORD.search(" ".join(values)):
        return {}
    flags = {value: FLAG_VALUES.get(value.casefold().removesuffix(".0")) for value in values}
    if column_split and all(
        flag is not None or value.casefold() in MISSING_VALUES for value, flag in flags.items()
    ):
        # A constant "valid" is a quality check, and "her2_test" is a laboratory test.
        words = [word for word in _split_words(column) if word not in FILLER_WORDS]
        if column_split == "train" or (len(words) == 1 and (words != ["valid"] or len(values) > 1)):
            return {value: column_split if flag else "" for value, flag in flags.items()}
        return {}
    splits = {value: _parse_split_name(value) for value in values}
    names = set(splits.values()) - {""}
    is_certain = "train" in names or len(names) > 1 or "validation" in " ".join(values).casefold()
    return splits if names and (is_certain or SPLIT_COLUMN_HINT.search(column)) else {}


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())


def _parse_split_name(text: str) -> str:
    """Return the split that a short phrase such as "Training set" names, or ""."""
    words = _split_words(text)
    if len(words) > MAX_SPLIT_NAME_WORDS or {"not", "non", "no"} & set(words):
        return ""
    matches = (split for split, word in SPLIT_WORDS.items() if any(map(word.fullmatch, words)))
    return next(matches, "")
