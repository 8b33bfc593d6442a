"""One slide's prediction, from the patches that a stopping rule asks for and from no others."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bagshift.config.early_exit import PredictionSettings
from bagshift.core.devices import resolve_device
from bagshift.data.bag import Bag
from bagshift.data.feature_spec import FeatureSpec
from bagshift.early_exit.coroutines import run_requests
from bagshift.early_exit.lazy_bag import FeatureCache, LazyBag, PatchRequests
from bagshift.early_exit.priority import Priority
from bagshift.early_exit.reading import Reading, apply_rule, compute_priorities
from bagshift.early_exit.rule import Rule
from bagshift.early_exit.scheduler import encode_request
from bagshift.models.base import MILModel
from bagshift.selection.rng import make_key
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows, Views
from bagshift.stats.sample import Floats
from bagshift.tasks.decision_rule import DecisionRule

TOO_LITTLE_TISSUE, OUT_OF_RANGE = "too little tissue", "unlike the calibration slides"
"""The answers with which a rule for a fixed view abstains."""


@dataclass(frozen=True, eq=False)
class Answer:
    """What a model decided about one slide, and what it read."""

    slide_id: str
    """The bag's id."""
    decision: int | None
    """The class's index. None if the rule abstains, and for a value without a threshold."""
    name: str
    """The decision's name, or "too little tissue", or "unlike the calibration slides"."""
    rows: Rows
    """The patches that the decision came from, as rows of the bag, ascending."""
    n_patches: int
    """The number of patches in the whole bag."""
    scores: dict[str, float]
    """The probabilities or the value, if every patch was read. Early ones carry no guarantee."""
    out_of_range: str = ""
    """Why the bag was too unlike the calibration slides for an early answer, if it was."""
    full_decision: int | None = None
    """The whole slide's decision, if `verify_fraction` sampled this slide."""

    def __repr__(self) -> str:
        result = self.name or ", ".join(
            f"{name} {value:.4g}" for name, value in self.scores.items()
        )
        read = f"{len(self.rows):,} of {self.n_patches:,} patches"
        suffix = f"; {self.out_of_range}" if self.out_of_range else ""
        return f"Answer({self.slide_id!r}: {result}, from {read}{suffix})"


@dataclass(frozen=True, eq=False)
class SlidePredictor:
    """A model with its decision rule, and with a stopping rule that was checked against both."""

    model: MILModel
    decision_rule: DecisionRule
    feature_dim: int
    rule: Rule | None
    priority: Priority | None
    settings: PredictionSettings
    seed: int

    def to_device(self, device: str) -> SlidePredictor:
        return replace(self, model=self.model.to_device(resolve_device(device), device != "auto"))

    def get_layout(self, bag: Bag | LazyBag) -> Bag:
        """Return a bag with the geometry of `bag`. Its features may be placeholders."""
        return bag if isinstance(bag, Bag) else bag.get_layout(self.feature_dim)

    def is_sampled_for_verification(self, slide_id: str) -> bool:
        """Return whether to read this slide in full too. Its contents have no influence."""
        return make_key("verify", self.seed, slide_id) < self.settings.verify_fraction * 2**64

    def predict_bag(self, bag: Bag | LazyBag) -> Answer:
        """Predict one slide. A lazy bag encodes its own patches."""
        requests = self.request_answer(bag, self.is_sampled_for_verification(bag.id))
        return run_requests(requests, encode_request)

    def request_answer(self, bag: Bag | LazyBag, verify: bool) -> PatchRequests[Answer]:
        """Check that `bag` suits the model and the rule, and request the patches that decide it.

        Args:
            bag: the slide. A `Bag` needs no requests.
            verify: whether to go on to the whole slide's decision.
        """
        rule, task, layout = self.rule, self.decision_rule.task, self.get_layout(bag)
        check_bag(layout, self.model, rule)
        sampler = Sampler(layout, self.seed, rule.cap if rule else None)
        cache = FeatureCache(bag, self.feature_dim)
        outputs_by_size: dict[int, Floats] = {}

        def request_outputs(rows: Rows) -> PatchRequests[Floats]:
            if len(rows) not in outputs_by_size:
                cached_bag, cached_rows = yield from cache.request_rows(sampler.stored[rows])
                with torch.inference_mode():
                    state = self.model.encode_bag(cached_bag, cached_rows)
                    raw_outputs = self.model.pool(state, Views.from_rows([np.arange(len(rows))]))
                outputs_by_size[len(rows)] = task.validate_outputs(self.model, raw_outputs, bag.id)
            return outputs_by_size[len(rows)]

        reading = Reading(sampler.whole)
        if rule is not None:
            rounds = apply_rule(
                rule,
                sampler,
                [str(self.settings.draw)],
                lambda rows: cache.get_features(sampler.stored[rows]),
                compute_priorities(rule, self.priority, sampler),
                self.settings.selected,
            )
            scores: Any = None
            while True:
                try:
                    [view] = rounds.send(scores)
                except StopIteration as stop:
                    [reading] = stop.value
                    break
                scores = task.compute_decision_scores((yield from request_outputs(view)))
        prediction = self.decision_rule.predict((yield from request_outputs(reading.rows))[0])
        decision, name, full_decision = prediction.decision, prediction.name, None
        if not reading.is_answered:
            decision, name = None, OUT_OF_RANGE if reading.out_of_range else TOO_LITTLE_TISSUE
        if verify:
            full_decision = int(task.decide((yield from request_outputs(sampler.whole))[0]))
        is_whole = len(reading.rows) == sampler.size and not (rule and rule.view)
        columns = dict(zip(task.columns, prediction.scores.tolist(), strict=True))
        return Answer(
            bag.id,
            decision,
            name,
            sampler.stored[reading.rows],
            len(bag),
            columns if is_whole else {},
            reading.out_of_range,
            full_decision,
        )


def check_bag(bag: Bag, model: MILModel | None, rule: Rule | None) -> None:
    """Raise an `InputError` if `bag` is recorded to be unsuitable for `model` or for `rule`."""
    if rule is not None:
        rule.check_bag(bag)
    if model is not None:
        FeatureSpec.from_bag(bag).check_model(bag.id, model.card.feature_spec, model.card.name)
