"""Detects the calling convention of a user's model, and calls the model by it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.models.adapter import output_parsing
from bagshift.models.adapter.activation_cache import ActivationCache
from bagshift.models.adapter.attention import AttentionOutput, find_attention_output
from bagshift.models.adapter.module_tracking import (
    Placement,
    ReferencedModules,
    get_placement,
    move_module,
    track_called_modules,
)
from bagshift.models.adapter.output_parsing import KeyPath
from bagshift.models.adapter.shared_tensor import create_view_inputs
from bagshift.models.adapter.signature import (
    INPUT_FORMATS,
    BagInputs,
    CallingConvention,
    Function,
    InputFormat,
    get_owner_module,
    inspect_signature,
)
from bagshift.models.eval_mode import use_eval_mode
from bagshift.selection.views import Rows

SMALL_TRIAL_SIZE, LARGE_TRIAL_SIZE = 128, 1024
"""Conventions are tried on a small bag first, and on a large one if all of them fail."""
DEFAULT_PLACEMENT = (torch.device("cpu"), torch.float32)


class _Trial(NamedTuple):
    """A call that succeeded, and the paths in its result that could hold the outputs."""

    convention: CallingConvention
    output_paths: list[KeyPath]
    tensors: dict[KeyPath, Tensor]

    def count_vectors(self) -> int:
        return sum(tensor.shape[:-1].numel() == 1 for tensor in self.tensors.values())


class ModelInvoker:
    """Calls one model on views, with or without shared activations, and returns outputs (C,).

    Args:
        function: the model.
        output: the index of the only output to return.
        is_embedding: whether to look for an embedding in the result instead of logits.
    """

    convention: CallingConvention
    output_path: KeyPath

    def __init__(self, function: Function, output: int | None, is_embedding: bool) -> None:
        self.function, self.output, self.is_embedding = function, output, is_embedding
        self.signature = inspect_signature(function)
        owner = get_owner_module(function)
        self._owner_modules = [] if owner is None else [owner]
        self.modules = list(self._owner_modules)
        """The module that owns `function`, and any other that a call has run."""
        self.device: torch.device | None = None
        """The device that the user requested."""
        self.model_name, self.output_count, self._max_working_size = "", 0, 0
        self._owner_placement: Placement | None = None
        self._needs_tracking = True
        self.attention_output: AttentionOutput | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Omit `_references`: in another process, the function's globals hold other objects."""
        return {name: value for name, value in vars(self).items() if name != "_references"}

    @cached_property
    def _references(self) -> ReferencedModules:
        return ReferencedModules.from_function(self.function)

    def move_to(self, device: torch.device) -> None:
        self.device = device
        for module in self.modules:
            move_module(module, device)

    @contextmanager
    def prepare_calls(self, model_name: str, inputs: BagInputs, rows: Rows) -> Iterator[None]:
        """Use eval mode without gradients for the block, and detect the convention on `rows`."""
        self.model_name = model_name
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(use_eval_mode(*self._owner_modules, *self._references.roots))
            if self._needs_tracking:  # The hook slows every layer's call.
                stack.enter_context(track_called_modules(self.modules, self.device))
            placement = get_placement(self._owner_modules)
            if not self.output_count or placement != self._owner_placement:
                self.detect_convention(inputs, rows)
                self._owner_placement = placement
                self._needs_tracking = not self._owner_modules or len(self.modules) > 1
            yield

    def call_plain(self, inputs: BagInputs, rows: Rows) -> Tensor:
        """Return the outputs for `rows`. Any error of the model is raised as `InputError`."""
        try:
            result = self.convention.call_on_rows(inputs, rows)
        except InputError:
            raise
        except Exception as error:
            raise InputError(self._describe_call_failure(error, inputs, rows)) from error
        self._max_working_size = max(self._max_working_size, len(rows))
        outputs = self._extract_outputs(result, inputs, rows)
        output_parsing.check_finite(outputs, self.model_name)
        return outputs

    def call_shared(self, inputs: BagInputs, rows: Rows) -> Tensor:
        """Return the outputs for `rows` through the activation cache. Errors are not wrapped."""
        if not 1 < len(rows) <= len(inputs.features):
            return self.call_plain(inputs, rows)
        tensors, patch_size = self.convention.convert_inputs(inputs)
        if self not in inputs.cache:
            inputs.cache[self] = ActivationCache(
                tensors, self._references.may_write_untracked, torch.is_grad_enabled()
            )
        view_inputs = create_view_inputs(inputs.cache[self], rows)
        result = self.convention.call_on_tensors(view_inputs, patch_size)
        return self._extract_outputs(result, inputs, rows)

    def get_activation_cache(self, inputs: BagInputs) -> ActivationCache | None:
        """Return the cache that `call_shared` created for `inputs`, if it has."""
        return inputs.cache.get(self)

    def _extract_outputs(self, result: Any, inputs: BagInputs, rows: Rows) -> Tensor:
        """Return the outputs in `result`. For the whole bag, also store any attention in it."""
        if self.attention_output and len(rows) == len(inputs.features):
            inputs.attention = self.attention_output.extract_scores(result, len(rows))
        tensor = output_parsing.get_tensor(result, self.output_path)
        outputs = output_parsing.to_output_vector(tensor, self.model_name)
        output_parsing.check_output_count(self.output_count, len(outputs), self.model_name)
        if self.output is None:
            return outputs
        return output_parsing.select_output(outputs, self.output, self.model_name)

    def detect_convention(self, inputs: BagInputs, rows: Rows) -> None:
        """Choose the first convention whose outputs have the same shape for two bag sizes."""
        errors: dict[InputFormat, Exception] = {}
        first_size = max(3, min(len(rows), SMALL_TRIAL_SIZE))
        sizes = [first_size, max(first_size, len(rows)), max(LARGE_TRIAL_SIZE, len(rows))]
        for size in dict.fromkeys(sizes):
            if trials := self._run_trials(inputs, np.resize(rows, size), errors):
                # In the wrong format, a result may hold per-patch logits and an unrelated scalar.
                trial = max(trials, key=_Trial.count_vectors)
                output_parsing.check_unambiguous(
                    trial.output_paths, self.model_name, self.is_embedding
                )
                self.convention, [self.output_path] = trial.convention, trial.output_paths
                self.output_count = trial.tensors[self.output_path].numel()
                self._max_working_size = size
                if len(trial.tensors) > 1:
                    self.attention_output = find_attention_output(
                        partial(self.convention.call_on_rows, inputs), np.resize(rows, size)
                    )
                return
        message = self._describe_detection_failure(errors, first_size, inputs.features.shape[1])
        raise InputError(message) from next(iter(errors.values()))

    def _run_trials(
        self, inputs: BagInputs, rows: Rows, errors: dict[InputFormat, Exception]
    ) -> list[_Trial]:
        """Return each format's first successful trial, and add its first error to `errors`."""
        trials: list[_Trial] = []
        for convention in self._generate_conventions():
            if any(convention.input_format == trial.convention.input_format for trial in trials):
                continue
            convention.convert_inputs(inputs)  # Raises if the slide lacks an input.
            try:
                results = [convention.call_on_rows(inputs, view) for view in (rows, rows[1:])]
                paths = output_parsing.find_output_paths(
                    results, self.model_name, self.is_embedding
                )
            except Exception as error:
                errors.setdefault(convention.input_format, error)
                continue
            trials.append(
                _Trial(convention, paths, dict(output_parsing.iterate_tensors(results[0])))
            )
            if len(trials[-1].tensors) == 1:
                break
        return trials

    def _generate_conventions(self) -> Iterator[CallingConvention]:
        """Yield the owner's placement or the default, and then that of a module found in a call."""
        owner_placement = get_placement(self._owner_modules)
        requested = [] if self.device is None or owner_placement else [(self.device, torch.float32)]
        in_pixels = self.signature.uses_level0_pixels
        coords_options = (
            [in_pixels, not in_pixels] if self.signature.find_parameter("coords") else [False]
        )
        for input_format in self.signature.input_formats:
            placements = [*requested, owner_placement or DEFAULT_PLACEMENT]
            for placement in placements:
                for integer_coords in coords_options:
                    yield CallingConvention(
                        self.function,
                        self.model_name,
                        self.signature,
                        input_format,
                        *placement,
                        integer_coords,
                    )
                inner_placement = get_placement(self.modules)
                if inner_placement and inner_placement not in placements:
                    placements.append(inner_placement)

    def _describe_detection_failure(
        self, errors: dict[InputFormat, Exception], patch_count: int, feature_dim: int
    ) -> str:
        lines = [
            f"{self.model_name} failed on features of shape {(patch_count, feature_dim)}, in every "
            "input format."
        ]
        for input_format, error in errors.items():
            cause = str(error) if isinstance(error, InputError) else _format_error(error)
            lines.append(f"  - On {INPUT_FORMATS[input_format]}: {cause}")
        hints = (_suggest_fix(error, feature_dim, self.modules) for error in errors.values())
        lines.append(next(filter(None, hints), "Wrap the model in a function of the features."))
        return "\n".join(lines)

    def _describe_call_failure(self, error: Exception, inputs: BagInputs, rows: Rows) -> str:
        """Return the model's error, with its minimum bag size if the view is too small."""
        shape = (len(rows), inputs.features.shape[1])
        hint = _suggest_fix(error, shape[1], self.modules)

        def accepts_size(size: int) -> bool:
            try:
                self.convention.call_on_rows(
                    inputs, np.resize(np.arange(len(inputs.features)), size)
                )
            except Exception:
                return False
            return True

        low, high = len(rows), self._max_working_size
        if low < high and not accepts_size(low) and accepts_size(high):
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if accepts_size(middle) else (middle, high)
            hint = (
                f"It needs at least {high:,} patches in a bag. "
                "Choose selectors that keep that many, and exclude smaller slides."
            )
        elif low > high and not hint:
            hint = (
                f"It worked on {high:,} patches. If it has a maximum bag size, give "
                f"{Parameter('cap')}."
            )
        slide = f" of slide {inputs.bag.id!r}" if inputs.bag is not None else ""
        return (
            f"{self.model_name} failed on a view{slide}, with features of shape {shape}: "
            f"{_format_error(error)} {hint}".rstrip()
        )


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).rstrip('.')}."


def _suggest_fix(error: Exception, feature_dim: int, modules: list[nn.Module]) -> str:
    """Return advice for an error that a model raised, or "" if its cause is not recognised."""
    message = str(error).lower()
    layers = (layer for module in modules for layer in module.modules())
    input_dims = {layer.in_features for layer in layers if isinstance(layer, nn.Linear)}
    if "out of memory" in message or "allocate" in message or isinstance(error, MemoryError):
        return f"Limit the patches per slide with {Parameter('cap')}."
    if "same device" in message or "cuda" in message:
        return f"Put the whole model on one device, and give that as {Parameter('device')}."
    if "cannot be multiplied" in message and input_dims and feature_dim not in input_dims:
        return (
            f"None of its layers takes {feature_dim} features per patch. Use features from the "
            "encoder that it was trained with."
        )
    if isinstance(error, KeyError) and message in ("'coords'", "'attributes'"):
        return f"It needs feature files with coordinates in pixels, or else {Parameter('mpp')}."
    return ""
