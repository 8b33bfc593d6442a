"""A study's audits of one cohort. Each calls `run_audit`, with the prediction cache."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from bagshift.analyses.annotations import Annotations
from bagshift.analyses.comparison import compare_configurations
from bagshift.analyses.estimator import Estimator
from bagshift.analyses.thresholds import resolve_thresholds
from bagshift.api.audit_runner import run_audit
from bagshift.config.audit import AuditSettings
from bagshift.config.training import FINE_TUNED, ORIGINAL
from bagshift.core.atomic_io import read_json
from bagshift.core.output_directory import OutputDirectory
from bagshift.data.cohort import Cohort
from bagshift.early_exit.calibration import calibrate_fold
from bagshift.early_exit.rule import Rule, write_rule
from bagshift.inference.folds import Fold
from bagshift.inference.predictions import REFERENCE, Predictions
from bagshift.inference.runner import run_inference
from bagshift.models.base import MILModel
from bagshift.results.audit_tables import AuditTables
from bagshift.results.schema import SelectedRun, StudyMetadata
from bagshift.selection.presets import add_reference_and_controls
from bagshift.study import layout
from bagshift.study.checkpoints import load_checkpoint
from bagshift.study.cohorts import group_into_bags, open_cohort
from bagshift.study.params import Params
from bagshift.study.prediction_cache import PredictionCache
from bagshift.study.workspace import Workspace
from bagshift.tasks.decision_rule import DecisionRule
from bagshift.training.run import adapt_to_task

type Choice = Mapping[str, Any]
"""One part's entry of selection.json."""


