"""The settings of a simulated cohort."""

from typing import Literal

from pydantic import Field

from bagshift.core.settings import Settings


class Simulation(Settings):
    kind: Literal["graded", "focal", "diffuse", "images", "reports", "regression", "survival"]
    slides: int = Field(default=400, ge=2, le=100_000)
    features: int = Field(default=32, ge=16, le=8192)
    seed: int = Field(default=0, ge=0)
    shuffle_coords: bool = False
    """Permute each slide's coordinates among its patches, which removes spatial structure."""
