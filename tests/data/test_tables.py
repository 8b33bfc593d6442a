import csv
import datetime
import gzip
import io
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import xlwt
from hypothesis import given
from hypothesis import strategies as st

from bagshift.core.errors import InputError
from bagshift.data import limits
from bagshift.data.loading import load_cohort
from bagshift.data.tables.files import open_table

CLEAN_CSV = "slide_id,label\n007,None\n12,1.0\nTCGA-A1.01,NA\n"
EXPECTED = {"slide_id": ["007", "12", "TCGA-A1.01"], "label": ["None", "1.0", "NA"]}


def read_table(path):
    return open_table(path).cells.reset_index(drop=True)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace(",", "\t"),
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace(",", " , ").replace("\n", "\xa0\n\n,\n"),
        CLEAN_CSV.replace("\n", ",,\n"),
        "".join(f",{line}\n" for line in CLEAN_CSV.splitlines()),
        "Cohort A, exported in March\nBy the lab\n\n" + CLEAN_CSV,
        '#Sample,Class\n# a 5" slide; "scanned\n' * 40 + CLEAN_CSV,
        "# Made in March\n# " + CLEAN_CSV,
    ],
)
def test_text_dialects_parse_identically(write_table, text):
    assert read_table(write_table(text)).to_dict("list") == EXPECTED


