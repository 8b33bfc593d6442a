"""Small bags, cohorts and models that tests share. All data is simulated."""

from dataclasses import replace

import numpy as np
import torch

from bagshift import Bag, Cohort
from bagshift.models.catalogue import build

FEATURE_DIM = 8


def make_grid_bag(slide_id="a", patches=60, seed=0, side=None, **keywords):
    """Return a bag on random cells of a square grid, so that ties and holes are common."""
    rng = np.random.default_rng(seed)
    side = side or int(np.sqrt(patches * 1.5)) + 1
    cells = rng.choice(side * side, patches, replace=False)
    coords = 256 * np.column_stack(np.divmod(cells, side))
    return Bag(slide_id, rng.standard_normal((patches, FEATURE_DIM)), coords, step=256, **keywords)


def make_focal_bag(slide_id, label, seed, patches=60):
    """Return a bag in which feature `label` is 2.5 higher in the left third of the tissue."""
    bag = make_grid_bag(slide_id, patches, seed)
    features = bag.features.copy()
    features[bag.coords[:, 0] <= np.quantile(bag.coords[:, 0], 0.33), label] += 2.5
    return Bag(slide_id, features, bag.coords, step=256)


def make_cohort(slides=24, classes=2, ordinal=False, per_patient=1, patches=60, **columns):
    labels = [index // per_patient % classes for index in range(slides)]
    bags = [
        make_focal_bag(f"s{i:03d}", label, i, patches + i % 7) for i, label in enumerate(labels)
    ]
    patients = [f"p{index // per_patient:03d}" for index in range(slides)]
    cohort = Cohort.of(bags, labels, patients, ordinal=ordinal)
    header_columns = {
        "fingerprint": [bag.fingerprint for bag in bags],
        "n_patches": [len(bag) for bag in bags],
        "n_features": FEATURE_DIM,
    }
    return replace(cohort, table=cohort.table.assign(**header_columns, **columns))


def make_model(architecture="attention", classes=2, seed=0, sharpness=1.0):
    torch.manual_seed(seed)
    model = build(architecture, FEATURE_DIM, classes, hidden=16, attention=8).eval()
    if architecture == "attention":
        with torch.no_grad():
            model.net.score.weight *= sharpness
            model.head.weight *= 10
            model.head.bias *= 0
    return model


def make_detector(classes=2, noise=0):
    """Return a plain function that detects the signal of `make_focal_bag`."""

    def detect(features):
        return 2 * features[:, :classes].mean(0) + noise * features[:, -classes:].mean(0)

    return detect


def predict_probabilities(forward, bag, rows):
    with torch.no_grad():
        return forward(torch.from_numpy(bag.features[rows])).double().softmax(-1).numpy()
