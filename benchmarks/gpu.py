"""Extraction and audits on a GPU, from files, against conventional loops on the same GPU."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import h5py
import numpy as np
import timm
import torch
from openslide import OpenSlide
from timm.data import create_transform, resolve_model_data_config
from timm.models._hub import save_for_hf
from torch.utils.data import DataLoader, Dataset

import bagshift
from bagshift.parallel import count_cores
from bagshift.selection import presets
from bagshift.selection.sampler import Sampler
from bagshift.slides.extraction import extract
from benchmarks import common
from benchmarks.extraction import INPUT_PX, format_rates, write_slide
from tests.reference_implementations import plain_forward

type Rows = Iterator[tuple[str, str]]

POLICIES = presets.get_default_policies()
SLIDE_COUNT, SLIDE_SIDE, PATCH_PX = 8, 96, 512
"""Slides of 96 × 96 patches, each 512 level-0 pixels at 40×."""
LOOP_BATCH_SIZE = 256


class PatchDataset(Dataset):
    """The patches of one slide, read with OpenSlide and transformed with torchvision."""

    def __init__(self, path: Path, transform: torch.nn.Module) -> None:
        self.handle, self.transform = OpenSlide(path), transform

    def __len__(self) -> int:
        return SLIDE_SIDE**2

    def __getitem__(self, index: int) -> torch.Tensor:
        row, column = divmod(index, SLIDE_SIDE)
        region = self.handle.read_region((column * PATCH_PX, row * PATCH_PX), 0, (PATCH_PX,) * 2)
        return self.transform(region.convert("RGB"))


def compare_extraction(directory: Path) -> Rows:
    """A ViT-L/16 in float16. Extraction's time includes loading it, hashing and masking."""
    model = timm.create_model("vit_large_patch16_224", num_classes=0).eval()
    save_for_hf(model, directory / "vit_large", safe_serialization=True)
    (directory / "slides").mkdir()
    paths = [
        write_slide(directory / f"slides/{index}.tiff", SLIDE_SIDE, mpp=0.25)
        for index in range(SLIDE_COUNT)
    ]
    transform, model = create_transform(**resolve_model_data_config(model)), model.cuda()
    images = torch.randn(LOOP_BATCH_SIZE, 3, INPUT_PX, INPUT_PX, device="cuda")
    batch_count = SLIDE_SIDE**2 // LOOP_BATCH_SIZE

    @torch.inference_mode()
    @torch.autocast("cuda", torch.float16)
    def run_encoder() -> None:
        for _ in range(batch_count):
            model(images)
        torch.cuda.synchronize()

    @torch.inference_mode()
    @torch.autocast("cuda", torch.float16)
    def run_data_loader() -> None:
        loader = DataLoader(
            PatchDataset(paths[0], transform),
            LOOP_BATCH_SIZE,
            num_workers=count_cores(),
            pin_memory=True,
            multiprocessing_context="fork",
        )
        features = [model(batch.cuda(non_blocking=True)).float() for batch in loader]
        with h5py.File(directory / "loop.h5", "w") as file:
            file["features"] = torch.cat(features).cpu().numpy()

    def run_extraction() -> None:
        options = {"encoder": directory / "vit_large", "precision": "float16", "device": "cuda"}
        result = extract(directory / "slides", mkdtemp(dir=directory), **options)
        assert len(result.written) == SLIDE_COUNT, result.failed

    seconds = common.measure_interleaved([run_encoder, run_data_loader, run_extraction], 2)
    encoder_rate, loop_rate, rate = np.array([1, 1, SLIDE_COUNT]) * SLIDE_SIDE**2 / seconds
    yield (
        "ViT-L extraction, against a DataLoader loop under autocast",
        format_rates(rate, loop_rate),
    )
    yield (
        "ViT-L extraction, against the encoder alone under autocast",
        format_rates(rate, encoder_rate),
    )


def compare_audit(directory: Path, patch_count: int, slide_count: int) -> Rows:
    """An audit, against a loop of one forward pass for each view, and against the CPU."""
    cohort = common.write_cohort(directory, slide_count, patch_count, "TRIDENT")
    model, forward = common.make_model(), plain_forward(common.make_model().cuda())
    sampler, draws = Sampler(cohort[cohort.ids[0]]), list(map(str, range(10)))
    views = [sampler.whole, *(rows for policy in POLICIES for rows in sampler.views(policy, draws))]
    views = [torch.tensor(rows).cuda() for rows in views]

    @torch.inference_mode()
    def run_loop() -> list[np.ndarray]:
        logits = []
        for slide_id in cohort.ids:
            with h5py.File(directory / f"features/{slide_id}.h5") as file:
                features = torch.from_numpy(file["features"][()]).cuda()
            logits.append(torch.stack([forward(features[rows]) for rows in views]).cpu().numpy())
        return logits

    def run_audit(device: str) -> bagshift.AuditResult:
        return bagshift.audit(model, cohort, POLICIES, bootstrap=0, device=device)

    actual = run_audit("cuda").predictions.query("slide_id == @cohort.ids[0]").filter(like="logit_")
    np.testing.assert_allclose(actual, run_loop()[0], rtol=0, atol=1e-5)
    works = [run_loop, lambda: run_audit("cuda"), lambda: run_audit("cpu")]
    loop_seconds, gpu_seconds, cpu_seconds = np.divide(
        common.measure_interleaved(works, 3), slide_count
    )
    name = f"attention, 41 views, {patch_count:,} patches"
    yield f"{name}, against a loop", common.format_speedup(loop_seconds, gpu_seconds, " a slide")
    yield f"{name}, against the CPU", common.format_speedup(cpu_seconds, gpu_seconds, " a slide")


def run() -> Rows:
    yield "GPU", f"{torch.cuda.get_device_name()}, with {common.describe_cpu()}"
    with TemporaryDirectory() as temporary:
        yield from compare_extraction(Path(temporary))
    for patch_count, slide_count in (
        (common.PANDA_PATCH_COUNT, 200),
        (common.CAMELYON_PATCH_COUNT, 64),
    ):
        with TemporaryDirectory() as temporary:
            yield from compare_audit(Path(temporary), patch_count, slide_count)
