"""The settings that say how to load a model, and which of its outputs to use."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from bagshift.config.keywords import KeywordSettings


def _check_json(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(arguments)
    except TypeError as error:
        raise ValueError(f"must hold JSON values, so that it can be stored. {error}.") from error
    return arguments


ModelArguments = Annotated[dict[str, Any], AfterValidator(_check_json)]


class CheckpointSettings(KeywordSettings):
    """The properties that a checkpoint or a factory does not record, and whether to trust it."""

    trust_code: bool = Field(
        default=False, description="Run the source code that is stored with a user's module."
    )
    nystrom: str | None = Field(
        default=None,
        description="For an imported TransMIL, its nystrom-attention version: 0.0.9 or current.",
    )
    average: bool | None = Field(
        default=None,
        description="Whether a DSMIL model averages its bag score with its top instance score.",
    )
    probabilities: bool | None = Field(
        default=None, description="Whether a factory's model returns probabilities or logits."
    )


class ModelLoadingSettings(CheckpointSettings):
    """The keywords of `load_model`."""

    weights: Path | None = Field(
        default=None,
        description="For module:factory, a state_dict file or a directory from train to load.",
    )
    model_args: ModelArguments | None = Field(
        default=None, description="For module:factory, its keywords, as JSON values."
    )


class ModelSettings(ModelLoadingSettings):
    """How to load models, and how to derive the evaluated model from them."""

    ensemble: bool = Field(default=False, description="Use the mean of the models as one model.")
    output: int | None = Field(
        default=None, ge=0, description="Use only this output of a multi-label model, from 0."
    )
