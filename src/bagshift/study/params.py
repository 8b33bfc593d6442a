"""The validated content of params.yaml, with its cross-section checks and derived settings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from bagshift.config.audit import AuditSettings, EvaluationSettings, PlanSettings
from bagshift.config.early_exit import StoppingSettings
from bagshift.config.models import CheckpointSettings
from bagshift.config.study import (
    CohortSource,
    ComputeSection,
    DataSection,
    EvaluateSection,
    PrepareSection,
    SelectSection,
    SplitSection,
    TrainSection,
    ViewsSection,
)
from bagshift.config.training import find_training_conflicts
from bagshift.core.errors import suggest_name
from bagshift.core.parameters import Parameter, format_as_keyword, use_parameter_format
from bagshift.core.settings import Name, Settings
from bagshift.parallel import Compute, count_cores
from bagshift.selection import presets
from bagshift.selection.parser import selector
from bagshift.study import layout
from bagshift.study.yaml_files import read_yaml

type Values = dict[str, Any]
"""The content of params.yaml or of one section, before validation."""

SECTIONS: dict[str, type[Settings]] = {
    "data": DataSection,
    "evaluate": EvaluateSection,
    "views": ViewsSection,
    "compute": ComputeSection,
    "evaluate.plan": PlanSettings,
    "evaluate.adaptive": StoppingSettings,
    "train": TrainSection,
    "train.loading": CheckpointSettings,
}
"""The sections of params.yaml whose keys are also keywords of the Python API."""
COLUMN_PARAMETERS = (
    *("split.stratify", "split.per", "train.cvar.environment", "data.reports.gallery"),
    *("evaluate.strata", "evaluate.by", "evaluate.stage"),
)


def locate_key(values: Values, path: str) -> tuple[Values, str]:
    """Return the section that holds the dotted `path`, or {} if there is none, and the last key."""
    *parents, key = path.split(".")
    for parent in parents:
        values = values.get(parent) or {}
    return values, key


def get_column_names(values: Values, path: str) -> list[str]:
    """Return the columns that the parameter at the dotted `path` names."""
    section, key = locate_key(values, path)
    names = section.get(key) or []
    return names if isinstance(names, list) else [names]


def format_as_key(parameter: Parameter) -> str:
    """Render `parameter` as a key of params.yaml, or as a keyword if a study has no such key."""
    if parameter.name == "weights":
        return "train.init_checkpoint"
    for section_name, section in SECTIONS.items():
        if parameter.name.partition(".")[0] in section.model_fields:
            key, value = f"{section_name}.{parameter.name}", parameter.value
            text = str(value).lower() if isinstance(value, bool) else value
            return key if value is None else f"`{key}: {text}`"
    return format_as_keyword(parameter)


class Params(Settings):
    """All sections of params.yaml, whose comments document each key."""

    name: Name = "bagshift"
    prepare: PrepareSection = PrepareSection()
    data: DataSection
    split: SplitSection = SplitSection()
    views: ViewsSection = ViewsSection()
    train: TrainSection = TrainSection()
    select: SelectSection = SelectSection()
    evaluate: EvaluateSection = EvaluateSection()
    compute: ComputeSection = ComputeSection()

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_yaml(path), str(path))

    @property
    def audit_settings(self) -> AuditSettings:
        options = {name: getattr(self.evaluate, name) for name in EvaluationSettings.model_fields}
        return AuditSettings(cap=self.views.cap, **options)

    @property
    def ungated_audit_settings(self) -> AuditSettings:
        return self.audit_settings.with_changes({"max_drop": {}})

    @property
    def cohort_sources(self) -> dict[str | None, CohortSource]:
        """The main cohort's files under None, and each external cohort's by its name."""
        return dict([(None, self.data), *self.data.external.items()])

    @property
    def calibrates(self) -> bool:
        """Whether the study calibrates a stopping rule, on patients that it sets aside."""
        return self.evaluate.adaptive is not None

    @property
    def training_policies(self) -> tuple[str, ...]:
        return self.train.policies or self.views.restricted

    @property
    def selectors(self) -> list[Any]:
        """The selectors that the selected configuration is audited under."""
        return [
            *self.views.restricted,
            *self.evaluate.selectors,
            *presets.make_component_selectors(self.evaluate.components),
            *presets.make_aggregation_selectors(self.views.budget, self.evaluate.aggregation),
        ]

    @property
    def audited(self) -> list[str]:
        """The expressions of `selectors`, and of the gated selectors."""
        return [*map(str, self.selectors), *(gate.selector for gate in self.evaluate.gates)]

    def list_columns(self, external_name: str | None = None) -> list[tuple[str, str]]:
        """Return (parameter, column) for each column that the main or an external cohort needs."""
        values = self.model_dump(mode="json")
        return [
            (path, column)
            for path in COLUMN_PARAMETERS
            if external_name is None or path.startswith("evaluate.")
            for column in get_column_names(values, path)
        ]

    @property
    def inference_compute(self) -> Compute:
        """One worker, since inference already uses every core from one process."""
        return Compute(1, self.compute.scheduler, self.compute.device)

    def get_training_compute(self, on_gpu: bool) -> Compute:
        default_count = 1 if on_gpu else max(1, count_cores() // self.train.threads)
        worker_count = self.compute.workers or default_count
        return Compute(worker_count, self.compute.scheduler, self.compute.device)

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        with use_parameter_format(format_as_key):
            conflicts = [
                *self._find_data_conflicts(),
                *self._find_training_conflicts(),
                *self._find_audit_conflicts(),
            ]
        if conflicts:
            raise ValueError(" ".join(dict.fromkeys(conflicts)))
        return self

    def _find_data_conflicts(self) -> Iterator[str]:
        data, prepare = self.data, self.prepare
        features = [source.features for source in self.cohort_sources.values()]
        if prepare.slides and not any(path.is_relative_to(layout.EXTRACTED) for path in features):
            yield f"prepare.slides writes to {layout.EXTRACTED}. Set data.features to that."
        if not prepare.simulation and any(
            path.is_relative_to(layout.SIMULATED) for path in features
        ):
            yield f"The features in {layout.SIMULATED} need prepare.simulation. Name your own."
        if data.external and (self.split.folds or self.split.per):
            yield "data.external needs one model a seed, so no split.folds or split.per."
        if "test" in data.external:
            yield "data.external: `test` names the study's own test set. Choose another name."
        if data.bag == "patient" and data.reports:
            yield "Reports belong to slides, so retrieval needs data.bag to be slide."
        if data.external and data.reports:
            yield "data.external does not work with retrieval."

    def _find_training_conflicts(self) -> Iterator[str]:
        train, policies = self.train, list(map(selector, self.training_policies))
        for objective in dict.fromkeys(arm.objective for arm in train.configurations):
            yield from find_training_conflicts(
                objective, policies, train.min_batch_size, bool(self.data.reports)
            )
        if any(selector(policy).uses("evidence", "mean") for policy in self.views.restricted):
            yield "Policies shape training. List evidence() and mean() in evaluate.selectors."

    def _find_audit_conflicts(self) -> Iterator[str]:
        data, evaluate, trained = self.data, self.evaluate, self.train.objectives
        if evaluate.plan and (self.split.folds or self.split.per):
            yield "evaluate.plan needs one validation set, so no split.folds or split.per."
        if evaluate.adaptive and (self.split.folds or self.split.per):
            yield "evaluate.adaptive needs one validation set, so no split.folds or split.per."
        if evaluate.adaptive and data.reports:
            yield "evaluate.adaptive stops at a decision, and retrieval makes none."
        if evaluate.adaptive and data.task == "regression" and evaluate.threshold is None:
            yield "evaluate.adaptive stops at a decision, so regression needs evaluate.threshold."
        if evaluate.scan and data.reports:
            yield "evaluate.scan needs class probabilities, which retrieval lacks."
        if self.views.cap and not self.views.policies and self.views.budget >= self.views.cap:
            yield "views.budget must be below views.cap, or it would leave every bag whole."
        if evaluate.cap_check and not self.views.cap:
            yield "evaluate.cap_check needs views.cap."
        if (evaluate.max_drop or evaluate.plan) and not evaluate.bootstrap:
            yield "evaluate.max_drop and evaluate.plan need a bootstrap."
        needs_evidence = any(selector(expression).uses("evidence") for expression in self.audited)
        if needs_evidence and not all(source.evidence for source in self.cohort_sources.values()):
            yield "The evidence() selectors need data.evidence, for every cohort."
        for name in (name for name in evaluate.in_full if name not in trained):
            yield f"evaluate.in_full: {name} is not trained. {suggest_name(name, trained)}"
