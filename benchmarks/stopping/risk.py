"""The saving and the disagreement rate of rules that read in the even order."""

from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pandas as pd
import torch

import bagshift
from bagshift.models.catalogue import build
from bagshift.simulation.cohorts import simulate
from bagshift.simulation.config import Simulation
from benchmarks.stopping.replay import SPLIT_COUNT, Replay, Results


def load_held_out_slides(directory: Path) -> bagshift.Cohort:
    cohort = bagshift.load_cohort(
        directory / "features", directory / "labels.csv", labelled=False, mpp=0.5
    )
    return cohort.subset(cohort.table["split"] != "train")


def measure_breast_slides(data_directory: Path) -> Results:
    directory = data_directory / "tcga_brca_maps"
    held_out = load_held_out_slides(directory)
    for name in ("cancer", "til", "histology"):
        model = bagshift.load_model(directory / f"models/{name}.pt")
        replay = Replay.from_cohort(model, held_out, "core(1.5)")
        for risk in (0.02, 0.05):
            label = f"Breast slides, {name}, risk {risk:.0%}, by tenths"
            yield label, replay.describe_cross_validation(risk)
            yield f"  over {SPLIT_COUNT} random splits", replay.describe_random_splits(risk)
        for risk in (0.02, 0.2):
            yield f"  from core(1.5), risk {risk:.0%}", replay.describe_fixed_view(risk)


def measure_simulated_grades() -> Results:
    """Train a small attention model on 500 simulated slides, and test rules on 2,000 others."""
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        simulate(directory, Simulation(kind="graded", slides=2500))
        cohort = bagshift.load_cohort(
            directory / "features", directory / "labels.csv", ordinal=True
        )
        is_training = cohort.table["patient_id"] <= cohort.table["patient_id"].iloc[499]
        training = cohort.subset(is_training)
        examples = [
            (torch.from_numpy(bag.features), torch.tensor(int(label)))
            for bag, label in zip(training, training.labels, strict=True)
        ]
        torch.manual_seed(0)
        model = build("attention", 32, 6, hidden=32, attention=16)
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        for features, label in examples * 12:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(features), label).backward()
            optimizer.step()
        replay = Replay.from_cohort(model.eval(), cohort.subset(~is_training))
    for risk in (0.02, 0.05):
        label = f"Six simulated grades, risk {risk:.0%}, {SPLIT_COUNT} random splits"
        yield label, replay.describe_random_splits(risk)


def measure_lesions(data_directory: Path) -> Results:
    """Use real lesion outlines in simulated tissue, each also as a slide without its lesion.

    The detector scores a patch by its tumour fraction, plus noise, and a slide by its highest
    score. At a risk of 2% the positives are too few ever to be ruled out.
    """
    directory, rng, bags = data_directory / "camelyon16_lesions", np.random.default_rng(0), []
    for path in sorted((directory / "coords").glob("*.h5")):
        with h5py.File(path) as file:
            coords = file["coords"][()]
        tissue = bagshift.Bag(path.stem, np.zeros((len(coords), 1)), coords, step=512)
        overlap = bagshift.lesion_overlap(tissue, directory / f"annotations/{path.stem}.geojson")
        for name, signal in ((path.stem, 12 * np.sqrt(overlap)), (f"{path.stem}_clear", 0)):
            scores = rng.standard_normal(len(coords)) + signal
            bags.append(bagshift.Bag(name, scores[:, None], coords, step=512))

    def detect_tumour(features: torch.Tensor) -> torch.Tensor:
        return features.amax(dim=0) - 5

    replay = Replay.from_cohort(detect_tumour, bagshift.Cohort.of(bags, task="classification"))
    stages = pd.read_csv(directory / "expected.csv").set_index("slide_id")["stage"]
    is_micro = (stages.reindex(sorted(bag.id for bag in bags)) == "Micro").to_numpy()
    for risk in (0.02, 0.05, 0.1):
        label = f"CAMELYON16 lesions, simulated detector, risk {risk:.0%}"
        yield label, replay.describe_random_splits(risk)
        disagreement = [
            replay.evaluate_rule(mask, risk)[1][is_micro[~mask]]
            for mask in replay.iter_calibration_masks()
        ]
        yield "  micrometastases, with no guarantee", f"{np.concatenate(disagreement).mean():.1%}"
