"""The calling conventions of users' models: their parameters, input shapes, device and dtype."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bagshift.core.devices import copy_to_device
from bagshift.core.errors import InputError
from bagshift.core.import_utils import get_signature
from bagshift.data.bag import Bag
from bagshift.models.coordinates import get_coordinates, get_patch_size
from bagshift.selection.views import Rows

type Function = Callable[..., Any]
type Role = Literal["coords", "patch_size", "device", "mask"]
type InputFormat = Literal["bag", "batch", "features_and_head", "dictionary"]
INPUT_FORMATS: dict[InputFormat, str] = {
    "bag": "(N, D) features",
    "batch": "(1, N, D) features",
    "features_and_head": "(1, N, D) features, through forward_features and forward_head",
    "dictionary": "TRIDENT's dictionary",
}
"""The description of each format, in the order in which they are tried."""

COORDS_PARAMETER = re.compile(r".*coord.*|c|xy|pos|positions?|locations?", re.IGNORECASE)
PATCH_SIZE_PARAMETER = re.compile(r"(patch|tile)_size(?P<pixels>_(lv|level)_?0)?")
DICTIONARY_PARAMETERS = ("batch", "sample", "inputs", "data")
"""Names of a first parameter that may take TRIDENT's dictionary."""


@dataclass(frozen=True)
class ModelSignature:
    """What a model takes besides the features, and the input formats that it may accept."""

    roles: tuple[tuple[inspect.Parameter, Role], ...] = ()
    input_formats: tuple[InputFormat, ...] = ("bag", "batch")
    uses_level0_pixels: bool = False
    """Whether a parameter names level 0, as in TITAN. Its coordinates are then integer pixels."""

    def find_parameter(self, role: Role) -> inspect.Parameter | None:
        return next((parameter for parameter, other in self.roles if other == role), None)


def inspect_signature(function: Function) -> ModelSignature:
    """Assign a role to each parameter. Raise `InputError` for a required one that has none."""
    # MIL-Lab's CLAM requires a label in `forward`, but not in these two methods.
    split_formats: tuple[InputFormat, ...] = ()
    if all(hasattr(function, name) for name in ("forward_features", "forward_head")):
        split_formats = ("features_and_head",)
    try:
        original = getattr(function, "_orig_mod", function)  # Set by torch.compile.
        first, *others = get_signature(getattr(original, "forward", original)).parameters.values()
    except TypeError, ValueError:  # A built-in function has no signature.
        return ModelSignature()
    roles: list[tuple[inspect.Parameter, Role]] = []
    for parameter in others:
        name = parameter.name
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_required = parameter.default is parameter.empty and not is_variadic
        if name == "coords" or (is_required and COORDS_PARAMETER.fullmatch(name)):
            roles.append((parameter, "coords"))
        elif PATCH_SIZE_PARAMETER.fullmatch(name):
            roles.append((parameter, "patch_size"))
        elif name == "device" and (is_required or get_owner_module(function) is not None):
            roles.append((parameter, "device"))
        elif is_required and name == "mask" and parameter.kind is parameter.KEYWORD_ONLY:
            roles.append((parameter, "mask"))  # As in STAMP. It receives None.
        elif is_required and split_formats:
            return ModelSignature(input_formats=split_formats)
        elif is_required:
            raise InputError(
                f"The model needs {'a second' if parameter is others[0] else 'the'} argument, "
                f"{name!r}. If that takes the patches' coordinates, name it `coords`. Otherwise "
                "supply it in a function of the features, as in `lambda features: "
                f"model(features, {name}=...)`."
            )
    input_formats: tuple[InputFormat, ...] = ("bag", "batch", *split_formats)
    if first.name in DICTIONARY_PARAMETERS:
        input_formats += ("dictionary",)
    matches = (PATCH_SIZE_PARAMETER.fullmatch(parameter.name) for parameter, _ in roles)
    uses_level0_pixels = any(match and match["pixels"] for match in matches)
    return ModelSignature(tuple(roles), input_formats, uses_level0_pixels)


