"""Connections to MLflow: mlruns/mlflow.db, unless MLFLOW_TRACKING_URI names a server."""

import json
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from filelock import FileLock

from bagshift.core.atomic_io import LOCK_FILE, remove_partial_files, write_atomically
from bagshift.core.errors import InputError

if TYPE_CHECKING:
    from mlflow import MlflowClient

TRACKING_VARIABLE, REGISTRY_VARIABLE = "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"
SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")
CREDENTIALS_PATTERN = re.compile(r"(?:.*?://)?(?P<login>[^:]*(?::(?P<password>.*))?)@", re.DOTALL)
STORE_DIRECTORY = "mlruns"
ARTIFACTS_PATH = "/mlruns/artifacts/"
ARTIFACT_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
)
QUOTED_DATABASE_URI = re.compile(r'"sqlite:///.*/mlruns/mlflow\.db"')
BUSY_TIMEOUT_SECONDS = 120
"""How long a command waits for another process's transaction on the local database."""


def find_study_root() -> Path:
    """Return the working directory, or the study's own inside a `dvc exp run --temp` workspace."""
    directory, dvc_root = Path.cwd(), Path(os.environ.get("DVC_ROOT", ".")).resolve()
    if not directory.is_relative_to(dvc_root / ".dvc"):
        return directory
    workspace = next(path for path in (directory, *directory.parents) if (path / ".dvc").is_dir())
    return dvc_root / directory.relative_to(workspace)


def get_tracking_uri() -> str | None:
    """Return MLFLOW_TRACKING_URI, or None if runs go to the local store."""
    return os.environ.get(TRACKING_VARIABLE) or None


def get_registry_uri() -> str | None:
    """Return MLFLOW_REGISTRY_URI, or None if the tracking store is also the registry."""
    return os.environ.get(REGISTRY_VARIABLE) or None


def get_database_path() -> Path:
    return find_study_root() / STORE_DIRECTORY / "mlflow.db"


def get_artifact_root() -> str:
    return f"{find_study_root().as_uri()}{ARTIFACTS_PATH}"


def is_server(uri: str) -> bool:
    """Return whether `uri` names an MLflow server, and not a database."""
    return uri.startswith(("http://", "https://"))


def check_server_uris(registry: bool = True) -> None:
    """Raise an `InputError` for an unusable tracking URI or, if `registry`, registry URI."""
    for name in (TRACKING_VARIABLE, REGISTRY_VARIABLE):
        if re.match(r"https?://[^/:]*:(?!\d+(/|$)).*[/?#].*@", os.environ.get(name, "")):
            raise InputError(
                f"The password in {name} holds a /, a ? or a #. Percent-encode it, or give it in "
                "MLFLOW_TRACKING_PASSWORD, with MLFLOW_TRACKING_USERNAME."
            )
    name = REGISTRY_VARIABLE if get_registry_uri() else TRACKING_VARIABLE
    if registry and os.environ.get(name, "").startswith(("databricks", "uc:")):
        raise InputError(
            f"{name} names a Databricks or Unity Catalog registry, and those are not supported. "
            f"Set {REGISTRY_VARIABLE} to an open-source MLflow server, or to a sqlite:/// file."
        )


@contextmanager
def connect() -> Iterator[MlflowClient]:
    """Yield a client for writing. A local store is created if needed, and locked for the block.

    Raises:
        InputError: for any MLflow error in the block, with credentials removed from its message.
    """
    if uri := get_tracking_uri():
        with _create_client(uri) as client:
            yield client
        return
    database = get_database_path()
    uri = _get_database_uri(database)
    database.parent.mkdir(exist_ok=True)
    with FileLock(database.parent / LOCK_FILE):
        remove_partial_files(database.parent)
        with _convert_database_errors(database):
            if not database.exists():
                _create_database(database)
            _update_moved_paths(database)
        with _create_client(uri) as client:
            yield client


@contextmanager
def connect_for_reading(to_registry: bool = False) -> Iterator[MlflowClient]:
    """Yield a client for an existing store, which may be read-only or in use by another process.

    Args:
        to_registry: only the registry is read, so MLFLOW_REGISTRY_URI needs no local store.

    Raises:
        InputError: if there is no store, and as `connect` does.
    """
    uri = get_tracking_uri() or (get_registry_uri() if to_registry else None)
    if uri is None:
        uri = _get_database_uri(database := get_database_path())
        if not database.exists():
            raise InputError(
                f"There is no MLflow store at {database}. Run this in the directory that holds it, "
                f"or set {TRACKING_VARIABLE}."
            )
        with _convert_database_errors(database):
            _update_moved_paths(database)
    with _create_client(uri) as client:
        yield client