@dataclass(frozen=True)
class Evaluation:
    """The audits of one cohort.

    Attributes:
        workspace: the outputs of the earlier stages.
        selection: each part's choice.
        cache: the saved predictions.
        external_name: the name of an external cohort, or None for the test slides.
    """

    workspace: Workspace
    selection: Mapping[str, Choice]
    cache: PredictionCache
    external_name: str | None = None

    @property
    def params(self) -> Params:
        return self.workspace.params

    def audit_selection(self) -> AuditTables:
        """Audit the selected configuration, and compare the other configurations with it."""
        train = self.params.train
        folds = [
            replace(
                self._make_fold(part, [choice["configuration"]]),
                candidate=train.seeds.index(choice["seed"]),
            )
            for part, choice in self.selection.items()
        ]
        result = self._audit_folds(folds, self.selection, is_main=self.external_name is None)
        sweeps = [
            pd.DataFrame(choice["sweep"]).assign(part=part)
            for part, choice in self.selection.items()
        ]
        result.tables.update(self._compare_all(), sweep=pd.concat(sweeps, ignore_index=True))
        if train.sweep:
            result.tables["trials"] = self._tabulate_trials()
        return result

    def audit_objective(self, objective: str) -> AuditTables:
        """Audit the main architecture trained with `objective`, without gates or a plan.

        The objective `ORIGINAL` stands for `train.init_checkpoint` as it was.
        """
        train, selection = self.params.train, self.selection
        if objective == ORIGINAL:
            selection = {part: {"configuration": ORIGINAL, "alpha": 0} for part in selection}
        elif objective != str(train.selection_candidates[0].objective):
            arm = next(arm for arm in train.configurations if str(arm.objective) == objective)
            selection = {
                part: {"configuration": str(arm), "alpha": arm.alpha} for part in selection
            }
        folds = [
            self._make_fold(part, [choice["configuration"]]) for part, choice in selection.items()
        ]
        return self._audit_folds(folds, selection, is_main=False)

    def audit_stopping_rule(self, main: AuditTables, risk: float) -> AuditTables:
        """Calibrate the candidate on the calibration split, publish its rule, and audit that.

        The rule is gated at the study's strictest tolerance for each metric, since an approved
        version covers its rule.
        """
        [(part, choice)], compute = self.selection.items(), self.params.inference_compute
        model = load_candidate(self.params, choice, part, main)
        fold = self._make_fold(part, [choice["configuration"]])
        fold = replace(fold, models=[adapt_to_task(model, fold.task)], candidate=0)
        calibration_fold = replace(fold, cohort=self.workspace.get_cohort(part, "calibration"))
        settings = self.params.ungated_audit_settings.with_changes(
            {"scan": None, "cap_check": False, "threshold": None}
        )

        def calibrate(rule_settings: AuditSettings, directory: Path) -> None:
            write_rule(calibrate_fold(calibration_fold, risk, rule_settings, compute), directory)

        rule = Rule.load(
            self.cache.ensure_entry(["rule", risk], [calibration_fold], settings, calibrate)
        )
        with OutputDirectory(layout.RULE, "rule").stage() as staging:
            write_rule(rule, staging)
        max_drop = {
            ":".join(filter(None, [layout.RULE_SELECTOR, gate.metric])): gate.tolerance
            for gate in sorted(self.params.evaluate.gates, key=lambda gate: -gate.tolerance)
        }
        _, result = run_audit(
            [fold],
            [layout.RULE_SELECTOR],
            # A survival risk without a threshold is split at the calibration slides' median.
            settings.with_changes(
                {"threshold": rule.decision_rule.threshold, "max_drop": max_drop}
            ),
            compute,
            load_predictions=lambda key, *arguments: self.cache.load_predictions(
                [key, rule.model_dump_json()], *arguments
            ),
        )
        return self._add_study_metadata(result, self.selection)

    def _audit_folds(
        self, folds: list[Fold], selection: Mapping[str, Choice], is_main: bool
    ) -> AuditTables:
        """Only the main audit, of the candidate on the test slides, has gates and a plan."""
        params = self.params
        predictions, result = run_audit(
            folds,
            params.selectors,
            params.audit_settings if is_main else params.ungated_audit_settings,
            params.inference_compute,
            plan=params.evaluate.plan if is_main else None,
            read_lesions=Annotations.load(self._annotations_directory),
            load_predictions=self.cache.load_predictions,
        )
        if is_main:
            result.tables["candidates"] = _tabulate_candidates(predictions, params)
        return self._add_study_metadata(result, selection)

    def _add_study_metadata(
        self, result: AuditTables, selection: Mapping[str, Choice]
    ) -> AuditTables:
        study = StudyMetadata(
            name=self.params.name,
            cohort=self.external_name or "test",
            fold_count=self.params.split.folds,
            selected=[SelectedRun(fold_name=part, **choice) for part, choice in selection.items()],
        )
        return replace(result, metadata=result.metadata.with_entries(study=study))

    def _compare_all(self) -> dict[str, pd.DataFrame]:
        """Compare every configuration under the policies, reading each slide once."""
        params, train, compute = self.params, self.params.train, self.params.inference_compute
        names, seed_count = list(map(str, train.configurations)), len(train.seeds)
        selectors = add_reference_and_controls(params.views.restricted, controls=False)

        def load_predictions(configurations: list[str]) -> Predictions:
            folds = [self._make_fold(part, configurations) for part in self.selection]

            def predict(settings: AuditSettings) -> Predictions:
                settings = settings.with_changes({"cap_check": False, "scan": None})
                resolved = [resolve_thresholds(fold, settings, compute) for fold in folds]
                return run_inference(resolved, selectors, settings, compute, title="Comparing")

            key = ["comparison", params.views.restricted]
            return self.cache.load_predictions(key, folds, params.audit_settings, predict)

        all_predictions = load_predictions(names)
        by_name = {
            name: all_predictions.select_models(range(index * seed_count, (index + 1) * seed_count))
            for index, name in enumerate(names)
        }
        arms = [(str(a), a.architecture, str(a.objective), a.alpha) for a in train.configurations]
        pairs = [(str(arm), str(baseline)) for arm, baseline in train.pairs]
        if train.init_checkpoint:
            # Every seed started from it, so it is each seed's baseline.
            by_name[ORIGINAL] = load_predictions([ORIGINAL]).select_models([0] * seed_count)
            pairs += [(name, ORIGINAL) for name, kind, *_ in arms if kind == FINE_TUNED]
            arms.insert(0, (ORIGINAL, FINE_TUNED, ORIGINAL, 0.0))
        for name, predictions in by_name.items():
            models = {
                part: [
                    record.model_copy(update={"name": f"seed {seed}"})
                    for record, seed in zip(records, train.seeds, strict=True)
                ]
                for part, records in predictions.models.items()
            }
            by_name[name] = replace(predictions, models=models)
        estimator = Estimator.from_predictions(by_name[names[0]], params.audit_settings)
        tables = compare_configurations(estimator, by_name, pairs, require_seed_interval=True)
        table = pd.DataFrame(arms, columns=["configuration", "architecture", "objective", "alpha"])
        return tables | {"configurations": table.merge(tables["configurations"])}

    def _tabulate_trials(self) -> pd.DataFrame:
        """Return every point of the sweep, and whether it was its configuration's best."""
        return pd.DataFrame(
            {"part": part, "configuration": str(point.without_settings), **dict(point.settings)}
            | {"validation": trial["score"], "best": str(point) in choice["tuned"].values()}
            for part, choice in self.selection.items()
            for point, trial in zip(self.params.train.grid, choice["trials"], strict=True)
        )

    @property
    def _annotations_directory(self) -> Path:
        return layout.LESIONS / layout.get_audit_directory(self.external_name)

    def _make_fold(self, part: str, configurations: list[str]) -> Fold:
        """Return a fold with every seed of `configurations`, each at its best sweep point."""
        workspace, runs = self.workspace, read_json(layout.RUNS)[part]
        best_points = {ORIGINAL: ORIGINAL, **self.selection[part]["tuned"]}
        file_names = [file for name in configurations for file in runs[best_points[name]]]
        models = list(map(load_checkpoint, file_names))
        if self.external_name is None:
            cohort = self._get_test_cohort(part, models)
        else:
            cohort = open_cohort(self.external_name)
            cohort = replace(cohort, table=cohort.table.drop(columns="split", errors="ignore"))
            cohort = group_into_bags(cohort, self.params.data)
        evidence_path = self._annotations_directory / layout.EVIDENCE
        validation, task = workspace.get_cohort(part, "val"), workspace.make_task(cohort)
        return Fold(
            [adapt_to_task(model, task) for model in models],
            cohort.with_evidence(evidence_path) if evidence_path.exists() else cohort,
            task,
            part,
            group=workspace.get_group(part),
            validation=validation,
            validation_task=workspace.make_task(validation) if self.params.data.reports else None,
        )

    def _get_test_cohort(self, part: str, models: list[MILModel]) -> Cohort:
        """A split that the study drew cannot vouch for weights whose patients are unknown."""
        cohort = self.workspace.get_cohort(part, "test")
        if all(model.card.provenance.is_complete for model in models):
            return cohort
        note = (
            "Not all patients that trained train.init_checkpoint are known. These results hold "
            "only if it held out the test patients too."
        )
        cohort = replace(cohort, notes=(*cohort.notes, note))
        if self.workspace.is_marked_test(cohort):
            return cohort
        return replace(cohort, table=cohort.table.drop(columns="split"))


