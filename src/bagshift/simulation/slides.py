"""Simulated whole-slide cohorts. Selection effects arise only from the evidence's layout."""

from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from bagshift.core.atomic_io import write_json
from bagshift.simulation.config import Simulation
from bagshift.simulation.tissue import STEP, SimulatedEncoder, Tissue

GLEASON_PATTERNS = {1: [(3, 3)], 2: [(3, 4)], 3: [(4, 3)], 4: [(4, 4)], 5: [(4, 5), (5, 4), (5, 5)]}
"""The (primary, secondary) growth patterns of each ISUP grade."""


def write_graded_cohort(config: Simulation, rng: np.random.Generator, directory: Path) -> None:
    """Write prostate biopsies of two providers, graded by two spatially separate patterns."""
    encoder = SimulatedEncoder(config, rng, concept_count=4)
    rows, patient, provider = [], -1, 0
    for index in range(config.slides):
        if index == 0 or rng.random() < 0.8:
            patient, provider = patient + 1, int(rng.integers(2))
        grade = int(rng.choice(6, p=[0.22, 0.2, 0.16, 0.14, 0.14, 0.14]))
        patch_count = int(np.clip(rng.lognormal(6.05, 0.45), 60, 1500))
        tissue = Tissue.generate(rng, patch_count, elongation=rng.uniform(2, 5))
        intensities = np.zeros((patch_count, 4))
        intensities[:, 3] = provider - 0.5
        if grade:
            primary, secondary = GLEASON_PATTERNS[grade][rng.integers(len(GLEASON_PATTERNS[grade]))]
            cancer_mask = tissue.sample_region(rng.uniform(0.2, 0.85), scale=6)
            secondary_mask = tissue.sample_region(
                rng.uniform(0.1, 0.45), scale=4, within=cancer_mask
            )
            pattern = np.where(secondary_mask, secondary, primary)
            intensities[cancer_mask, pattern[cancer_mask] - 3] = 1.6
        slide_id = f"sim_{index:04d}"
        encoder.write_bag(directory, slide_id, intensities, tissue.coords)
        rows.append((slide_id, f"patient_{patient:04d}", grade, ("north", "south")[provider]))
    columns = ["slide_id", "patient_id", "isup_grade", "data_provider"]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "labels.csv", index=False)


def write_focal_cohort(config: Simulation, rng: np.random.Generator, directory: Path) -> None:
    """Write slides of four lymph nodes. A positive slide has one annotated lesion, often small."""
    encoder = SimulatedEncoder(config, rng, concept_count=1)
    rows = []
    for index in range(config.slides):
        slide_id = f"sim_{index:04d}"
        stage = str(rng.choice(["None", "Micro", "Macro"], p=[0.5, 0.27, 0.23]))
        patch_count = int(np.clip(rng.lognormal(6.9, 0.35), 200, 3000))
        nodes = [
            Tissue.generate(rng, 20 + int(patch_count * weight), 1.3)
            for weight in rng.dirichlet([3, 2, 1, 1])
        ]
        x_offsets = np.cumsum([0, *(node.mask.shape[1] + 1 for node in nodes[:-1])]) * STEP
        coords = np.vstack(
            [node.coords + np.array([x, 0]) for node, x in zip(nodes, x_offsets, strict=True)]
        )
        intensities = np.zeros((len(coords), 1))
        if stage != "None":
            radius = rng.uniform(*{"Micro": (1, 2.2), "Macro": (3.5, 7)}[stage]) * STEP
            lesion = _sample_lesion(rng, coords[rng.integers(len(coords))] + STEP / 2, radius)
            squares = shapely.box(*coords.T, *(coords + STEP).T)
            intensities[:, 0] = (
                6 * np.sqrt(shapely.area(shapely.intersection(squares, lesion))) / STEP
            )
            outline = {
                "type": "Feature",
                "geometry": shapely.geometry.mapping(lesion),
                "properties": {"classification": {"name": "Tumor"}},
            }
            write_json(directory / "annotations" / f"{slide_id}.geojson", [outline])
        encoder.write_bag(directory, slide_id, intensities, coords)
        label = "Normal" if stage == "None" else "Tumor"
        rows.append((slide_id, slide_id, label, stage, "test" if index % 3 == 2 else "train"))
    columns = ["slide_id", "patient_id", "label", "stage", "split"]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "labels.csv", index=False)


