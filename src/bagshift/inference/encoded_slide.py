"""One slide during inference: read and encoded, so that any further view is cheap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bagshift.data.bag import Bag
from bagshift.inference.folds import Fold
from bagshift.inference.lesion_overlap import LesionOverlap
from bagshift.selection.base import Selector
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows, Views
from bagshift.stats.sample import Floats, Mask, Targets

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class EncodedSlide:
    """What `Analysis.on_slide` receives. Rows are those of the reference bag, and a model is
    identified by its index in `fold.models`.

    Attributes:
        fold: the models and the task.
        sampler: draws views of the bag.
        states: each model's encoding. Small slides of one batch share theirs.
        state_rows: the offset of each reference row in the states.
        target: the slide's target, as an array of one. Empty without labels.
        selectors: those of the audit.
        lesions: None for a slide without annotations.
    """

    fold: Fold
    sampler: Sampler
    states: Sequence[Any]
    state_rows: Rows
    target: Targets
    selectors: Sequence[Selector] = ()
    lesions: LesionOverlap | None = None

    @classmethod
    def from_bag(cls, fold: Fold, bag: Bag) -> EncodedSlide:
        """Encode one whole bag, on the devices that the fold's models are on."""
        import torch

        models = [
            model.to_device(next(model.parameters(), torch.empty(0)).device)
            for model in fold.models
        ]
        sampler = Sampler(bag)
        with torch.inference_mode():
            states = [model.encode_bag(bag) for model in models]
        return cls(replace(fold, models=models), sampler, states, sampler.whole, fold.targets)

    @property
    def bag(self) -> Bag:
        return self.sampler.bag

    @property
    def deployed(self) -> int:
        """The index of the candidate, or else of the first model."""
        return self.fold.candidate or 0

    @cached_property
    def tumour_mask(self) -> Mask | None:
        """Which reference patches touch tumour. None for a slide without annotations."""
        return self.sampler.take_reference_rows(self.lesions.overlap) > 0 if self.lesions else None

    def predict_views(self, model_index: int, views: Views) -> Floats:
        """Return (V, K), the task's outputs for that model on `views`."""
        import torch

        with torch.inference_mode():
            state_views = Views(self.state_rows[views.rows], views.offsets)
            raw_outputs = self.fold.models[model_index].pool(self.states[model_index], state_views)
            return self.convert_outputs(model_index, raw_outputs)

    def convert_outputs(self, model_index: int, raw_outputs: Tensor) -> Floats:
        """Convert that model's (V, outputs) raw outputs to the task's (V, K)."""
        model = self.fold.models[model_index]
        return self.fold.task.validate_outputs(model, raw_outputs, self.bag.id)

    def attention(self, model_index: int) -> Floats | None:
        """Return each reference patch's attention score, if the model has one."""
        import torch

        with torch.inference_mode():
            scores = self.fold.models[model_index].attention(self.states[model_index])
        return None if scores is None else scores.double().cpu().numpy()[self.state_rows]

    def draw_first_view(self, selector: Selector, model_index: int) -> Rows:
        """Return every row that the selector's draw 0 reads. Empty if it does not apply."""
        sampler = self.samplers[model_index]
        if not selector.applies(sampler):
            return np.arange(0)
        return sampler.union(selector.draw_view_groups(sampler, ["0"])[0])

    @cached_property
    def samplers(self) -> list[Sampler]:
        """One for each model: the same one, unless a selector reads the model's outputs."""
        model_indices = range(len(self.fold.models))
        if any(part.reads_model for selector in self.selectors for part in selector.walk()):
            return [ModelSampler(self, index) for index in model_indices]
        return [self.sampler for _ in model_indices]


class ModelSampler(Sampler):
    """The sampler for a selector with `reads_model`, which can evaluate one model on any view."""

    def __init__(self, slide: EncodedSlide, model_index: int) -> None:
        super().__init__(slide.bag, slide.sampler.stream, slide.sampler.size)
        self.task = slide.fold.get_decision_task(model_index)
        # A copy, since a reference cycle would keep the features alive until a collection.
        self._slide, self._model_index = replace(slide, selectors=()), model_index

    def compute_decision_scores(self, views: Sequence[Rows]) -> Floats:
        """Return (V, decisions)."""
        outputs = self._slide.predict_views(self._model_index, Views.from_rows(views))
        return self.task.compute_decision_scores(outputs)
