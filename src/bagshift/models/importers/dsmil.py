"""DSMIL (binli123/dsmil-wsi): its weights, and the thresholds that it saves beside them."""

import json
from pathlib import Path

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.models.base import MILModel, ModelMetadata
from bagshift.models.checkpoint import build_empty_model
from bagshift.models.importers.source import SourceCheckpoint, Weights


def convert(source: SourceCheckpoint, average: bool | None) -> tuple[MILModel, Weights]:
    has_linear_query, has_value_layer = (
        source.has_key(r"b_classifier\.q\.weight"),
        source.has_key(r"b_classifier\.v\."),
    )
    if has_linear_query and has_value_layer:
        raise InputError(
            f"{source.path} may be from an older DSMIL: versions with a linear query and projected "
            "values compute different things. Load it with its own code, as module:factory."
        )
    class_count, n_features = source.get_linear_shape("i_classifier.fc.0")
    query_layer = "b_classifier.q" if has_linear_query else "b_classifier.q.0"
    hidden = source.get_linear_shape(query_layer)[0]
    attention = hidden if has_linear_query else source.get_linear_shape("b_classifier.q.2")[0]
    head = source.read_tensor("b_classifier.fcc.weight", class_count, class_count, n_features)
    weights = (
        source.read_layer("instance_head", "i_classifier.fc.0", class_count, n_features)
        | source.read_layer("query_in", query_layer, hidden, n_features)
        | {"head.weight": head.transpose(0, 1).flatten(0, 1)}
        | {"bias": source.read_tensor("b_classifier.fcc.bias", class_count)}
    )
    if not has_linear_query:
        weights |= source.read_layer("query_out", "b_classifier.q.2", attention, hidden)
    if has_value_layer:
        weights |= source.read_layer("value.1", "b_classifier.v.1", n_features, n_features)
    variant = {
        "project_values": has_value_layer,
        "linear_query": has_linear_query,
        "average": bool(average),
    }
    model = build_empty_model(
        "dsmil", n_features, class_count, hidden=hidden, attention=attention, **variant
    )
    if thresholds := _read_thresholds(source.path.with_suffix(".json"), class_count, average):
        model.card = (
            ModelMetadata(output_thresholds=thresholds)
            if class_count > 1
            else ModelMetadata(threshold=thresholds[0])
        )
    return model, weights


def _read_thresholds(
    path: Path, output_count: int, average: bool | None
) -> tuple[float, ...] | None:
    """Return a probability per output. With `average`, DSMIL tuned them on a sum of two scores."""
    if not path.is_file():
        return None
    try:
        thresholds = json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise InputError(f"{path} should list DSMIL's thresholds, but is not JSON.") from error
    if isinstance(thresholds, dict):  # An unrelated config file with the same stem.
        return None
    are_numbers = isinstance(thresholds, list) and all(
        type(value) in (int, float) for value in thresholds
    )
    if (
        not are_numbers
        or len(thresholds) != output_count
        or not all(0 <= value <= 2 for value in thresholds)
    ):
        raise InputError(
            f"{path} should list a threshold from 0 to 2 for each of {output_count} outputs, "
            f"not {str(thresholds)[:80]}. Correct it, or remove it."
        )
    if max(thresholds) > 1 and not average:
        raise InputError(
            f"{path} has a threshold above 1, which no probability reaches. DSMIL writes one "
            "when it is trained with averaging: if this one was, give "
            f"{Parameter('average', True)}."
        )
    return tuple(value / (2 if average else 1) for value in thresholds)
