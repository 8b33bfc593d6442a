"""Unmodified user modules: an audit from files against one plain call per view.

Each row also gives its ratio as a fraction of the built-in attention model's, from the same run.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import torch
import torch.nn.functional as F
import torchmil.models as torchmil
from torch import Tensor, nn

import bagshift
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.selection import presets
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Views
from benchmarks import common
from benchmarks.common import (
    CAMELYON_PATCH_COUNT,
    FEATURE_DIM,
    PANDA_PATCH_COUNT,
    format_speedup,
    measure_interleaved,
    measure_time,
)
from tests.reference_implementations import plain_forward

SELECTORS = presets.add_reference_and_controls(presets.get_default_policies())
AUDIT_SECONDS, LOOP_SECONDS = 5, 1
"""Each side processes as many slides as fit in about this time."""
SLOW_SECONDS = 3
"""A model that takes this long for a slide is timed once."""
TRANSFORMERS = ("Trans", "IIBMIL", "SETMIL")
"""These would add many minutes on large slides, and are timed on the small ones only."""
Forward = Callable[[Tensor, Tensor], Tensor]


class GatedAttention(nn.Module):
    """Takes (N, D), with layer norm, GELU and an MLP head."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(FEATURE_DIM, 512), nn.LayerNorm(512), nn.GELU())
        self.v, self.u, self.w = nn.Linear(512, 256), nn.Linear(512, 256), nn.Linear(256, 1)
        self.head = nn.Sequential(nn.Linear(512, 128), nn.GELU(), nn.Linear(128, 2))

    def forward(self, x: Tensor) -> Tensor:
        h = self.embed(x)
        weights = self.w(torch.tanh(self.v(h)) * torch.sigmoid(self.u(h))).softmax(0)
        return self.head((weights * h).sum(0))


class TupleOutputAttention(nn.Module):
    """In CLAM's style: activations in place, `mm`, and a tuple around the logits."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            nn.Linear(FEATURE_DIM, 512), nn.ReLU(inplace=True), nn.Dropout(0.25)
        )
        self.a = nn.Sequential(nn.Linear(512, 256), nn.Tanh(), nn.Dropout(0.25))
        self.b = nn.Sequential(nn.Linear(512, 256), nn.Sigmoid(), nn.Dropout(0.25))
        self.c, self.head = nn.Linear(256, 1), nn.Linear(512, 2)

    def forward(self, x: Tensor) -> tuple:
        h = self.embed(x)
        raw = torch.transpose(self.c(self.a(h).mul(self.b(h))), 1, 0)
        logits = self.head(torch.mm(F.softmax(raw, dim=1), h))
        return logits, F.softmax(logits, dim=1), logits.argmax(1), raw, {}


class MultiHeadAttention(nn.Module):
    """Takes (B, N, D), splits its features into heads, pools by `einsum`, returns a dictionary."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.gates = nn.Linear(FEATURE_DIM, 512), nn.Linear(128, 256)
        self.score, self.head = nn.Linear(128, 1), nn.Linear(512, 2)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        batch, patch_count, _ = x.shape
        h = F.silu(self.embed(x)).view(batch, patch_count, 4, 128)
        a, b = self.gates(h).chunk(2, dim=-1)
        weights = self.score(a.tanh() * b.sigmoid()).squeeze(-1).softmax(1)
        pooled = torch.einsum("bnh,bnhd->bhd", weights, h).flatten(1)
        return {"logits": self.head(pooled), "attention": weights}


class BatchFirstAttention(nn.Module):
    """Takes (B, N, D), with layer norm and two heads, and pools by `weights @ hidden`."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(FEATURE_DIM, 512), nn.LayerNorm(512), nn.GELU())
        self.score = nn.Sequential(nn.Linear(512, 256), nn.Tanh(), nn.Linear(256, 2))
        self.head = nn.Linear(1024, 2)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.embed(x)
        weights = self.score(hidden).softmax(1).transpose(1, 2)
        return self.head((weights @ hidden).flatten(1))


class Centred(GatedAttention):
    """Its first step mixes the patches, so it shares nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x - x.mean(0))


