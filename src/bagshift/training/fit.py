"""Training of one run, which keeps the weights of its best epoch."""

import copy
import logging
import os
import pickle
import warnings
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.seed import isolate_rng

from bagshift.core.atomic_io import write_atomically
from bagshift.core.devices import limit_torch_threads, resolve_device
from bagshift.core.gc_tuning import freeze_existing_objects
from bagshift.core.progress import track_progress
from bagshift.models.adapter.trainable import TrainableModule
from bagshift.models.base import MILModel
from bagshift.training.batches import preload_if_small
from bagshift.training.initialization import create_model
from bagshift.training.module import MILLightningModule
from bagshift.training.run import Run
from bagshift.training.validation import POLICY_MEAN


class BestEpoch(L.Callback):
    """Keeps the epoch with the best `POLICY_MEAN`, or else primary metric, on validation slides.

    A small validation set soon saturates, so ties go to the lower log loss. Resume checkpoints
    store a callback's state under its class name, so neither callback may be renamed.
    """

    def __init__(self) -> None:
        self.history: list[dict[str, float]] = []
        self.best: tuple[float, ...] = (-torch.inf,)
        self.epoch = 0
        self.weights: dict[str, Any] = {}

    def on_validation_end(self, trainer: L.Trainer, module: Any) -> None:
        self.history.append(scores := module.scores)
        score = scores.get(f"val_{POLICY_MEAN}", scores[f"val_{module.task.primary}"])
        ranking_key = score, -scores.get("val_log_loss", 0)
        if ranking_key > self.best:
            self.best, self.epoch = ranking_key, trainer.current_epoch
            self.weights = copy.deepcopy(module.model.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("history", "best", "epoch", "weights")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


class EveryEpoch(L.Callback):
    """Saves a resume checkpoint after each epoch, with the RNG state that Lightning omits."""

    def __init__(self, file: Path, device: torch.device) -> None:
        self.file, self.device = file, device

    def on_train_epoch_end(self, trainer: L.Trainer, module: Any) -> None:
        with write_atomically(self.file) as temporary_path:
            trainer.save_checkpoint(temporary_path)

    def state_dict(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        gpu_state = torch.cuda.get_rng_state(self.device) if on_gpu else None
        return {"cpu": torch.get_rng_state(), "gpu": gpu_state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        torch.set_rng_state(state_dict["cpu"])
        if self.device.type == "cuda" and state_dict["gpu"] is not None:
            torch.cuda.set_rng_state(state_dict["gpu"], self.device)

    def find_checkpoint(self) -> Path | None:
        """Return the checkpoint's path, or None if it is missing or unreadable."""
        try:
            torch.load(self.file, "cpu", weights_only=True)
        except OSError, EOFError, RuntimeError, pickle.UnpicklingError:
            return None
        return self.file


class Progress(L.Callback):
    """Draws a progress bar for each epoch, and then logs the epoch's scores."""

    def __init__(self) -> None:
        self.progress_iterator = self._count_chunks("", 0)

    def on_train_epoch_start(self, trainer: L.Trainer, module: Any) -> None:
        self.title = f"Epoch {trainer.current_epoch + 1} of {trainer.max_epochs}"
        self.progress_iterator = self._count_chunks(self.title, len(module.loader))

    def on_train_batch_start(self, *_: Any) -> None:
        next(self.progress_iterator)

    def on_validation_end(self, trainer: L.Trainer, module: Any) -> None:
        self.close()
        scores = ", ".join(f"{name} {value:.4f}" for name, value in module.scores.items())
        logging.getLogger("bagshift").info("%s: %s", self.title, scores)

    def close(self) -> None:
        self.progress_iterator.close()

    @staticmethod
    def _count_chunks(title: str, chunk_count: int) -> Generator[int]:
        yield from track_progress(range(chunk_count), title, chunk_count)


def fit(
    run: Run,
    device_name: str = "auto",
    logger: Logger | None = None,
    resume_path: Path | None = None,
    show_progress: bool = False,
) -> MILModel:
    """Train `run`. On one machine, the same run always gives the same weights.

    Args:
        run: the data, configuration and seed.
        device_name: a torch device, or "auto".
        logger: receives each epoch's loss and validation scores.
        resume_path: a checkpoint file for this run alone. An interrupted run resumes from it to
            the same weights.
        show_progress: whether to draw a progress bar, and log each epoch's scores.

    Returns:
        The model at its best epoch, on the CPU and in evaluation mode.

    Raises:
        InputError: if training diverges, or the primary metric is undefined on validation slides.
    """
    device = resolve_device(device_name)
    progress = Progress() if show_progress else None
    with ExitStack() as stack:
        # The trainer and the module form a reference cycle, so only a collection frees them.
        stack.enter_context(freeze_existing_objects())
        stack.enter_context(isolate_rng(include_cuda=device.type == "cuda"))
        if progress:
            stack.callback(progress.close)
        if device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            stack.callback(torch.use_deterministic_algorithms, False)  # The trainer enables them.
        return _train_model(run, device, logger, resume_path, progress)


def _train_model(
    run: Run,
    device: torch.device,
    logger: Logger | None,
    resume_path: Path | None,
    progress: Progress | None,
) -> MILModel:
    data, config = run.data, run.config
    data = replace(
        data, train=preload_if_small(data.train), validation=preload_if_small(data.validation)
    )
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # Importing Lightning sets this, and torch then loads the GPU's driver at every optimiser step.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    best_epoch, saver = BestEpoch(), resume_path and EveryEpoch(resume_path, device)
    with limit_torch_threads(config.threads), warnings.catch_warnings():
        # Lightning's warnings concern data loaders and devices, which the settings determine.
        warnings.filterwarnings("ignore", module="lightning")
        torch.manual_seed(run.seed)
        # A resume checkpoint holds the weights in eval mode, in which LoRA layers are merged.
        model = create_model(run).eval()
        module = MILLightningModule(model, replace(run, data=data))
        trainer = L.Trainer(
            accelerator=device.type,
            devices=[device.index or 0] if device.type == "cuda" else 1,
            deterministic="warn" if device.type == "cuda" else None,
            max_epochs=config.epochs,
            callbacks=[callback for callback in (best_epoch, saver, progress) if callback],
            # Each run is a single process, even inside a SLURM job.
            plugins=[LightningEnvironment()],
            logger=logger or False,
            num_sanity_val_steps=0,
            inference_mode=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, ckpt_path=saver.find_checkpoint() if saver else None)
    model.cpu().eval().load_state_dict(best_epoch.weights)
    model.card = replace(
        model.card,
        provenance=run.provenance,
        feature_spec=run.data.feature_spec,
        training=run.params()
        | {
            "device": device.type,
            "best_epoch": best_epoch.epoch + 1,
            "history": best_epoch.history,
        },
    )
    return model.to_callable().eval() if isinstance(model, TrainableModule) else model