@given(
    st.lists(st.text('ab1 ,;|\t"\né', max_size=8).map(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
)
def test_csv_module_output_round_trips(comments, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("slide_id", "remark"), *enumerate(comments)])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        path.write_bytes(text.getvalue().encode())
        assert read_table(path)["remark"].tolist() == comments


def test_xlsx_preserves_ids_and_fills_merged_cells(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet("Slides")
    for row in (["Title"], [], ["patient", "slide_id"], ["p", "007"], [None, 12.0]):
        sheet.append(row)
    sheet.merge_cells("A4:A5")
    workbook.save(tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx")
    assert table.to_dict("list") == {"patient": ["p", "p"], "slide_id": ["007", "12"]}
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="several tables"):
        read_table(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="None has a column 'grdae'"):
        open_table(tmp_path / "a.xlsx", expect=["grdae"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("slide_id,label\n", "no rows"),
        ("slide_id,label\na,1\nb,x,y\nc,0\n", "line 3: there are 3 cells"),
        ('slide_id,label\na,"1\nb,0\nc,1\n', "line 2.*quotes"),
    ],
)
def test_malformed_table_error_names_cause(write_table, text, message):
    with pytest.raises(InputError, match=message):
        read_table(write_table(text))


@given(
    st.lists(st.text("aZ09_-.;()%éüßÄñ€–µ", min_size=1, max_size=12), min_size=1, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_excel_text_encodings_are_detected(sites, encoding):
    sites = [f"a{'a'.join(site)}" for site in sites]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.txt")
        path.write_text("id\tsite\n" + "".join(f"1\t{site}\n" for site in sites), encoding)
        assert read_table(path)["site"].tolist() == sites


def test_compressed_and_binary_formats_parse_identically(tmp_path):
    frame = pd.DataFrame(EXPECTED)
    frame.set_index("slide_id").to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    (tmp_path / "a.tsv.gz").write_bytes(
        gzip.compress(CLEAN_CSV.replace(",", "\t").encode("utf-16"))
    )
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("__MACOSX/tables/._a.xlsx", "resource fork")
        archive.write(tmp_path / "a.xlsx", "tables/a.xlsx")
    for path in tmp_path.iterdir():
        assert read_table(path).to_dict("list") == EXPECTED
        path.write_bytes(path.read_bytes()[:40])
        with pytest.raises(InputError, match="not a readable"):
            read_table(path)


@pytest.mark.parametrize(
    "member", ["./t.csv", "./t.csv.zip", "../../data/t.csv", "/t.csv", ".\\t.csv", ".cache/t.csv"]
)
def test_zip_member_can_have_any_directory_prefix(tmp_path, member):
    with zipfile.ZipFile(tmp_path / "t.csv.zip", "w") as archive:
        archive.writestr(member, CLEAN_CSV)
    assert read_table(tmp_path / "t.csv.zip").to_dict("list") == EXPECTED
    with zipfile.ZipFile(tmp_path / "t.csv.zip", "a") as archive:
        for name in ("a.csv", "./b.csv"):
            archive.writestr(name, CLEAN_CSV)
    with pytest.raises(InputError, match=r"'a\.csv', '\./b\.csv'\. Unzip"):
        read_table(tmp_path / "t.csv.zip")


@pytest.mark.parametrize(
    ("cell", "message"), [("T20", "limit of 100 cells"), ("XFD100000", "limit")]
)
def test_workbook_above_cell_limit_is_rejected(tmp_path, monkeypatch, cell, message):
    monkeypatch.setattr(limits, "MAX_TABLE_CELLS", 100)
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active[cell] = "slide_id", "a"
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "a.xlsx")


def test_final_cp1252_byte_is_not_taken_for_truncated_utf8(tmp_path):
    (tmp_path / "a.csv").write_text("slide_id,site\na,Lomé", "cp1252")
    assert read_table(tmp_path / "a.csv")["site"].tolist() == ["Lomé"]


def test_undecodable_text_is_rejected(tmp_path):
    (tmp_path / "a.csv").write_bytes("slide_id,site\na,東京、大阪\n".encode("shift_jis"))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_table(tmp_path / "a.csv")


def test_xlsx_cell_types_and_sheets_without_cells(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.create_sheet("Empty")
    workbook.create_chartsheet("Chart").add_chart(openpyxl.chart.BarChart())
    for row in (["slide_id", "date", "ratio"], [10**15, datetime.date(2020, 3, 1), "#DIV/0!"]):
        workbook.active.append(row)
    workbook.active.merge_cells("A2:A9")
    workbook.active.merge_cells("E1:F9")
    workbook.save(tmp_path / "a.xlsx")
    actual = read_table(tmp_path / "a.xlsx").to_numpy().tolist()
    assert actual == [["1000000000000000", "2020-03-01", "#DIV/0!"]]


def test_xls_preserves_ids_and_fills_merged_cells(tmp_path):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("Slides")
    for row, cells in enumerate([("id", "train"), ("007", True), (12, False)]):
        for column, value in enumerate(cells):
            sheet.write(row, column, value)
    sheet.write(0, 2, "patient")
    sheet.write_merge(1, 2, 2, 2, "p")
    workbook.save(tmp_path / "a.xls")
    rows = read_table(tmp_path / "a.xls").to_numpy().tolist()
    assert rows == [["007", "True", "p"], ["12", "False", "p"]]


def test_distant_formatted_cell_uses_no_memory(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["slide_id", "label"], ["a", 1]):
        workbook.active.append(row)
    workbook.active["XFD100000"].number_format = "0.00"
    workbook.save(tmp_path / "a.xlsx")
    tracemalloc.start()
    table = read_table(tmp_path / "a.xlsx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert table.to_numpy().tolist() == [["a", "1"]]
    assert peak < 50e6


def test_decompressed_size_above_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 1000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CLEAN_CSV.encode() * 100))
    with pytest.raises(InputError, match="limit of 1,000 bytes"):
        read_table(tmp_path / "a.csv.gz")


def test_only_used_columns_must_be_unambiguous(empty_files, write_table):
    features = empty_files("a")
    cohort = load_cohort(features, write_table("id,label,Age,age,x,x\na,1,60,61,2,3\n"))
    assert cohort.column("age").tolist() == ["61"]
    for name in ("AGE", "x"):
        with pytest.raises(InputError, match=name):
            cohort.column(name)
    for header in ("label,Label", "label,label"):
        with pytest.raises(InputError, match="could hold the labels"):
            load_cohort(features, write_table(f"id,{header}\na,1,0\n"))


def test_sheet_with_required_columns_is_selected(empty_files, tmp_path):
    sheets = {
        "Legend": {"Field": ["slide_id", "MSI"], "Meaning": ["The scan", "Status"]},
        "Scans": {"slide_id": ["a", "b"], "scanner": ["x", "y"], "date": [1, 2]},
        "Results": {"slide_id": ["a", "b"], "MSI": ["high", "low"], "age": [50, 60]},
    }
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        for title, columns in sheets.items():
            pd.DataFrame(columns).to_excel(workbook, sheet_name=title, index=False)
    for options in ({"label_column": "msi"}, {"classes": "low,high"}):
        cohort = load_cohort(empty_files("a", "b"), tmp_path / "a.xlsx", **options)
        assert cohort.table["label"].tolist() == ["high", "low"]
