"""Building a `Manifest` from per-slide values in Python: lists, arrays, Series or mappings."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from bagshift.core.errors import Diagnostics, InputError, format_names
from bagshift.data.tables.formats import format_cell
from bagshift.data.tables.manifest import Manifest


def build_manifest(ids: list[str], **columns: Iterable[Any] | None) -> Manifest:
    """Return a row of text for each of `ids`, with those of `columns` that are not None."""
    rows = pd.DataFrame({"slide_id": ids}, dtype=str)
    for column, values in columns.items():
        if values is not None:
            noun = column.removeprefix("survival_").removesuffix("_id")
            rows[column] = _align_to_ids(values, ids, noun)
    origins = {"slide_id": "slide_id"}
    if "patient_id" in rows and rows["patient_id"].tolist() == ids:
        origins["patient_id"] = "slide_id"
    return Manifest("The cohort", rows, Diagnostics(), origins=origins)


def _align_to_ids(values: Iterable[Any], ids: list[str], noun: str) -> list[str]:
    """Return one value per id, as text. `noun` names the values in error messages."""
    if isinstance(values, pd.Series):
        keys = [format_cell(key) for key in values.index]
        if values.index.name is not None or keys != list(map(str, range(len(keys)))):
            values = values.to_dict()
        elif keys != ids and set(keys) == set(ids):
            raise InputError(
                f"The {noun}s' index could be ids or positions. Give a dict or a list."
            )
    if isinstance(values, Mapping):
        by_id = {format_cell(slide_id): value for slide_id, value in values.items()}
        values = [by_id.get(slide_id) for slide_id in ids]
    texts = list(map(format_cell, values.tolist() if hasattr(values, "tolist") else values))
    if len(texts) != len(ids):
        raise InputError(f"There are {len(ids)} bags but {len(texts)} {noun}s.")
    if missing := [slide_id for slide_id, text in zip(ids, texts, strict=True) if not text]:
        raise InputError(
            f"No {noun} is given for {format_names(missing)}. Key them by id, or give a list."
        )
    return texts
