"""What training in bfloat16 does to test QWK, on a simulated cohort. No timing is involved."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import bagshift
from bagshift.analyses.comparison import compare_configurations
from bagshift.analyses.estimator import Estimator
from bagshift.config.audit import AuditSettings
from bagshift.config.training import Configuration, Objective, TrainingConfig
from bagshift.data.store import open_store, write_store
from bagshift.inference.folds import Fold
from bagshift.inference.runner import run_inference
from bagshift.parallel import Compute
from bagshift.selection.presets import add_reference_and_controls, get_default_policies
from bagshift.selection.rng import shuffle_names
from bagshift.simulation.cohorts import simulate
from bagshift.simulation.config import Simulation
from bagshift.tasks.resolution import infer_cohort_task
from bagshift.training.fit import fit
from bagshift.training.run import Run, TrainValidationData

SEEDS, CAP = range(5), 512
TRAINING_SETTINGS = {
    "epochs": 15,
    "batch_size": 8,
    "learning_rate": 0.005,
    "hidden": 32,
    "attention": 16,
}
"""The default study's training settings."""


def run() -> Iterator[tuple[str, str]]:
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        simulate(directory, Simulation(kind="graded", slides=1000))
        files = bagshift.load_cohort(directory / "features", directory / "labels.csv", ordinal=True)
        write_store(directory / "store", files)
        cohort = open_store(directory / "store")
        patients = cohort.table["patient_id"]
        decile = patients.map(
            {patient: index % 10 for index, patient in enumerate(shuffle_names(patients.unique()))}
        )
        train, validation, test = (
            cohort.subset(cohort.table["slide_id"][decile.between(*decile_range)])
            for decile_range in ((0, 3), (4, 4), (5, 9))
        )
        data = TrainValidationData(infer_cohort_task(cohort), train, validation, CAP)
        matched = Configuration("attention", Objective("matched"), 1.0)
        selector_expressions, settings, predictions = (
            tuple(map(str, get_default_policies())),
            AuditSettings(cap=CAP),
            {},
        )
        for precision in ("float32", "bfloat16"):
            training_config = TrainingConfig(**TRAINING_SETTINGS, precision=precision)
            models = [
                fit(Run(data, matched, seed, training_config, selector_expressions), "cpu")
                for seed in SEEDS
            ]
            fold = Fold(models, test, data.task)
            predictions[precision] = run_inference(
                [fold], add_reference_and_controls(["window(128)"]), settings, Compute()
            )
    estimator = Estimator.from_predictions(predictions["float32"], settings)
    table = compare_configurations(
        estimator, predictions, [("bfloat16", "float32")], require_seed_interval=True
    )["comparisons"]
    for row in table.query("metric == 'qwk' and quantity == 'level'").itertuples():
        yield (
            f"bfloat16 less float32, simulated QWK points, {row.selector}",
            f"{row.estimate * 100:+.2f}; over seeds {row.seed_low * 100:+.2f} to "
            f"{row.seed_high * 100:+.2f}",
        )
