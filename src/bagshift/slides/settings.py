"""The settings of an extraction. A study's parameters embed them, so imports here are light."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from bagshift.core.errors import suggest_name
from bagshift.core.settings import Settings
from bagshift.slides.recipes import (
    CONFIG_RECIPE,
    RECIPES,
    Pooling,
    Precision,
    find_recipe_by_name,
)

MIN_MPP, MAX_MPP = 0.02, 20.0
"""No scanner is outside this range, but a TIFF's placeholder of 72 dots per inch is."""

ENCODER_SETTINGS = {"encoder", "encoder_recipe", "input_px", "crop_share", "pooling"}
"""These enter the recipe fingerprint through the loaded encoder."""
RUNTIME_SETTINGS = {"batch_size", "precision"}
"""These change features only by rounding, and enter no fingerprint."""
SOURCE_SETTINGS = {"mpp", "mpp_table", "coords", "tiff_as_images"}
"""These enter the source fingerprint of each slide that they affect."""
OTSU_SETTINGS = {"saturation_floor", "saturation_ceiling", "grey_spread"}
OPTIONAL_IN_DUMPS = {
    *("pooling", "precision", "mpp_table", "coords", "tiff_as_images", "mask_method", "min_chroma")
}
"""Dumped only if changed, so that a study from before they existed keeps its DVC hashes."""

Fraction = Annotated[float, Field(ge=0, le=1)]
type ExtractionRecord = Mapping[str, Any]
"""A bag's settings, its `encoder`'s name, and `recipe`, the fingerprint of the whole method.

Two bags have the same weights, preprocessing and tiling if their `recipe` is equal.
"""


def find_encoder_directory(encoder: str | None) -> Path | None:
    """Return the directory that `encoder` names, or None if it names none."""
    directory = Path((encoder or "").removeprefix("local-dir:")).expanduser()
    return directory if encoder and directory.is_dir() else None