def load_candidate(params: Params, choice: Choice, part: str, main: AuditTables) -> MILModel:
    """Return a part's selected model, with its audited threshold if `evaluate.threshold` is set."""
    model = load_checkpoint(choice["checkpoint"])
    if params.evaluate.threshold is not None:
        [record] = (m for m in main.metadata.models if m.fold_name == part and m.candidate)
        model.card = DecisionRule(main.task.with_threshold(record.threshold)).attach_to(model.card)
    return model


def _tabulate_candidates(predictions: Predictions, params: Params) -> pd.DataFrame:
    """Return the primary metric of each part's candidate on its own slides, for the registry."""
    estimator = Estimator.from_predictions(predictions, params.audit_settings)
    candidates, metric, rows = predictions.select_deployed(), estimator.primary, []
    gated = [gate.selector for gate in params.evaluate.gates]
    for part, [model] in candidates.models.items():
        for selector in dict.fromkeys([REFERENCE, *params.views.restricted, *gated]):
            slide_mask = candidates.get_fold_mask(part) & candidates.get_applicable_mask(selector)
            if not slide_mask.any():
                continue
            [(reference, change)] = estimator.paired(candidates, selector, [metric], slide_mask)
            row: dict[str, Any] = {"part": part, "model": model.name, "selector": selector}
            row |= {"metric": metric.name, "mean": reference.mean + change.mean}
            if selector != REFERENCE:
                row["estimate"] = change.mean
                row["low"], row["high"] = change.interval
            row["slides"] = estimator.count_slides(slide_mask)
            row["patients"] = estimator.count_patients(slide_mask)
            rows.append(row)
    return pd.DataFrame(rows)
