"""Matching the references in a table to slides. One reference can cover several slides."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import cached_property

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.features.discovery import resolve_slide_id
from bagshift.data.tables.patients import PATIENT_BARCODE, normalize_barcode, parse_barcode_patient

UUID_SUFFIX = re.compile(r"[._-][0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", re.IGNORECASE)
TCGA_SAMPLE_BARCODE = re.compile(r"TCGA-\w\w-\w{4}-\d\d[A-Z]?")


def is_group_barcode(text: str) -> bool:
    """Return whether `text` is a patient or sample barcode, which can cover several slides."""
    return bool(
        PATIENT_BARCODE.fullmatch(text) or TCGA_SAMPLE_BARCODE.fullmatch(normalize_barcode(text))
    )


class SlideIndex:
    """Looks up `slide_ids` by the references that tables use: ids, paths and barcodes."""

    def __init__(self, slide_ids: Collection[str]) -> None:
        self.slide_ids = slide_ids

    def find_slides(self, reference: str) -> list[str]:
        """Return the matching slide, or all slides under a patient or sample barcode, or [].

        Raises:
            InputError: if a reference to a single slide matches several.
        """
        name = resolve_slide_id(reference, self.slide_ids)
        # Spreadsheets convert numeric ids to floats, and file names may lack GDC's UUID.
        for variant in (name, re.sub(r"^(\d+)\.0$", r"\1", name), UUID_SUFFIX.sub("", name)):
            if variant in self.slide_ids:
                return [variant]
        matches = self._slides_by_nfkc.get(unicodedata.normalize("NFKC", name))
        matches = matches or self._find_by_barcode(name)
        if len(matches) > 1 and not is_group_barcode(name):
            raise InputError(
                f"{reference!r} could be any of {format_names(matches)}. Write the full slide id."
            )
        return matches

    def resolve_slides(self, reference: str) -> list[str]:
        """As `find_slides`, but return an unknown reference without directory and extension."""
        return self.find_slides(reference) or [resolve_slide_id(reference, self.slide_ids)]

    def has_patient(self, barcode: str) -> bool:
        return parse_barcode_patient(barcode) in self._barcodes_by_patient

    def matches_any(self, references: Iterable[str]) -> bool:
        """Return whether any of `references` matches a slide, even ambiguously."""
        try:
            return any(map(self.find_slides, references))
        except InputError:
            return True

    @cached_property
    def _slides_by_nfkc(self) -> dict[str, list[str]]:
        """macOS decomposes accents in file names, and spreadsheets compose them."""
        slides: dict[str, list[str]] = {}
        for slide_id in self.slide_ids:
            slides.setdefault(unicodedata.normalize("NFKC", slide_id), []).append(slide_id)
        return slides

    @cached_property
    def _barcodes_by_patient(self) -> dict[str, dict[str, str]]:
        """For each patient, the normalized barcode of each slide id."""
        patients: dict[str, dict[str, str]] = {}
        for slide_id in self.slide_ids:
            if match := PATIENT_BARCODE.search(slide_id):
                barcodes = patients.setdefault(parse_barcode_patient(slide_id), {})
                barcodes[slide_id] = normalize_barcode(slide_id[match.start() :])
        return patients

    def _find_by_barcode(self, name: str) -> list[str]:
        prefix = normalize_barcode(name)
        # The prefix must end at a separator, except that a vial letter follows a sample number.
        is_sample = TCGA_SAMPLE_BARCODE.fullmatch(prefix)
        barcodes = self._barcodes_by_patient.get(parse_barcode_patient(name), {})
        matches = {
            slide_id: barcode
            for slide_id, barcode in barcodes.items()
            if barcode.startswith(prefix)
            and (is_sample or not barcode[len(prefix) :][:1].isalnum())
        }
        if len(set(matches.values())) < len(matches):
            raise InputError(
                f"The files of {name!r} contain one slide twice: {format_names(matches)}. Give "
                f"{Parameter('features')} a directory with one file for each slide."
            )
        return list(matches)
