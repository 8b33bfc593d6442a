"""The layout of an extraction's output directory, and its self-describing feature files."""

import io
import json
import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash
from PIL import Image

from bagshift.core.atomic_io import check_format_version, remove_partial_files, write_atomically
from bagshift.core.errors import InputError, format_names
from bagshift.core.hashing import hash_json
from bagshift.data.features.hdf5 import EXTRACTION_FORMAT, EXTRACTION_KEY
from bagshift.slides.settings import ExtractionRecord, describe_record_difference

logger = logging.getLogger("bagshift")

FEATURES_PREFIX = "features_"
THUMBNAILS_DIRECTORY, CONTOURS_DIRECTORY, PREVIEWS_DIRECTORY = "thumbnails", "contours", ".previews"
CONTACT_SHEET_FILE = "contact_sheet.jpg"
MAPS_DIRECTORY, PREDICTION_RECORDS_DIRECTORY = "maps", ".bagshift-answers"
"""The directories that `predict` writes."""
RECIPE_KEY = "bagshift_recipe"
"""The root attribute that fingerprints the settings and weights. Only BagShift's files have it."""
CHECKSUM_MARKER = b"BagShift"
"""Precedes the checksum after a JPEG's last byte, which shows that BagShift may overwrite it."""


@dataclass(frozen=True)
class RowIndex:
    """The dataset that identifies each row of features: `coords`, or `names` for a case."""

    name: str
    values: np.ndarray
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class ExtractionOutput:
    """The output `directory` of a run that makes bags with this `record`.

    The features directory holds bags of one recipe only. Other bags are archived, never deleted.
    """

    directory: Path
    record: ExtractionRecord

    @property
    def encoder_name(self) -> str:
        return str(self.record["encoder"])

    @property
    def recipe(self) -> str:
        return str(self.record["recipe"])

    @property
    def features_directory(self) -> Path:
        return self.directory / f"{FEATURES_PREFIX}{self.encoder_name}"

    def get_bag_path(self, bag_id: str) -> Path:
        return self.features_directory / f"{bag_id}.h5"

    def get_image_paths(self, slide_id: str) -> list[Path]:
        """Return the paths of a slide's preview, thumbnail and contours."""
        names = PREVIEWS_DIRECTORY, THUMBNAILS_DIRECTORY, CONTOURS_DIRECTORY
        return [self.directory / name / f"{slide_id}.jpg" for name in names]

    def continues_legacy_extraction(self) -> bool:
        """Return whether the bags use Otsu's mask because a release up to 0.2.0 began them."""
        paths = sorted(self.features_directory.glob("*.h5"))
        current = next(filter(None, map(_read_root_attributes, paths)), None)
        if current and json.loads(current["settings"]).keys() & {"mask_method", "patch_source"}:
            return False
        # Only later releases write the attribute `precision`.
        stored = map(_read_root_attributes, [*paths, *self._archive_root.glob("*/*.h5")])
        return any(attributes and "precision" not in attributes for attributes in stored)

    def archive_stale_bags(self, bag_ids: Collection[str]) -> None:
        """Archive the bags of other recipes, so that even a killed run leaves no mixture.

        Raises:
            InputError: if a file is not BagShift's, or a stale bag is not among `bag_ids`.
        """
        self.features_directory.mkdir(exist_ok=True)
        paths = sorted(self.features_directory.glob("*.h5"))
        attributes = {path: _read_root_attributes(path) for path in paths}
        if foreign_names := [path.name for path in paths if not attributes[path]]:
            raise InputError(
                f"{self.features_directory} holds files that BagShift did not write, or that are "
                f"damaged: {format_names(foreign_names)}. Move them, or use another output "
                "directory."
            )
        stale_paths = [path for path in paths if attributes[path][RECIPE_KEY] != self.recipe]
        if orphans := [path for path in stale_paths if path.stem not in bag_ids]:
            raise InputError(
                f"{self.features_directory} holds bags made with "
                f"{self._describe_difference(attributes[orphans[0]])}, from sources that are not "
                f"in this run: {format_names(path.name for path in orphans)}. Extract with the "
                "same settings, or use another output directory."
            )
        archives = {self.archive_bag(path.stem): attributes[path] for path in stale_paths}
        for archive, archived_attributes in archives.items():
            # Logged before encoding starts, while interrupting can still save hours.
            logger.warning(
                "The earlier bags were made with %s. They are kept in %s, and extracting with "
                "those settings again restores them without encoding.",
                *(self._describe_difference(archived_attributes), archive),
            )
        for path in (self.get_bag_path("any"), *self.get_image_paths("any")):
            remove_partial_files(path.parent)

    def rename_bag(self, old_id: str, new_id: str) -> None:
        """Give the bag `old_id`, if BagShift wrote one, the id that its source now has."""
        if _read_root_attributes(old_path := self.get_bag_path(old_id)):
            if lexists(self.get_bag_path(new_id)):
                self.archive_bag(old_id)
            else:
                old_path.replace(self.get_bag_path(new_id))

    def has_bag(self, bag_id: str, source_fingerprint: str) -> bool:
        """Return whether the features directory has the bag of this recipe and source."""
        return self._matches_fingerprints(self.get_bag_path(bag_id), source_fingerprint)

    def restore_bag(self, bag_id: str, source_fingerprint: str) -> bool:
        """Archive the current bag, and return whether a matching one was restored in its place."""
        self.archive_bag(bag_id)
        archives = self._archive_root.glob(f"{self.recipe[:8]}-*")
        candidates = [archive / f"{bag_id}.h5" for archive in archives]
        # Release 0.1.0 moved bags here during a run, and left them if the run failed.
        legacy_archive = self.directory / f".superseded_{self.encoder_name}" / bag_id
        candidates.append(legacy_archive / f"{hash_json([self.recipe, source_fingerprint])}.h5")
        for path in candidates:
            if self._matches_fingerprints(path, source_fingerprint):
                path.replace(self.get_bag_path(bag_id))
                return True
        return False

    def archive_bag(self, bag_id: str) -> Path | None:
        """Move a bag out of the features directory, and return its archive, or None if absent."""
        if not (path := self.get_bag_path(bag_id)).exists():
            return None
        recipe = _read_root_attributes(path).get(RECIPE_KEY, "unknown")
        # Each archive holds one recipe, so that it can serve as a features directory.
        archives = (self._archive_root / f"{recipe[:8]}-{number}" for number in count(1))
        archive = next(archive for archive in archives if not lexists(archive / path.name))
        archive.mkdir(parents=True, exist_ok=True)
        path.replace(archive / path.name)
        return archive

    def prune_archives(self) -> list[Path]:
        """Remove the empty archives, and return the others."""
        for directory in [*self._archive_root.glob("*/"), self._archive_root]:
            with suppress(OSError):
                directory.rmdir()
        return sorted(self._archive_root.glob("*/"))

    def write_bag(
        self,
        bag_id: str,
        blocks: Iterable[tuple[np.ndarray, np.ndarray]],
        index: RowIndex,
        source_fingerprint: str,
    ) -> None:
        """Write a feature file atomically, from (row indices, features) `blocks` in any order."""
        settings = {
            key: value for key, value in self.record.items() if key not in ("encoder", "recipe")
        }
        root_attributes = {
            EXTRACTION_KEY: EXTRACTION_FORMAT,
            RECIPE_KEY: self.recipe,
            "encoder": self.encoder_name,
            "source": source_fingerprint,
            "settings": json.dumps(settings),
            "precision": self.record.get("precision", "float32"),
        }
        with write_atomically(self.get_bag_path(bag_id)) as path, h5py.File(path, "w") as file:
            file.attrs.update(root_attributes)
            file.create_dataset(index.name, data=index.values).attrs.update(index.attributes)
            for rows, features in blocks:
                shape, order = (len(index.values), features.shape[1]), np.argsort(rows)
                file.require_dataset("features", shape, "f4")[rows[order]] = features[order]

    @property
    def _archive_root(self) -> Path:
        """Hidden, so that `directory` has one visible features directory for each encoder."""
        return self.directory / f".earlier_{self.encoder_name}"

    def _describe_difference(self, attributes: Mapping[str, Any]) -> str:
        stored = json.loads(attributes["settings"]) | {"encoder": self.encoder_name}
        return describe_record_difference(stored, self.record)

    def _matches_fingerprints(self, path: Path, source_fingerprint: str) -> bool:
        attributes = _read_root_attributes(path)
        stored = attributes.get(RECIPE_KEY), attributes.get("source")
        return stored == (self.recipe, source_fingerprint)


