"""`Extractor`: extraction settings with their loaded encoder, which opens slides lazily."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bagshift.core.devices import resolve_device
from bagshift.core.errors import InputError
from bagshift.core.hashing import hash_json
from bagshift.data.features.hdf5 import EXTRACTION_FORMAT
from bagshift.slides.coordinate_files import CoordinateFile
from bagshift.slides.encoder_loading import load_encoder
from bagshift.slides.encoder_pool import EncoderPool
from bagshift.slides.encoders import PatchEncoder, ResizeAndCrop
from bagshift.slides.reader import SlideReader, open_slide
from bagshift.slides.recipes import Precision
from bagshift.slides.settings import ExtractionRecord, ExtractSettings, get_implied_settings
from bagshift.slides.sources import BagSource, find_sources
from bagshift.slides.tiled_slide import TiledSlide

ALGORITHM_VERSION = 1
"""Increment this with any change to an existing mask, the grid or the encoder's input pixels."""
_EXTRACTOR_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class Extractor:
    """Settings with their loaded encoder. It opens any number of slides."""

    settings: ExtractSettings
    encoder: PatchEncoder

    @classmethod
    def load(cls, settings: ExtractSettings) -> Extractor:
        """Load the encoder of `settings`, or raise `InputError` if it cannot be used."""
        return cls(settings, load_encoder(settings))

    @cached_property
    def feature_dim(self) -> int:
        """D, the number of features of one patch."""
        return len(self.encoder.encode_probe_image())

    @cached_property
    def tiling(self) -> dict[str, Any]:
        """The entries of the record that describe how patches are chosen."""
        if self.settings.coords is None:
            return self.settings.tiling
        tiling = _read_coordinate_tiling(self.settings.coords)
        for name in ("patch_px", "target_mpp"):
            value = getattr(self.settings, name)
            if value not in (tiling.get(name), ExtractSettings.model_fields[name].default):
                raise InputError(
                    f"{name}={value} does not apply, since the files in {self.settings.coords} "
                    "state the patch size and scale. Leave it out."
                )
        return tiling

    @cached_property
    def record(self) -> ExtractionRecord:
        """The `Bag.extraction` of the bags that this makes in float32."""
        return self.build_record("float32")

    def build_record(self, precision: Precision) -> ExtractionRecord:
        """Return the `Bag.extraction` of the bags that this makes at `precision`."""
        encoder = self.encoder
        record = self.tiling | {"encoder_recipe": encoder.recipe_name, "pooling": encoder.pooling}
        if isinstance(resize := encoder.preprocessing, ResizeAndCrop):
            record |= {"input_px": resize.input_px, "crop_share": resize.crop_share}
        if encoder.revision:
            record["revision"] = encoder.revision
        recipe = hash_json([EXTRACTION_FORMAT, ALGORITHM_VERSION, encoder.fingerprint, self.tiling])
        record |= {"precision": precision, "encoder": encoder.name, "recipe": recipe}
        implied = get_implied_settings(record)
        if record.keys().isdisjoint({"mask_method", "patch_source"}):
            # With Otsu's mask, the record equals that of the same bag from an earlier release.
            return {name: value for name, value in record.items() if value != implied.get(name)}
        if record["pooling"] == implied["pooling"]:
            del record["pooling"]  # In every record, its absence means the recipe's pooling.
        return record

    def create_pool(self, device: str = "auto") -> EncoderPool:
        """Move the encoder to `device`, and return a pool that runs it there."""
        return EncoderPool(self.encoder, self.settings, resolve_device(device, float32_only=True))

    def tile_slide(self, source: BagSource, reader: SlideReader, pool: EncoderPool) -> TiledSlide:
        """Return the lazy bag of an open slide. Several slides may share one `pool`."""
        record = self.build_record(pool.precision)
        return TiledSlide(source, reader, pool, self.settings, self.tiling, record)

    @contextmanager
    def open(self, source: BagSource | str | Path, device: str = "auto") -> Iterator[TiledSlide]:
        """Yield one slide, and close it after the block.

        Args:
            source: a slide's path, or a result of `find_sources`.
            device: auto, cpu, cuda, cuda:N or mps.

        Raises:
            InputError: if `source` is not one readable slide with a usable resolution.
        """
        if not isinstance(source, BagSource):
            sources, _ = find_sources(Path(source), self.settings)
            if len(sources) > 1:
                raise InputError(f"{source} holds {len(sources)} slides or cases. Give one slide.")
            [source] = sources
        if source.is_case:
            raise InputError(f"{source.path} holds ordinary images, not a slide. Extract it first.")
        with self.create_pool(device) as pool, open_slide(source) as reader:
            yield self.tile_slide(source, reader, pool)


def get_shared_extractor(settings: ExtractSettings, run_id: str) -> Extractor:
    """Return this process's extractor for a run. Another run reloads it, as weights may change."""
    with _EXTRACTOR_LOCK:
        return _load_cached_extractor(settings, run_id)


def release_shared_extractor() -> None:
    """Free the encoder that `get_shared_extractor` holds."""
    _load_cached_extractor.cache_clear()


@functools.lru_cache(maxsize=1)
def _load_cached_extractor(settings: ExtractSettings, run_id: str) -> Extractor:
    return Extractor.load(settings)


def _read_coordinate_tiling(directory: Path) -> dict[str, Any]:
    """Return the tiling of the first readable coordinate file. Each slide's must equal it."""
    errors = []
    for path in [*sorted(directory.glob("patches/[!.]*.h5")), *sorted(directory.glob("[!.]*.h5"))]:
        try:
            return CoordinateFile.from_path(path).tiling
        except InputError as error:
            errors.append(error)
    raise errors[0] if errors else InputError(f"{directory} holds no .h5 files.", "coords")
