"""Evidence tables, which label the instances of a bag as diagnostic or not."""

import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bagshift.core.errors import Diagnostics, InputError, format_names, raise_problems
from bagshift.data.bag import Bag
from bagshift.data.tables.columns import find_column_by_alias
from bagshift.data.tables.files import open_table
from bagshift.data.tables.labels import MISSING_VALUES, is_index, normalize_label, to_label_key
from bagshift.data.tables.matching import SlideIndex
from bagshift.data.tables.numbers import disambiguate_numbers

type SlideEvidence = Mapping[str | int, int]
"""The evidence labels of one slide, by image name or by row index."""

ID_ALIASES = (("slide_id",), ("slide", "case_id", "case"), ("id",))
EVIDENCE_VALUES = {
    **dict.fromkeys(("1", "positive", "yes", "true"), 1),
    **dict.fromkeys(("0", "negative", "no", "false"), 0),
    **dict.fromkeys(("-1", "unlabelled", "unlabeled", *MISSING_VALUES), -1),
}


def read_evidence(path: Path, slide_ids: Collection[str]) -> dict[str, SlideEvidence]:
    """Return the evidence labels of those `slide_ids` that the table at `path` lists.

    Raises:
        InputError: listing the invalid rows, or if the table labels none of the slides.
    """
    table = open_table(path, expect=("evidence",))
    id_column = find_column_by_alias(table, ID_ALIASES, "slide ids")
    image_column = find_column_by_alias(table, (("image",),), "image names")
    instance_column = image_column or find_column_by_alias(table, (("row",),), "row numbers")
    value_column = find_column_by_alias(table, (("evidence",),), "evidence")
    if not (id_column and instance_column and value_column):
        raise InputError(
            f"{path} needs the columns slide_id (or case_id), image (or row) and evidence. "
            f"It has {format_names(table.cells.columns, 20)}."
        )
    diagnostics, index = Diagnostics(), SlideIndex(slide_ids)
    if not image_column:
        table = disambiguate_numbers(table, instance_column, diagnostics)
    evidence: dict[str, dict[str | int, int]] = {}
    rows = table.cells[[id_column, instance_column, value_column]]
    for line_number, reference, instance, cell in rows.itertuples():
        value, problem = EVIDENCE_VALUES.get(to_label_key(cell)), None
        if value is None:
            problem = f"write evidence as 1 or 0, not {cell!r}."
        elif not (reference and instance):
            problem = f"fill in both {id_column!r} and {instance_column!r}."
        elif not image_column and not is_index(normalize_label(instance)):
            problem = f"the row must be a whole number from 0, not {instance!r}."
        else:
            key = _normalize_name(instance) if image_column else int(normalize_label(instance))
            slide_id, *other_ids = index.resolve_slides(reference)
            if other_ids:
                problem = f"{reference!r} has several slides. Name one of them."
            elif evidence.setdefault(slide_id, {}).setdefault(key, value) != value:
                problem = f"{instance!r} of {reference!r} has other evidence on an earlier line."
        if problem:
            diagnostics.problems.append(f"{path}, line {line_number}: {problem}")
    raise_problems(diagnostics.problems)
    if not any(slide_id in slide_ids for slide_id in evidence):
        raise InputError(
            f"{path} names none of the cohort's slides. It has {format_names(evidence)}."
        )
    if all(value == -1 for labels in evidence.values() for value in labels.values()):
        raise InputError(f"{path} has no positive or negative value. Fill in {value_column!r}.")
    return {slide_id: labels for slide_id, labels in evidence.items() if slide_id in slide_ids}


def build_evidence_array(bag: Bag, evidence: SlideEvidence, table_path: Path) -> NDArray[np.int8]:
    """Return an (N,) array of 1 (positive), 0 (negative) or -1 (unlabelled) for the rows of `bag`.

    Raises:
        InputError: if `evidence`, from the table at `table_path`, names a row that `bag` lacks.
    """
    keys: list[str | int] = [*range(len(bag))]
    available = f"rows 0 to {len(bag) - 1}"
    if any(isinstance(key, str) for key in evidence):
        if bag.names is None:
            raise InputError(
                f"{table_path} names images, but slide {bag.id!r} stores no names. Use a row "
                "column."
            )
        keys = [*map(_normalize_name, bag.names)]
        available = format_names(keys)
    if unknown_keys := evidence.keys() - set(keys):
        raise InputError(
            f"{table_path} marks {format_names(sorted(unknown_keys, key=str))} in slide "
            f"{bag.id!r}, which has only {available}. Correct the table."
        )
    return np.array([evidence.get(key, -1) for key in keys], dtype=np.int8)


def _normalize_name(image_name: str) -> str:
    """macOS decomposes accents in file names, and spreadsheets compose them."""
    return unicodedata.normalize("NFKC", image_name)
