"""Synchronize a study's files to MLflow runs.

The files are the source of truth. Each stage logs only what MLflow lacks, so a rerun adds nothing,
and whatever a server missed or a deleted mlruns/ held is logged again without training.
"""

import json
import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow.entities import Run

from bagshift.core.atomic_io import read_json
from bagshift.core.errors import InputError
from bagshift.core.hashing import hash_json
from bagshift.core.output_directory import OutputDirectory
from bagshift.models.checkpoint import hash_weights
from bagshift.results.audit_tables import AuditTables
from bagshift.study import checkpoints, layout, mlflow_page
from bagshift.study.mlflow_page import SELECTED_MARK
from bagshift.study.trials import Trial
from bagshift.study.workspace import Workspace
from bagshift.tracking import study_runs
from bagshift.tracking.audits import log_audit, upload_audit
from bagshift.tracking.descriptions import REPORT_PAGE, summarize_gates
from bagshift.tracking.live import LiveRun
from bagshift.tracking.runs import (
    DESCRIPTION_TAG,
    KEY_TAG,
    NAME_TAG,
    PARENT_TAG,
    Experiment,
    get_logged_epochs,
    log_batch,
)
from bagshift.tracking.store import connect, find_study_root
from bagshift.tracking.ui import get_filter_link, save_table_view

RETRY_INTERVAL_SECONDS = 300
"""After MLflow has failed, a stage continues for this long before it tries MLflow again."""

logger = logging.getLogger("bagshift")


