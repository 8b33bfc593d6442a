"""Validation and documentation of the keywords that the public functions share."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from bagshift.config.audit import AuditSettings, PlanSettings, ScanSettings
from bagshift.config.cohort import CohortSettings
from bagshift.config.compute import ComputeSettings
from bagshift.config.early_exit import PredictionSettings, StoppingSettings
from bagshift.config.keywords import KeywordSettings
from bagshift.config.models import ModelSettings
from bagshift.config.training import TrainingSettings

type Columns = str | Sequence[str]

KEYWORD_DESCRIPTIONS = {
    name: str(field.description)
    for settings_class in (
        TrainingSettings,
        *(AuditSettings, PlanSettings, ScanSettings, CohortSettings, ComputeSettings),
        *(ModelSettings, StoppingSettings, PredictionSettings),
    )
    for name, field in settings_class.model_fields.items()
} | {
    # These take Python objects, which no settings class can declare.
    "task": "The meaning of the outputs, if neither the model nor the cohort declares it: "
    "classification, regression, survival, embedding, or a custom `Task`.",
    "validation": "The cohort on which a threshold is chosen, or one cohort for each fold.",
    "analyses": "Custom `Analysis` objects to run in addition to the built-in ones.",
}
ARGS_SECTION_PATTERN = re.compile(r"^Args:(\n    .*)+", re.MULTILINE)


def document_keywords[Function: Callable[..., Any]](function: Function) -> Function:
    """Add each parameter that the docstring's `Args:` section omits, with its field description."""
    docstring = inspect.cleandoc(function.__doc__ or "")
    if section := ARGS_SECTION_PATTERN.search(docstring):  # `python -OO` strips docstrings.
        entries = "".join(
            f"\n    {name}: {KEYWORD_DESCRIPTIONS[name]}"
            for name in inspect.signature(function).parameters
            if f"\n    {name}:" not in section[0]
        )
        function.__doc__ = docstring[: section.end()] + entries + docstring[section.end() :]
    return function


def parse_settings[Model: KeywordSettings](
    settings_class: type[Model], /, **keywords: Any
) -> Model:
    """Validate `keywords` as `settings_class`. A keyword that is None keeps its default.

    Raises:
        InputError: a value is invalid. If only one is, `parameter` is its keyword.
    """
    return settings_class.from_keywords(
        {name: value for name, value in keywords.items() if value is not None}
    )
