"""The stored identity of a model. This module does not import torch."""

import numpy as np

from bagshift.core.errors import format_names
from bagshift.core.hashing import hash_json
from bagshift.core.settings import Settings

type ProbeOutputs = tuple[float, ...] | None

PROBE_TOLERANCE = 1e-4
"""Allowed difference between probe outputs, relative to the largest output."""
PROBE_TOLERANCE_WITH_WEIGHTS = 2e-2
"""The same when the weights are known to match, which allows for reduced GPU precision."""
WEIGHTS_LABEL = "parameters and buffers"


class CodeFingerprint(Settings):
    """Hashes of the user's code, without comments, docstrings, paths and line numbers."""

    python: str
    """The Python version that `bytecode` is specific to."""
    bytecode: str
    source: str | None
    """Independent of the Python version. None if some source is missing or edited since import."""

    def differs_from(self, other: CodeFingerprint) -> bool:
        """Whether the code is known to differ."""
        is_same_python = self.python == other.python
        if is_same_python and self.bytecode == other.bytecode:
            return False
        if self.source is not None and other.source is not None:
            return self.source != other.source
        return is_same_python


class ModelFingerprint(Settings):
    """Identifies a model by its weights, source, attributes and outputs on fixed bags.

    `bagshift.models.fingerprinting.compute_fingerprint` creates it. Rules of format 1 hold only
    `name`, `weights` and `probe`.
    """

    name: str
    """Used in messages, and never compared."""
    weights: str | None
    """The result of `hash_weights`. None if the model has no constant `state_dict`."""
    probe: tuple[ProbeOutputs, ...] = ()
    """The outputs on each probe bag, or None where the call fails. Empty for built-in models."""
    code: CodeFingerprint | None = None
    attributes: dict[str, str] | None = None
    """A hash of the values of each `Class.attribute` and each variable that the code references."""
    libraries: str | None = None
    """A hash of the third-party files that define parts of the model. Only `cache_key` uses it."""
    is_complete: bool = False
    """Whether these fields cover everything that the outputs can depend on."""

    @property
    def is_identifiable(self) -> bool:
        """Whether it can distinguish the model from another, as a stopping rule requires."""
        return self.is_complete or self.weights is not None or any(self.probe)

    @property
    def cache_key(self) -> str | None:
        """A key for cached outputs. None if they must be recomputed in every run."""
        if not self.is_complete or self.code is None:
            return None
        # Rounding to 4 digits removes the differences between devices and thread counts.
        probe = [outputs and [f"{value:.3e}" for value in outputs] for outputs in self.probe]
        return hash_json([self.weights, self.code.bytecode, self.attributes, self.libraries, probe])

    def describe_difference(self, other: ModelFingerprint) -> str:
        """Return a phrase that completes "this model has ...", or "" if `other` is the same model.

        A field or an attribute that only one fingerprint has is not compared: it comes from
        another release of BagShift or of a library.
        """
        attributes, other_attributes = self.attributes or {}, other.attributes or {}
        changed_labels = sorted(
            label
            for label in attributes.keys() & other_attributes.keys()
            if attributes[label] != other_attributes[label]
        )
        if self.weights != other.weights:
            return "other weights, or another stored threshold"
        if WEIGHTS_LABEL in changed_labels:
            return "other weights or buffers"
        differences = []
        if self.code and other.code and self.code.differs_from(other.code):
            differences.append("other source code")
        elif changed_labels:
            differences.append(f"other values of {format_names(changed_labels)}")
        if not all(map(self._are_outputs_close, self.probe, other.probe, strict=False)):
            differences.append("other outputs on the same features")
        return ", and ".join(differences)

    def _are_outputs_close(self, expected: ProbeOutputs, actual: ProbeOutputs) -> bool:
        if expected is None or actual is None or len(expected) != len(actual):
            return expected == actual
        tolerance = PROBE_TOLERANCE if self.weights is None else PROBE_TOLERANCE_WITH_WEIGHTS
        return bool(np.allclose(expected, actual, rtol=0, atol=tolerance * np.abs(expected).max()))
