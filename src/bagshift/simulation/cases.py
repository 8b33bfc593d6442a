"""Simulated cases of a few ordinary images, not all of which show the diagnosis."""

from pathlib import Path

import numpy as np
import pandas as pd

from bagshift.simulation.config import Simulation
from bagshift.simulation.tissue import SimulatedEncoder

DIAGNOSES = {
    "H1": ["adenoma", "gastritis", "polyp", "lymphoma"],
    "H2": ["fibroma", "naevus", "cyst", "melanoma"],
}
PREVALENCE = [0.4, 0.33, 0.25, 0.02]
FINDINGS = [
    *("atypia", "necrosis", "fibrosis", "inflammation", "dysplasia", "haemorrhage"),
    *("calcification", "ulceration", "granulomas", "metaplasia", "oedema", "invasion"),
]


def write_image_cohort(config: Simulation, rng: np.random.Generator, directory: Path) -> None:
    """Write cases of two hospitals, each with four diagnoses, one rare. Some cases have two."""
    encoder = SimulatedEncoder(config, rng, concept_count=8)
    rows: list[tuple[str, str, str]] = []
    evidence_rows: list[tuple[str, str, int]] = []
    for index in range(config.slides):
        case_id, site = f"sim_{index:04d}", index % 2
        hospital, diagnosis = list(DIAGNOSES)[site], int(rng.choice(4, p=PREVALENCE))
        is_evidence = rng.permutation([True, *(rng.random(rng.integers(4)) < 0.45)])
        intensities = np.zeros((len(is_evidence), 8))
        intensities[:, 4 * site + diagnosis] = np.where(is_evidence, 3, 0.6)
        bag = encoder.write_bag(directory, case_id, intensities)
        evidence_rows += zip(
            [case_id] * len(bag), bag.names or (), is_evidence.astype(int), strict=True
        )
        diagnoses = [diagnosis, (diagnosis + 1) % 3] if rng.random() < 0.02 else [diagnosis]
        rows += [(case_id, hospital, DIAGNOSES[hospital][class_index]) for class_index in diagnoses]
    labels = pd.DataFrame(rows, columns=["case_id", "hospital", "diagnosis"])
    labels.to_csv(directory / "labels.csv", index=False)
    evidence_table = pd.DataFrame(evidence_rows, columns=["case_id", "image", "evidence"])
    evidence_table.to_csv(directory / "evidence.csv", index=False)


def write_report_cohort(config: Simulation, rng: np.random.Generator, directory: Path) -> None:
    """Write cases of three hospitals. A report lists all findings, and an image shows only some."""
    encoder = SimulatedEncoder(config, rng, concept_count=len(FINDINGS))
    finding_embeddings = rng.standard_normal((len(FINDINGS), 24))
    rows, embeddings = [], {}
    for index in range(config.slides):
        case_id = f"sim_{index:04d}"
        image_count = int(rng.choice(5, p=[0.05, 0.3, 0.3, 0.2, 0.15])) + 1
        findings = np.sort(rng.choice(len(FINDINGS), rng.integers(2, 5), replace=False))
        intensities = np.zeros((image_count, len(FINDINGS)))
        intensities[:, findings] = 5 * (rng.random((image_count, len(findings))) < 0.3)
        intensities[rng.integers(image_count, size=len(findings)), findings] = 5
        encoder.write_bag(directory, case_id, intensities)
        names = ", ".join(FINDINGS[finding] for finding in findings)
        text = f"Simulated report. Sections show {names}."
        rows.append((case_id, f"H{index % 3 + 1}", text))
        embeddings[case_id] = finding_embeddings[findings].sum(axis=0).astype(np.float32)
    table = pd.DataFrame(rows, columns=["case_id", "hospital", "report"])
    table[["case_id", "hospital"]].to_csv(directory / "labels.csv", index=False)
    table[["case_id", "report"]].to_csv(directory / "reports.csv", index=False)
    np.savez(directory / "report_embeddings.npz", allow_pickle=False, **embeddings)
