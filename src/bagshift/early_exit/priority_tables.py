"""A priority from a directory with one table of x, y and score for each slide."""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy

from bagshift.core.errors import Diagnostics, InputError, format_names, raise_problems
from bagshift.core.hashing import hash_file, hash_json
from bagshift.data.bag import Bag
from bagshift.data.stride_inference import infer_step
from bagshift.data.tables.columns import get_named_column
from bagshift.data.tables.files import TextTable, open_table
from bagshift.data.tables.numbers import disambiguate_numbers, parse_numbers
from bagshift.early_exit.priority import FunctionPriority, Priority, SlideLayout
from bagshift.early_exit.rule import PriorityRecord
from bagshift.stats.sample import Floats

SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".parquet", ".xlsx")
COLUMNS = ("x", "y", "score")
MAX_UNSCORED_FRACTION = 0.1
"""Another tissue mask omits some border patches. More suggest another slide or another unit."""

type PrioritySpec = Callable[[SlideLayout], Any] | str | Path


def resolve_priority(spec: PrioritySpec | None) -> Priority | None:
    """Return the priority of a function or of a directory of tables, or None for None."""
    if spec is None:
        return None
    if callable(spec):
        return FunctionPriority(spec)
    if not isinstance(spec, str | PathLike) or not Path(spec).expanduser().is_dir():
        value = repr(str(spec)) if isinstance(spec, str | PathLike) else f"a {type(spec).__name__}"
        raise InputError(
            f"must be a function or a directory of tables, not {value}.", parameter="priority"
        )
    return TablePriority(Path(spec).expanduser().absolute())


@dataclass(frozen=True)
class TablePriority(Priority):
    """The tables `<slide id>.csv` in `directory`. Their optional column `model` identifies them."""

    directory: Path

    def identify(self, slide_id: str) -> PriorityRecord:
        return _identify_table(open_table(self._find_table(slide_id), COLUMNS))

    def hash_inputs(self, slide_id: str) -> str:
        return hash_file(self._find_table(slide_id))

    def score_slide(self, slide: Bag) -> tuple[Floats, PriorityRecord]:
        table = open_table(self._find_table(slide.id), COLUMNS)
        x, y, scores = (_parse_column(table, name) for name in COLUMNS)
        return _match_positions(slide, np.c_[x, y], scores, table.name), _identify_table(table)

    def _find_table(self, slide_id: str) -> Path:
        candidates = (self.directory / f"{slide_id}{suffix}" for suffix in SUFFIXES)
        paths = list(filter(Path.is_file, candidates))
        # `heatmap` appends this hash to an id that is not a portable file name.
        paths = paths or list(self.directory.glob(f"*~{hash_json(slide_id)[:12]}.csv"))
        if len(paths) > 1:
            names = format_names(path.name for path in paths)
            raise InputError(f"{self.directory} holds {names}. Keep one.", parameter="priority")
        if not paths:
            raise InputError(f"{self.directory} has no table {slide_id}.csv.", parameter="priority")
        return paths[0]


def _identify_table(table: TextTable) -> PriorityRecord:
    names = {
        name for column in table.find_columns("model") for name in table.cells[column].unique()
    }
    if len(names) > 1:
        raise InputError(f"{table.name} mixes the models {format_names(sorted(names))}.")
    return PriorityRecord(kind="tables", name="".join(names))


def _parse_column(table: TextTable, name: str) -> Floats:
    column, diagnostics = get_named_column(table, name, "priority"), Diagnostics()
    cells = disambiguate_numbers(table, column, diagnostics).cells[column]
    raise_problems(diagnostics.problems)
    values = parse_numbers(cells, ".")
    if values.hasnans:
        values = max(values, parse_numbers(cells, ","), key=pd.Series.count)
    if values.hasnans:
        line_number = values.isna().idxmax()
        raise InputError(
            f"{table.name}, line {line_number}: {column} is {cells[line_number]!r}, not a number."
        )
    return values.to_numpy()


def _match_positions(slide: Bag, corners: Floats, scores: Floats, table_name: str) -> Floats:
    """Return each patch's score, from the table's rows with these (rows, 2) top-left `corners`.

    A table on another grid gives a patch the highest score of the cells that contain its centre,
    or whose centres it contains. A patch without any is read last.
    """
    if slide.coords is None:
        raise InputError(f"Slide {slide.id!r} has no coordinates to match {table_name} with.")

    def find_highest_scores(centres: Floats, cell_centres: Floats, radius: float) -> Floats:
        pairs = scipy.spatial.KDTree(centres).sparse_distance_matrix(
            scipy.spatial.KDTree(cell_centres), radius, p=np.inf, output_type="ndarray"
        )
        highest = np.full(len(centres), -np.inf)
        np.maximum.at(highest, pairs["i"], scores[pairs["j"]])
        return highest

    side = slide.footprint or 0
    step, cell_side = slide.step or 0, infer_step(corners) or side
    if np.isclose(cell_side, step, rtol=0.01):
        cell_side, radius = side, step / 2  # The same tiling, whose patches may overlap.
    else:
        radius = max(cell_side, side) / 2
    matched = find_highest_scores(slide.coords + side / 2, corners + cell_side / 2, radius)
    if (unscored := np.isinf(matched)).mean() > MAX_UNSCORED_FRACTION:
        x, y = slide.coords[unscored][0]
        raise InputError(
            f"{table_name} has no score for {unscored.sum():,} of the slide's {len(slide):,} "
            f"patches, such as that at ({x:g}, {y:g}). It must cover the tissue, with x and y as "
            f"top-left corners in the unit of the slide's coordinates ({slide.unit})."
        )
    return matched
