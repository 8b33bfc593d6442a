"""Data leakage detection: which slides and patients shaped a checkpoint, threshold, plan or rule.

A `Provenance` holds hashes, never ids. Anyone who has the hashes can test a guessed id against
them, so they are stored in a sidecar file, and the main file records only that file's digest.
The strings that enter the hashes are part of the stored formats.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from bagshift.core.atomic_io import check_format_version, write_text
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort
from bagshift.data.tables.labels import to_label_key

type Role = Literal["training", "validation", "calibration"]
"""What a slide was used for: fitting weights; selecting a checkpoint, a threshold or a plan; or
calibrating a stopping rule."""
type IdKind = Literal["slide_id", "patient_id"]

FORMAT_VERSION = 1
SIDECAR_SUFFIX = ".provenance.json"
CALIBRATION_HASH_LENGTH = 10
HASHED_COLUMN_COUNT = 32
HASHED_ROW_COUNT = 4
COLUMN_MULTIPLIERS = np.arange(1, 2 * HASHED_COLUMN_COUNT, 2, dtype=np.uint64) ** 11 * np.uint64(
    0x9E3779B97F4A7C15
)


def _hash_entry(kind: str, value: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{kind}\0{value}".encode())


COMPLETE_MARKER = _hash_entry("record", "complete")


@dataclass(frozen=True)
class Provenance:
    """The slides and patients that shaped a model or a rule.

    Attributes:
        hashes: one entry for each id and each slide's features, in each role.
        missing_digests: the digests of sidecar files that were recorded but not found.
    """

    hashes: frozenset[str] = frozenset()
    missing_digests: frozenset[str] = frozenset()

    @classmethod
    def from_ids(cls, role: Role, kind: IdKind, ids: Iterable[str]) -> Self:
        """Record slide or patient ids in `role`."""
        return cls(frozenset(entry for name in ids for entry in _hash_id(role, kind, name)))

    @classmethod
    def from_content_hashes(cls, role: Role, content_hashes: Iterable[str]) -> Self:
        """Record slides in `role`, by the values of `compute_content_hash`."""
        return cls(frozenset(_hash_content(role, value) for value in content_hashes))

    @classmethod
    def from_bag(cls, role: Role, bag: Bag) -> Self:
        """Record the features of each slide in `bag`, also as rounded to bfloat16."""
        content_hashes = (
            compute_content_hash(slide, features)
            for slide in bag.slides
            for features in (slide.features, _round_to_bfloat16(slide.features))
        )
        fingerprints = (_hash_fingerprint(role, slide.fingerprint) for slide in bag.slides)
        return cls(cls.from_content_hashes(role, content_hashes).hashes.union(fingerprints))

    @classmethod
    def from_cohort_ids(cls, role: Role, cohort: Cohort) -> Self:
        """Record the slide ids and the patient ids of `cohort` in `role`."""
        return cls.union(cls.from_ids(role, kind, ids) for kind, ids in list_ids(cohort).items())

    @classmethod
    def from_cohort(cls, role: Role, cohort: Cohort) -> Self:
        """Record the ids and the features of `cohort` in `role`. It reads every bag."""
        bag_records = (cls.from_bag(role, bag) for bag in cohort)
        return cls.union([cls.from_cohort_ids(role, cohort), *bag_records])

    @classmethod
    def from_training(cls, training: Cohort, validation: Cohort) -> Provenance:
        """Return the complete record of a training run."""
        record = cls.from_cohort("training", training) | cls.from_cohort("validation", validation)
        return record.with_complete_marker()

    @classmethod
    def union(cls, provenances: Iterable[Provenance]) -> Self:
        """Combine records of one model. The result is complete if any of them is."""
        parts = list(provenances)
        return cls(
            frozenset[str]().union(*(part.hashes for part in parts)),
            frozenset[str]().union(*(part.missing_digests for part in parts)),
        )

    @classmethod
    def merge_members(cls, provenances: Iterable[Provenance]) -> Self:
        """Combine records of an ensemble's members. The result is complete only if all are."""
        members = list(provenances)
        merged = cls.union(members)
        if all(member.is_complete for member in members):
            return merged
        return cls(merged.hashes - {COMPLETE_MARKER}, merged.missing_digests)

    def __or__(self, other: Provenance) -> Provenance:
        return Provenance.union([self, other])

    def with_complete_marker(self) -> Provenance:
        """Return a copy which asserts that every slide that it does not match was held out."""
        return self | Provenance(frozenset({COMPLETE_MARKER}))

    @property
    def is_complete(self) -> bool:
        """Whether a slide that matches no entry is known to have been held out."""
        return COMPLETE_MARKER in self.hashes

    @property
    def missing_files(self) -> list[str]:
        """The names of the sidecar files that were not found."""
        return sorted(map(_get_sidecar_name, self.missing_digests))

    def match_ids(self, role: Role, kind: IdKind, ids: Iterable[str]) -> list[str]:
        """Return those of `ids` that are recorded in `role`."""
        if not self.hashes:
            return []
        return [name for name in ids if not self.hashes.isdisjoint(_hash_id(role, kind, name))]

    def contains_features(self, role: Role, content_hash: str, fingerprint: str) -> bool:
        """Whether a slide with these hashes of its features is recorded in `role`."""
        entries = _hash_content(role, content_hash), _hash_fingerprint(role, fingerprint)
        return not self.hashes.isdisjoint(entries)

    def write_sidecar(self, directory: Path) -> list[str]:
        """Write the hashes to a file in `directory`, and return the digests for the main file.

        The file is named by its digest, so models with the same slides share it, and renaming a
        checkpoint does not detach it.
        """
        digests = sorted(self.missing_digests)
        if self.hashes:
            text = json.dumps({"format": FORMAT_VERSION, "hashes": sorted(self.hashes)}) + "\n"
            digests.append(xxhash.xxh3_128_hexdigest(text.strip().encode()))
            write_text(directory / _get_sidecar_name(digests[-1]), text)
        return digests

    @classmethod
    def read_sidecars(cls, directory: Path, digests: Iterable[str]) -> Self:
        """Read what `write_sidecar` wrote. An absent or modified file counts as missing."""
        hashes, missing_digests = set[str](), set[str]()
        for digest in digests:
            path = directory / _get_sidecar_name(digest)
            content = path.read_bytes().strip() if path.is_file() else b""
            if xxhash.xxh3_128_hexdigest(content) != digest:
                missing_digests.add(digest)
                continue
            sidecar = json.loads(content)
            check_format_version(sidecar["format"], FORMAT_VERSION, path)
            hashes.update(sidecar["hashes"])
        return cls(frozenset(hashes), frozenset(missing_digests))


