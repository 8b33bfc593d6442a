"""The sections of params.yaml, whose comments document each parameter."""

import math
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from bagshift.config import compute
from bagshift.config.audit import DrawCount, EvaluationSettings, PlanSettings, SelectorExpression
from bagshift.config.cohort import CohortFileSettings, CohortSettings
from bagshift.config.early_exit import StoppingSettings
from bagshift.config.models import CheckpointSettings, ModelArguments
from bagshift.config.training import (
    FINE_TUNED,
    Configuration,
    Objective,
    ObjectiveName,
    Seed,
    TrainingConfig,
)
from bagshift.core.errors import suggest_name
from bagshift.core.import_utils import IMPORT_PATH
from bagshift.core.settings import Name, Settings, Unique
from bagshift.selection import presets
from bagshift.slides.settings import ExtractSettings

type TaskName = Literal[
    "classification", "binary", "multiclass", "ordinal", "regression", "survival"
]
SWEEPABLE_FIELDS = tuple(
    name
    for name in TrainingConfig.model_fields
    if name not in ("precision", "threads", "cvar", "teacher")
)
MAX_SWEEP_POINTS = 1000
EVALUATION_ONLY_FIELDS = ("annotations", "evidence")
"""The cohort fields that training and model selection must not read."""


class PrepareSection(Settings):
    """How to produce features, by simulation or by extraction."""

    simulation: Path | None = None
    slides: Path | None = None
    extract: ExtractSettings | None = None

    @model_validator(mode="after")
    def _check_feature_source(self) -> Self:
        if self.simulation and self.slides:
            raise ValueError("set simulation or slides, not both.")
        if self.slides and not self.extract:
            raise ValueError("slides need extract.encoder.")
        return self


class CohortSource(CohortFileSettings):
    """A study's main or external cohort, which must have labels."""

    labels: Path


class ReportSource(Settings):
    """The pathology reports of a retrieval study, as texts or as embeddings."""

    texts: Path | None = None
    embeddings: Path | None = None
    encoder: str | None = None
    gallery: str | None = None


class ExclusionCriteria(Settings):
    """The cases to drop before splitting."""

    several_labels: bool = False
    classes_under: int = Field(default=0, ge=0)
    bags_under: int = Field(default=0, ge=0)


class DataSection(CohortSource, CohortSettings):
    """The main cohort and any external cohorts."""

    task: TaskName | None = None
    exclude: ExclusionCriteria = ExclusionCriteria()
    reports: ReportSource | None = None
    external: dict[Name, CohortSource] = Field(default_factory=dict)


class SplitSection(Settings):
    """How to assign patients to the train, validation, calibration and test sets."""

    seed: int = 3407
    given: bool = True
    """Whether to use the table's split, and draw only the sets that it lacks."""
    validation: float = Field(default=0.2, gt=0, lt=1)
    test: float = Field(default=0.2, gt=0, lt=1)
    calibration: float = Field(default=0.25, gt=0, lt=1)
    """With `evaluate.adaptive`, the fraction of training patients that calibrates the rule."""
    folds: int | None = Field(default=None, ge=3)
    stratify: tuple[str, ...] = ()
    per: str | None = None
    """A column, such as the hospital, for each of whose values separate models are trained."""


class ViewsSection(Settings):
    """The reference view and the restricted policies."""

    budget: PositiveInt = 128
    cap: PositiveInt | None = None
    policies: tuple[SelectorExpression, ...] | None = Field(default=None, min_length=1)

    @property
    def restricted(self) -> tuple[str, ...]:
        return self.policies or tuple(map(str, presets.get_default_policies(self.budget)))


