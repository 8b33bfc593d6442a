"""CPU time and memory for loading a label table in each format, at 1× and 10× a typical size."""

import gzip
import multiprocessing
import resource
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

ROW_COUNT, COLUMN_COUNT = 1_000, 40
"""The shape of a large TCGA project's clinical table."""


def make_clinical_table(row_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    extra_columns = {
        f"field_{index}": rng.choice(["Zürich", "'--", "61.5"], row_count)
        for index in range(COLUMN_COUNT - 2)
    }
    ids = [f"TCGA-{row // 10_000:02}-{row % 10_000:04}" for row in range(row_count)]
    return pd.DataFrame({"patient": ids, "label": np.arange(row_count) % 2, **extra_columns})


def write_xls(table: pd.DataFrame, path: Path) -> None:
    import xlwt

    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("Patients")
    for row, cells in enumerate([table.columns, *table.itertuples(index=False)]):
        for column, value in enumerate(cells):
            sheet.write(row, column, value)
    workbook.save(path)


def write_zip(table: pd.DataFrame, path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.csv", table.to_csv(index=False))


WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    "utf-8.csv": lambda table, path: table.to_csv(path, index=False),
    "cp1252.csv": lambda table, path: table.to_csv(path, index=False, encoding="cp1252"),
    "utf-16.txt": lambda table, path: table.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "labels.csv.gz": lambda table, path: path.write_bytes(
        gzip.compress(table.to_csv(index=False).encode())
    ),
    "labels.zip": write_zip,
    "labels.parquet": lambda table, path: table.to_parquet(path),
    "labels.xlsx": lambda table, path: table.to_excel(path, index=False),
    "labels.xls": write_xls,
}


def measure_loading(features: Path, table: Path) -> tuple[float, float]:
    """Return the CPU seconds of `load_cohort`, and the increase in peak memory in MB."""
    from bagshift import load_cohort

    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    load_cohort(features, table)
    peak_increase = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time.process_time() - start, peak_increase / 1024


def run() -> Iterator[tuple[str, str]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bagshift.data.loading"])
    with tempfile.TemporaryDirectory() as temporary_directory:
        tables = {
            Path(temporary_directory, str(row_count)): make_clinical_table(row_count)
            for row_count in (ROW_COUNT, 10 * ROW_COUNT)
        }
        for feature_directory, table in tables.items():
            feature_directory.mkdir()
            for patient in table["patient"]:
                (feature_directory / f"{patient}-01Z-00-DX1.h5").touch()
        for name, write in WRITERS.items():
            measurements = []
            for feature_directory, table in tables.items():
                write(table, path := Path(temporary_directory, name))
                # Peak memory never decreases, so each measurement needs a new process.
                with ProcessPoolExecutor(1, context) as pool:
                    measurements.append(
                        pool.submit(measure_loading, feature_directory, path).result()
                    )
            (small_seconds, _), (large_seconds, megabytes) = measurements
            yield (
                f"{name}: {10 * ROW_COUNT:,} patients × {COLUMN_COUNT} columns, "
                f"against {ROW_COUNT:,}",
                f"{large_seconds / small_seconds:.1f}×  ({large_seconds:.2f} s "
                f"against {small_seconds:.2f} s; {megabytes:.0f} MB)",
            )
