"""The time and memory of calibration and prediction, on generated slides."""

import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
import timm
import torch
from timm.models._hub import save_for_hf

import bagshift
from bagshift.early_exit.model_check import check_model
from bagshift.early_exit.rule import Rule
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.base import MILModel
from bagshift.models.catalogue import build
from bagshift.models.fingerprinting import compute_fingerprint
from bagshift.slides.encoders import PatchEncoder
from bagshift.slides.settings import ExtractSettings
from bagshift.slides.tiled import Extractor
from benchmarks import common
from benchmarks.extraction import write_slide
from benchmarks.stopping.replay import Results
from benchmarks.stopping.risk import load_held_out_slides

LARGE_SLIDE_SIDE = 160
"""In patches: 25,600 in all, so that a round ends at exactly 1%."""
BATCHED_SLIDE_COUNT, BATCH_SIZE = 200, 128


def measure_cpu_time(function: Callable[..., object], *args: object, **kwargs: object) -> float:
    """Return the seconds of all threads, which other processes disturb less than wall time."""
    start = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - start


def measure_calibration_cost() -> Results:
    torch.manual_seed(0)
    encoder, head = torch.nn.Linear(common.FEATURE_DIM, 256), torch.nn.Linear(256, 2)
    large, small = common.CAMELYON_PATCH_COUNT, common.PANDA_PATCH_COUNT

    def predict_centred(features: torch.Tensor) -> torch.Tensor:
        return head(encoder(features - features.mean(dim=0)).relu().mean(dim=0))

    def predict_mean(features: torch.Tensor) -> torch.Tensor:
        return 9 * features[:, :2].mean(dim=0)

    cases = {
        "attention, 5,137 patches": (common.make_model(), 40, large),
        "attention, 512 patches": (common.make_model(), 200, small),
        "TransMIL, 512 patches": (common.make_model("transmil"), 4, small),
        "a function that shares nothing, 5,137 patches": (predict_centred, 8, large),
        "a trivial function, 512 patches": (predict_mean, 100, small),
    }
    for name, (model, slide_count, patch_count) in cases.items():
        with TemporaryDirectory() as temporary:
            cohort = common.write_cohort(Path(temporary), slide_count, patch_count, "CLAM")
            bagshift.audit(model, cohort.subset(cohort.ids[:2]), draws=1)
            audit_seconds = measure_cpu_time(bagshift.audit, model, cohort)
            ratio = measure_cpu_time(bagshift.calibrate, model, cohort, 0.4) / audit_seconds
        yield f"Calibration over a default audit (at most 2×): {name}", f"{ratio:.2f}×"


def measure_calibration_memory() -> Results:
    rng = np.random.default_rng(0)
    bags = [
        bagshift.Bag(f"s{n}", rng.normal(size=(5000, 8)), rng.random((5000, 2))) for n in range(20)
    ]
    cohort = bagshift.Cohort.of(bags, patients=[bag.id for bag in bags])
    for class_count in (250, 1000):
        model = build("attention", 8, class_count, hidden=16, attention=8).eval()
        with patch("bagshift.early_exit.calibration.logger"):  # Every class lacks patients.
            tracemalloc.start()
            bagshift.calibrate(model, cohort, 0.1)
            _, peak_bytes = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        label = f"Calibration's peak allocation: {class_count:,} classes, 20 slides"
        yield label, f"{peak_bytes / 1e6:.0f} MB"


def measure_model_check() -> Results:
    layers = torch.nn.Sequential(torch.nn.Linear(common.FEATURE_DIM, 512), torch.nn.Linear(512, 2))
    cohort = bagshift.Cohort.of([common.make_bag(64)], patients=["patient"])
    functions = {"attention": common.make_model(), "a function": lambda x: 9 * layers(x).mean(0)}
    for name, function in functions.items():
        rule, model = calibrate_quietly(function, cohort), wrap_model(function)
        check_model(model, rule)
        calls = [
            partial(compute_fingerprint, model, rule.n_features),
            partial(check_model, model, rule),
        ]
        seconds = [min(measure_cpu_time(call) for _ in range(5)) for call in calls]
        yield (
            f"A repeated model check against the fingerprint: {name}",
            common.format_speedup(*seconds),
        )


def calibrate_quietly(model: object, cohort: bagshift.Cohort) -> Rule:
    """Return a rule from too few patients, whose limits the caller sets or does not use."""
    with patch("bagshift.early_exit.calibration.logger"):
        return bagshift.calibrate(model, cohort, 0.4)


