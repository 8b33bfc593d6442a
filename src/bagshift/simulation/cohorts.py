"""Writing a simulated cohort in the same layout as real data."""

from pathlib import Path

import numpy as np

from bagshift.core.output_directory import OutputDirectory
from bagshift.simulation import cases, slides
from bagshift.simulation.config import Simulation

COHORT_WRITERS = {
    "graded": slides.write_graded_cohort,
    "focal": slides.write_focal_cohort,
    "diffuse": slides.write_diffuse_cohort,
    "regression": slides.write_regression_cohort,
    "survival": slides.write_survival_cohort,
    "images": cases.write_image_cohort,
    "reports": cases.write_report_cohort,
}


def simulate(directory: Path, config: Simulation) -> None:
    """Write features/ and labels.csv. Each bag is marked as simulated, so that reports say so."""
    with OutputDirectory(directory, "simulation").stage(last="labels.csv") as staging:
        COHORT_WRITERS[config.kind](config, np.random.default_rng(config.seed), staging)
