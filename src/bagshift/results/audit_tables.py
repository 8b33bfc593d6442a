"""The result of an audit: its metadata and tables, and their form on disk."""

import math
import platform
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import pandas as pd
from pydantic import ValidationError

from bagshift.core.atomic_io import check_format_version, read_json, write_json
from bagshift.core.errors import InputError
from bagshift.core.hashing import hash_json
from bagshift.core.output_directory import recover_directory
from bagshift.data.csv_files import get_column_types, read_csv, write_csv
from bagshift.inference.predictions import Predictions
from bagshift.migrations import upgrade_audit
from bagshift.results.schema import AuditMetadata
from bagshift.tasks.base import Task
from bagshift.tasks.decision_rule import DecisionRule

FORMAT_VERSION = 3
SUMMARY = "summary.json"
ALWAYS_WRITTEN = (SUMMARY, "report.html", "predictions.parquet", "metrics.csv", "slides.csv")
PARQUET_TABLES = (
    *("predictions", "scan_predictions", "patches", "blind_spots"),
    *("lesion_overlaps", "slide_facts", "slide_maps"),
)
"""The tables that are long, or not meant to be read. The others are CSV."""
RECORDED_PACKAGES = ("bagshift", "torch", "numpy", "scipy", "pandas")
PATCH_COUNT_COLUMNS = {"n_stored": "n_stored_given", "n_reference": "n_reference_given"}
"""The columns that slides.csv adds, with the name that a user's column takes if it clashes."""