class TrainSection(TrainingConfig):
    """The shared training settings, and the configurations to train with them."""

    architecture: str = "attention"
    model_args: ModelArguments = Field(default_factory=dict)
    init_checkpoint: Path | None = None
    loading: CheckpointSettings = CheckpointSettings()
    seeds: Annotated[tuple[Seed, ...], Unique] = Field(
        default=(3407, 2027, 17, 101, 911), min_length=1
    )
    objectives: tuple[ObjectiveName, ...] = Field(default=("reference", "matched"), min_length=1)
    alphas: Annotated[tuple[PositiveFloat, ...], Unique] = Field(
        default=(0.25, 0.5, 1, 2, 4), min_length=1
    )
    fixed_alpha: PositiveFloat = 0.5
    sweep: dict[str, Annotated[tuple[Any, ...], Field(min_length=1)]] = Field(default_factory=dict)
    probes: tuple[str, ...] = ()
    probe_objectives: tuple[ObjectiveName, ...] = ("reference", "matched")
    policies: tuple[SelectorExpression, ...] | None = Field(default=None, min_length=1)

    @property
    def main_architecture(self) -> str:
        """The name of `architecture` in configurations. A checkpoint determines its own."""
        return FINE_TUNED if self.init_checkpoint else _shorten_reference(self.architecture)

    @property
    def factories(self) -> list[str]:
        """Those of `architecture` and `probes` that name a user's module."""
        return list(filter(IMPORT_PATH.fullmatch, dict.fromkeys([self.architecture, *self.probes])))

    @property
    def user_models(self) -> dict[str, dict[str, Any]]:
        """The keywords of `load_model` for each model from the user's files, by architecture."""
        shared_arguments = {k: v for k, v in self.model_args.items() if k not in self.factories}

        def get_keywords(factory: str) -> dict[str, Any]:
            return {"source": factory, "model_args": self.model_args.get(factory, shared_arguments)}

        models = {
            _shorten_reference(probe): get_keywords(probe)
            for probe in self.probes
            if probe in self.factories
        }
        if self.architecture in self.factories:
            keywords = get_keywords(self.architecture) | {"weights": self.init_checkpoint}
            models[self.main_architecture] = keywords | dict(self.loading)
        elif self.init_checkpoint:
            models[FINE_TUNED] = {"source": self.init_checkpoint, **dict(self.loading)}
        return models

    def get_training_config(self, configuration: Configuration) -> TrainingConfig:
        """Return the shared settings with the sweep values of `configuration` applied."""
        values = {name: getattr(self, name) for name in TrainingConfig.model_fields}
        return TrainingConfig(**values | dict(configuration.settings))

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The validated, distinct values of each swept setting, sorted by name and by value."""
        return {
            name: sorted(
                {getattr(TrainingConfig.parse({name: value}, "sweep"), name) for value in values}
            )
            for name, values in sorted(self.sweep.items())
        }

    @property
    def grid(self) -> list[Configuration]:
        """Every configuration at every point of the sweep."""
        axes = self.axes
        points = [tuple(zip(axes, values, strict=True)) for values in product(*axes.values())]
        return [
            replace(configuration, settings=point)
            for configuration in self.configurations
            for point in points
        ]

    @property
    def min_batch_size(self) -> int:
        return int(min(self.axes.get("batch_size", [self.batch_size])))

    @property
    def configurations(self) -> list[Configuration]:
        """The configurations that are compared on the test set, without their sweep values."""
        arms = [(self.main_architecture, name) for name in self.objectives]
        arms += [
            (_shorten_reference(probe), name)
            for probe in self.probes
            for name in self.probe_objectives
        ]
        configurations = []
        for architecture, name in dict.fromkeys(arms):
            objective = Objective.parse(name)
            alphas = [self.fixed_alpha if objective.uses_policies else 0.0]
            if (architecture, name) == (self.main_architecture, "matched"):
                alphas = sorted(map(float, self.alphas))
            configurations += [Configuration(architecture, objective, alpha) for alpha in alphas]
        return configurations

    @property
    def selection_candidates(self) -> list[Configuration]:
        """What the `select` stage compares: each alpha of `matched`, or the first configuration."""
        matched_configurations = [
            configuration
            for configuration in self.configurations
            if configuration.architecture == self.main_architecture
            and configuration.objective == Objective("matched")
        ]
        return matched_configurations or self.configurations[:1]

    @property
    def pairs(self) -> list[tuple[Configuration, Configuration]]:
        """(configuration, baseline) within each architecture. The baseline is the simpler one."""
        ranked = sorted(
            self.configurations,
            key=lambda configuration: (configuration.objective.rank, configuration.alpha),
        )
        return [
            (configuration, baseline)
            for architecture in dict.fromkeys(arm.architecture for arm in self.configurations)
            for baseline, configuration in combinations(ranked, 2)
            if configuration.architecture == baseline.architecture == architecture
        ]

    @model_validator(mode="after")
    def _check_sweep(self) -> Self:
        if "alpha" in self.sweep or "alphas" in self.sweep:
            raise ValueError("alpha is always swept. List its values in train.alphas.")
        for name in self.sweep:
            if name not in SWEEPABLE_FIELDS:
                raise ValueError(
                    f"sweep cannot vary {name!r}. {suggest_name(name, SWEEPABLE_FIELDS)}"
                )
        if math.prod(map(len, self.axes.values())) > MAX_SWEEP_POINTS:
            raise ValueError(
                f"sweep may have {MAX_SWEEP_POINTS:,} points at most. List fewer values."
            )
        return self

    @model_validator(mode="after")
    def _check_factories(self) -> Self:
        if self.model_args and not self.factories:
            raise ValueError("model_args is for an architecture such as file.py:Factory.")
        if len(set(map(_shorten_reference, self.factories))) < len(self.factories):
            raise ValueError("two factories have the same file name and the same name. Rename one.")
        for factory in self.factories:
            if not isinstance(self.model_args.get(factory, {}), dict):
                raise ValueError(f"model_args must give {factory} a mapping of its keywords.")
        return self


def _shorten_reference(architecture: str) -> str:
    """Drop a factory's directory, which differs between machines."""
    return Path(architecture).name


class SelectSection(Settings):
    """Model selection on the validation set."""

    draws: DrawCount = 10


class EvaluateSection(EvaluationSettings):
    """The audit of the selected configuration on the test set."""

    selectors: tuple[SelectorExpression, ...] = ()
    aggregation: tuple[PositiveInt, ...] = ()
    components: tuple[PositiveInt, ...] = ()
    in_full: tuple[ObjectiveName, ...] = ()
    plan: PlanSettings | None = None
    adaptive: StoppingSettings | None = None


class ComputeSection(compute.ComputeSettings):
    """Where the stages run. Here `workers` is the number of concurrent training runs."""
