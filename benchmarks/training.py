"""Matched training on small and large bags, against one plain forward pass per view."""

import os
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import h5py
import torch
import torch.nn.functional as F
from torch import nn

import bagshift
from bagshift.config.training import Configuration, Objective, TrainingConfig
from bagshift.data.store import open_store, write_store
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.selection.presets import get_default_policies
from bagshift.selection.sampler import Sampler
from bagshift.tasks.resolution import infer_cohort_task
from bagshift.tracking.live import LiveRun
from bagshift.tracking.runs import KEY_TAG, PARENT_TAG, Experiment
from bagshift.tracking.store import connect
from bagshift.training.fit import fit
from bagshift.training.initialization import create_model
from bagshift.training.module import MILLightningModule
from bagshift.training.run import Run, TrainValidationData
from benchmarks import common
from benchmarks.common import (
    CAMELYON_PATCH_COUNT,
    PANDA_PATCH_COUNT,
    format_speedup,
    measure_interleaved,
    measure_time,
)
from tests.reference_implementations import plain_forward

EPOCHS, BIOPSY_PATCH_COUNT = 3, 100


class GatedAttentionModule(nn.Module):
    """A user's batch-first module, with the sizes of the built-in `attention`."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(common.FEATURE_DIM, 512), nn.ReLU())
        self.hidden = nn.Sequential(nn.Linear(512, 256), nn.Tanh())
        self.gate = nn.Sequential(nn.Linear(512, 256), nn.Sigmoid())
        self.score, self.head = nn.Linear(256, 1), nn.Linear(512, 2)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        h = self.embed(features)
        weights = self.score(self.hidden(h) * self.gate(h)).transpose(1, 2).softmax(dim=-1)
        return self.head(torch.bmm(weights, h)[:, 0])


def compute_plain_loss(
    forward: Callable[[torch.Tensor], torch.Tensor],
    features: torch.Tensor,
    policy_views: list,
    label: int,
) -> torch.Tensor:
    """Return the matched loss at alpha 1, from one forward pass per view."""
    bags = [features, *(features[view] for view in policy_views)]
    losses = [F.cross_entropy(forward(bag), torch.tensor(label)) for bag in bags]
    return (losses[0] + sum(losses[1:]) / len(policy_views)) / 2


def make_matched_run(training: bagshift.Cohort, validation: bagshift.Cohort) -> Run:
    return Run(
        TrainValidationData(infer_cohort_task(training), training, validation),
        Configuration("attention", Objective("matched"), 1.0),
        seed=0,
        config=TrainingConfig(epochs=EPOCHS, threads=torch.get_num_threads()),
        policies=tuple(map(str, get_default_policies())),
    )


def fit_and_log(run: Run, directory: Path) -> None:
    with chdir(directory), connect() as client:
        tags = {KEY_TAG: uuid4().hex, PARENT_TAG: ""}
        live = LiveRun(client.tracking_uri, Experiment(client, "benchmark").id, "run", tags, {})
    with live.open_logger() as logger:
        fit(run, "cpu", logger, directory / f"{tags[KEY_TAG]}.ckpt")


def run() -> Iterator[tuple[str, str]]:
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    yield "CPU", common.describe_cpu()
    for patch_count in (BIOPSY_PATCH_COUNT, PANDA_PATCH_COUNT, CAMELYON_PATCH_COUNT):
        for name, module in (("built-in", None), ("a user's module", GatedAttentionModule())):
            yield (
                f"A matched step, {patch_count:,} patches, {name}",
                measure_step(patch_count, module),
            )
    yield from _measure_epoch(BIOPSY_PATCH_COUNT, slide_count=200)
    yield from _measure_epoch(CAMELYON_PATCH_COUNT, slide_count=20)


def measure_step(patch_count: int, user_module: nn.Module | None) -> str:
    """Time one step of `user_module`, or of the built-in model, against a plain loop."""
    cohort = bagshift.Cohort.of([common.make_bag(patch_count)], [1], classes=[0, 1])
    table = cohort.table.assign(n_patches=patch_count, n_features=common.FEATURE_DIM)
    run = make_matched_run(replace(cohort, table=table), cohort)
    if user_module is not None:
        run = replace(run, initial_model=wrap_model(user_module), is_fine_tuning=True)
    module = MILLightningModule(model := create_model(run).train(), run)
    forward = (lambda bag: model.module(bag[None])[0]) if user_module else plain_forward(model)
    [[batch]], optimiser = module.loader, module.configure_optimizers()
    compute_baseline_loss = partial(
        compute_plain_loss, forward, batch.features, list(batch.views)[1:], 1
    )
    torch.testing.assert_close(module.compute_loss(batch), compute_baseline_loss())

    def take_step(compute_loss: Callable[[], torch.Tensor]) -> None:
        compute_loss().backward()
        optimiser.apply_gradients()

    losses = compute_baseline_loss, partial(module.compute_loss, batch)
    return format_speedup(*measure_interleaved([partial(take_step, loss) for loss in losses], 5))


def _measure_epoch(patch_count: int, slide_count: int) -> Iterator[tuple[str, str]]:
    train_count = slide_count * 4 // 5
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        write_store(
            directory / "store", common.write_cohort(directory, slide_count, patch_count, "CLAM")
        )
        cohort = open_store(directory / "store")
        subsets = cohort.subset(cohort.ids[:train_count]), cohort.subset(cohort.ids[train_count:])
        matched = make_matched_run(*subsets)
        model = common.make_model().train()
        forward, optimiser = plain_forward(model), torch.optim.AdamW(model.parameters(), 1e-4)
        samplers = map(Sampler, subsets[0])
        views = [
            [sampler.views(policy, ["0"])[0] for policy in get_default_policies()]
            for sampler in samplers
        ]

        def run_baseline_epoch() -> None:
            for index, slide_id in enumerate(cohort.ids):
                with h5py.File(directory / f"store/features/{slide_id}.h5") as file:
                    features = torch.from_numpy(file["features"][()])
                if index < train_count:
                    optimiser.zero_grad()
                    compute_plain_loss(forward, features, views[index], index % 2).backward()
                    optimiser.step()
                else:
                    with torch.inference_mode():
                        forward(features)

        baseline_seconds = measure_time(run_baseline_epoch, rounds=2)[0]
        # Without hardware support, bfloat16 takes many minutes.
        for precision in ["float32"] + ["bfloat16"] * torch.ops.mkldnn._is_mkldnn_bf16_supported():
            variant = replace(
                matched, config=matched.config.model_copy(update={"precision": precision})
            )
            seconds = (
                measure_time(lambda variant=variant: fit_and_log(variant, directory), rounds=2)[0]
                / EPOCHS
            )
            yield (
                f"An epoch from files with MLflow, {patch_count:,} patches, {precision}",
                format_speedup(baseline_seconds, seconds),
            )
