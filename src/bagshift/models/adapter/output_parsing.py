"""Finds the logits or the embedding in the return value of a user's model, and validates them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter

type KeyPath = tuple[str | int, ...]
"""The keys, attribute names and indices that lead from a return value to a tensor in it."""

LOGITS_KEY = re.compile(r"((bag|slide|wsi|y|cls|class)_?)?logits?", re.IGNORECASE)
EMBEDDING_KEY = re.compile(r"((bag|slide|wsi|image)_?)?(embeddings?|feat(ure)?s?)", re.IGNORECASE)
AUXILIARY_KEY = re.compile(r".*(loss|attn|attention|latents)s?", re.IGNORECASE)
MAX_LOGIT_COUNT, MIN_EMBEDDING_DIM = 16, 64
"""These sizes distinguish unnamed logits from an unnamed embedding."""
MAX_DEPTH = 3

SHAPE_HINT = "A model maps one bag's features to one value per class, of shape (C,) or (1, C)."


def iterate_tensors(result: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Tensor]]:
    """Yield every number and array in `result`, through tuples, dictionaries and objects."""
    if isinstance(result, Tensor):
        yield path, result
    elif isinstance(result, int | float | np.generic | np.ndarray):
        with suppress(TypeError):  # A string array, such as the name of the predicted class.
            yield path, torch.from_numpy(np.array(result))
    elif len(path) < MAX_DEPTH:
        for key, value in _get_children(result).items():
            yield from iterate_tensors(value, (*path, key))


def get_tensor(result: Any, path: KeyPath) -> Tensor | None:
    """Return the tensor at `path` in `result`, or None if there is none."""
    for key in path:
        result = _get_children(result).get(key)
    if type(result) is Tensor:
        return result
    return next((tensor for subpath, tensor in iterate_tensors(result) if not subpath), None)


def _get_children(result: Any) -> Mapping[Any, Any]:
    if isinstance(result, Mapping):
        return result
    if hasattr(result, "_asdict"):
        return result._asdict()
    if isinstance(result, tuple | list):
        return dict(enumerate(result))
    if isinstance(result, nn.Module):
        return {}
    slots = {name: getattr(result, name, None) for name in getattr(result, "__slots__", ())}
    return getattr(result, "__dict__", slots)


def find_output_paths(results: Sequence[Any], model_name: str, is_embedding: bool) -> list[KeyPath]:
    """Return the paths that could hold the outputs, given `results` for bags of different sizes.

    A path with a matching key has priority. The candidates are the vectors whose size does not
    depend on the bag, except any that is the softmax, sigmoid or argmax of another.

    Raises:
        InputError: if there is no candidate.
    """
    tensors_by_bag = [dict(iterate_tensors(result)) for result in results]
    pattern = EMBEDDING_KEY if is_embedding else LOGITS_KEY
    paths = [path for path in tensors_by_bag[0] if _has_matching_key(pattern, path)]
    paths = paths or [
        path for path in tensors_by_bag[0] if not _has_matching_key(AUXILIARY_KEY, path)
    ]
    vectors, errors = {}, []
    for path in paths:
        try:
            outputs = [
                to_output_vector(tensors.get(path), model_name) for tensors in tensors_by_bag
            ]
            check_output_count(len(outputs[0]), len(outputs[-1]), model_name)
            vectors[path] = torch.stack(outputs).double()
        except InputError as error:
            errors.append(error)
    if not vectors:
        message = f"{model_name} returned a {type(results[0]).__name__} without a tensor."
        raise errors[0] if errors else InputError(message)
    candidates: list[KeyPath] = []
    for path, values in vectors.items():
        is_duplicate = any(torch.equal(values, vectors[candidate]) for candidate in candidates)
        others = [other for other in vectors.values() if not torch.equal(other, values)]
        if not is_duplicate and not any(_is_derived_from(values, other) for other in others):
            candidates.append(path)
    logit_paths = [path for path in candidates if vectors[path].shape[1] <= MAX_LOGIT_COUNT]
    embedding_paths = [path for path in candidates if vectors[path].shape[1] >= MIN_EMBEDDING_DIM]
    if logit_paths and embedding_paths and len(logit_paths + embedding_paths) == len(candidates):
        return embedding_paths if is_embedding else logit_paths
    return candidates


def check_unambiguous(paths: list[KeyPath], model_name: str, is_embedding: bool) -> None:
    """Raise `InputError` if several `paths` could hold the outputs."""
    if len(paths) > 1:
        subscripts = ["".join(f"[{key!r}]" for key in path) for path in paths]
        key = "embedding" if is_embedding else "logits"
        raise InputError(
            f"{model_name} returned several tensors that could be its {key}: "
            f"{format_names(subscripts)}. Return one alone, as in `lambda features: "
            f"model(features){subscripts[0]}`, or in a dictionary under {key!r}."
        )


def _has_matching_key(pattern: re.Pattern[str], path: KeyPath) -> bool:
    return any(isinstance(key, str) and pattern.fullmatch(key) for key in path)


def _is_derived_from(values: Tensor, logits: Tensor) -> bool:
    transforms = [logits.sigmoid(), logits >= 0, logits >= 0.5]
    if logits.shape[1] > 1:
        transforms += [logits.softmax(1), logits.argmax(1, keepdim=True)]
    return any(
        derived.shape == values.shape
        and torch.allclose(derived.double(), values, rtol=0, atol=1e-6)
        for derived in transforms
    )


def to_output_vector(tensor: Tensor | None, model_name: str) -> Tensor:
    """Return a copy of one bag's outputs as (C,), from a scalar, (C,) or (1, C)."""
    if tensor is None:
        raise InputError(f"{model_name} returned different structures for different bags.")
    outputs = tensor.clone()
    if not outputs.numel() or outputs.shape[:-1].numel() != 1:
        raise InputError(
            f"{model_name} returned shape {tuple(tensor.shape)} for one bag. {SHAPE_HINT}"
        )
    if not outputs.is_floating_point():
        raise InputError(
            f"{model_name} returned {tensor.dtype}. Return logits, not a predicted class."
        )
    return outputs.flatten()


def check_finite(outputs: Tensor, model_name: str) -> None:
    if not outputs.isfinite().all():
        raise InputError(
            f"{model_name} returned NaN or infinite outputs. Check its weights and inputs."
        )


def check_output_count(expected: int, actual: int, model_name: str) -> None:
    if expected != actual:
        raise InputError(
            f"{model_name} returned {expected} values for one bag and {actual} for another, "
            f"perhaps one per patch. {SHAPE_HINT}"
        )


def select_output(outputs: Tensor, index: int, model_name: str) -> Tensor:
    """Return column `index` of (..., C) as (..., 1)."""
    if not 0 <= index < outputs.shape[-1]:
        raise InputError(
            f"{model_name} has {outputs.shape[-1]} outputs, counted from 0, so "
            f"{Parameter('output')} {index} is out of range."
        )
    return outputs[..., index, None]
