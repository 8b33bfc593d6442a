"""Computes a `ModelFingerprint`."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch

from bagshift.core.hashing import hash_file, hash_json
from bagshift.data.bag import Bag
from bagshift.models.base import MILModel
from bagshift.models.checkpoint import hash_weights
from bagshift.models.eval_mode import use_eval_mode
from bagshift.models.fingerprint import CodeFingerprint, ModelFingerprint, ProbeOutputs
from bagshift.models.introspection.code_analysis import hash_bytecode, hash_source
from bagshift.models.introspection.object_graph import ObjectGraph, ObjectPath
from bagshift.selection.rng import compute_priorities, make_key
from bagshift.selection.views import Views

PROBE_BAG_SPECS = ((16, 0, 1), (16, -2, 2), (24, 0, 0.1), (48, -10, 10), (600, -1, 1))
"""(patch count, minimum, maximum) of each bag of uniform noise. Stored rules depend on them."""


def compute_fingerprint(model: MILModel, feature_dim: int) -> ModelFingerprint:
    """Return the fingerprint of `model`, whose patches have `feature_dim` features.

    A model that contains user code is called on `probe_bags`, in eval mode. State that a call
    writes, such as a call counter or the last attention, is not part of the fingerprint.
    """
    graph = ObjectGraph(model)
    with use_eval_mode(*graph.modules):
        weights = hash_weights(model)
        probe: tuple[ProbeOutputs, ...] = ()
        volatile_paths: set[ObjectPath] = set()
        has_hidden_state = False
        if weights is None or graph.code or graph.has_wrapped_callable:
            bags = list(probe_bags(feature_dim))
            probe = tuple(_compute_probe_outputs(model, bag) for bag in bags)
            accepted_bags = [bag for bag, outputs in zip(bags, probe, strict=True) if outputs]
            weights, graph = hash_weights(model), ObjectGraph(model)
            if accepted_bags:
                volatile_paths = _find_volatile_paths(model, accepted_bags[0])
                weights = weights if weights == hash_weights(model) else None
            else:
                has_hidden_state = bool(graph.usage.written & graph.usage.read)
        usage = graph.usage
        skipped_names = usage.written if has_hidden_state else usage.write_only
        graph = ObjectGraph(model, volatile_paths, skipped_names, usage.accumulated)
        return ModelFingerprint(
            name=model.card.name or "the model",
            weights=weights,
            probe=probe,
            code=_hash_code(graph),
            attributes=_hash_attributes(graph),
            libraries=hash_json(sorted(map(hash_file, graph.library_files))),
            is_complete=graph.is_complete and not has_hidden_state,
        )


def probe_bags(feature_dim: int) -> Iterator[Bag]:
    """Yield bags of uniform noise that are identical on every machine."""
    for index, (patch_count, minimum, maximum) in enumerate(PROBE_BAG_SPECS):
        noise = compute_priorities([make_key("probe", index)], patch_count * feature_dim) / 2.0**64
        features = minimum + (maximum - minimum) * noise.reshape(patch_count, feature_dim)
        yield _make_probe_bag(features)


def _make_probe_bag(features: Any) -> Bag:
    coords = 256 * np.stack(np.divmod(np.arange(len(features)), 4), axis=1)
    return Bag("probe", features, coords, step=256, footprint=256, mpp=1)


def _compute_probe_outputs(model: MILModel, bag: Bag) -> ProbeOutputs:
    try:
        with torch.inference_mode():
            outputs = model.pool(model.encode_bag(bag), Views.from_rows([np.arange(len(bag))]))
    except Exception:  # A model may reject noise. The failure is part of its fingerprint.
        return None
    if not outputs.isfinite().all():
        return None
    # The same outputs give other decisions when they are declared to be probabilities.
    probability_flag = [1.0] if getattr(model, "returns_probabilities", None) else []
    return (*outputs.double().flatten().tolist(), *probability_flag)


def _find_volatile_paths(model: MILModel, bag: Bag) -> set[ObjectPath]:
    """Return the paths whose values change when `model` is called on a variant of `bag`."""
    before = ObjectGraph(model).hash_values()
    _compute_probe_outputs(model, _make_probe_bag(np.r_[bag.features, bag.features[:1]] * 0.9))
    after = ObjectGraph(model).hash_values()
    return {path for path in chain(before, after) if before.get(path) != after.get(path)}


def _hash_code(graph: ObjectGraph) -> CodeFingerprint:
    code_objects = [graph.code[path] for path in sorted(graph.code)]
    source_hashes = list(map(hash_source, code_objects))
    return CodeFingerprint(
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        bytecode=hash_json(list(map(hash_bytecode, code_objects))),
        source=hash_json(source_hashes) if all(source_hashes) else None,
    )


def _hash_attributes(graph: ObjectGraph) -> dict[str, str]:
    hashes_by_label = defaultdict(list)
    for path, value_hash in graph.hash_values().items():
        hashes_by_label[graph.labels[path]].append((path, value_hash))
    # Adding or deleting an attribute that the user's code reads is a change. Any other attribute
    # that only one fingerprint has was added by a release of a library.
    read_labels = [
        label for label in hashes_by_label if label.rpartition(".")[2] in graph.usage.read
    ]
    hashes = {label: hash_json(sorted(values)) for label, values in hashes_by_label.items()}
    return dict(sorted(hashes.items())) | {"attribute names": hash_json(sorted(read_labels))}
