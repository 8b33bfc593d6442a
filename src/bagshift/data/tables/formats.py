"""Table file formats. Every cell is read as text, so that ids such as `007` do not change."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

import chardet
import pandas as pd
import python_calamine as calamine

from bagshift.core.errors import InputError, format_names
from bagshift.data.limits import check_table_size

type Row = tuple[int, list[str]]
"""A line number, and its cells up to the last non-empty one."""

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", "")
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
DELIMITERS = "\t;,|"
SAMPLE_ROW_COUNT = 50
READ_BLOCK_BYTES = 2**24


@dataclass(frozen=True)
class Sheet:
    """The non-empty rows of a text file, a worksheet or a DataFrame.

    Attributes:
        rows: the rows in order, including any title and the header.
        title: the worksheet's name, or "" outside a workbook.
        delimiter: the delimiter of a text file, or "" in other formats.
        typed_values: the text of the cells that were stored as numbers or other non-string types.
    """

    rows: list[Row]
    title: str = ""
    delimiter: str = ""
    typed_values: set[str] = field(default_factory=set)


def read_sheets(path: Path) -> list[Sheet]:
    """Read a text, Excel or Parquet file, which may be compressed.

    Raises:
        InputError: if the file is missing, corrupt, of another format or above a size limit.
    """
    if not path.is_file():
        raise InputError(f"There is no table at {path}.")
    if path.suffix.lower() not in (*TEXT_SUFFIXES, *BINARY_READERS, *DECOMPRESSORS, ".zip"):
        raise InputError(
            f"{path} is not a table. Tables end in .csv, .tsv, .txt, .xlsx, .xls or .parquet, "
            "and may be compressed as .zip or .gz."
        )
    try:
        suffix, content = _decompress_file(path)
        return BINARY_READERS.get(suffix, _read_text)(content, path)
    except InputError, ImportError, MemoryError:
        raise
    except Exception as error:  # Each library raises its own types for a corrupt file.
        raise InputError(
            f"{path} is not a readable {path.suffix} file ({error}). Check that it is complete "
            "and has the right extension, or save it as CSV."
        ) from error


def format_cell(value: object) -> str:
    """Return a spreadsheet or DataFrame value as text: 12.0 is "12", and a null is ""."""
    if isinstance(value, str):
        return value.strip()
    if value is None or (pd.api.types.is_scalar(value) and pd.isna(value)):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if isinstance(value, calamine.CellError):
        return value.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def convert_frame(frame: pd.DataFrame) -> Sheet:
    """Return `frame` as a sheet whose line 0 is the header. A named index becomes a column."""
    if frame.index.names != [None]:
        frame = frame.reset_index(drop=all(name in frame.columns for name in frame.index.names))
    return _convert_typed_rows(enumerate([frame.columns, *frame.itertuples(False, None)]))


def _convert_typed_rows(lines: Iterable[tuple[int, Sequence[Any]]], title: str = "") -> Sheet:
    typed_values: set[str] = set()

    def format_typed_value(value: object) -> str:
        text = format_cell(value)
        if not isinstance(value, bytes):
            typed_values.add(text)
        return text

    rows = (
        (
            line_number,
            [value if isinstance(value, str) else format_typed_value(value) for value in values],
        )
        for line_number, values in lines
    )
    return Sheet(_trim_rows(rows), title, typed_values=typed_values)


def _trim_rows(lines: Iterable[Row]) -> list[Row]:
    """Strip each cell, and drop trailing empty cells and empty rows."""
    rows = []
    for line_number, raw_cells in lines:
        cells = [cell.strip() for cell in raw_cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((line_number, cells))
    return rows


def _decompress_file(path: Path) -> tuple[str, bytes]:
    """Return the suffix and the bytes of the table in `path`."""
    name, suffix = path.name, path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            name = _select_zip_member(archive, path)
            file = archive.open(name)
    elif suffix in DECOMPRESSORS:
        name, file = path.stem, DECOMPRESSORS[suffix](path)
    else:
        file = path.open("rb")
    content = io.BytesIO()
    with file:
        while content.write(file.read(READ_BLOCK_BYTES)):
            check_table_size(path, byte_count=content.tell())
    return PurePath(name).suffix.lower(), content.getvalue()


def _select_zip_member(archive: zipfile.ZipFile, path: Path) -> str:
    """Return the archive's only file. Hidden files, such as macOS's `._a`, count only if alone."""
    names = [member.filename for member in archive.infolist() if not member.is_dir()]
    visible_names = [
        name
        for name in names
        if not any(part[0] == "." and part != ".." for part in PureWindowsPath(name).parts)
    ]
    if len(names := visible_names or names) != 1:
        raise InputError(
            f"{path} contains {format_names(names) or 'no file'}. Unzip it, and give one table."
        )
    return names[0]


def _read_text(content: bytes, path: Path) -> list[Sheet]:
    detection = chardet.detect(
        content, include_encodings=ENCODINGS, max_bytes=len(content) + 1, no_match_encoding=None
    )
    if not detection["encoding"] or "\0" in (text := content.decode(detection["encoding"])):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    check_table_size(path, row_count=text.count("\n"), cell_count=max(map(text.count, DELIMITERS)))
    lines = text.split("\n")
    comments = list(takewhile(lambda line: line.startswith("#") or not line.strip(), lines))
    body = lines[len(comments) :]
    sample = list(islice(filter(str.strip, body), SAMPLE_ROW_COUNT)) or comments[:SAMPLE_ROW_COUNT]
    delimiter = max(DELIMITERS, key=lambda delimiter: _score_delimiter(sample, delimiter))
    # A comment may contain an unmatched quote, so each is parsed separately.
    rows = [
        (line_number, next(csv.reader([comment], delimiter=delimiter)))
        for line_number, comment in enumerate(comments, start=1)
    ]
    # Without `strict`, an unmatched quote would join all the following rows into one cell.
    reader = csv.reader(
        (f"{line}\n" for line in body), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line_number = len(comments) + 1
    try:
        for cells in reader:
            rows.append((line_number, cells))
            line_number = len(comments) + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line_number}: {error}. Check its quotes.") from error
    return [Sheet(_trim_rows(rows), delimiter=delimiter)]


def _score_delimiter(lines: list[str], delimiter: str) -> tuple[int, int]:
    """Return the number of lines that split into the most common cell count, and that count."""
    try:
        cell_counts = Counter(map(len, csv.reader(lines, delimiter=delimiter)))
    except csv.Error:
        return 0, 0
    scores = [(lines, cells) for cells, lines in cell_counts.items() if cells > 1]
    return max(scores, default=(0, 0))


def _read_parquet(content: bytes, path: Path) -> list[Sheet]:
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(io.BytesIO(content))
    row_count = metadata.num_rows
    check_table_size(path, row_count=row_count, cell_count=row_count * metadata.num_columns)
    return [convert_frame(pd.read_parquet(io.BytesIO(content), dtype_backend="numpy_nullable"))]


def _read_workbook(content: bytes, path: Path) -> list[Sheet]:
    if zipfile.is_zipfile(file := io.BytesIO(content)):
        with zipfile.ZipFile(file) as archive:
            check_table_size(path, byte_count=sum(part.file_size for part in archive.infolist()))
    sheets = []
    with calamine.load_workbook(io.BytesIO(content)) as workbook:
        for title in workbook.sheet_names:
            worksheet = workbook.get_sheet_by_name(title, load_merged_cells=True)
            last_row, last_column = worksheet.end or (0, 0)
            check_table_size(path, cell_count=(last_row + 1) * (last_column + 1))
            grid: list[list[Any]] = worksheet.to_python(skip_empty_area=False, preserve_errors=True)
            # A patient id is often merged over its slides' rows, and only the top cell stores it.
            for (top, column), (bottom, _) in worksheet.merged_cell_ranges:
                for values in grid[top + 1 : bottom + 1]:
                    if column < len(values) and any(value != "" for value in values):
                        values[column] = grid[top][column]
            sheets.append(_convert_typed_rows(enumerate(grid, start=1), title))
    return sheets


BINARY_READERS: dict[str, Callable[[bytes, Path], list[Sheet]]] = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), _read_workbook),
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
}
