"""Registering an audited checkpoint, with its decision rule and any stopping rule, as a version.

Aliases say what is known of a version. `audited`: it has a complete audit. `approved`: it passed
every gate of an audit, including one on its stopping rule, and has failed none since. An audit on
simulated data never displaces one on real data.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion

from bagshift.core.errors import InputError
from bagshift.core.hashing import hash_json
from bagshift.core.parameters import Parameter
from bagshift.core.settings import NAME_PATTERN
from bagshift.early_exit.rule import Rule, write_rule
from bagshift.models.base import DECISION_FIELDS, MILModel
from bagshift.models.catalogue import get_architecture_name
from bagshift.models.checkpoint import (
    check_savable,
    hash_weights,
)
from bagshift.results.audit_tables import AuditTables
from bagshift.results.verdict import Verdict
from bagshift.tasks.base import Task
from bagshift.tasks.decision_rule import DecisionRule
from bagshift.tasks.embeddings import Embedding
from bagshift.tracking import descriptions, packaging, store
from bagshift.tracking.registry import (
    RULE_DIRECTORY,
    RULE_TAG,
    SOURCE_TAG,
    get_registry_server_client,
    hash_rule,
    open_version_files,
)
from bagshift.tracking.runs import MAX_TEXT_LENGTH, Experiment

ALIASES = ("audited", "approved")
DECISION_TAGS = tuple(name for name in DECISION_FIELDS if name != "target_scale")
"""Those that are set are tags of the version. Stored versions have no tag for the target scale."""
AUDIT_TAGS = ("audit_run", "input_fingerprint", "simulated", "gates", "approved_by_run")
SERVING_TAG = "serving_fingerprint"
"""A hash of the serving format and the decisions' names. Releases before 0.3.0 did not set it."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A checkpoint to register, with its own audit results.

    Attributes:
        model: its card holds the threshold that it was audited at.
        task: the task, with the classes of this model alone.
        source_run_id: the run that trained it or, for a checkpoint from elsewhere, its audit's.
        results: by selector, as `descriptions.get_mean_results` returns them.
        gates: the gates that judged it.
        rule: the stopping rule that it was audited with.
        rule_selector: the selector that applied `rule` in that audit.
    """

    model: MILModel
    task: Task
    source_run_id: str
    results: pd.DataFrame
    gates: Sequence[Verdict]
    rule: Rule | None = None
    rule_selector: str = ""

    @property
    def decision_rule(self) -> DecisionRule:
        """The rule to serve. Retrieval is served as its embedding, without a gallery."""
        card = self.model.card
        return DecisionRule.from_metadata(card, Embedding() if card.embeds else self.task)


def check_registrable(name: str, models: Sequence[MILModel]) -> None:
    """Raise an `InputError`, before the audit, if `models` cannot be registered as `name`."""
    store.check_server_uris()
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(
            f"A registered name takes letters, digits, '.', '_' and '-', not {name!r}."
        )
    if len(models) > 1:
        raise InputError(
            f"{Parameter('register')} takes one {Parameter('model')}. Choose it on validation "
            "slides: test results must not choose between candidates."
        )
    check_savable(model := models[0])
    if model.card.source is not None:
        model.card.source.build()
    elif get_architecture_name(model) is None:
        raise InputError(
            f"The source code of {model.card.name} is unknown. Load it as module:factory, or use "
            f"{Parameter('mlflow')} to log its audit alone."
        )


def register_candidate(
    experiment: Experiment, name: str, candidate: Candidate, audit_run_id: str, audit: AuditTables
) -> list[str]:
    """Give `candidate` a version of the model `name`, move the aliases, and return messages.

    Raises:
        InputError: if the packaged model cannot predict. Nothing is registered then.
    """
    client, simulated = experiment.client, audit.metadata.simulated
    version, messages = _get_or_create_version(client, name, candidate)
    label = f"Version {version.version} of {name}"
    if simulated and _has_real_audit(version):
        return [f"{label} keeps its audit on real data. No alias moved.", *messages]
    alias_holders = _get_alias_holders(client, name)
    is_outranked = simulated and any(
        _has_real_audit(client.get_model_version(name, number)) for number in alias_holders.values()
    )
    verdict = descriptions.summarize_gates(candidate.gates)
    is_pooled = any(gate.pooled for gate in candidate.gates)
    is_rule_ungated = candidate.rule is not None and all(
        gate.selector != candidate.rule_selector for gate in candidate.gates
    )
    is_approved = verdict == "passed" and not (is_pooled or is_rule_ungated)
    if verdict == "passed" and is_rule_ungated:
        messages.append(
            f"Approval covers its stopping rule too, so set a gate on {candidate.rule_selector} "
            f"with {Parameter('max_drop')}."
        )
    if is_pooled:
        messages.append("Its gates pool several folds, so they approve no one checkpoint.")
    if not is_approved:
        is_alias_holder = alias_holders.get("approved") == str(version.version)
        messages += _review_approval(client, version, is_alias_holder, verdict, simulated)
    if any(g.verdict == "failed" and "adaptive(" not in g.selector for g in candidate.gates):
        # The checkpoint itself failed, whichever stopping rule a version pairs it with.
        for other in _find_checkpoint_versions(client, name, _get_checkpoint_tags(candidate.model)):
            if other.version != version.version and not (simulated and _has_real_audit(other)):
                is_alias_holder = alias_holders.get("approved") == str(other.version)
                if _review_approval(client, other, is_alias_holder, "failed", simulated):
                    messages.append(
                        f"Version {other.version} has the same weights, so it is no longer "
                        "@approved."
                    )

    tags = {"audit_run": audit_run_id, "input_fingerprint": audit.metadata.input_fingerprint}
    tags |= {"simulated": str(simulated), "gates": verdict}
    tags |= {"approved_by_run": audit_run_id} if is_approved and not is_outranked else {}
    for key, value in tags.items():
        client.set_model_version_tag(name, version.version, key, value)
    report_link = experiment.get_link(audit_run_id, descriptions.REPORT_PAGE)
    description = _describe_version(client, version, candidate, audit, report_link)
    client.update_model_version(name, version.version, description)
    if is_outranked:
        reason = "its audit is simulated, and another version's is on real data"
        return [f"{label} gets no alias: {reason}.", *messages]
    aliases: tuple[str, ...] = ALIASES if is_approved else ALIASES[:1]
    if is_approved and candidate.rule is None and (holder := alias_holders.get("approved")):
        versions = _find_checkpoint_versions(client, name, _get_checkpoint_tags(candidate.model))
        if any(str(other.version) == holder and RULE_TAG in other.tags for other in versions):
            aliases = ALIASES[:1]
            messages.append(
                f"Version {holder} stays @approved, since it has the same weights and a stopping "
                "rule that may be deployed."
            )
    for alias in aliases:
        client.set_registered_model_alias(name, alias, version.version)
    return [f"{label} is {' and '.join(f'@{alias}' for alias in aliases)}.", *messages]


def _get_checkpoint_tags(model: MILModel) -> dict[str, str]:
    """Return the tags that identify a checkpoint with its decision rule."""
    tags = {
        "weights_hash": hash_weights(model),
        "classes": json.dumps(model.card.classes, ensure_ascii=False)[:MAX_TEXT_LENGTH],
        "ordinal": model.card.ordinal,
        SOURCE_TAG: model.card.source and model.card.source.digest,
        **{field: getattr(model.card, field) for field in DECISION_TAGS},
    }
    return {name: str(value) for name, value in tags.items() if value is not None}


def _find_checkpoint_versions(
    client: MlflowClient, name: str, tags: dict[str, str]
) -> list[ModelVersion]:
    """Return the versions with exactly these `_get_checkpoint_tags`, the newest first."""
    query = f"name = '{name}' and tags.weights_hash = '{tags['weights_hash']}'"
    return [
        version
        for version in client.search_model_versions(query, order_by=["version_number DESC"])
        if all(version.tags.get(tag) == tags.get(tag) for tag in (*tags, *DECISION_TAGS))
    ]


def _review_approval(
    client: MlflowClient,
    version: ModelVersion,
    is_alias_holder: bool,
    verdict: str,
    simulated: bool,
) -> list[str]:
    """Revoke or keep an earlier approval, after an audit that does not approve `version`."""
    if verdict == "failed":
        message = "It failed a gate, so it is no longer @approved."
    elif not simulated and not _has_real_audit(version):
        message = "It was approved on simulated data alone, so it is no longer @approved."
    else:
        message = "It keeps @approved from an earlier audit, since it has failed no gate."
        return [message] if is_alias_holder else []
    if is_alias_holder:
        client.delete_registered_model_alias(version.name, "approved")
    if "approved_by_run" in version.tags:
        client.delete_model_version_tag(version.name, version.version, "approved_by_run")
    return [message] if is_alias_holder else []


def _has_real_audit(version: ModelVersion) -> bool:
    return bool(version.tags.get("simulated") == "False")


def _get_alias_holders(client: MlflowClient, name: str) -> dict[str, str]:
    aliases = client.get_registered_model(name).aliases
    return {alias: str(aliases[alias]) for alias in ALIASES if alias in aliases}


def _get_or_create_version(
    client: MlflowClient, name: str, candidate: Candidate
) -> tuple[ModelVersion, list[str]]:
    """Return the version that holds and correctly serves `candidate`, and messages.

    It takes over from any version with the same checkpoint whose stored code serves it otherwise.
    """
    model, rule = candidate.model, candidate.decision_rule
    identity = _get_checkpoint_tags(model)
    rule_tags = {RULE_TAG: hash_rule(candidate.rule)} if candidate.rule else {}
    matches = [
        match
        for match in _find_checkpoint_versions(client, name, identity)
        if match.tags.get(RULE_TAG) == rule_tags.get(RULE_TAG)
    ]
    fingerprint = hash_json([packaging.SERVING_FORMAT, rule.decisions])
    accepted = {fingerprint, None} if packaging.was_served_correctly(model, rule) else {fingerprint}
    version = next((match for match in matches if match.tags.get(SERVING_TAG) in accepted), None)
    if version is None:
        tags = identity | rule_tags | {SERVING_TAG: fingerprint}
        version = _create_version(client, name, candidate, tags, next(iter(matches), None))
    elif not (files := open_version_files(client, version.source)).list_artifacts("artifacts"):
        with TemporaryDirectory() as temporary:
            files.log_artifacts(str(_package_candidate(candidate, Path(temporary))))
    outdated = {str(m.version) for m in matches if m.tags.get(SERVING_TAG) not in accepted}
    messages = []
    for alias, number in _get_alias_holders(client, name).items():
        if number in outdated:
            client.set_registered_model_alias(name, alias, version.version)
            messages.append(
                f"@{alias} moved from version {number}, which has the same weights but does not "
                "serve the audited output."
            )
    return version, messages


def _package_candidate(candidate: Candidate, directory: Path) -> Path:
    """Write the files of a version under the empty `directory`, and return their path."""
    model_directory = packaging.package_model(candidate.model, candidate.decision_rule, directory)
    if candidate.rule is not None:
        write_rule(candidate.rule, model_directory / RULE_DIRECTORY)
    return model_directory


def _create_version(
    client: MlflowClient,
    name: str,
    candidate: Candidate,
    tags: dict[str, str],
    predecessor: ModelVersion | None,
) -> ModelVersion:
    """Upload and register `candidate`, with the audit record and rule of its `predecessor`."""
    key, description = hash_json(tags), None
    with TemporaryDirectory() as temporary:
        directory = _package_candidate(candidate, Path(temporary))
        if predecessor is not None:
            tags = {tag: v for tag, v in predecessor.tags.items() if tag in AUDIT_TAGS} | tags
            description = predecessor.description
            files = open_version_files(client, predecessor.source)
            if files.list_artifacts(RULE_DIRECTORY):
                files.download_artifacts(RULE_DIRECTORY, str(directory))
        run = _get_source_run(client, name, candidate, key)
        source = f"{run.info.artifact_uri}/models/{key[:12]}"
        open_version_files(client, source).log_artifacts(str(directory))
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name)
    return client.create_model_version(name, source, run.info.run_id, tags, None, description)


def _get_source_run(client: MlflowClient, name: str, candidate: Candidate, key: str) -> Run:
    """Return the run that holds a version's files.

    A registry server accepts only files of a run in its own tracking store, so a separate one is
    given a run.
    """
    registry_client = get_registry_server_client(client)
    if registry_client is None:
        return client.get_run(candidate.source_run_id)
    experiment = Experiment(registry_client, f"{name} model files")
    tags = {"kind": "model files", "source_run": candidate.source_run_id}
    return experiment.get_or_create_run(
        key, candidate.model.card.name or name, tags, lambda _: None
    )


def _describe_version(
    client: MlflowClient,
    version: ModelVersion,
    candidate: Candidate,
    audit: AuditTables,
    report_link: str | None,
) -> str:
    tracking_uri = store.remove_credentials(client.tracking_uri)
    registry_uri = store.remove_credentials(store.get_registry_uri() or tracking_uri)
    if registry_uri != tracking_uri:
        is_reachable = store.is_server(tracking_uri)
        report_link = f"{tracking_uri.rstrip('/')}/{report_link}" if is_reachable else None
    if get_registry_server_client(client):
        tracking_uri = registry_uri  # MLflow downloads a version's files from this URI.
    model, model_uri = candidate.model, f"models:/{version.name}/{version.version}"
    usage = descriptions.describe_usage(model, model_uri, tracking_uri, registry_uri)
    if candidate.rule is not None:
        usage += f" It holds a stopping rule, which they take as `--rule {model_uri}`."
    results = descriptions.describe_version(
        model, candidate.results, candidate.gates, audit, report_link
    )
    return descriptions.join_paragraphs(results[: MAX_TEXT_LENGTH - len(usage) - 2], usage)