def is_writable(database: Path) -> bool:
    """Return whether SQLite can write both `database` and its journal."""
    return all(os.access(path, os.W_OK) for path in (database, database.parent))


def relocate_artifact_uri(uri: str) -> str:
    """Return the URI of a local store's artifact under the store's present directory."""
    if uri.startswith("file:") and ARTIFACTS_PATH in uri:
        return get_artifact_root() + uri.rpartition(ARTIFACTS_PATH)[2]
    return uri


def remove_credentials(text: str) -> str:
    """Return `text` with the user name and password removed from each URI."""
    return re.sub(r"://[^\s/]*@", "://", text)


def redact_secrets(message: str) -> str:
    """Return `message` without the passwords and tokens that the environment gives MLflow."""
    secrets = [os.environ.get(name, "") for name in SECRET_VARIABLES]
    for name in (TRACKING_VARIABLE, REGISTRY_VARIABLE):
        if match := CREDENTIALS_PATTERN.match(os.environ.get(name, "")):
            secrets.append(match["password"] or match["login"])
    encodings = {encode(secret) for secret in secrets if secret for encode in (str, unquote, quote)}
    for secret in sorted(encodings, key=len, reverse=True):
        message = message.replace(secret, "***")
    return remove_credentials(message)


@contextmanager
def _create_client(tracking_uri: str) -> Iterator[MlflowClient]:
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException
    from requests import RequestException
    from sqlalchemy.exc import SQLAlchemyError

    check_server_uris(registry=False)
    try:
        try:
            client = MlflowClient(tracking_uri, get_registry_uri() or tracking_uri)
        except (ImportError, ValueError) as error:
            raise MlflowException(str(error)) from None
        yield client
    except (MlflowException, RequestException, SQLAlchemyError) as error:
        # Not chained, since a traceback would print the credentials in the original message.
        raise InputError(f"MLflow, {_describe_store()}: {redact_secrets(str(error))}") from None


def _describe_store() -> str:
    location = (
        f"at {TRACKING_VARIABLE}" if get_tracking_uri() else f"in {get_database_path().parent}"
    )
    return f"{location} or at {REGISTRY_VARIABLE}" if get_registry_uri() else location


def _get_database_uri(database: Path) -> str:
    from sqlalchemy import make_url

    uri = f"sqlite:///{database.as_posix()}"
    if make_url(uri).database != database.as_posix():
        raise InputError(
            f"MLflow cannot open {database}. Rename the directory that has a ? or a %."
        )
    return uri


@contextmanager
def _convert_database_errors(database: Path) -> Iterator[None]:
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (sqlite3.Error, SQLAlchemyError) as error:
        cause = getattr(error, "orig", error)
        advice = (
            f"If the disk is not full, move {STORE_DIRECTORY}/ away, and `dvc repro` rebuilds it "
            "without training."
        )
        if getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            advice = f"Another process has held it for {BUSY_TIMEOUT_SECONDS} s. Try again later."
        raise InputError(f"Cannot use {database}: {cause}. {advice}") from error


def _create_database(database: Path) -> None:
    """Create it atomically, because a database whose migration is killed never opens."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with write_atomically(database) as temporary:
        SqlAlchemyStore(_get_database_uri(temporary), get_artifact_root()).engine.dispose()


def _update_moved_paths(database: Path) -> None:
    """Rewrite MLflow's absolute paths if the store has moved and is writable.

    MLflow silently finds no artifacts under a stale path. A store that has not moved is only read.
    """
    root, quoted_uri = get_artifact_root(), json.dumps(_get_database_uri(database))
    with closing(sqlite3.connect(database, timeout=BUSY_TIMEOUT_SECONDS)) as connection, connection:
        connection.create_function(
            "relocate", 1, lambda uri: root + uri.rpartition(ARTIFACTS_PATH)[2]
        )
        connection.create_function(
            "replace_uri",
            1,
            lambda text: text and QUOTED_DATABASE_URI.sub(lambda _: quoted_uri, text),
        )
        updates = []
        for table, column in ARTIFACT_URI_COLUMNS:
            is_stale = f"{column} LIKE 'file:%{ARTIFACTS_PATH}%' AND {column} != relocate({column})"
            if connection.execute(f"SELECT 1 FROM {table} WHERE {is_stale} LIMIT 1").fetchall():
                updates.append(f"UPDATE {table} SET {column} = relocate({column}) WHERE {is_stale}")
        if updates and is_writable(database):
            updates.append("UPDATE model_versions SET description = replace_uri(description)")
            for statement in updates:
                connection.execute(statement)
