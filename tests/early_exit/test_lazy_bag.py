"""Bags with the user's own reader and encoder, against bags that hold the same features."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from early_exit import borderline

import bagshift
from bagshift import InputError, LazyBag
from bagshift.early_exit import model_check
from bagshift.early_exit.scheduler import MAX_SLIDES_IN_FLIGHT


def make_lazy_bag(bag, reads=None, function="encode_patches", convert=np.asarray, **keywords):
    """Return a bag whose patches are their own features. `reads` counts each (id, row)."""

    def get_rows(indices):
        if reads is not None:
            reads.update((bag.id, row) for row in indices.tolist())
        return convert(bag.features[indices])

    keywords = {"step": bag.step, "mpp": bag.mpp, function: get_rows} | keywords
    return LazyBag(bag.id, bag.coords, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["even", "cap", "fixed view", "no rule", "out of range"])
def test_answer_equals_that_of_a_bag_and_each_read_row_is_requested_once(model, cohort, case):
    keywords = {"cap": {"cap": 100}, "fixed view": {"select": "window(60)"}}.get(case, {})
    rule = (
        None if case == "no rule" else bagshift.calibrate(model, cohort, 0.2, draws=2, **keywords)
    )
    for bag in borderline.make_cohort(10, start=100):
        if case == "out of range":
            bag = bagshift.Bag(bag.id, 9 * bag.features, bag.coords, step=256, mpp=0.5)
        reads, expected = Counter(), bagshift.predict(model, bag, rule)
        actual = bagshift.predict(model, make_lazy_bag(bag, reads, convert=torch.tensor), rule)
        assert (repr(actual), actual.scores) == (repr(expected), expected.scores)
        assert reads == Counter((bag.id, row) for row in expected.rows.tolist())


def test_model_gets_the_step_of_the_whole_slide(cohort):
    patch_sizes = set()

    def classify(features, coords, patch_size):
        patch_sizes.add(patch_size)
        return 5 * features[:, :2].mean(0)

    rule, bag = bagshift.calibrate(classify, cohort, 0.2, draws=1), borderline.make_bag(101)
    answer = bagshift.predict(classify, make_lazy_bag(bag, step=None), rule)
    assert len(answer.rows) < len(bag)
    assert patch_sizes == {256}


@pytest.mark.slow
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, list])
def test_slides_share_full_batches_without_changing_any_answer(model, rule, tmp_path, convert):
    slides, reads, batches = borderline.make_cohort(40, start=100), Counter(), []

    def encode_batch(images):
        batches.append(images)
        return np.stack(list(images))

    bags = (make_lazy_bag(bag, reads, "read_patches", convert) for bag in slides)
    actual = bagshift.predict_all(
        model, bags, tmp_path / "lazy", rule, encode_batch=encode_batch, batch_size=16
    )
    pd.testing.assert_frame_equal(
        actual, bagshift.predict_all(model, slides, tmp_path / "bags", rule)
    )
    rows = pd.read_parquet(tmp_path / "bags/rows.parquet")
    assert reads == Counter(rows.itertuples(index=False, name=None))
    assert {type(batch) for batch in batches} == {type(convert(np.zeros(1)))}
    assert max(map(len, batches)) == 16
    assert len(rows) / (16 * len(batches)) >= 0.9


@pytest.mark.slow
def test_generator_is_consumed_only_as_slides_finish(model, rule, tmp_path):
    unfinished_counts = []

    def generate_bags():
        for index, bag in enumerate(borderline.make_cohort(MAX_SLIDES_IN_FLIGHT + 9, start=100)):
            unfinished_counts.append(index - len([*tmp_path.glob(".bagshift-answers/*.json")]))
            yield make_lazy_bag(bag, function="read_patches")

    options = {"encode_batch": np.asarray, "batch_size": 100_000}
    bagshift.predict_all(model, generate_bags(), tmp_path, rule, **options)
    assert max(unfinished_counts) == MAX_SLIDES_IN_FLIGHT - 1


@pytest.mark.parametrize("function", ["encode_patches", "read_patches"])
@pytest.mark.parametrize(
    ("convert", "problem"),
    [
        (lambda values: open("/nonexistent/slide.svs"), "FileNotFoundError"),  # noqa: PTH123, SIM115
        (lambda values: values * np.nan, "NaN"),
        (lambda values: values[1:], "returned"),
    ],
)
def test_one_bad_slide_leaves_its_neighbours_answers(
    model, rule, tmp_path, function, convert, problem
):
    slides = borderline.make_cohort(5, start=100)
    bags = [
        make_lazy_bag(bag, None, function, convert if index == 2 else np.asarray)
        for index, bag in enumerate(slides)
    ]
    table = bagshift.predict_all(model, bags, tmp_path, rule, encode_batch=np.asarray)
    assert problem in table["problem"][2]
    assert table["decision"].drop(2).tolist() == [
        bagshift.predict(model, slides[slide_id], rule).decision
        for slide_id in table["slide_id"].drop(2)
    ]


def test_only_a_bag_with_the_same_version_is_resumed(model, rule, tmp_path):
    bag, resumed_counts = borderline.make_bag(100), []
    for version in (None, None, "a", "a", "b"):
        table = bagshift.predict_all(model, [make_lazy_bag(bag, version=version)], tmp_path, rule)
        resumed_counts.append(table.attrs["resumed"])
    assert resumed_counts == [0, 0, 0, 1, 0]


def test_without_a_rule_every_row_is_encoded_once_in_bounded_calls(model, tmp_path):
    slides, reads, sizes = borderline.make_cohort(2), Counter(), []

    def record_size(values):
        sizes.append(len(values))
        return values

    bags = [make_lazy_bag(bag, reads, convert=record_size) for bag in slides]
    actual = bagshift.predict_all(model, bags, tmp_path / "lazy", batch_size=64)
    pd.testing.assert_frame_equal(actual, bagshift.predict_all(model, slides, tmp_path / "bags"))
    assert (set(reads.values()), len(reads), max(sizes)) == ({1}, actual["patches"].sum(), 64)


def test_invalid_lazy_bags_are_rejected(model, rule, tmp_path):
    bag, reads = borderline.make_bag(100), Counter()
    for message, call in {
        "either `encode_patches`": lambda: LazyBag("a", bag.coords),
        "coordinates of shape": lambda: LazyBag("a", [1, 2, 3], len),
        "empty": lambda: LazyBag("a", np.empty((0, 2)), len),
        "4 features a patch, not 8": lambda: bagshift.predict(
            model, make_lazy_bag(bag, convert=lambda values: values[:, :4]), rule
        ),
        "stride of 256 um": lambda: bagshift.predict(model, make_lazy_bag(bag, reads, mpp=1), rule),
        "needs `encode_batch`": lambda: bagshift.predict(
            model, make_lazy_bag(bag, reads, "read_patches"), rule
        ),
        "give `encode_batch`": lambda: bagshift.predict_all(
            model, [make_lazy_bag(bag, reads, "read_patches")], tmp_path, rule
        ),
        "unique id": lambda: bagshift.predict_all(model, [bag, bag], tmp_path, rule),
        "not a str": lambda: bagshift.predict_all(model, ["a.svs"], tmp_path, rule),
        "no slides": lambda: bagshift.predict_all(model, [], tmp_path, rule),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
    assert not reads
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("change", ["weight", "attribute", "code"])
def test_fingerprint_is_reused_until_the_model_changes(cohort, monkeypatch, change):
    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.scale = torch.nn.Linear(8, 2), 5.0

        def forward(self, features):
            return self.scale * self.layer(features).mean(0)

    model, bag = Classifier().eval(), borderline.make_bag(100)
    rule = bagshift.calibrate(model, cohort.subset(cohort.ids[:6]), 0.4, draws=1)
    expected = bagshift.predict(model, bag, rule).decision
    with monkeypatch.context() as patch:
        patch.delattr(model_check, "compute_fingerprint")
        assert bagshift.predict(model, bag, rule).decision == expected
    if change == "weight":
        model.layer.weight.data[0, 0] += 1e-3  # This does not advance the tensor's version.
    elif change == "attribute":
        model.scale = 5.001
    else:
        Classifier.forward = lambda self, features: self.scale * self.layer(features).amax(0)
    with pytest.raises(InputError, match="this model"):
        bagshift.predict(model, bag, rule)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, list])
def test_readers_may_share_one_buffer(model, rule, tmp_path, convert):
    slides, buffer = borderline.make_cohort(6, start=100), np.empty((1000, 8), np.float32)

    def read_into_buffer(values):
        buffer[: len(values)] = values
        return convert(buffer[: len(values)])

    bags = [make_lazy_bag(bag, None, "read_patches", read_into_buffer) for bag in slides]
    actual = bagshift.predict_all(
        model, bags, tmp_path / "lazy", rule, encode_batch=lambda images: np.stack(list(images))
    )
    pd.testing.assert_frame_equal(
        actual, bagshift.predict_all(model, slides, tmp_path / "bags", rule)
    )