class ExtractSettings(Settings):
    """Sizes are in pixels (px), micrometres (um) or micrometres per pixel (mpp)."""

    encoder: str = Field(min_length=1)
    """A timm or transformers model: hf-hub:OWNER/NAME[@REVISION], or a directory."""
    encoder_recipe: str | None = None
    """A key of `RECIPES`, or "config". By default, the encoder's name selects it."""
    input_px: PositiveInt | None = None
    """The side of the encoder's input. By default, the recipe's."""
    crop_share: Annotated[float, Field(ge=0.25, le=2)] | None = None
    """The fraction of a patch's side that the centre crop keeps. By default, the recipe's."""
    pooling: Pooling | None = None
    """How the encoder's output becomes one vector. By default, the recipe's."""
    precision: Precision | None = None
    """The autocast dtype. By default, the recipe's on CUDA, and float32 on other devices."""
    batch_size: PositiveInt | None = None
    """Images in one forward pass. The default depends on the device."""

    mpp: Annotated[float, Field(ge=MIN_MPP, le=MAX_MPP)] | None = None
    """The level-0 resolution of slides that state none. It never overrides a slide's tag."""
    mpp_table: Path | None = None
    """A table with the columns slide_id and mpp. It overrides the tags of the slides it lists."""
    coords: Path | None = None
    """A directory of TRIDENT's or CLAM's coordinate files, which replace the mask and the grid."""
    tiff_as_images: bool = False
    """Treat every TIFF in a subdirectory as an ordinary image of a case, not as a slide."""
    target_mpp: PositiveFloat = 0.5
    """The resolution that `patch_px` is measured at."""
    patch_px: Annotated[int, Field(ge=16)] = 256
    """A patch's side, and the grid's stride, at `target_mpp`."""
    max_upsampling: Annotated[float, Field(ge=1)] = 1.25
    """A slide coarser than `target_mpp` by more than this factor is refused."""
    min_tissue_share: Fraction = 0.5
    """A patch is kept if at least this fraction of it is tissue."""

    mask_method: Literal["optical_density", "otsu"] | None = None
    """By default optical_density, except in an output directory that holds bags from 0.2.0."""
    mask_mpp: PositiveFloat = 8.0
    """The resolution of the thumbnail and its mask."""
    mask_max_px: PositiveInt = 4096
    """A limit on the thumbnail's long edge, which bounds memory."""
    min_chroma: PositiveFloat = 0.025
    """For optical_density: a pixel is stained if its channels' densities differ by more."""
    saturation_floor: Fraction = 0.04
    """For otsu: the lowest threshold, so that a blank slide's noise is not split in two."""
    saturation_ceiling: Fraction = 0.3
    """For otsu: the highest threshold, so that a slide without glass is not split in two."""
    grey_spread: Fraction = 0.04
    """For otsu: a pixel is grey if its channels differ by at most this fraction of 255."""
    closing_um: NonNegativeFloat = 32.0
    """The radius of the closing, which bridges gaps in the mask."""
    opening_um: NonNegativeFloat = 8.0
    """The radius of the opening, which removes specks and threads."""
    max_hole_um2: NonNegativeFloat = 10_000.0
    """Holes up to this area are filled."""
    max_debris_um2: NonNegativeFloat = 10_000.0
    """Components up to this area are removed."""
    margin_um: NonNegativeFloat = 40.0
    """The width of glass around the tissue that counts as tissue."""

    view_px: PositiveInt = 224
    """The side of each centre view of an ordinary image."""
    wide_view_px: PositiveInt = 448
    """The long edge that the image is resized to, for the second view."""
    close_view_px: PositiveInt = 112
    """The side of the crop that is enlarged, for the third view."""

    @classmethod
    def from_record(cls, record: ExtractionRecord, encoder: str) -> Self:
        """Return the settings that reproduce bags with this `record`.

        Args:
            record: a bag's `extraction`.
            encoder: the encoder's hub name or directory, which a record does not hold.
        """
        values = get_implied_settings(record) | dict(record) | {"encoder": encoder}
        names = (cls.model_fields.keys() - RUNTIME_SETTINGS) & values.keys()
        return cls.parse({name: values[name] for name in names})

    @property
    def tiling(self) -> dict[str, Any]:
        """The settings of the mask, the grid and the views, as they enter the fingerprint."""
        excluded = ENCODER_SETTINGS | RUNTIME_SETTINGS | SOURCE_SETTINGS
        tiling = {name: value for name, value in self if name not in excluded}
        if self.mask_method == "otsu":
            # Stored fingerprints depend on exactly these keys.
            unused = {"mask_method", "min_chroma"}
        else:
            tiling["mask_method"], unused = "optical_density", OTSU_SETTINGS
        return {name: value for name, value in tiling.items() if name not in unused}

    @field_validator("encoder", mode="before")
    @classmethod
    def _convert_path(cls, encoder: object) -> object:
        return str(encoder) if isinstance(encoder, Path) else encoder

    @field_validator("encoder_recipe")
    @classmethod
    def _resolve_recipe_name(cls, name: str | None) -> str | None:
        if name is None or name == CONFIG_RECIPE:
            return name
        if key := find_recipe_by_name(name):
            return key
        raise ValueError(
            f"there is no recipe {name!r}. {suggest_name(name, [*RECIPES, CONFIG_RECIPE])}"
        )

    @model_validator(mode="after")
    def _check_saturation_limits(self) -> Self:
        if self.saturation_floor > self.saturation_ceiling:
            raise ValueError("saturation_floor must not be above saturation_ceiling.")
        return self

    @model_serializer(mode="wrap")
    def _omit_optional_defaults(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        return {
            name: value
            for name, value in serialize(self).items()
            if name not in OPTIONAL_IN_DUMPS or value != fields[name].default
        }


def get_implied_settings(record: ExtractionRecord) -> dict[str, Any]:
    """Return the values of the settings that `record` may omit: those of release 0.1.0."""
    encoder_name = str(record["encoder"]).lower()
    implied: dict[str, Any] = {
        "encoder_recipe": encoder_name if encoder_name in ("uni", "uni2-h") else CONFIG_RECIPE,
        "precision": "float32",
    }
    recipe = RECIPES.get(record.get("encoder_recipe", implied["encoder_recipe"]))
    implied["pooling"] = recipe.pooling if recipe else "head"
    if "patch_source" not in record:
        implied["mask_method"] = "otsu"
    # Without `input_px`, a transformers model's image processor did the resize and the crop.
    if "input_px" in record:
        implied["crop_share"] = 1.0
    return implied


def describe_record_difference(stored: ExtractionRecord, current: ExtractionRecord) -> str:
    """Return the values of `stored` that `current` changes, as a phrase to follow "made with"."""
    stored, current = (get_implied_settings(record) | dict(record) for record in (stored, current))
    changes = [
        f"{name}={value}"
        for name, value in stored.items()
        if name not in ("recipe", "precision") and current.get(name, value) != value
    ]
    if ("patch_source" in stored) != ("patch_source" in current):
        changes.append(f"patch_source={stored.get('patch_source', 'tissue mask')}")
    if changes:
        return f"other settings ({', '.join(changes)})"
    return "other weights, or another release of the encoder's library"
