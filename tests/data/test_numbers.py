"""Decimal marks and thousands separators, in every numeric column that is read from a table."""

import io

import pandas as pd
import pytest

from bagshift.core.errors import InputError
from bagshift.data.loading import load_cohort
from bagshift.data.tables.evidence import read_evidence

TASKS = {
    "survival_time": {"time_column": "days", "event_column": "event"},
    "label": {"task": "regression", "label_column": "days"},
}


@pytest.fixture(params=TASKS)
def read_days(request, empty_files):
    """Return a function that loads a table's `days` as survival times or as regression labels."""

    def read_column(table, **options):
        cohort = load_cohort(empty_files(*"abc"), table, **TASKS[request.param], **options)
        return cohort.table[request.param].tolist()

    return read_column


def make_table(days, ages="60 70 55", **columns):
    cells = {"slide_id": list("abc"), "age": ages.split(), "days": days.split(), "event": 1}
    return pd.DataFrame(cells | columns)


@pytest.mark.parametrize(
    ("delimiter", "ages", "days", "expected"),
    [
        (";", "61,5 70,2 55,0", "987 1.234 2.750", [987, 1234, 2750]),
        (";", "61,5 70,2 55,0", "9.870 1.234 2.750", [9870, 1234, 2750]),
        (";", "61,5 70,2 55,0", "987 1,234 2,750", [987, 1.234, 2.75]),
        (";", "61.5 70.2 55.0", "987 1.234 2.750", [987, 1.234, 2.75]),
        (",", "61.5 70.2 55.0", "987 1,234 2,750", [987, 1234, 2750]),
        (",", "61.5 70.2 55.0", "987 1.234 2.750", [987, 1.234, 2.75]),
        (",", "60 70 55", "9.870 1.234 2.750", [9.87, 1.234, 2.75]),
        (";", "61,5 70,2 55,0", "0.987 1.234 2.750", [0.987, 1.234, 2.75]),
        ("\t", "60 70 55", "98,7 1.234 1.002.750", [98.7, 1234, 1_002_750]),
        ("\t", "60 70 55", "98.7 1,234 2'750.5", [98.7, 1234, 2750.5]),
    ],
)
def test_table_determines_decimal_mark(read_days, write_table, delimiter, ages, days, expected):
    text = make_table(days, ages).to_csv(sep=delimiter, index=False)
    assert read_days(write_table(text)) == expected


@pytest.mark.parametrize(
    ("delimiter", "ages", "value"),
    [
        *((delimiter, "60 70 55", value) for delimiter in ";,\t" for value in ("1.234", "1,234")),
        ("\t", "61,5 70,2 55,0", "1.234"),
        (",", "61,5 70,2 55,0", "1.234"),
        (";", "61,5 70.2 55", "1.234"),
        (";", "61.5 70.2 55", "1,234"),
    ],
)
def test_ambiguous_number_names_line_value_and_fix(read_days, write_table, delimiter, ages, value):
    text = make_table(f"987 {value} 12", ages).to_csv(sep=delimiter, index=False)
    with pytest.raises(InputError, match=f"^[^\n]*line 3: .*'{value}'.* 1234, .* {value}0.$"):
        read_days(write_table(text))
    assert read_days(write_table(text.replace(value, f"{value}0"))) == [987, 1.234, 12]


def test_rows_outside_requested_split_determine_decimal_mark(read_days, write_table):
    table = make_table("98,5 1.234 2.750", split=["train", "test", "test"])
    assert read_days(write_table(table.to_csv(sep="\t", index=False)), split="test") == [1234, 2750]


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_only_text_cells_are_ambiguous(read_days, tmp_path, suffix):
    def write_file(table):
        buffer = io.BytesIO()
        (table.to_excel if suffix == "xlsx" else table.to_parquet)(buffer, index=False)
        (tmp_path / f"a.{suffix}").write_bytes(buffer.getvalue())
        return tmp_path / f"a.{suffix}"

    text_table = make_table("987 1.234 2.751", "61,5 70,2 55,0")
    float_table = text_table.astype({"days": float})
    assert read_days(float_table) == read_days(write_file(float_table)) == [987, 1.234, 2.751]
    for source in (text_table, write_file(text_table)):
        with pytest.raises(InputError, match="decimals or thousands"):
            read_days(source)


def test_evidence_row_with_thousands_separator(write_table):
    text = "slide_id;row;evidence;score\na;7;1;0,5\na;1.000;0;0,2\n"
    assert read_evidence(write_table(text), {"a"}) == {"a": {7: 1, 1000: 0}}
    with pytest.raises(InputError, match=r"line 3: .*'1\.000'"):
        read_evidence(write_table(text.replace("0,", "")), {"a"})