def save_image(image: Image.Image, path: Path) -> Path:
    """Write a JPEG at `path`, or beside it if another writer's file is there. Return its path."""
    buffer = io.BytesIO()
    # Without chroma subsampling, one-pixel lines stay legible.
    image.save(buffer, "JPEG", quality=90, subsampling=0)
    jpeg, default_path, trailer_length = buffer.getvalue(), path, len(_append_checksum(b""))
    for number in count(1):
        existing = path.read_bytes() if path.is_file() else None
        if existing == jpeg:  # Release 0.1.0 appended no checksum.
            return path
        if not lexists(path) or (
            existing and existing == _append_checksum(existing[:-trailer_length])
        ):
            break
        path = default_path.with_suffix(f".bagshift-{number}.jpg")
    with write_atomically(path) as temporary:
        temporary.write_bytes(_append_checksum(jpeg))
    return path


def is_output_path(path: Path) -> bool:
    """Return whether `extract` or `predict` wrote `path`, so that it is never taken for input."""
    predictions_directory = path.parent if path.name == MAPS_DIRECTORY else path
    if lexists(predictions_directory / PREDICTION_RECORDS_DIRECTORY):
        return True
    if path.name in (THUMBNAILS_DIRECTORY, CONTOURS_DIRECTORY, CONTACT_SHEET_FILE):
        return any(path.parent.glob(f"{FEATURES_PREFIX}*/"))
    return (
        path.name.startswith(FEATURES_PREFIX)
        and path.is_dir()
        and all(entry.suffix == ".h5" for entry in path.glob("[!.]*"))
    )


def _append_checksum(jpeg: bytes) -> bytes:
    return jpeg + CHECKSUM_MARKER + xxhash.xxh3_64_digest(jpeg)


def _read_root_attributes(path: Path) -> dict[str, Any]:
    """Return the root attributes of a bag that `extract` wrote, or {} for any other path."""
    try:
        with h5py.File(path, "r") as file:
            attributes = dict(file.attrs) if RECIPE_KEY in file.attrs else {}
    except OSError:
        return {}
    if attributes:
        check_format_version(int(attributes[EXTRACTION_KEY]), EXTRACTION_FORMAT, path)
    return attributes