class MeanFirst(nn.Linear):
    """Its time is dominated by reading the files."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mean(0))


class OnGrid(nn.Module):
    """SETMIL lays the patches out as an image, so it takes grid positions and not pixels."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, coords: Tensor) -> Tensor:
        return self.model(x, (coords - coords.amin(-2, keepdim=True)).long() // 256)


def generate_modules() -> Iterator[tuple[str, nn.Module, Forward]]:
    """Yield each module's name, the module, and a direct call on features and coordinates."""
    gated, tuple_output, heads = GatedAttention(), TupleOutputAttention(), MultiHeadAttention()
    yield "gated attention, (N, D)", gated, lambda x, _: gated(x)
    yield "CLAM's style, a tuple", tuple_output, lambda x, _: tuple_output(x)[0]
    yield "several heads, a dictionary", heads, lambda x, _: heads(x[None])["logits"]
    batch_first = BatchFirstAttention()
    yield "batch first, two heads", batch_first, lambda x, _: batch_first(x[None])
    for name, module in (("centred first", Centred()), ("mean first", MeanFirst(FEATURE_DIM, 2))):
        yield name, module, lambda x, _, module=module: module(x)

    def build_with_embedding(model: type, **settings: object) -> nn.Module:
        embed = nn.Sequential(nn.Linear(FEATURE_DIM, 512), nn.ReLU())
        return model(in_shape=(FEATURE_DIM,), feat_ext=embed, **settings)

    for name, module in {
        "ABMIL": build_with_embedding(torchmil.ABMIL, att_dim=256, gated=True),
        "CLAM_SB": build_with_embedding(torchmil.CLAM_SB, att_dim=256, gated=True),
        "DSMIL": build_with_embedding(torchmil.DSMIL),
        "SmoothABMIL": build_with_embedding(torchmil.SmoothABMIL, att_dim=256),
        "ABMIL, no embedding": torchmil.ABMIL((FEATURE_DIM,)),
        "TransformerABMIL": build_with_embedding(torchmil.TransformerABMIL),
        "TransMIL": build_with_embedding(torchmil.TransMIL),
        "IIBMIL": build_with_embedding(torchmil.IIBMIL),
    }.items():
        yield f"torchmil {name}", module, lambda x, _, module=module: module(x[None])
    grid = OnGrid(build_with_embedding(torchmil.SETMIL, att_dim=64))
    yield "torchmil SETMIL", grid, lambda x, xy: grid(x[None], xy[None])


def run_plain_loop(forward: Forward, file: Path, views: list[np.ndarray]) -> Tensor:
    with h5py.File(file) as stored, torch.inference_mode():
        features, coords = (torch.from_numpy(stored[name][()]) for name in ("features", "coords"))
        patch_count = len(features)
        bags = (
            (features, coords) if len(v) == patch_count else (features[v], coords[v]) for v in views
        )
        return torch.stack([forward(*bag).reshape(-1) for bag in bags])


def measure_model(module: nn.Module, forward: Forward, directory: Path) -> tuple[float, float, str]:
    """Return seconds per slide for the loop and for an audit, and "shared" or "plain"."""
    cohort = bagshift.load_cohort(directory / "features", directory / "labels.csv")
    files = [directory / f"features/{slide_id}.h5" for slide_id in cohort.ids]
    bag, draws = cohort[cohort.ids[0]], list(map(str, range(10)))
    sampler = Sampler(bag)
    sampled_views = (rows for selector in SELECTORS[1:] for rows in sampler.views(selector, draws))
    views = list({id(rows): rows for rows in (sampler.whole, *sampled_views)}.values())

    module.returns_probabilities = False  # An untrained logit may stay between 0 and 1.
    model = wrap_model(module.eval())
    with torch.inference_mode():
        audit_seconds, actual = measure_time(
            lambda: model.pool(model.encode_bag(bag), Views.from_rows(views))
        )
        if audit_seconds < SLOW_SECONDS:  # The first slide also pays for finding the convention.
            audit_seconds, _ = measure_time(
                lambda: model.pool(model.encode_bag(bag), Views.from_rows(views))
            )
    loop_seconds, expected = measure_time(lambda: run_plain_loop(forward, files[0], views))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)

    subset = cohort.subset(cohort.ids[: max(3, round(AUDIT_SECONDS / audit_seconds))])
    is_slow = audit_seconds > SLOW_SECONDS
    # SETMIL's time depends on the tissue's shape, so both sides get the same slides.
    loop_files = files[: len(subset) if is_slow else max(1, round(LOOP_SECONDS / loop_seconds))]
    workloads = [
        lambda: bagshift.audit(module, subset, SELECTORS, bootstrap=0),
        lambda: [run_plain_loop(forward, file, views) for file in loop_files],
    ]
    audit_seconds, loop_seconds = measure_interleaved(workloads, rounds=1 if is_slow else 2)
    return loop_seconds / len(loop_files), audit_seconds / len(subset), model.execution()["way"]


def run() -> Iterator[tuple[str, str]]:
    for patch_count, slide_count in ((PANDA_PATCH_COUNT, 200), (CAMELYON_PATCH_COUNT, 40)):
        with TemporaryDirectory() as temporary:
            common.write_cohort(directory := Path(temporary), slide_count, patch_count, "TRIDENT")
            built_in = common.make_model()
            loop_seconds, audit_seconds, _ = measure_model(
                built_in, lambda x, _, built_in=built_in: plain_forward(built_in)(x), directory
            )
            built_in_speedup = loop_seconds / audit_seconds
            yield (
                f"built-in attention, 41 views, {patch_count:,} patches",
                format_speedup(loop_seconds, audit_seconds),
            )
            for name, module, forward in generate_modules():
                if patch_count > PANDA_PATCH_COUNT and any(
                    prefix in name for prefix in TRANSFORMERS
                ):
                    continue
                loop_seconds, audit_seconds, execution = measure_model(module, forward, directory)
                speedup = format_speedup(loop_seconds, audit_seconds)
                fraction = loop_seconds / audit_seconds / built_in_speedup
                yield f"  {name}", f"{speedup}, {execution}, {fraction:.0%}"
