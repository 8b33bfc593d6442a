"""The specification of a training run: exactly the inputs that determine its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import xxhash

from bagshift.config.training import Configuration, TrainingConfig
from bagshift.core.hashing import hash_json
from bagshift.data.cohort import Cohort
from bagshift.data.feature_spec import FeatureSpec
from bagshift.data.header_scan import scan_headers
from bagshift.data.provenance import Provenance
from bagshift.data.tables.targets import TARGET_COLUMNS
from bagshift.data.text_embeddings import ReportEmbeddings
from bagshift.inference.folds import Fold
from bagshift.models.base import MILModel
from bagshift.models.catalogue import get_architecture_name
from bagshift.models.checkpoint import hash_weights
from bagshift.selection.base import Selector
from bagshift.selection.parser import selector
from bagshift.tasks.base import Task
from bagshift.tasks.embeddings import Gallery, Retrieval


def adapt_to_task(model: MILModel, task: Task) -> MILModel:
    """Return `model`, configured to give values or an embedding if `task` has no classes."""
    return model if task.classes else model.for_task(task.card.get("task", "embedding"))


@dataclass(frozen=True, eq=False)
class TrainValidationData:
    """The training and validation slides of a run. It never holds test slides."""

    task: Task
    train: Cohort
    validation: Cohort
    cap: int | None = None
    reports: ReportEmbeddings | None = None
    gallery_column: str | None = None

    @property
    def feature_dim(self) -> int:
        return int(self.train.table["n_features"].iloc[0])

    @property
    def output_count(self) -> int:
        """The number of outputs of a new model."""
        return self.task.n_outputs if self.reports is None else self.reports.embeddings.shape[1]

    @cached_property
    def provenance(self) -> Provenance:
        """The record of these slides. It reads every bag."""
        return Provenance.from_training(self.train, self.validation)

    @cached_property
    def feature_spec(self) -> FeatureSpec:
        """The kind of their features. It reads every bag."""
        bags = (bag for cohort in (self.train, self.validation) for bag in cohort)
        return FeatureSpec.merge((bag.id, FeatureSpec.from_bag(bag)) for bag in bags)

    @cached_property
    def _validation_shapes(self) -> pd.DataFrame:
        return scan_headers(self.validation)

    def make_validation_fold(self, models: Sequence[MILModel]) -> Fold:
        task = self.task
        if self.reports is not None:
            task = Retrieval(Gallery(self.reports, self.validation, self.gallery_column))
        fold = Fold([adapt_to_task(model, task) for model in models], self.validation, task)
        vars(fold)["shapes"] = self._validation_shapes  # Otherwise every epoch scans the headers.
        return fold

    def fingerprint(self, environment: str | None = None) -> str:
        """Return a hash of the task, the slides and the columns that training reads."""
        content: list[Any] = [self.task.kind, self.task.to_dict(), self.cap]
        for cohort in (self.train, self.validation):
            columns = cohort.table.filter(
                ["slide_id", "patient_id", *TARGET_COLUMNS, "fingerprint"]
            )
            content.append(columns.to_dict("list"))
            content += [
                cohort.column(name).tolist() for name in (environment, self.gallery_column) if name
            ]
        if self.reports is not None:
            embeddings = xxhash.xxh3_128_hexdigest(self.reports.embeddings.tobytes())
            content += [self.reports.hashes.tolist(), embeddings]
        return hash_json(content)


@dataclass(frozen=True, eq=False)
class Run:
    """One configuration, trained with one seed."""

    data: TrainValidationData
    configuration: Configuration
    seed: int
    config: TrainingConfig
    policies: tuple[str | Selector, ...]
    """The restricted policies, before the objective holds any out."""
    initial_model: MILModel | None = None
    """The user's model, in place of the built-in architecture that `configuration` names."""
    is_fine_tuning: bool = False
    """Whether training starts from the weights of `initial_model`, and not from new ones."""

    def params(self) -> dict[str, Any]:
        """Return only the settings that this run uses, so that changing others does not retrain."""
        objective, origin = self.configuration.objective, {}
        unused = {"cvar", "teacher"} - set(objective.terms)
        unused |= {"temperature"} if self.data.reports is None else set()
        if (initial := self.initial_model) is not None:
            unused |= {"hidden", "attention"}
            unused |= (
                set() if self.is_fine_tuning and get_architecture_name(initial) else {"dropout"}
            )
            origin = {
                "initial_weights": self.is_fine_tuning and hash_weights(initial),
                "source_hash": initial.card.source and initial.card.source.digest,
            }
        return {
            "architecture": self.configuration.architecture,
            "objective": str(objective),
            "alpha": self.configuration.alpha,
            "seed": self.seed,
            "policies": self.training_policies,
            "cap": self.data.cap,
            **self.config.model_dump(mode="json", exclude=unused),
            **{name: value for name, value in origin.items() if value},
        }

    @property
    def provenance(self) -> Provenance:
        """The slides that shape its weights. Incomplete if those of its starting weights are."""
        if self.initial_model is None or not self.is_fine_tuning:
            return self.data.provenance
        return Provenance.merge_members([self.data.provenance, self.initial_model.card.provenance])

    @property
    def training_policies(self) -> list[str]:
        """The expressions of `training_selectors`, as they were given."""
        return list(map(str, self._list_used_policies()))

    @property
    def training_selectors(self) -> list[Selector]:
        """The policies that the objective trains on."""
        return list(map(selector, self._list_used_policies()))

    def _list_used_policies(self) -> list[str | Selector]:
        objective = self.configuration.objective
        policies = self.policies if objective.uses_policies else ()
        return [policy for policy in policies if not selector(policy).uses(*objective.held_out)]
