"""The input files that the manual's snippets name, in this release and in earlier ones."""

import json

import numpy as np
import pandas as pd
import torch

from bagshift import read_bag
from bagshift.simulation.cohorts import simulate
from bagshift.simulation.config import Simulation

FEATURE_DIM = 16


def write_audit_inputs(directory, slide_count=30):
    """Write simulated features, labels and regions, and a CLAM checkpoint that separates them.

    With the default `slide_count`, there are too few test patients for a gate to pass.
    """
    simulate(directory, Simulation(kind="diffuse", slides=slide_count, features=FEATURE_DIM))
    labels = pd.read_csv(directory / "labels.csv")
    patient_index = labels.groupby("case_id").ngroup()
    is_validation = (patient_index % 2 == 0) & (patient_index < 40)
    labels["split"] = np.where(is_validation, "val", "test")
    labels["site"] = np.where(patient_index % 3 == 0, "A", "B")
    labels.to_csv(directory / "labels.csv", index=False)

    validation_labels = labels[is_validation]
    slide_means = pd.DataFrame(
        read_bag(directory / f"features/{slide_id}.h5").features.mean(0)
        for slide_id in validation_labels.slide_id
    )
    class_means = slide_means.groupby(validation_labels.label.to_numpy()).mean()
    weights = make_clam_weights(*torch.tensor(class_means.loc[["LUAD", "LSCC"]].to_numpy()))
    torch.save(weights, directory / "s_0_checkpoint.pt")

    (directory / "rois").mkdir()
    ring = [[0, 0], [99999, 0], [0, 99999], [0, 0]]
    region = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    for slide_id in labels.slide_id:
        (directory / f"rois/{slide_id}.geojson").write_text(json.dumps(region))


def make_clam_weights(first_mean, second_mean):
    """Return a CLAM-SB state dict that predicts the class whose mean feature vector is nearer."""
    torch.manual_seed(0)
    shapes = {
        "attention_net.0": (8, FEATURE_DIM),
        "attention_net.3.attention_a.0": (4, 8),
        "attention_net.3.attention_b.0": (4, 8),
        "attention_net.3.attention_c": (1, 4),
        "classifiers": (2, 8),
    }
    weights = {f"{name}.weight": 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
    # Hidden units 0 and 1 are the two signs of the discriminant, so that the ReLU loses neither.
    direction = second_mean - first_mean
    offset = direction @ (first_mean + second_mean) / 2
    weights["attention_net.0.weight"][:2] = torch.stack([-direction, direction])
    weights["attention_net.0.bias"][:2] = torch.stack([offset, -offset])
    weights["classifiers.weight"] = 4 * torch.eye(2, 8)
    return weights
