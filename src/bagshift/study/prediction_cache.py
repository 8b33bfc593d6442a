"""A cache of a study's predictions, so that a new analysis runs no inference."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bagshift.api.audit_runner import Predict
from bagshift.config.audit import AnalysisSettings, AuditSettings
from bagshift.core.atomic_io import LOCK_FILE, PARTIAL_SUFFIX
from bagshift.core.hashing import hash_file, hash_json
from bagshift.data.tables.column_aliases import RESERVED_COLUMNS
from bagshift.inference.folds import Fold, build_slide_tables
from bagshift.inference.predictions import Predictions
from bagshift.models.checkpoint import hash_weights
from bagshift.results.audit_tables import AuditTables, restore_predictions, tabulate_predictions
from bagshift.study import inputs, layout


@dataclass
class PredictionCache:
    """Each entry is a directory that is named by a hash of its inputs and a hash of its files."""

    used_entries: set[Path] = field(default_factory=set)

    def load_predictions(
        self, key: Any, folds: Sequence[Fold], settings: AuditSettings, predict: Predict
    ) -> Predictions:
        """Return cached predictions or else those of `predict`, with `settings.columns`."""

        def write_entry(inference_settings: AuditSettings, directory: Path) -> None:
            tabulate_predictions(predict(inference_settings)).write_tables(directory)

        entry = self.ensure_entry(key, folds, settings, write_entry)
        slides, _ = build_slide_tables(folds, settings.columns)
        predictions = restore_predictions(AuditTables.read(entry))
        return replace(predictions, slides=slides.reset_index(drop=True))

    def ensure_entry(
        self,
        key: Any,
        folds: Sequence[Fold],
        settings: AuditSettings,
        write_entry: Callable[[AuditSettings, Path], object],
    ) -> Path:
        """Return an entry's directory, creating it on a miss.

        Args:
            key: a JSON value that identifies the computation.
            folds: its models and slides.
            settings: the audit's. Those that only the analysis reads do not enter the hash.
            write_entry: takes the settings that affect inference, and a directory to fill.
        """
        # Inference chooses the example slides by `stage`, and a threshold rule at `level`.
        defaults = AnalysisSettings().model_dump(exclude={"stage"})
        if isinstance(settings.threshold, str):
            defaults["level"] = settings.level
        settings = settings.with_changes(defaults)
        stages = [fold.cohort.column(settings.stage).tolist() for fold in folds if settings.stage]
        slides = [list(map(_hash_fold, folds)), stages]
        input_hash = hash_json([key, settings.model_dump(mode="json"), slides, _describe_inputs()])
        candidates = layout.PREDICTIONS.glob(f"{input_hash}-*")
        entry = next((path for path in candidates if path == _locate_entry(input_hash, path)), None)
        if entry is None:
            layout.PREDICTIONS.mkdir(exist_ok=True)
            with TemporaryDirectory(PARTIAL_SUFFIX, ".", layout.WORK) as temporary_directory:
                (staging := Path(temporary_directory, "new")).mkdir()
                write_entry(settings, staging)
                entry = _locate_entry(input_hash, staging)
                shutil.rmtree(entry, ignore_errors=True)
                staging.rename(entry)
        self.used_entries.add(entry)
        return entry

    def evict_unused(self) -> None:
        for path in set(layout.PREDICTIONS.iterdir()) - self.used_entries:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _describe_inputs() -> list[Any]:
    """The label tables enter the hash through the folds only, so a new column keeps the entry."""
    recorded_inputs = inputs.read_inputs()
    files = filter(Path.is_file, [*layout.LESIONS.rglob("*"), layout.REPORTS])
    return [
        _drop_keys(recorded_inputs["cohorts"], "labels", "slide_table"),
        recorded_inputs["preparation"],
        _drop_keys(recorded_inputs["audit"], "bagshift"),
        {file.as_posix(): hash_file(file) for file in files if file.name != LOCK_FILE},
    ]


def _hash_fold(fold: Fold) -> str:
    cohorts = [
        [
            cohort.table.filter(RESERVED_COLUMNS).to_csv(),
            cohort.by_slide().ids,
            cohort.notes,
            dict(cohort.origins),
        ]
        for cohort in (fold.cohort, fold.validation)
        if cohort is not None
    ]
    models = [
        [hash_weights(model), model.card.training, sorted(model.card.provenance.hashes)]
        for model in fold.models
    ]
    # The checkpoint that a study fine-tunes has no `training` to identify its code.
    models += [
        [inputs.read_inputs()["training"]["models"]]
        for model in fold.models
        if not model.card.training
    ]
    return hash_json([fold.name, fold.group, fold.candidate, fold.task.to_dict(), cohorts, models])


def _drop_keys(value: Any, *keys: str) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _drop_keys(child, *keys) for key, child in value.items() if key not in keys}


def _locate_entry(input_hash: str, directory: Path) -> Path:
    """Return the path that an entry with the files of `directory` must have."""
    digests = {file.name: hash_file(file) for file in directory.iterdir() if file.is_file()}
    return layout.PREDICTIONS / f"{input_hash}-{hash_json(digests)}"
