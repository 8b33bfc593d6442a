"""Loading from the model registry. A version is a checkpoint, with any stopping rule.

Its tags hold the hashes of what was audited, and whatever is loaded is checked against them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.store.artifact.artifact_repo import ArtifactRepository

from bagshift.core.errors import InputError
from bagshift.core.hashing import hash_json
from bagshift.core.parameters import Parameter
from bagshift.early_exit.rule import Rule
from bagshift.models.base import MILModel
from bagshift.models.checkpoint import CHECKPOINT_FILE, hash_weights, read_header, read_model
from bagshift.tracking import packaging, store
from bagshift.tracking.runs import open_artifacts

SOURCE_TAG = "source_hash"
"""For a user's module, the digest of its stored code."""
RULE_TAG = "rule_hash"
"""A hash of the version's stopping rule. Releases before 0.3.0 stored a rule without it."""
RULE_DIRECTORY = "rule"


def load_registered(uri: str, trust_code: bool = False) -> MILModel:
    """Load the checkpoint of models:/name@alias or models:/name/version.

    Args:
        uri: the version.
        trust_code: whether to run its stored code, which only a user's module needs.

    Raises:
        InputError: if there is no such version, if it needs `trust_code`, or if its weights or its
            code are not the audited ones.
    """
    with _open_version(uri) as (version, files), TemporaryDirectory() as temporary:
        if SOURCE_TAG in version.tags and not trust_code:
            raise InputError(
                f"{uri} is a user's module, so loading it runs the code that is stored with it, in "
                f"artifacts/{packaging.SOURCE_DIRECTORY}. If you trust that code, give "
                f"{Parameter('trust_code', True)}."
            )
        directory = Path(files.download_artifacts("artifacts", temporary))
        if (source := read_header(directory / CHECKPOINT_FILE)[1].source) and not (
            source.digest == version.tags.get(SOURCE_TAG)
            and source.is_written_in(directory / packaging.SOURCE_DIRECTORY)
        ):
            raise InputError(f"The code stored for {uri} is not the code that was audited.")
        model = read_model(directory / CHECKPOINT_FILE, trust_code)
    if hash_weights(model) != version.tags["weights_hash"]:
        raise InputError(f"The weights stored for {uri} are not the ones that were audited.")
    return model


def download_rule(uri: str, directory: Path) -> Path:
    """Fetch the stopping rule of a version into `directory`, and return the rule's directory.

    Args:
        uri: models:/name@alias or models:/name/version.
        directory: it receives the subdirectory `rule`, which must not exist yet.

    Raises:
        InputError: if there is no such version, if it has no rule, or if its rule was modified.
    """
    with _open_version(uri) as (version, files):
        if not files.list_artifacts(RULE_DIRECTORY):
            raise InputError(
                f"{uri} is version {version.version}, which has no stopping rule. Audit the model "
                "with the selector adaptive(RULE), and register that audit."
            )
        if uri.endswith("@approved") and RULE_TAG not in version.tags:
            raise InputError(
                f"The approval of version {version.version} does not cover the stopping rule that "
                "an earlier release stored with it. Register an audit with a gate on that rule."
            )
        directory.mkdir(parents=True, exist_ok=True)
        rule_directory = Path(files.download_artifacts(RULE_DIRECTORY, str(directory)))
    if version.tags.get(RULE_TAG) not in (None, hash_rule(Rule.load(rule_directory))):
        raise InputError(f"The stopping rule stored for {uri} is not the one that was audited.")
    return rule_directory


@contextmanager
def _open_version(uri: str) -> Iterator[tuple[ModelVersion, ArtifactRepository]]:
    """Yield the version that `uri` names, and its files."""
    name, has_alias, alias = uri.removeprefix("models:/").partition("@")
    name, _, number = (name, "", "") if has_alias else name.rpartition("/")
    if not (name and (alias or number.isdigit())):
        raise InputError(f"Spell {uri!r} as models:/name@alias or models:/name/version.")
    store.check_server_uris()
    with store.connect_for_reading(to_registry=True) as client:
        get_version = client.get_model_version_by_alias if alias else client.get_model_version
        version = get_version(name, alias or number)
        if "weights_hash" not in version.tags:
            raise InputError(f"BagShift did not register {uri}. Load it as module:factory.")
        source = client.get_model_version_download_uri(name, version.version)
        if not (store.get_tracking_uri() or store.get_registry_uri()):
            source = store.relocate_artifact_uri(source)  # A read-only store may have moved.
        yield version, open_version_files(client, source)


def hash_rule(rule: Rule) -> str:
    """Omit the model's fingerprint, which the version's other tags cover, and default values."""
    return hash_json(rule.model_dump(mode="json", exclude={"model"}, exclude_defaults=True))


def get_registry_server_client(client: MlflowClient) -> MlflowClient | None:
    """Return a client for the registry's own runs, if it is another server than `client`'s."""
    uri = (store.get_registry_uri() or "").rstrip("/")
    is_separate = store.is_server(uri) and uri != client.tracking_uri.rstrip("/")
    return MlflowClient(uri, uri) if is_separate else None


def open_version_files(client: MlflowClient, source: str) -> ArtifactRepository:
    return open_artifacts(get_registry_server_client(client) or client, source)
