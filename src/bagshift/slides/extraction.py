"""`extract`: from a directory of slides, or of cases of ordinary images, to feature files."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import batched, chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bagshift.core.devices import resolve_device
from bagshift.core.errors import InputError, import_extra
from bagshift.core.output_directory import OutputDirectory
from bagshift.core.parameters import Parameter
from bagshift.core.progress import track_progress
from bagshift.parallel import Compute, parse_device_name
from bagshift.slides.settings import ExtractSettings

logger = logging.getLogger("bagshift")

EXTRA_MODULES = ("openslide", "imagecodecs", "pydicom", "simplejpeg", "skimage", "tifffile", "timm")
MAX_SOURCES_PER_JOB = 8
MIN_JOBS_PER_WORKER = 4


@dataclass(frozen=True)
class Extraction:
    """The result of `extract`."""

    features: Path
    """The directory of feature files."""
    written: list[str]
    """The ids that this run encoded."""
    skipped: list[str]
    """The ids that already had a bag from the same source, settings and weights."""
    failed: dict[str, str]
    """The cause for each id that could not be extracted. These have no feature file."""
    ignored: list[Path]
    """Files that are neither part of a slide nor an image of a case."""
    earlier: list[Path]
    """Directories of archived bags: those of other settings or weights, or of changed sources."""
    displaced: list[Path]
    """Images that took another name, because another writer's file has their default one."""
    contact_sheet: Path | None
    """An image of the tissue masks, with likely failures first. None if no slide was masked."""


