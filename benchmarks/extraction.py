"""Extraction: the reader against its peers, the whole against the encoder, and peak memory."""

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import imagecodecs
import numpy as np
import psutil
import tifffile
import timm
import torch
from openslide import OpenSlide
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from timm.models._hub import save_for_hf
from torchvision import transforms

from bagshift.core.devices import limit_torch_threads
from bagshift.slides.encoder_pool import CPU_BATCH_SIZE
from bagshift.slides.encoders import PatchEncoder
from bagshift.slides.extraction import extract
from bagshift.slides.settings import ExtractSettings
from bagshift.slides.tiled import Extractor
from benchmarks.common import describe_cpu, measure_interleaved

type Rows = Iterator[tuple[str, str]]

PATCH_PX, TILE_PX, INPUT_PX = 256, 240, 224
"""As in Aperio's files, tiles do not align with patches."""
SMALL_SIDE, LARGE_SIDE = 48, 152
"""In patches: 2,304 in all, and ten times as many."""
WIDE_COLUMN_COUNT = 782
"""Patches across 200,000 pixels."""
SAMPLE_SIZE, ROUND_COUNT = 144, 2

EXTRACT_SCRIPT = """
import sys
from bagshift.slides.extraction import extract

slide, encoder, output_directory = sys.argv[1:]
# A small input shortens the encoder's work, whose memory does not depend on the slide's size.
assert extract(slide, output_directory, encoder=encoder, input_px=32, device="cpu").written
"""