class MlflowSync:
    """Logs one study run, with its audits and its training runs.

    A training run is nested under the study run that trained it, and later study runs link to it.

    Attributes:
        is_unapplied: whether this is a `dvc exp run --temp` or `--queue` experiment. It changes no
            run that it did not create.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.params = workspace, workspace.params
        self.is_unapplied = find_study_root() != Path.cwd()
        fingerprints = {
            part: workspace.get_training_data(part).fingerprint() for part in workspace.parts
        }
        self._tags = {
            "data_fingerprint": hash_json(fingerprints),
            "simulated": str(workspace.simulated),
            **get_source_tags(),
        }
        self._retry_time = 0.0

    @contextmanager
    def open_experiment(self) -> Iterator[Experiment]:
        """Connect to MLflow. The methods that log must be called inside this block."""
        with connect() as client:
            self._experiment = Experiment(client, self.params.name)
            yield self._experiment

    def try_sync[T](self, step: Callable[[], T]) -> T | None:
        """Call `step` with MLflow open. On failure, warn and return None: `register` catches up."""
        if time.monotonic() < self._retry_time:
            return None
        try:
            with self.open_experiment():
                return step()
        except (InputError, OSError) as error:
            logger.warning("Going on without MLflow, which will catch up later. %s", error)
            self._retry_time = time.monotonic() + RETRY_INTERVAL_SECONDS
            return None

    @contextmanager
    def track_stage(self) -> Iterator[None]:
        """Show the study as running during the block, and as stopped if the block raises."""
        self.try_sync(self._open_study_run)
        try:
            yield
        except BaseException as error:
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
            self.try_sync(
                lambda: study_runs.stop_study_run(self._experiment, self._open_study_run(), status)
            )
            raise

    def create_live_runs(self, missing: Mapping[str, Trial]) -> dict[str, LiveRun]:
        """Return what a worker needs to log each run that is to be trained, by the run's key."""
        self._open_study_run()
        return {
            key: LiveRun(
                self._experiment.client.tracking_uri,
                self._experiment.id,
                self._format_run_name(trial.part, str(trial.configuration), trial.runs[key].seed),
                self._get_training_tags(key),
                trial.runs[key].params() | ({"part": trial.part} if trial.part else {}),
            )
            for key, trial in missing.items()
        }

    def log_trial(self, part: str, trial: Mapping[str, Any]) -> None:
        """Complete the runs of one configuration's seeds, with their validation scores."""
        self._open_study_run()
        for index in range(len(trial["seeds"])):
            self._log_training_run(part, trial, index)

    def log_evaluation(self, with_reports: bool) -> tuple[str, dict[str, str]]:
        """Log every audit and training run, and finish the study run.

        Returns:
            The run id of the main audit, and that of each training run by its checkpoint's name.
        """
        experiment = self._experiment
        main = AuditTables.read(layout.EVALUATION / layout.AUDIT)
        study_run = self._open_study_run(main.fingerprint)
        audit_run_ids = {
            directory.as_posix(): self._log_audit(directory, main, with_reports)
            for directory in layout.list_audits()
        }
        audit_run_id, selection = audit_run_ids[layout.AUDIT], read_json(layout.SELECTION)
        run_ids = self._log_training_runs(main, selection, audit_run_id)
        links = {
            "Report": experiment.get_link(audit_run_id, REPORT_PAGE),
            "Evaluation": experiment.get_link(audit_run_id),
            "Training runs": self._save_training_table(),
            "History": get_filter_link(experiment, "tags.kind = 'study'"),
            "Models": "#/models",
        }
        run_links = {file: experiment.get_link(run_id) for file, run_id in run_ids.items()}
        tags = {
            DESCRIPTION_TAG: mlflow_page.describe_study(main, selection, links, run_links),
            "gates": summarize_gates(main.metadata.gates),
            "audit_run": audit_run_id,
        }
        metrics = mlflow_page.get_metrics(main)
        study_runs.finish_study_run(
            experiment,
            study_run,
            mlflow_page.format_title(main, self.params.train.main_architecture),
            main.gates_passed,
            main.fingerprint,
            tags,
            {
                name: value
                for name, value in metrics.items()
                if not name.endswith(("_low", "_high"))
            },
        )
        return audit_run_id, run_ids

    def _open_study_run(self, results_fingerprint: str | None = None) -> Run:
        params, tags = self._flatten_params(), dict(self._tags)
        key_content = [params, read_json(layout.INPUTS), tags["data_fingerprint"]]
        if self.is_unapplied:
            tags[study_runs.UNAPPLIED_TAG] = "True"
            key_content.append(tags.get("dvc_experiment"))
        run = self._study_run = study_runs.open_study_run(
            self._experiment, hash_json(key_content), params, tags, results_fingerprint
        )
        if not run.data.tags.get(DESCRIPTION_TAG):
            description = f"No results yet. [Training runs]({self._save_training_table()})"
            self._experiment.update_run(run, {DESCRIPTION_TAG: description})
        return run

    def _flatten_params(self) -> dict[str, str]:
        """Return params.yaml by `section.key`, without `compute`, which changes no result."""
        values: dict[str, Any] = {}
        for name, section in self.params.model_dump(mode="json", exclude={"compute"}).items():
            is_section = isinstance(section, dict)
            values |= (
                {f"{name}.{k}": v for k, v in section.items()} if is_section else {name: section}
            )
        # An unapplied experiment reads the study's files by absolute paths.
        root = f"{find_study_root()}/"
        return {
            name: (
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            ).replace(root, "")
            for name, value in values.items()
        }

    def _log_audit(self, directory: Path, main: AuditTables, with_report: bool) -> str:
        """Log the audit in `directory`, a path under `layout.EVALUATION`, and return its run id."""
        table_directory, is_main = layout.EVALUATION / directory, directory == Path(layout.AUDIT)
        audit = main if is_main else AuditTables.read(table_directory)
        name = self._study_run.data.tags[study_runs.LABEL_TAG] + " evaluation"
        name += "" if is_main else f": {directory.as_posix()}"
        if (seed_count := len(audit.metadata.seeds)) > 1:
            name += f" (test_ metrics: mean of {seed_count} seeds)"
        tags = self._tags | {PARENT_TAG: self._study_run.info.run_id}
        run = log_audit(self._experiment, audit, name, tags, mlflow_page.get_metrics(audit))
        if with_report:
            top_directory, subdirectory = directory.parts[0], Path(*directory.parts[1:])
            paths = map(Path, OutputDirectory(layout.RESULTS / top_directory, "study").list_files())
            names = [
                path.relative_to(subdirectory).as_posix()
                for path in paths
                if path.is_relative_to(subdirectory)
            ]
            upload_audit(self._experiment, run, layout.RESULTS / directory, names)
        else:
            names = [path.name for path in table_directory.iterdir() if path.is_file()]
            upload_audit(self._experiment, run, table_directory, names)
        return str(run.info.run_id)

    def _log_training_runs(
        self, main: AuditTables, selection: Mapping[str, Any], audit_run_id: str
    ) -> dict[str, str]:
        """Log each training run with its test scores, and return the run ids by checkpoint."""
        table = main.tables["configuration_seeds"]
        table = table[table["metric"] == main.metadata.primary_metric]
        run_ids = {}
        for part, choice in selection.items():
            # With several parts the test scores pool them all, so they are no one run's.
            tuned = choice["tuned"] if len(selection) == 1 else {}
            untuned_names = {tuned_name: name for name, tuned_name in tuned.items()}
            for trial in choice["trials"]:
                rows = table[table["configuration"] == untuned_names.get(trial["configuration"])]
                is_selected = trial["configuration"] == choice["tuned"][choice["configuration"]]
                tags = {"selected": str(is_selected and not self.is_unapplied)}
                tags["audit_run"] = audit_run_id
                for index, seed in enumerate(trial["seeds"]):
                    scores = rows[rows["model"] == f"seed {seed}"].set_index("selector")["value"]
                    run_id = self._log_training_run(part, trial, index, tags, scores.to_dict())
                    run_ids[trial["checkpoints"][index]] = run_id
        for run in [] if self.is_unapplied else self._experiment.find_runs("selected", "True"):
            if run.info.run_id not in run_ids.values():
                name = run.info.run_name.removeprefix(SELECTED_MARK)
                self._experiment.update_run(run, {NAME_TAG: name, "selected": "False"})
        return run_ids

    def _log_training_run(
        self,
        part: str,
        trial: Mapping[str, Any],
        index: int,
        tags: Mapping[str, str] | None = None,
        test_scores: Mapping[str, float] | None = None,
    ) -> str:
        """Log seed number `index` of `trial`, link it to the study run, and return its run id."""
        experiment, metric = self._experiment, self.workspace.task.primary
        identity = part, trial["configuration"], trial["seeds"][index]
        file = trial["checkpoints"][index]
        run = self._find_training_run(file)
        if run is None or "checkpoint" not in run.data.tags:
            run = self._complete_training_run(run, self._format_run_name(*identity), part, file)
        experiment.update_run(run, {self._membership_tag: "True"})
        if self.is_unapplied and run.data.tags.get(PARENT_TAG) != self._study_run.info.run_id:
            return str(run.info.run_id)

        scores = {policy: values[index] for policy, values in trial["scores"].items()}
        scores = {"trial": trial["score"], "mean": scores.pop("policy mean"), **scores}
        metrics = {f"val_{metric}/{policy}": score for policy, score in scores.items()}
        experiment.update_run(run, {}, metrics, stale_prefix=f"val_{metric}/")
        if tags is None and "audit_run" in run.data.tags:
            return str(run.info.run_id)  # It keeps an earlier evaluation's name until the next.
        tags = dict(tags or {})
        split, scores = ("test", dict(test_scores)) if test_scores else ("val", scores)
        name = self._format_run_name(*identity, self._format_score(scores, split))
        tags[NAME_TAG] = SELECTED_MARK * (tags.get("selected") == "True") + name
        metrics = {f"test_{metric}/{policy}": v for policy, v in (test_scores or {}).items()}
        experiment.update_run(run, tags, metrics, stale_prefix="test_")
        return str(run.info.run_id)

    def _find_training_run(self, file: str) -> Run | None:
        """Return the run of the checkpoint `file`, or else one that was training towards it."""

        def get_priority(run: Run) -> tuple[bool, bool]:
            tags = run.data.tags
            return tags.get(PARENT_TAG) == self._study_run.info.run_id, "checkpoint" in tags

        runs = self._experiment.find_runs(KEY_TAG, checkpoints.parse_key(file))
        runs = [run for run in runs if run.data.tags.get("checkpoint", file) == file]
        return max(runs, key=get_priority, default=None)

    def _complete_training_run(self, run: Run | None, name: str, part: str, file: str) -> Run:
        """Log what `run` lacks of the parameters and curves that the checkpoint `file` holds."""
        model, client = checkpoints.load_checkpoint(file), self._experiment.client
        params: dict[str, Any] = dict(model.card.training) | ({"part": part} if part else {})
        history, key = params.pop("history"), checkpoints.parse_key(file)
        start_time, end_time = checkpoints.read_training_times(key)
        if run is None:
            run = client.create_run(
                self._experiment.id, start_time, self._get_training_tags(key), name
            )
        logged_epochs = get_logged_epochs(client, run.info.run_id) if run.data.metrics else set()
        epochs = {
            epoch: scores
            for epoch, scores in enumerate(history, start=1)
            if epoch not in logged_epochs
        }
        best_scores = history[params["best_epoch"] - 1]
        epochs[0] = {f"kept_epoch_{k}": v for k, v in best_scores.items() if k.startswith("val_")}
        params = {key: value for key, value in params.items() if key not in run.data.params}
        if run.info.status != "FINISHED":
            client.set_terminated(run.info.run_id, end_time=end_time)
        tags = {"weights_hash": str(hash_weights(model)), "checkpoint": file}
        log_batch(client, run.info.run_id, params, epochs, tags)
        return run

    @property
    def _membership_tag(self) -> str:
        """The hidden tag of every training run that this study run uses."""
        return f"mlflow.bagshift.study.{self._study_run.info.run_id}"

    def _get_training_tags(self, key: str) -> dict[str, str]:
        tags = {"kind": "training", KEY_TAG: key, PARENT_TAG: self._study_run.info.run_id}
        return self._tags | tags | {self._membership_tag: "True"}

    def _format_run_name(self, part: str, configuration: str, seed: int, score: str = "") -> str:
        """Put alpha and the score first: the UI's table shows about 24 characters of a name."""
        short_name = mlflow_page.shorten_configuration(
            configuration, self.params.train.main_architecture
        )
        head, _, tail = short_name.partition(" ")
        return ", ".join(filter(None, [f"{head} {score}".strip(), f"seed {seed}", tail, part]))

    def _format_score(self, scores: Mapping[str, float], split: str) -> str:
        """Format the score under the first window policy, or else under the first policy."""
        policies = [policy for policy in self.params.views.restricted if policy in scores]
        policies.sort(key=lambda policy: not policy.startswith("window"))
        if not policies:
            return ""
        return f"{re.split(r'\W', policies[0])[0]} {scores[policies[0]]:.3f} ({split})"

    def _save_training_table(self) -> str:
        metric, policies = self.workspace.task.primary, self.params.views.restricted
        columns = [f"val_{metric}/trial", f"val_{metric}/mean"]
        # The UI truncates headers, so two policies of one kind would look the same.
        by_kind = {policy.partition("(")[0]: policy for policy in ("reference", *policies)}
        columns += [f"test_{metric}/{policy}" for policy in by_kind.values()]
        name = f"bagshift-{self._study_run.info.run_id[:8]}"
        query = f"tags.`{self._membership_tag}` = 'True'"
        return save_table_view(self._experiment, name, query, columns)


def get_source_tags() -> dict[str, str]:
    """Return tags for the commit and the DVC experiment. A study's outputs do not make it dirty."""

    def run_git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], text=True, stderr=subprocess.DEVNULL)

    # The UI shows the commit only beside a source.
    tags = {"mlflow.source.name": str(layout.DVC_YAML), "mlflow.source.type": "LOCAL"}
    if name := os.environ.get("DVC_EXP_NAME"):
        tags["dvc_experiment"] = name
    exclusions = (f":!{path}" for path in (layout.DVC_LOCK, layout.RESULTS, "data.dvc"))
    with suppress(OSError, subprocess.CalledProcessError):
        changes = run_git("status", "--porcelain", "--", ".", *exclusions)
        tags[study_runs.COMMIT_TAG] = run_git("rev-parse", "HEAD").strip()
        tags[study_runs.DIRTY_TAG] = str(bool(changes)).lower()
    return tags