def get_owner_module(function: Function) -> nn.Module | None:
    """Return `function` if it is a module, or the module to which it is bound."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


@dataclass(eq=False)
class BagInputs:
    """One slide's inputs to a user's model. They are `rows` of `bag`, which has the geometry."""

    features: Tensor
    coords: Tensor | None = None
    bag: Bag | None = None
    rows: Rows | None = None
    cache: dict[Any, Any] = field(default_factory=dict)
    """Converted tensors and activation caches, which are freed with the slide."""
    attention: Tensor | None = None
    """The scores (N,) that the model returned for the whole bag, if it has."""

    def perturb_features(self, rows: Rows, scale: float, shift: float) -> BagInputs:
        """Return the inputs for `rows` alone, with the features `scale * features + shift`."""
        coords = None if self.coords is None else self.coords[rows]
        bag_rows = rows if self.rows is None else self.rows[rows]
        return BagInputs(scale * self.features[rows] + shift, coords, self.bag, bag_rows)


@dataclass(frozen=True)
class CallingConvention:
    """One way to call a model.

    Args:
        function: the model.
        model_name: its name in messages.
        signature: its parameters.
        input_format: how it takes the features.
        device: the device of its inputs.
        dtype: the dtype of the features.
        integer_coords: whether it takes coordinates as int64.
    """

    function: Function
    model_name: str
    signature: ModelSignature
    input_format: InputFormat
    device: torch.device
    dtype: torch.dtype
    integer_coords: bool

    def convert_inputs(self, inputs: BagInputs) -> tuple[list[Tensor], float | None]:
        """Return the whole bag's features and any coordinates, and the patch size."""
        is_dictionary = self.input_format == "dictionary"
        key = (is_dictionary, self.device, self.dtype, self.integer_coords)
        if key not in inputs.cache:
            tensors = [copy_to_device(inputs.features, self.device, self.dtype)]
            coords, patch_size = self._get_geometry(inputs)
            if coords is not None and (self.integer_coords or is_dictionary):
                tensors.append(coords.round().to(self.device, torch.int64))
            elif coords is not None:
                dtype = torch.promote_types(self.dtype, torch.float32)
                tensors.append(
                    coords.to(self.device, dtype if coords.is_floating_point() else None)
                )
            is_in_pixels = self.signature.uses_level0_pixels or is_dictionary
            if patch_size and (patch_size % 1 == 0 or is_in_pixels):
                patch_size = round(patch_size)
            inputs.cache[key] = tensors, patch_size
        return inputs.cache[key]

    def call_on_rows(self, inputs: BagInputs, rows: Rows) -> Any:
        """Return the model's result for a copy of `rows`, which it may modify."""
        tensors, patch_size = self.convert_inputs(inputs)
        index = torch.tensor(rows, device=self.device)
        return self.call_on_tensors(
            [tensor.index_select(0, index) for tensor in tensors], patch_size
        )

    def call_on_tensors(self, tensors: list[Tensor], patch_size: float | None) -> Any:
        """Return the model's result for one view's rows of the tensors from `convert_inputs`."""
        if self.input_format != "bag":
            tensors = [tensor[None] for tensor in tensors]
        features, *coords = tensors
        if self.input_format == "features_and_head":
            model: Any = self.function
            pooled = model.forward_features(features)
            return model.forward_head(pooled[0] if isinstance(pooled, tuple) else pooled)
        args: list[Any] = [features]
        if self.input_format == "dictionary":
            attributes = {"attributes": {"patch_size_level0": patch_size}} if patch_size else {}
            args = [dict(zip(("features", "coords"), tensors, strict=False)) | attributes]
        values = {
            "coords": next(iter(coords), None),
            "patch_size": patch_size,
            "device": self.device,
        }
        kwargs = {}
        for parameter, role in self.signature.roles:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(values.get(role))
            elif values.get(role) is not None or parameter.default is parameter.empty:
                kwargs[parameter.name] = values.get(role)
        return self.function(*args, **kwargs)

    def _get_geometry(self, inputs: BagInputs) -> tuple[Tensor | None, float | None]:
        bag, coords, patch_size = inputs.bag, inputs.coords, None
        parameter = self.signature.find_parameter("patch_size")
        if bag is not None and self.input_format == "dictionary":
            with suppress(InputError):  # A slide encoder that needs them raises KeyError later.
                pixels = get_coordinates(bag, "px", self.model_name)
                coords = torch.from_numpy(pixels if inputs.rows is None else pixels[inputs.rows])
                patch_size = get_patch_size(bag, True, self.model_name)
        elif parameter is not None and bag is not None:
            if parameter.default is parameter.empty or bag.footprint is not None:
                patch_size = get_patch_size(bag, self.signature.uses_level0_pixels, self.model_name)
        elif parameter is not None and parameter.default is parameter.empty:
            raise InputError(f"{self.model_name} takes the patch size. Call encode_bag with a Bag.")
        return coords, patch_size