def write_slide(
    path: Path,
    column_count: int,
    row_count: int | None = None,
    downsamples: Sequence[int] = (1, 4, 16),
    mpp: float = 0.5,
) -> Path:
    """Write a JPEG pyramid that is all tissue, with this many patches across and down."""
    texture = np.random.default_rng(0).normal((200, 120, 170), 25, (TILE_PX // 4, TILE_PX // 4, 3))
    tile = Image.fromarray(texture.clip(0, 255).astype(np.uint8)).resize((TILE_PX, TILE_PX))
    jpeg = imagecodecs.jpeg8_encode(np.asarray(tile), level=80)
    step = round(PATCH_PX * 0.5 / mpp)
    with tifffile.TiffWriter(path) as writer:
        for downsample in downsamples:
            width, height = (
                n * step // downsample for n in (column_count, row_count or column_count)
            )
            writer.write(
                itertools.repeat(jpeg, -(-width // TILE_PX) * -(-height // TILE_PX)),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(TILE_PX, TILE_PX),
                compression="jpeg",
                photometric="ycbcr",
                subfiletype=int(downsample > 1),
                resolution=(1e4 / mpp / downsample,) * 2,
                resolutionunit="centimeter",
            )
    return path


class ReadOnlyEncoder(PatchEncoder):
    """Returns one pixel in place of features, so that only reading is timed."""

    def __call__(self, batch: torch.Tensor, precision: str = "float32") -> torch.Tensor:
        return batch[:, 0, 0].float()


def compare_readers(slide_path: Path, extractor: Extractor) -> Rows:
    """Patches per second of CPU time on one core, from the file to resized uint8 tensors."""
    import fastslide

    encoder, resize = extractor.encoder, transforms.Resize(INPUT_PX)
    reading_encoder = ReadOnlyEncoder(
        encoder.name, encoder.model, encoder.preprocessing, "head", ""
    )
    reading_extractor = Extractor(extractor.settings, reading_encoder)

    def read_with_openslide(coords: list[list[int]], size: tuple[int, int]) -> None:
        with OpenSlide(slide_path) as handle:
            for corner in coords:
                region = handle.read_region(corner, 0, size).convert("RGB")
                transforms.functional.pil_to_tensor(resize(region))

    def read_with_fastslide(coords: list[list[int]], size: tuple[int, int]) -> None:
        with fastslide.FastSlide.from_file_path(str(slide_path)) as handle:
            for corner in coords:
                pixels = handle.read_region(tuple(corner), 0, size).numpy()
                encoder.preprocessing.prepare_image(np.require(pixels, requirements="W"))

    with limit_torch_threads(1), reading_extractor.open(slide_path, "cpu") as slide:
        size = (int(slide.footprint),) * 2
        scattered_rows = np.sort(np.random.default_rng(0).permutation(len(slide))[:SAMPLE_SIZE])
        samples = {"adjacent": np.arange(min(len(slide), 768)), "scattered": scattered_rows}
        for order, rows in samples.items():
            coords = slide.coords[rows].tolist()

            def read_with_bagshift(rows: np.ndarray = rows) -> None:
                with slide.stream_features(rows) as blocks:
                    list(blocks)

            readers = {
                "BagShift": read_with_bagshift,
                "fastslide": lambda coords=coords: read_with_fastslide(coords, size),
                "an OpenSlide loop": lambda coords=coords: read_with_openslide(coords, size),
            }
            seconds = np.min([list(map(measure_cpu_time, readers.values())) for _ in range(3)], 0)
            rate, *peer_rates = len(rows) / seconds
            for name, peer_rate in zip(list(readers)[1:], peer_rates, strict=True):
                yield (
                    f"Reading {order} 40× patches, against {name}",
                    format_rates(rate, peer_rate),
                )


def measure_cpu_time(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def format_rates(rate: float, baseline_rate: float) -> str:
    return f"{rate / baseline_rate:.2f}× ({rate:,.0f} against {baseline_rate:,.0f} patches/s)"


def compare_with_encoder(slide_path: Path, extractor: Extractor, directory: Path) -> Rows:
    """Wall time from file to file, against a read-then-encode loop and the encoder alone."""
    model, patch_count = extractor.encoder.model, SMALL_SIDE**2
    loop_model = timm.create_model(
        f"local-dir:{extractor.settings.encoder}", pretrained=True, num_classes=0
    ).eval()
    transform = create_transform(**resolve_model_data_config(loop_model))
    offsets = range(0, SMALL_SIDE * PATCH_PX, PATCH_PX)
    coords = [(x, y) for y in offsets for x in offsets][:SAMPLE_SIZE]
    images = torch.randn(SAMPLE_SIZE, 3, INPUT_PX, INPUT_PX).to(memory_format=torch.channels_last)
    forward = torch.inference_mode()(model.forward)

    @torch.inference_mode()
    def run_loop() -> None:
        with OpenSlide(slide_path) as handle:
            for batch in itertools.batched(coords, 32, strict=False):
                regions = (handle.read_region(corner, 0, (PATCH_PX, PATCH_PX)) for corner in batch)
                loop_model(torch.stack([transform(region.convert("RGB")) for region in regions]))

    def encode_batch_per_core() -> None:
        with (
            extractor.create_pool("cpu") as pool,
            pool.map(forward, images.split(CPU_BATCH_SIZE)) as results,
        ):
            list(results)

    def run_extraction() -> None:
        output_directory = tempfile.mkdtemp(dir=directory)
        assert extract(slide_path, output_directory, extractor.settings, device="cpu").written

    strategies = [
        encode_batch_per_core,
        lambda: list(map(forward, images.split(CPU_BATCH_SIZE))),
        lambda: list(map(forward, images.split(32))),
    ]
    loop_seconds, *strategy_seconds = measure_interleaved([run_loop, *strategies], ROUND_COUNT)
    encode = strategies[int(np.argmin(strategy_seconds))]
    # Both sides get as many patches, since a short burst runs faster than a long one.
    seconds, encoder_seconds = measure_interleaved(
        [run_extraction, lambda: [encode() for _ in range(patch_count // SAMPLE_SIZE)]], ROUND_COUNT
    )
    rate = patch_count / seconds
    yield (
        "Extraction, file to file, against ResNet-18 alone (at least 0.85×)",
        format_rates(rate, patch_count / encoder_seconds),
    )
    yield (
        "Extraction against a read-then-encode loop",
        format_rates(rate, SAMPLE_SIZE / loop_seconds),
    )


def measure_peak_memory(slide_path: Path, encoder: Path, output_directory: Path) -> float:
    """Return peak RSS in MB. It is sampled, since a child inherits its parent's peak counter."""
    peak_bytes = 0
    command = [sys.executable, "-c", EXTRACT_SCRIPT, slide_path, encoder, output_directory]
    with psutil.Popen(command) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "extraction")
    return peak_bytes / 1e6


def measure_lazy_reading(pyramid: Path, single_level: Path, extractor: Extractor) -> Rows:
    """The CPU time of reading part of a large slide, in units of one encoded patch."""

    def measure_stages(path: Path, *requests: np.ndarray) -> np.ndarray:
        timestamps = [time.process_time()]
        with extractor.open(path, "cpu") as slide:
            slide.check_not_empty()
            timestamps.append(time.process_time())
            for rows in requests:
                slide.features(rows)
                timestamps.append(time.process_time())
        return np.diff(timestamps)

    rows = np.random.default_rng(0).permutation(np.arange(SAMPLE_SIZE, LARGE_SIDE**2))
    masking, _, adjacent, scattered = measure_stages(
        pyramid, rows[-1:], np.arange(SAMPLE_SIZE), rows[:SAMPLE_SIZE]
    )
    [flat_masking], patch_seconds = measure_stages(single_level), adjacent / SAMPLE_SIZE
    yield (
        f"Opening and masking a slide of {LARGE_SIDE**2:,} patches, in patches encoded",
        f"{masking / patch_seconds:.0f}; {flat_masking / patch_seconds:.0f} without a pyramid",
    )
    yield "Reading and encoding scattered patches against adjacent", f"{scattered / adjacent:.2f}×"


def run() -> Rows:
    yield "CPU", describe_cpu()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        # Speed does not depend on the weights' values, so nothing is downloaded.
        encoder = directory / "resnet18"
        save_for_hf(timm.create_model("resnet18"), encoder, safe_serialization=True)
        extractor = Extractor.load(ExtractSettings(encoder=str(encoder)))
        uncropped = Extractor.load(ExtractSettings(encoder=str(encoder), crop_share=1))
        yield from compare_readers(write_slide(directory / "40x.tiff", 96, mpp=0.25), uncropped)

        small = write_slide(directory / "small.tiff", SMALL_SIDE)
        large = write_slide(directory / "large.tiff", LARGE_SIDE)
        wide = write_slide(directory / "wide.tiff", WIDE_COLUMN_COUNT, 8)
        yield from compare_with_encoder(small, extractor, directory)
        peaks = [
            measure_peak_memory(path, encoder, directory / "bags") for path in (small, large, wide)
        ]
        yield (
            f"Peak memory: {SMALL_SIDE**2:,} patches; {LARGE_SIDE**2:,}; 200,000 pixels wide",
            "; ".join(f"{peak:.0f} MB" for peak in peaks),
        )
        single_level = write_slide(directory / "flat.tiff", LARGE_SIDE, downsamples=(1,))
        yield from measure_lazy_reading(large, single_level, extractor)
