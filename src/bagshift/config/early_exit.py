"""The settings of early-exit calibration and prediction."""

from typing import Annotated

from pydantic import Field, PositiveInt

from bagshift.config.keywords import KeywordSettings

Risk = Annotated[float, Field(gt=0, lt=0.5)]


class StoppingSettings(KeywordSettings):
    """The target of a stopping rule's calibration."""

    risk: Risk = Field(
        description="The maximum probability that an early decision differs from the whole "
        "slide's, such as 0.02."
    )


class PredictionSettings(KeywordSettings):
    """How a stopping rule reads each slide."""

    draw: int = Field(default=0, ge=0, description="The index of the random patch order to use.")
    selected: bool = Field(
        default=False, description="Each slide is already the rule's fixed view, such as a biopsy."
    )
    verify_fraction: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The fraction of slides, such as 0.05, that are also read in full, so that "
        "`monitor` can compare the two decisions.",
    )


class BatchSettings(KeywordSettings):
    """How patches that are encoded on demand are batched."""

    batch_size: PositiveInt | None = Field(
        default=None,
        description="The patches in one call of the encoder. By default 128, or 8 for slide files "
        "on a CPU.",
    )
