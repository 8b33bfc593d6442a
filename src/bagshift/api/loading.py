"""Opening a model or a saved result."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bagshift.api.keywords import document_keywords, parse_settings
from bagshift.config.models import ModelLoadingSettings
from bagshift.models import loading
from bagshift.models.base import MILModel
from bagshift.report.results import AuditResult, ComparisonResult, wrap_result
from bagshift.results.audit_tables import AuditTables


@document_keywords
def load_model(
    source: str | Path,
    *,
    weights: str | Path | None = None,
    model_args: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    nystrom: str | None = None,
    probabilities: bool | None = None,
    average: bool | None = None,
) -> MILModel:
    """Load a model from a checkpoint, from `module:factory`, or from MLflow's registry.

    Args:
        source: a checkpoint of BagShift, CLAM, DSMIL, TransMIL, MIL-Lab or STAMP, or its directory;
            a class or a function that returns a model, as `package.module:factory` or
            `path/to/file.py:factory`; or `models:/name@alias`.

    Returns:
        The model in eval mode. Calling it on (N, D) features gives its raw outputs.

    Raises:
        InputError: if the source is missing, damaged or of an unknown architecture, if it needs
            `trust_code`, or if a keyword does not apply to it.
    """
    settings = parse_settings(
        ModelLoadingSettings,
        weights=weights,
        model_args=model_args,
        trust_code=trust_code,
        nystrom=nystrom,
        probabilities=probabilities,
        average=average,
    )
    if not str(source).startswith("models:/"):
        return loading.load_model(source, **dict(settings))
    from bagshift.tracking.registry import load_registered

    options = dict(settings)
    model = load_registered(str(source), options.pop("trust_code"))
    return loading.apply_options(model, source, **options)


def load_result(folder: str | Path) -> AuditResult | ComparisonResult:
    """Load a saved audit or comparison.

    Args:
        folder: the directory that it was saved in, by this release or an earlier one.

    Raises:
        InputError: if the directory holds no complete result, or one from a later release.
    """
    return wrap_result(AuditTables.read(folder))