@dataclass(frozen=True, eq=False, repr=False)
class AuditTables:
    """What an audit found."""

    metadata: AuditMetadata
    """What was audited and how, with the gates and the notes."""
    tables: dict[str, pd.DataFrame]
    """Every table, by the name of its file."""
    thumbnails: dict[str, bytes] = field(default_factory=dict)
    """A JPEG for each example slide that has one."""

    @classmethod
    def from_tables(cls, other: AuditTables) -> Self:
        return cls(other.metadata, other.tables, other.thumbnails)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """`metadata` as a dictionary: the content of summary.json."""
        return self.metadata.to_dict()

    @property
    def predictions(self) -> pd.DataFrame:
        """The outputs for each model, slide, selector and draw."""
        return self.tables["predictions"]

    @property
    def metrics(self) -> pd.DataFrame:
        """Each metric under each selector, with its interval."""
        return self.tables["metrics"]

    @property
    def contrasts(self) -> pd.DataFrame:
        """Each selector's paired change, from the reference view and from its control."""
        return self.tables["contrasts"]

    @property
    def task(self) -> Task:
        """The task, with the deployed model's threshold."""
        return DecisionRule.from_dict(self.metadata.task, self.metadata.task_settings).task

    @property
    def gates_passed(self) -> bool:
        """Whether every gate passed. True also if none was set."""
        return all(gate.passed for gate in self.metadata.gates)

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for audits with equal results."""
        sums = [int(pd.util.hash_pandas_object(table).sum()) for table in self.tables.values()]
        return hash_json([replace_nan(self.summary), sums])

    def write_tables(self, directory: Path) -> list[str]:
        """Write the tables, thumbnails and summary. Return the names of all but the thumbnails."""
        files = [SUMMARY]
        column_types = {name: get_column_types(table) for name, table in self.tables.items()}
        for name, table in self.tables.items():
            if self.metadata.simulated:
                table = table.assign(simulated_data=True)
            if name in PARQUET_TABLES:
                table.to_parquet(directory / (file := f"{name}.parquet"), index=False)
            else:
                write_csv(table, directory / (file := f"{name}.csv"))
            files.append(file)
        for index, image in enumerate(self.thumbnails.values()):
            (directory / f"thumbnail_{index}.jpg").write_bytes(image)
        layout = {"tables": column_types, "thumbnails": list(self.thumbnails)}
        content = {"format_version": FORMAT_VERSION, **self.summary, "layout": layout}
        write_json(directory / SUMMARY, replace_nan(content))
        return files

    @classmethod
    def read(cls, directory: str | Path) -> Self:
        directory = recover_directory(Path(directory))
        if not (path := directory / SUMMARY).is_file():
            raise InputError(f"{directory} holds no complete audit: it has no {SUMMARY}.")
        summary = read_json(path)
        check_format_version(
            format_version := summary.pop("format_version", None), FORMAT_VERSION, path
        )
        layout = summary.pop("layout")
        tables = {
            name: pd.read_parquet(directory / f"{name}.parquet", columns=list(column_types))
            if name in PARQUET_TABLES
            else read_csv(directory / f"{name}.csv", column_types)
            for name, column_types in layout["tables"].items()
        }
        thumbnails = {
            slide_id: (directory / f"thumbnail_{index}.jpg").read_bytes()
            for index, slide_id in enumerate(layout["thumbnails"])
        }
        upgrade_audit(format_version, summary, tables)
        try:
            return cls(AuditMetadata.model_validate(summary, context="stored"), tables, thumbnails)
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {error}") from error


def tabulate_predictions(predictions: Predictions) -> AuditTables:
    """Return `predictions` as a result without any analysis. `restore_predictions` inverts it."""
    slides = predictions.slides
    slide_metadata = predictions.slide_metadata
    kept = dict(predictions.kept)
    thumbnails = kept.pop("thumbnails", None)
    deployed = next(iter(predictions.select_deployed().models.values()))[0]
    task = predictions.task.with_threshold(deployed.threshold)
    inputs = [slide_metadata[name].tolist() for name in ("fingerprint", "geometry")]
    metadata = AuditMetadata(
        task=task.kind,
        task_settings=task.to_dict(),
        classes=list(task.classes),
        class_groups=list(task.groups),
        positive_class=task.positive,
        labelled=len(predictions.targets) > 0,
        simulated=bool(slide_metadata["simulated"].any()),
        slide_count=slides["slide_id"].nunique(),
        bag=predictions.metadata.bag,
        models=[record for records in predictions.models.values() for record in records],
        seeds=predictions.model_names,
        input_fingerprint=hash_json([*inputs, slides.to_dict("list")]),
        versions={"python": platform.python_version()}
        | {name: version(name) for name in RECORDED_PACKAGES},
        inference=predictions.metadata,
        kept_tables=list(kept),
    )
    slides = slides.rename(columns=PATCH_COUNT_COLUMNS).join(
        slide_metadata[list(PATCH_COUNT_COLUMNS)]
    )
    tables = {
        "predictions": predictions.to_table(),
        "slides": slides.drop_duplicates("slide_id", ignore_index=True),
        "slide_facts": slide_metadata,
    }
    return AuditTables(
        metadata, tables | kept, {} if thumbnails is None else dict(thumbnails.to_numpy())
    )


def restore_predictions(result: AuditTables) -> Predictions:
    """Return the predictions that `result` holds, from which any analysis can be repeated."""
    metadata, tables = result.metadata, result.tables
    assert metadata.inference is not None, "a comparison holds no predictions"
    slides = tables["slides"].drop(columns=list(PATCH_COUNT_COLUMNS))
    slides = slides.rename(columns={renamed: name for name, renamed in PATCH_COUNT_COLUMNS.items()})
    thumbnails = pd.DataFrame(result.thumbnails.items(), columns=["slide_id", "jpeg"])
    task = result.task
    return Predictions(
        task=task if task.threshold is None else replace(task, threshold=None),
        slides=tables["slide_facts"][["slide_id"]].merge(slides, how="left"),
        slide_metadata=tables["slide_facts"],
        outputs={},
        views={},
        models=metadata.models_by_fold,
        metadata=metadata.inference,
        kept={name: tables[name] for name in metadata.kept_tables} | {"thumbnails": thumbnails},
    ).with_table(tables["predictions"])


def replace_nan(content: Any) -> Any:
    """Return `content` with None for each NaN, which JSON lacks."""
    if isinstance(content, dict):
        return {key: replace_nan(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [replace_nan(value) for value in content]
    return None if isinstance(content, float) and math.isnan(content) else content