def extract(
    source: str | Path,
    out: str | Path,
    settings: ExtractSettings | None = None,
    compute: Compute | None = None,
    *,
    encoder: str | Path | None = None,
    device: str | Sequence[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **overrides: Any,
) -> Extraction:
    """Write one feature file for each slide or case. A second run resumes in `out`.

    For example, `extract("slides", "bags", encoder="hf-hub:MahmoodLab/UNI2-h", patch_px=512)`.

    Args:
        source: a slide, a directory of slides, or a directory with one subdirectory of images for
            each case.
        out: the directory for the features, thumbnails, contours and contact sheet.
        settings: all settings as one object, in place of `encoder` and `overrides`.
        compute: `device`, `workers` and `scheduler` as one object.
        encoder: hf-hub:OWNER/NAME[@REVISION], or a model's directory.
        device: auto, cpu, cuda, cuda:N or mps. With several GPUs, as a sequence or as
            "cuda:0,cuda:1", each gets its own process and its own slides.
        workers: the number of local processes.
        scheduler: a Dask scheduler's address.
        **overrides: any field of `ExtractSettings`, such as `mpp`, `mpp_table`, `coords`,
            `mask_method` or `precision`.

    Returns:
        The outcome for each id. A source that fails is listed in `failed`, and the others finish.

    Raises:
        InputError: if the settings, the encoder, `source` or `out` cannot be used.
    """
    settings = _merge_settings(settings, encoder, overrides)
    compute, devices = _merge_compute(compute, device, workers, scheduler)
    require_slides_extra()
    from bagshift.slides.encoder_loading import resolve_encoder_location
    from bagshift.slides.jobs import ExtractionJob, get_run_extractor
    from bagshift.slides.output import CONTACT_SHEET_FILE, ExtractionOutput, save_image
    from bagshift.slides.previews import render_contact_sheet
    from bagshift.slides.sources import find_sources
    from bagshift.slides.tiled import release_shared_extractor

    sources, ignored = find_sources(Path(source).absolute(), settings)
    bag_ids = [bag_source.id for bag_source in sources]
    settings = settings.model_copy(
        update={
            "encoder": resolve_encoder_location(settings.encoder),
            "coords": settings.coords and settings.coords.absolute(),
        }
    )
    out, run_id = Path(out).resolve(), uuid.uuid4().hex
    try:
        # Cases have no mask, so they keep the fingerprint that earlier releases gave them.
        use_otsu = sources[0].is_case
        output = ExtractionOutput(out, get_run_extractor(settings, run_id, use_otsu).record)
        with OutputDirectory(out, "features").lock(), TemporaryDirectory() as lock_directory:
            uses_default_mask = not (use_otsu or settings.mask_method or settings.coords)
            if uses_default_mask and (use_otsu := output.continues_legacy_extraction()):
                output = ExtractionOutput(out, get_run_extractor(settings, run_id, True).record)
                logger.warning(
                    "Warning: %s was begun with Otsu's tissue mask, so this run uses it too. Ink "
                    "or DAB can make it lose tissue. Set mask_method to optical_density to encode "
                    "every slide again, or to otsu to keep it.",
                    output.features_directory,
                )
            # Releases up to 0.2.0 gave a.ome.tiff the id "a.ome".
            ids_by_stem = {slide.path.stem: slide.id for slide in sources if slide.path.is_file()}
            for stem in ids_by_stem.keys() - set(bag_ids):
                output.rename_bag(stem, ids_by_stem[stem])
            output.archive_stale_bags(set(bag_ids))

            job = ExtractionJob(run_id, settings, use_otsu, output, devices, Path(lock_directory))
            if compute.is_distributed:
                job_size = len(sources) // (MIN_JOBS_PER_WORKER * compute.workers)
                job_size = 1 if compute.scheduler else min(max(job_size, 1), MAX_SOURCES_PER_JOB)
                job_sources = batched(sources, job_size, strict=False)
                results = (
                    outcome for outcome in chain.from_iterable(compute.map(job, job_sources))
                )
            else:
                results = job.extract_sources(sources)
            with closing(results):
                progress = track_progress(results, "Extracting", len(bag_ids))
                outcomes = dict(zip(bag_ids, progress, strict=True))
            sheet = render_contact_sheet(
                {name: output.get_image_paths(name)[0] for name in bag_ids}
            )
            contact_sheet = save_image(sheet, out / CONTACT_SHEET_FILE) if sheet else None
            archives = output.prune_archives()
    except OSError as error:
        raise InputError(
            f"Cannot write to {out}: {error}. Finished bags are kept; fix that and run again."
        ) from error
    finally:
        release_shared_extractor()
    return Extraction(
        features=output.features_directory,
        written=[name for name, outcome in outcomes.items() if outcome.written],
        skipped=[
            name for name, outcome in outcomes.items() if not (outcome.written or outcome.failure)
        ],
        failed={name: outcome.failure for name, outcome in outcomes.items() if outcome.failure},
        ignored=ignored,
        earlier=archives,
        displaced=[path for outcome in outcomes.values() for path in outcome.displaced],
        contact_sheet=contact_sheet,
    )


def require_slides_extra() -> None:
    """Raise an `InputError` with the install command, if the extra `slides` is missing."""
    for module in EXTRA_MODULES:
        import_extra(module, "slides")


def _merge_settings(
    settings: ExtractSettings | None, encoder: str | Path | None, overrides: dict[str, Any]
) -> ExtractSettings:
    if settings is not None and not isinstance(settings, ExtractSettings):
        raise InputError(
            f"must be an ExtractSettings, not {settings!r}. Name an encoder with "
            f"{Parameter('encoder')}.",
            parameter="settings",
        )
    if settings is None and encoder is None:
        raise InputError(f"Give {Parameter('encoder')}: hf-hub:OWNER/NAME, or a model's directory.")
    values = (dict(settings) if settings else {}) | (
        {} if encoder is None else {"encoder": encoder}
    )
    return ExtractSettings.parse(values | overrides)


def _merge_compute(
    compute: Compute | None,
    device: str | Sequence[str] | None,
    workers: int | None,
    scheduler: str | None,
) -> tuple[Compute, list[str]]:
    """Return where the jobs run, with at least one worker for each device, and the devices."""
    compute = compute or Compute()
    compute = replace(
        compute,
        workers=compute.workers if workers is None else workers,
        scheduler=scheduler or compute.scheduler,
    )
    names = device if isinstance(device, list | tuple) else str(device or compute.device).split(",")
    devices = list(dict.fromkeys(map(parse_device_name, names or ["auto"])))
    if compute.scheduler is None:  # A cluster's workers may have a GPU that this machine lacks.
        for name in devices:
            resolve_device(name, float32_only=True)
    elif len(devices) > 1:
        raise InputError(
            f"names several devices, but {Parameter('scheduler')} assigns the work. Start one Dask "
            "worker for each GPU, with its own CUDA_VISIBLE_DEVICES.",
            parameter="device",
        )
    return replace(compute, workers=max(compute.workers, len(devices))), devices
