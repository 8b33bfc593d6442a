"""CSV output that escapes spreadsheet formulas, and that reads back without loss."""

import re
from pathlib import Path

import pandas as pd

from bagshift.core.atomic_io import write_text

ESCAPE_POSITION = re.compile(r"^(?=[=+\-@\t\r'])")
"""Where to insert an apostrophe. A leading apostrophe is doubled, so escaping is reversible."""


def get_column_types(table: pd.DataFrame) -> dict[str, str]:
    """Return the `column_types` with which `read_csv` restores `table`: "text" or a dtype name."""
    return {
        str(name): "text" if _is_text(values) else str(values.dtype)
        for name, values in table.items()
    }


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` atomically, escaping text such as `=A1` that a spreadsheet would evaluate."""
    escaped = table.rename(columns=lambda name: ESCAPE_POSITION.sub("'", str(name)))
    for column in (column for column, values in escaped.items() if _is_text(values)):
        escaped[column] = escaped[column].str.replace(ESCAPE_POSITION, "'", regex=True)
    write_text(path, escaped.to_csv(index=False, lineterminator="\n"))


def read_csv(path: Path, column_types: dict[str, str]) -> pd.DataFrame:
    """Read a file from `write_csv`. `column_types` names its leading columns, in order."""
    text_columns = [column for column, dtype in column_types.items() if dtype == "text"]
    # pandas' float parser can be wrong in the last digit, so Python's is used.
    float_types = {
        column: dtype for column, dtype in column_types.items() if dtype.startswith("float")
    }
    table = pd.read_csv(
        path,
        header=0,
        names=list(column_types),
        usecols=range(len(column_types)),
        dtype=column_types | dict.fromkeys(text_columns, str) | dict.fromkeys(float_types, object),
        keep_default_na=False,
        na_values={column: [""] for column in column_types if column not in text_columns},
    ).astype(float_types)
    return table.assign(**{column: table[column].str.removeprefix("'") for column in text_columns})


def _is_text(values: pd.Series) -> bool:
    return pd.api.types.infer_dtype(values) == "string"