def make_constant_model(
    directory: Path, encoder: Path, **settings: object
) -> tuple[MILModel, Rule]:
    """Return a model whose margin is always 1, so that its evidence is about the patches read."""
    slide = write_slide(directory / "calibration.tiff", 2, mpp=0.25)
    features = bagshift.extract(
        slide, directory / "calibration", encoder=encoder, **settings
    ).features
    cohort = bagshift.Cohort.of(bagshift.load_cohort(features), patients=["patient"])
    model = build("attention", cohort["calibration"].features.shape[1], 2).eval()
    model.head.load_state_dict({"weight": 0 * model.head.weight, "bias": torch.arange(2.0)})
    return model, calibrate_quietly(model, cohort).model_copy(update={"input_range": None})


def measure_slide_file_cost() -> Results:
    """Time `predict_all` and `extract` in full, each with the slide's opening, mask and images.

    The loading of the encoder is subtracted. Its input is 112 pixels wide, so that the extraction
    takes minutes. That makes the fixed costs of `predict_all` weigh more than at 224.
    """
    with TemporaryDirectory() as temporary:
        directory, encoder = Path(temporary), Path(temporary, "resnet18")
        network = timm.create_model(
            "resnet18", pretrained_cfg_overlay={"input_size": (3, 112, 112)}
        )
        save_for_hf(network, encoder, safe_serialization=True)
        model, rule = make_constant_model(directory, encoder)
        rule = rule.model_copy(update={"limits": (250, 250)})
        slide = write_slide(directory / "large.tiff", LARGE_SLIDE_SIDE, mpp=0.25)
        load_seconds = measure_cpu_time(
            lambda: Extractor.load(ExtractSettings(encoder=encoder)).record
        )
        seconds = measure_cpu_time(
            bagshift.predict_all, model, slide, directory / "answers", rule, encoder=encoder
        )
        full_seconds = measure_cpu_time(
            bagshift.extract, slide, directory / "bags", encoder=encoder
        )
        [answer] = pd.read_csv(directory / "answers/answers.csv").itertuples()
    seconds, full_seconds = seconds - load_seconds, full_seconds - load_seconds
    yield (
        f"predict against extract, {answer.patches_read:,} of {answer.patches:,} patches (50×)",
        f"{full_seconds / seconds:.1f}× ({seconds:.1f} s of CPU, against {full_seconds:.0f} s)",
    )


def describe_batches(sizes: list[int]) -> str:
    return f"{np.mean(sizes) / BATCH_SIZE:.1%} full, in {len(sizes):,} batches of {BATCH_SIZE}"


def measure_slide_file_batches() -> Results:
    """Use a GPU's batch size on small slide files, of which the rule reads 45 patches each."""
    sizes, encode_batch = [], PatchEncoder.__call__

    def encode_and_record(encoder: PatchEncoder, batch: torch.Tensor, *args: str) -> torch.Tensor:
        if args:  # Only the pool gives a precision, and the probe on loading gives none.
            sizes.append(len(batch))
        return encode_batch(encoder, batch, *args)

    with TemporaryDirectory() as temporary:
        directory, encoder = Path(temporary), Path(temporary, "encoder")
        save_for_hf(timm.create_model("test_resnet"), encoder, safe_serialization=True)
        model, rule = make_constant_model(directory, encoder, input_px=32, patch_px=32)
        rule = rule.model_copy(update={"limits": (40, 40)})
        slide = write_slide(directory / "slide.tiff", 2, mpp=0.25)
        (directory / "slides").mkdir()
        for number in range(BATCHED_SLIDE_COUNT):
            (directory / f"slides/{number}.tiff").hardlink_to(slide)
        with patch.object(PatchEncoder, "__call__", encode_and_record):
            bagshift.predict_all(
                model,
                directory / "slides",
                directory / "out",
                rule,
                encoder=encoder,
                batch_size=BATCH_SIZE,
            )
    yield (
        f"Batches on {BATCHED_SLIDE_COUNT} generated slide files (at least 90%)",
        describe_batches(sizes),
    )


def measure_lazy_bag_batches(data_directory: Path) -> Results:
    """Use real slides' rounds, with an encoder that returns the stored features."""
    directory, sizes = data_directory / "tcga_brca_maps", []
    cohort, model = (
        load_held_out_slides(directory),
        bagshift.load_model(directory / "models/cancer.pt"),
    )
    rule = bagshift.calibrate(model, cohort.subset(cohort.ids[BATCHED_SLIDE_COUNT:]), 0.05)

    def encode_batch(features: np.ndarray) -> np.ndarray:
        sizes.append(len(features))
        return features

    bags = (
        bagshift.LazyBag(bag.id, bag.coords, read_patches=bag.features.__getitem__)
        for bag in cohort.subset(cohort.ids[:BATCHED_SLIDE_COUNT])
    )
    with TemporaryDirectory() as temporary:
        bagshift.predict_all(model, bags, temporary, rule, encode_batch=encode_batch)
    yield (
        f"Batches on {BATCHED_SLIDE_COUNT} breast slides as LazyBags (at least 90%)",
        describe_batches(sizes),
    )
