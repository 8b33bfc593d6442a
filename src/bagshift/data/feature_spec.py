"""What kind of features a bag holds: encoder, dimension, resolution, patch size and stride."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import Field, PositiveInt

from bagshift.core.errors import InputError
from bagshift.core.settings import Settings
from bagshift.data.bag import Bag

LENGTH_NAMES = {"patch_size": "patch size", "stride": "stride"}
MODEL_KEYS = ("encoder", "revision", "pooling", "patch_px", "target_mpp")
"""The keys of an extraction record that change what a feature vector means to a model."""
IGNORED_KEYS = ("recipe", "precision")
MAX_LENGTH_RATIO = {"px": 1.02, "um": 1.13}
"""Between equal patch sizes. Scanners differ by up to 12% in microns per pixel at one power."""
MAGNIFICATION_RATIO = {"um": 1.9}
"""Between physical patch sizes that no difference of scanner explains."""


class FeatureSpec(Settings):
    """What one or more bags record about their features. What they do not record is not compared.

    Attributes:
        feature_dim: D, the number of features of a patch.
        extraction: the record of the encoder and the tiling.
        lengths: the distinct recorded values of `patch_size_px`, `patch_size_um`, `stride_px` and
            `stride_um`. Pixels are those of level 0, so slides scanned at 20× and 40× differ.
    """

    feature_dim: PositiveInt
    extraction: dict[str, Any] | None = None
    lengths: dict[str, tuple[float, ...]] = Field(default_factory=dict)

    @classmethod
    def from_bag(cls, bag: Bag) -> Self:
        """Return the spec of one slide, or raise an `InputError` if a patient's slides differ."""
        if bag.parts is not None:
            return cls.merge((slide.id, cls.from_bag(slide)) for slide in bag.slides)
        lengths = {}
        for name, length in (("patch_size", bag.stored_footprint), ("stride", bag.stored_step)):
            if length is not None:
                lengths[f"{name}_{bag.unit}"] = (length,)
                if bag.unit == "px" and bag.mpp and not bag.resampled:
                    lengths[f"{name}_um"] = (round(length * bag.mpp, 1),)
        # A bag's fields are already validated, and this runs once for each slide.
        return cls.model_construct(
            feature_dim=bag.features.shape[1], extraction=bag.extraction, lengths=lengths
        )

    @classmethod
    def merge(cls, slide_specs: Iterable[tuple[str, Self]]) -> Self:
        """Return the spec of a cohort, from (slide id, spec) pairs.

        Raises:
            InputError: at the first slide whose features are of another kind than an earlier one's.
        """
        distinct: dict[str, FeatureSpec] = {}
        for slide_id, spec in slide_specs:
            spec.check_same_cohort(slide_id, distinct)
        extraction: dict[str, Any] = {}
        lengths: dict[str, set[float]] = {}
        for member in distinct.values():
            extraction = (member.extraction or {}) | extraction
            for name, values in member.lengths.items():
                lengths.setdefault(name, set()).update(values)
        return cls(
            feature_dim=member.feature_dim,
            extraction=extraction or None,
            lengths={name: tuple(sorted(values)) for name, values in sorted(lengths.items())},
        )

    @classmethod
    def check_one_model(cls, slide_specs: Iterable[tuple[str, Self]]) -> None:
        """Raise an `InputError` if no single model can suit all these (slide id, spec) pairs.

        Unlike `merge`, this allows different tissue masks and strides.
        """
        distinct: dict[str, FeatureSpec] = {}
        for slide_id, spec in slide_specs:
            spec.check_same_cohort(slide_id, distinct, same_tiling=False)

    @property
    def records_encoder(self) -> bool:
        """Whether the features name their encoder."""
        return bool({"encoder", "recipe"} & (self.extraction or {}).keys())

    def describe_rule_difference(self, calibrated: FeatureSpec) -> str:
        """Describe how these features differ from a rule's calibration slides, or return "".

        A rule's bound needs exchangeable bags, so every recorded difference counts.
        """
        return self._describe_difference(calibrated, MAX_LENGTH_RATIO)

    def describe_unverified_encoder(self, bags_record_encoder: bool) -> str:
        """Return a warning if only one of this rule's spec and the new bags names an encoder."""
        if self.records_encoder == bags_record_encoder:
            return ""
        if self.records_encoder:
            name = (self.extraction or {}).get("encoder", "a recorded encoder")
            cause = (
                f"the rule was calibrated on {name}, and these slides record no encoder that "
                "BagShift can compare with it"
            )
        else:
            cause = "the rule's calibration slides recorded no encoder"
        return (
            f"The encoder cannot be checked: {cause}. The rule's bound holds only for features "
            "from the calibration's encoder and tiling."
        )

    def check_same_cohort(
        self, slide_id: str, distinct: dict[str, FeatureSpec], same_tiling: bool = True
    ) -> None:
        """Check this slide's spec against a cohort's `distinct` specs, and add it if it is new.

        Args:
            slide_id: this spec's key in `distinct`, and its name in the error.
            distinct: the distinct specs so far, by the id of each one's first slide.
            same_tiling: whether the tissue mask and the stride must also agree.

        Raises:
            InputError: if the features are of another kind than those of an entry of `distinct`.
        """
        if self in distinct.values():
            return
        describe = self._describe_difference if same_tiling else self._describe_model_difference
        for other_id, other in distinct.items():
            if difference := describe(other):
                raise InputError(
                    f"Slide {slide_id!r} has another encoder or tiling than {other_id!r} "
                    f"({difference}). Extract every slide with the same settings."
                )
        distinct[slide_id] = self

    def check_model(self, slide_id: str, trained: FeatureSpec | None, model_name: str) -> None:
        """Raise an `InputError` if a model was trained on features of another kind.

        The tissue mask and the stride may differ. So may the tool, whose names for encoders are
        then not comparable.
        """
        if trained is not None and (difference := self._describe_model_difference(trained)):
            raise InputError(
                f"Slide {slide_id!r} has other features than {model_name} was trained on "
                f"({difference}). Extract it as the training slides were."
            )

    def _describe_difference(
        self, other: FeatureSpec, max_ratios: Mapping[str, float] = MAGNIFICATION_RATIO
    ) -> str:
        difference = self._describe_record_difference(other)
        return difference or self._describe_length_difference(other, LENGTH_NAMES, max_ratios)

    def _describe_model_difference(self, trained: FeatureSpec) -> str:
        actual, expected = self.extraction or {}, trained.extraction or {}
        same_tool = ("recipe" in actual) == ("recipe" in expected)
        if actual.get("recipe", "") == expected.get("recipe"):
            return ""
        if "recipe" in actual and same_tool:
            actual, expected = ({"pooling": "default"} | record for record in (actual, expected))
        keys = [key for key in MODEL_KEYS if same_tool or key in ("patch_px", "target_mpp")]
        return _describe_changed_keys(actual, expected, keys) or self._describe_length_difference(
            trained, ["patch_size"], MAGNIFICATION_RATIO
        )

    def _describe_record_difference(self, other: FeatureSpec) -> str:
        if self.feature_dim != other.feature_dim:
            return f"{self.feature_dim} features per patch, not {other.feature_dim}"
        actual, expected = self.extraction, other.extraction
        if not actual or not expected:
            return ""
        if ("recipe" in actual) != ("recipe" in expected):
            return "only one was extracted by BagShift, whose tissue mask and grid are its own"
        if actual.get("recipe", "") == expected.get("recipe"):
            return ""
        changed = _describe_changed_keys(actual, expected, sorted(actual.keys() - {*IGNORED_KEYS}))
        return changed or ("other weights or preprocessing" if "recipe" in actual else "")

    def _describe_length_difference(
        self, other: FeatureSpec, names: Iterable[str], max_ratios: Mapping[str, float]
    ) -> str:
        records = [spec.extraction or {} for spec in (self, other)]
        if all({"patch_px", "target_mpp"} <= record.keys() for record in records):
            return ""  # Those keys state the tiling, whatever the scanner's resolution.
        for name in names:
            shared = self.lengths.keys() & other.lengths.keys()
            unit = next((unit for unit in ("um", "px") if f"{name}_{unit}" in shared), "")
            if unit not in max_ratios:
                continue
            expected = other.lengths[f"{name}_{unit}"]
            for actual in self.lengths[f"{name}_{unit}"]:
                closest = min(expected, key=lambda value: max(value / actual, actual / value))
                if max(closest / actual, actual / closest) > max_ratios[unit]:
                    return f"a {LENGTH_NAMES[name]} of {actual:g} {unit}, not {closest:g}"
        return ""


def _describe_changed_keys(
    actual: Mapping[str, Any], expected: Mapping[str, Any], keys: Iterable[str]
) -> str:
    return "; ".join(
        f"{key}={actual[key]}, not {expected[key]}"
        for key in keys
        if key in actual and key in expected and actual[key] != expected[key]
    )
