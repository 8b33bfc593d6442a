"""The Lightning module, which encodes each minibatch once and pools all its views."""

import copy
import random
from contextlib import nullcontext
from typing import Any, cast

import lightning as L
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.models.adapter.trainable import TrainableModule
from bagshift.models.base import MILModel
from bagshift.selection.presets import REFERENCE
from bagshift.selection.views import Views
from bagshift.training.batches import Deletion, Minibatch, MinibatchLoader
from bagshift.training.initialization import fit_task, uses_cox_loss
from bagshift.training.objectives import (
    compute_contrastive_loss,
    compute_cox_loss,
    compute_policy_risk,
    compute_regret_cvar,
)
from bagshift.training.optimizer import FusedAdamW
from bagshift.training.run import Run
from bagshift.training.validation import compute_epoch_scores


class MILLightningModule(L.LightningModule):
    """Trains `model` on the objective of `run`, with manual optimisation."""

    def __init__(self, model: MILModel, run: Run) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.run = model, run
        self.objective = run.configuration.objective
        self.teacher = None
        if "teacher" in self.objective.terms:
            self.teacher = copy.deepcopy(model).requires_grad_(False)
        base_selector = Deletion() if self.objective.base == "deletion" else REFERENCE
        self.loader = MinibatchLoader(
            run.data.train,
            [base_selector, *run.training_selectors],
            run.config.batch_size,
            run.seed,
            run.data.cap,
            with_bags=model.needs_coords or isinstance(model, TrainableModule),
        )
        self.task, self.uses_cox_loss = fit_task(run), uses_cox_loss(run)
        self.targets = _build_targets(run)
        self.step_losses: list[Tensor] = []
        self.scores: dict[str, float] = {}
        """The last epoch's loss and validation scores, in full precision."""

    def train_dataloader(self) -> MinibatchLoader:
        return self.loader

    def val_dataloader(self) -> range:
        """Return one dummy batch, since `validation_step` streams the slides itself."""
        return range(1)

    def training_step(self, minibatches: list[Minibatch]) -> None:
        """Take an optimiser step per minibatch. They bypass Lightning's step counter."""
        [optimiser], use_bfloat16 = self.trainer.optimizers, self.run.config.precision == "bfloat16"
        autocast = (
            torch.autocast(self.device.type, torch.bfloat16) if use_bfloat16 else nullcontext()
        )
        for batch in minibatches:
            with autocast:
                loss = self.compute_loss(batch)
            self.step_losses.append(loss.detach())
            loss.backward()
            cast(FusedAdamW, optimiser).apply_gradients()
            self.update_teacher()

    def compute_loss(self, batch: Minibatch) -> Tensor:
        """Return the objective's scalar loss on one minibatch."""
        config, slide_count = self.run.config, len(batch.slide_indices)
        target = {
            name: torch.as_tensor(values[batch.slide_indices], device=self.device)
            for name, values in self.targets.items()
        }
        state = self.model.encode_bags(batch.bags, batch.features)
        if "report" in target:
            outputs = self.model.pool(state, batch.views).unflatten(0, (-1, slide_count))
            losses = compute_contrastive_loss(
                outputs, target["report"], target["hash"], config.temperature
            )
        elif self.uses_cox_loss:
            outputs = self.model.pool(state, batch.views)
            losses = compute_cox_loss(outputs.view(-1, slide_count), target["label"])
        else:
            labels = torch.cat([target["label"]] * (len(batch.views) // slide_count))
            losses, outputs = self.task.compute_losses(self.model, state, batch.views, labels)
            losses = losses.view(-1, slide_count)
            if "weight" in target:
                losses = losses * target["weight"]

        loss = compute_policy_risk(self.objective, self.run.configuration.alpha, losses)
        if "cvar" in self.objective.terms:
            regret = compute_regret_cvar(losses, target["environment"], config.cvar.share)
            loss = loss + config.cvar.weight * regret
        if self.teacher is not None:
            reference_views = Views.from_rows(list(batch.views)[:slide_count])
            teacher_outputs = self.teacher.eval().pool(
                self.teacher.encode_bags(batch.bags, batch.features), reference_views
            )
            divergence = self.task.compute_divergence(
                self.model, teacher_outputs, outputs[slide_count:].unflatten(0, (-1, slide_count))
            )
            loss = loss + config.teacher.weight * divergence.float()
        return loss

    def validation_step(self, batch: int) -> None:
        loss = float(torch.stack(self.step_losses).mean())
        if not np.isfinite(loss):
            raise InputError(
                f"{self.run.configuration} diverged. Lower {Parameter('learning_rate')}."
            )
        scores = compute_epoch_scores(self.model, self.run, str(self.device))
        self.scores = {"train_loss": loss} | {
            f"val_{name}": value for name, value in scores.items()
        }

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.scores)
        # Loggers use this as the x axis, instead of the optimiser step count.
        self.log("step", float(self.current_epoch + 1))

    def on_train_epoch_start(self) -> None:
        self.loader.epoch, self.loader.device = self.current_epoch, self.device
        # Lightning restores the modes without calling `train`, which a module may override.
        self.model.train()
        # A user's module may sample with these generators, which no resume checkpoint holds.
        random.seed(f"{self.run.seed} {self.current_epoch}")
        np.random.seed([self.run.seed, self.current_epoch])  # noqa: NPY002
        self.step_losses.clear()

    def update_teacher(self) -> None:
        if self.teacher is not None:
            for teacher_weight, student_weight in zip(
                self.teacher.parameters(), self.model.parameters(), strict=True
            ):
                teacher_weight.lerp_(student_weight.detach(), 1 - self.run.config.teacher.decay)
            for teacher_buffer, student_buffer in zip(
                self.teacher.buffers(), self.model.buffers(), strict=True
            ):
                teacher_buffer.copy_(student_buffer)

    def configure_optimizers(self) -> FusedAdamW:
        rate, decay = self.run.config.learning_rate, self.run.config.weight_decay
        return FusedAdamW(self.model.parameters(), rate, decay)

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        """Return the batch unchanged, since the loader has transferred its features."""
        return batch


def _build_targets(run: Run) -> dict[str, np.ndarray]:
    """Return the arrays that the losses read, each with one entry per training slide."""
    data, cohort = run.data, run.data.train
    targets: dict[str, np.ndarray] = {}
    if data.reports is not None:
        reports = data.reports.subset(cohort.ids)
        targets |= {"report": reports.embeddings, "hash": pd.factorize(reports.hashes)[0]}
    else:
        labels = targets["label"] = data.task.read_targets(cohort.table)
        if run.config.class_weights and data.task.classes:
            inverse_counts = 1 / np.bincount(labels)[labels]
            targets["weight"] = (inverse_counts / inverse_counts.mean()).astype(np.float32)
    if "cvar" in run.configuration.objective.terms:
        column = run.config.cvar.environment
        environments = cohort.column(column) if column else np.zeros(len(cohort))
        targets["environment"] = pd.factorize(environments)[0]
    return targets
