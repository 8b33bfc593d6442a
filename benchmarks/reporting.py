"""The time that a report adds to an audit, each in a new process, as on the command line."""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import bagshift
from bagshift.models.catalogue import build
from bagshift.report.audit_index import IndexedAudit
from bagshift.report.sections.slides import build_explorer
from bagshift.simulation.tissue import Tissue

FEATURE_DIM, PATCH_COUNT, GRADE_COUNT, SEED_COUNT = 8, 512, 6, 3

SAVE_SCRIPT = """
import sys, time
import bagshift

result = bagshift.load_result(sys.argv[1])
start = time.perf_counter()
result.save(sys.argv[2])
print(time.perf_counter() - start)
"""


def make_cohort(slide_count: int, patch_count: int = PATCH_COUNT) -> bagshift.Cohort:
    """Return a cohort with few features, since a report never reads them."""
    rng = np.random.default_rng(0)
    shapes = [Tissue.generate(rng, patch_count, 2).coords for _ in range(20)]
    bags = []
    for index in range(slide_count):
        coords = shapes[index % len(shapes)]
        # Features drift across the tissue, so that windows disagree and maps have outlines.
        drift = np.sin(coords @ rng.standard_normal((2, FEATURE_DIM)) / 3000)
        bags.append(bagshift.Bag(f"slide_{index:05d}", drift, coords, step=256))
    return bagshift.Cohort.of(bags, np.arange(slide_count) % GRADE_COUNT, ordinal=True)


def measure_save(slide_count: int, scan: bool) -> str:
    torch.manual_seed(0)
    models = [
        build("attention", FEATURE_DIM, GRADE_COUNT, hidden=16, attention=8)
        for _ in range(SEED_COUNT)
    ]
    settings = {"scan": {"size": 128}} if scan else {}
    result = bagshift.audit(models, make_cohort(slide_count), bootstrap=100, **settings)
    with (
        tempfile.TemporaryDirectory() as tables_directory,
        tempfile.TemporaryDirectory() as output_directory,
    ):
        result.write_tables(Path(tables_directory))
        seconds = float(
            subprocess.check_output(
                [sys.executable, "-c", SAVE_SCRIPT, tables_directory, output_directory]
            )
        )
        size = Path(output_directory, "report.html").stat().st_size
    return f"{seconds:.1f} s, a page of {size / 1e6:.2f} MB"


def measure_explorer_data(slide_count: int = 2000, patch_count: int = 5000) -> str:
    """Measure the page's data for large slides with random attention, which compresses worst."""
    torch.manual_seed(0)
    model = build("attention", FEATURE_DIM, GRADE_COUNT, hidden=16, attention=8)
    small_result = bagshift.audit(
        model, make_cohort(20, patch_count), bootstrap=0, draws=1, scan={"size": 128}
    )

    def repeat_slides(table: pd.DataFrame) -> pd.DataFrame:
        copies = (
            table.assign(slide_id=table["slide_id"] + f"_{k}") for k in range(slide_count // 20)
        )
        return pd.concat(copies, ignore_index=True)

    slide_tables = ("slides", "slide_facts", "predictions", "slide_maps", "scan", "blind_spots")
    large_result = replace(
        small_result,
        tables=small_result.tables
        | {name: repeat_slides(small_result.tables[name]) for name in slide_tables},
    )
    data = build_explorer(IndexedAudit(large_result)).data()
    size = len(json.dumps(data, separators=(",", ":")))
    return f"{size / 1e6:.1f} MB, with {sum(map(bool, data['maps'])):,} maps"


def run() -> list[tuple[str, str]]:
    measurements = [
        (
            f"Saving {slide_count:,} slides' tables and report{', with maps' * scan}",
            measure_save(slide_count, scan),
        )
        for slide_count, scan in ((30, False), (2000, False), (2000, True))
    ]
    return [
        *measurements,
        ("The explorer's data for 2,000 scanned slides of 5,000 patches", measure_explorer_data()),
    ]
