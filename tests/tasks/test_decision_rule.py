"""`DecisionRule`, against decisions computed by hand."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from bagshift.core.errors import InputError
from bagshift.models.base import ModelMetadata
from bagshift.models.catalogue import build
from bagshift.tasks.classification import Binary, Multiclass, Ordinal, SigmoidPerClass
from bagshift.tasks.decision_rule import DecisionRule
from bagshift.tasks.embeddings import Embedding
from bagshift.tasks.regression import Regression
from bagshift.tasks.survival import Survival

CLASSES = ("normal", "tumor")
TASKS = [
    Binary(CLASSES),
    Binary(CLASSES, threshold=0.3),
    Binary(CLASSES, positive=0, threshold=0.3),
    Binary(("0", "1"), positive=0, threshold=0.3),
    Multiclass(("a", "b", "c")),
    Ordinal(("a", "b", "c")),
    SigmoidPerClass(("a", "b", "none of them"), threshold=(0.2, 0.6)),
    Regression(threshold=42.0),
    Survival(threshold=-2.0),
    Embedding(),
]


@pytest.mark.parametrize("task", TASKS, ids=repr)
def test_rule_round_trips_through_json_and_metadata(task):
    rule = DecisionRule(task)
    assert DecisionRule.from_dict(rule.kind, json.loads(json.dumps(rule.to_dict()))) == rule
    metadata = rule.attach_to(ModelMetadata(threshold=0.9 if task.threshold else None))
    default_task = replace(task, positive=1) if task.has_positive_class else task
    assert DecisionRule.from_metadata(metadata, default_task) == rule


@pytest.mark.parametrize("positive", [None, *CLASSES])
@pytest.mark.parametrize(("stored_positive", "threshold"), [(None, 0.3), ("normal", 0.7)])
def test_stored_threshold_decides_alike_for_either_positive_class(
    positive, stored_positive, threshold
):
    metadata = ModelMetadata(classes=CLASSES, threshold=threshold, positive=stored_positive)
    rule = DecisionRule.from_metadata(metadata, Binary(CLASSES), positive=positive)
    for tumor_probability, expected in [(0.29, "normal"), (0.31, "tumor")]:
        prediction = rule.predict(np.log([1 - tumor_probability, tumor_probability]))
        assert prediction.name == expected
        assert prediction.scores[1] == pytest.approx(tumor_probability)
    assert rule.attach_to(metadata) == metadata
    assert rule.describe_difference(rule.override(positive="normal")) == ""


def test_index_names_are_not_recorded_and_leave_the_classes_free():
    metadata = DecisionRule(Binary(("0", "1"), 0, 0.3)).attach_to(ModelMetadata())
    assert metadata.classes is None
    assert DecisionRule.from_metadata(metadata, Binary(CLASSES)).task == Binary(CLASSES, 0, 0.3)


def test_attach_keeps_the_target_scale():
    metadata = ModelMetadata(task="regression", target_scale=(40.0, 5.0))
    assert DecisionRule(Regression(42.0)).attach_to(metadata) == replace(metadata, threshold=42.0)


@pytest.mark.parametrize(
    ("task", "other", "expected"),
    [
        (Binary(CLASSES), Binary(("0", "1"), threshold=0.5), ""),
        (Binary(CLASSES, 1, 0.3), Binary(CLASSES), "Give threshold=0.3 for 'tumor'"),
        (Binary(CLASSES, 1, 0.3), Binary(CLASSES, 0, 0.3), "another threshold"),
        (Binary(CLASSES), Binary(CLASSES, 1, 0.3), "Leave threshold= out"),
        (Binary(CLASSES), Binary(CLASSES[::-1]), "the classes 'normal', 'tumor'"),
        (Binary(CLASSES), Multiclass(("a", "b", "c")), "the classes"),
        (Binary(CLASSES), Survival(0.5), "the task binary"),
        (Regression(0.5), Survival(0.5), "the task regression"),
    ],
)
def test_describe_difference(task, other, expected):
    difference = DecisionRule(task).describe_difference(DecisionRule(other))
    assert expected in difference if expected else difference == ""


def test_value_without_threshold_has_no_decision_and_nan_is_rejected():
    model, rule = build("attention", 4, 1), DecisionRule(Regression())
    model.card = ModelMetadata(task="regression", target_scale=(40.0, 5.0))
    prediction = rule.predict(rule.validate_outputs(model, torch.tensor([[2.0]]), "a")[0])
    assert (prediction.scores.tolist(), prediction.decision) == ([50.0], None)
    with pytest.raises(InputError, match="NaN"):
        rule.validate_outputs(model, torch.tensor([[torch.nan]]), "a")