def write_diffuse_cohort(config: Simulation, rng: np.random.Generator, directory: Path) -> None:
    """Write lung resections that are mostly tumour, with a second site's in external/."""
    encoder = SimulatedEncoder(config, rng, concept_count=3)
    sites = [(directory, config.slides), (directory / "external", max(2, config.slides // 2))]
    for site, (site_directory, slide_count) in enumerate(sites):
        rows, patient, subtype, signal_strength = [], -1, 0, 0.0
        for index in range(slide_count):
            if index == 0 or rng.random() < 0.6:
                patient, subtype = patient + 1, int(rng.integers(2))
                signal_strength = rng.normal(0.5, 0.3)
            patch_count = int(np.clip(rng.lognormal(6.3, 0.4), 100, 2000))
            tissue = Tissue.generate(rng, patch_count, elongation=1.3)
            tumour_mask = tissue.sample_region(rng.uniform(0.5, 0.95), scale=2.5)
            intensities = np.outer(tumour_mask, [2, signal_strength * (2 * subtype - 1), 0])
            intensities[:, 2] = site
            slide_id = f"sim_{'ab'[site]}{index:04d}"
            encoder.write_bag(site_directory, slide_id, intensities, tissue.coords)
            rows.append((f"patient_{'ab'[site]}{patient:04d}", slide_id, ("LUAD", "LSCC")[subtype]))
        table = pd.DataFrame(rows, columns=["case_id", "slide_id", "label"])
        table.to_csv(site_directory / "labels.csv", index=False)


def write_regression_cohort(config: Simulation, rng: np.random.Generator, directory: Path) -> None:
    """Write slides whose label, about 0 to 100, is the noisy percentage of patterned tissue."""
    table = _write_patterned_bags(config, rng, directory)
    noise = rng.normal(0, 4, len(table))[pd.factorize(table["patient_id"])[0]]
    table["label"] = (100 * table.pop("fraction") + noise).round(1)
    table.to_csv(directory / "labels.csv", index=False)


def write_survival_cohort(config: Simulation, rng: np.random.Generator, directory: Path) -> None:
    """Write slides whose hazard rises with the patterned fraction. About a third are censored."""
    table = _write_patterned_bags(config, rng, directory)
    patient = pd.factorize(table["patient_id"])[0]
    time_scale = np.exp(6 * (0.4 - table.pop("fraction")))
    death_time = rng.exponential(40, len(table))[patient] * time_scale
    follow_up_time = rng.uniform(24, 144, len(table))[patient]
    table["months"] = np.minimum(death_time, follow_up_time).round(2)
    table["died"] = 1 * (death_time <= follow_up_time)
    table.to_csv(directory / "labels.csv", index=False)


def _write_patterned_bags(
    config: Simulation, rng: np.random.Generator, directory: Path
) -> pd.DataFrame:
    """Write bags with a clustered pattern, and return its fraction, which is fixed per patient."""
    encoder = SimulatedEncoder(config, rng, concept_count=1)
    rows, patient, fraction = [], -1, 0.0
    for index in range(config.slides):
        if index == 0 or rng.random() < 0.8:
            patient, fraction = patient + 1, rng.beta(2, 3)
        patch_count = int(np.clip(rng.lognormal(6.2, 0.4), 100, 2000))
        tissue = Tissue.generate(rng, patch_count, elongation=1.5)
        slide_id = f"sim_{index:04d}"
        intensities = 2.0 * tissue.sample_region(fraction, scale=5)[:, None]
        encoder.write_bag(directory, slide_id, intensities, tissue.coords)
        rows.append((slide_id, f"patient_{patient:04d}", fraction))
    return pd.DataFrame(rows, columns=["slide_id", "patient_id", "fraction"])


def _sample_lesion(rng: np.random.Generator, centre: np.ndarray, radius: float) -> shapely.Polygon:
    """Return a circle whose radius is perturbed by two random harmonics."""
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    radius_factors = 1 + 0.15 * np.sin(np.outer(angles, [2, 3]) + rng.uniform(0, 7, 2)).sum(axis=1)
    outline = np.column_stack([np.cos(angles), np.sin(angles)]) * (radius * radius_factors)[:, None]
    return shapely.Polygon(np.round(centre + outline))