def list_ids(cohort: Cohort) -> dict[IdKind, list[str]]:
    """Return the slide ids and the distinct patient ids of `cohort`."""
    return {
        "slide_id": [slide_id for bag_id in cohort.ids for slide_id in cohort.members(bag_id)],
        "patient_id": cohort.table["patient_id"].unique().tolist(),
    }


def compute_content_hash(bag: Bag, features: NDArray[np.float32] | None = None) -> str:
    """Return a hash that a slide keeps when it is renamed, moved, reordered or rounded to float16.

    The hash covers some columns of every row, and a few whole rows. Features whose rows mostly
    repeat, such as one-hot labels, can be equal on unrelated slides, so for those it returns
    `bag.fingerprint`.

    Args:
        bag: the slide.
        features: (N, D), to hash in place of `bag.features`.
    """
    import torch  # It converts to float16 several times faster than NumPy.

    features = bag.features if features is None else features
    with np.errstate(over="ignore"):
        rounded = torch.from_numpy(features[:, :HASHED_COLUMN_COUNT]).half().numpy()
        row_hashes = rounded.view(np.uint16) @ COLUMN_MULTIPLIERS[: rounded.shape[1]]
        order = row_hashes.argsort()
        row_hashes = row_hashes[order]
        if 2 * np.count_nonzero(np.diff(row_hashes)) < len(row_hashes) - 1:
            return bag.fingerprint
        whole_rows = features[order[:HASHED_ROW_COUNT]].astype(np.float16)
    return xxhash.xxh3_128_hexdigest(row_hashes.tobytes() + whole_rows.tobytes())


def _round_to_bfloat16(features: NDArray[np.float32]) -> NDArray[np.float32]:
    import torch

    return torch.from_numpy(features).bfloat16().float().numpy()


def _hash_id(role: Role, kind: IdKind, name: str) -> Iterator[str]:
    """Yield the entries for `name` as written, and as normalised."""
    for variant in (name, to_label_key(name)):
        entry = _hash_entry(f"validation_{kind}" if role == "validation" else kind, variant)
        yield entry[:CALIBRATION_HASH_LENGTH] if role == "calibration" else entry


def _hash_content(role: Role, content_hash: str) -> str:
    if role == "calibration":
        return content_hash[:CALIBRATION_HASH_LENGTH]
    return _hash_entry("likeness" if role == "training" else "validation_likeness", content_hash)


def _hash_fingerprint(role: Role, fingerprint: str) -> str:
    return _hash_entry("fingerprint" if role == "training" else role, fingerprint)


def _get_sidecar_name(digest: str) -> str:
    # The digest comes from a file, so it must not be able to name another directory.
    return Path(digest[:12]).name + SIDECAR_SUFFIX
