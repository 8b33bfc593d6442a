"""Notes and errors for inputs that would otherwise give misleading results."""

from dataclasses import replace

import factories
import numpy as np
import pytest
from sklearn.metrics import recall_score

import bagshift
from bagshift import Bag, Cohort, InputError

BAGS = list(factories.make_cohort(12))


def run_audit(model, cohort, **settings):
    return bagshift.audit(model, cohort, ["window(4)"], draws=1, bootstrap=0, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "positive", "index"),
    [
        (["LUAD", "LSCC"], None, 1),
        (["LUAD", "LSCC"], "luad", 0),
        (["metastasis", "Normal"], None, 0),
        (["tumour", "non-tumour"], None, 0),
        (["tumour", "nodule"], None, 1),
    ],
)
def test_sensitivity_and_stages_refer_to_the_positive_class(classes, positive, index, tmp_path):
    cohort = Cohort.of(BAGS, classes * 6, classes=classes)
    stages = ["Micro" if row % 2 == index else "None" for row in range(12)]
    cohort = replace(cohort, table=cohort.table.assign(stage=stages))
    result = run_audit(
        lambda x: x[:, :2].mean(0) + x.new_tensor([0.7, 0]),
        cohort,
        positive=positive,
        stage="stage",
    )
    rows = result.predictions.query("selector == 'window(4)'")
    recalls = recall_score(rows.label, rows.prob_1 > 0.5, average=None)
    actual = result.metrics.query("selector == 'window(4)'").set_index("metric")["mean"]
    assert recalls[0] != recalls[1]
    assert (actual.sensitivity, actual.specificity) == (recalls[index], recalls[1 - index])
    assert set(result.tables["stage_metrics"]["value"]) == {"Micro"}
    assert result.task.positive == index


def test_a_positive_class_must_be_one_of_two():
    with pytest.raises(InputError, match="not a class"):
        run_audit(factories.make_detector(), factories.make_cohort(4), positive="2")
    with pytest.raises(InputError, match="two unordered classes"):
        run_audit(factories.make_detector(3), factories.make_cohort(4, classes=3), positive="2")


@pytest.mark.parametrize(("labels", "swapped"), [([0, 1] * 6, False), ([1, 0] * 6, True)])
def test_swapped_classes_are_the_first_note(labels, swapped):
    notes = run_audit(factories.make_detector(), Cohort.of(BAGS, labels)).summary["notes"]
    assert ("better with the classes in the order '1', '0'" in notes[0]) == swapped


@pytest.mark.parametrize(("columns", "unknown"), [({}, True), ({"split": "test"}, False)])
def test_note_warns_when_the_split_is_unknown(columns, unknown):
    notes = run_audit(factories.make_detector(), factories.make_cohort(4, **columns)).summary[
        "notes"
    ]
    assert any("held out" in note for note in notes) == unknown


@pytest.mark.parametrize("function", [bagshift.scan, bagshift.certify])
@pytest.mark.parametrize("argument", [factories.make_cohort(2), "s000"])
def test_single_slide_functions_reject_a_cohort_or_an_id(function, argument):
    with pytest.raises(InputError, match="one slide's Bag"):
        function(factories.make_model(), argument)


def test_placeholder_coordinates_are_refused():
    bags = [Bag(bag.id, bag.features, np.zeros((len(bag), 2))) for bag in BAGS]
    with pytest.raises(InputError, match="have the same coordinates"):
        run_audit(factories.make_model(), Cohort.of(bags))


def test_notes_report_duplicates_cap_and_missing_classes():
    capped = factories.make_model(classes=3)
    capped.card = replace(capped.card, training={"cap": 16})
    duplicate = Bag("z", BAGS[0].features, BAGS[0].coords)
    cohort = Cohort.of([*BAGS[:2], duplicate], [0, 1, 0])
    notes = " ".join(run_audit([capped, capped], cohort, cap=100).summary["notes"])
    for fragment in ("count as several seeds", "cap=16", "'z' equal another", "the class '2'"):
        assert fragment in notes
    assert run_audit(capped, cohort).predictions["n_patches"].max() == 16
    assert (
        run_audit(factories.make_detector(), factories.make_cohort(4, split="test")).summary[
            "notes"
        ]
        == []
    )


@pytest.mark.slow
def test_capped_scan_reports_the_excluded_patches(tmp_path):
    run_audit(factories.make_model(), factories.make_cohort(4), cap=61, scan={"size": 8}).save(
        tmp_path
    )
    assert "patches of the 2 slides above that cap" in (tmp_path / "report.html").read_text("utf-8")
