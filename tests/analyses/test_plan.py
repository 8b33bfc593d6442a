"""A plan is chosen on validation slides, and confirmed as a gate."""

from dataclasses import replace

import factories
import numpy as np
import pandas as pd
import pytest
import torch

import bagshift
from bagshift import Bag, Cohort
from bagshift.analyses.plan import select_smallest_budgets


@pytest.mark.slow
def test_a_plan_for_several_seeds_passes_only_where_each_does():
    cohort = factories.make_cohort(80, split=["val"] * 40 + ["test"] * 40)
    models = [factories.make_detector(), factories.make_detector(noise=5)]
    grid = {"sizes": [4, 16], "repeats": [2], "window": 8, "draws": 2, "bootstrap": 100}
    combined, *separate = (
        bagshift.plan(subset, cohort, 0.25, **grid).tables["plan_curve"].eval("verdict == 'passed'")
        for subset in (models, *models)
    )
    assert not separate[0].equals(separate[1])
    assert combined.tolist() == (separate[0] & separate[1]).tolist()


@pytest.mark.parametrize(
    ("within", "restricted", "expected"),
    [
        ([True, False, True, True], [1, 1, 1, 0], "3"),
        ([False, False, False, True], [1, 1, 1, 0], ""),
        ([True, True, True, False], [1, 1, 1, 1], ""),
    ],
)
def test_selected_budget_holds_for_all_larger_values_and_restricts_slides(
    within, restricted, expected
):
    grid = {
        "family": "budget",
        "selector": list("1234"),
        "within": within,
        "verdict": "inconclusive",
        "restricted": restricted,
    }
    assert select_smallest_budgets(pd.DataFrame(grid).assign(tolerance=0.1)).selector.tolist() == [
        expected
    ]


@pytest.mark.slow
def test_test_slides_confirm_a_plan_and_never_revise_it():
    cohort = factories.make_cohort(80, split=["val"] * 40 + ["test"] * 40)
    noise = {
        slide_id: Bag(
            slide_id, factories.make_grid_bag(seed=index).features, factories.make_grid_bag().coords
        )
        for index, slide_id in enumerate(cohort.ids[40:])
    }
    scrambled = replace(cohort, sources={**cohort.sources, **noise})
    first, second = (
        bagshift.plan(
            factories.make_detector(), variant, 0.03, sizes=[2, 8, 32, 48], window=16, bootstrap=100
        )
        for variant in (cohort, scrambled)
    )
    plan, choice = first.tables["plan"], ["selector", "work_saved", "estimate", "low"]
    pd.testing.assert_frame_equal(plan[choice], second.tables["plan"][choice])
    assert not plan.test_estimate.equals(second.tables["plan"].test_estimate)
    assert set(first.predictions.slide_id) == set(cohort.ids[40:])
    budget, sizes = plan.iloc[0], cohort.table.n_patches[:40]
    assert budget.work_saved == pytest.approx(1 - 40 * budget.value / sizes.sum())
    assert budget.low >= -0.03
    with pytest.raises(bagshift.InputError, match="both val and test"):
        bagshift.plan(factories.make_detector(), Cohort.of(cohort), 0.03)


@pytest.mark.slow
def test_a_budget_that_loses_sensitivity_is_not_chosen():
    def predict_lower_on_views(features):
        return factories.make_detector()(features) - torch.tensor([0, 1.7 * (len(features) < 20)])

    cohort = factories.make_cohort(160, patches=24, split=["val"] * 80 + ["test"] * 80)
    grid = {"sizes": [18, 22], "repeats": [1], "draws": 2, "bootstrap": 100}
    tables = bagshift.plan(predict_lower_on_views, cohort, 0.2, **grid).tables
    smallest, choice = tables["plan_curve"].iloc[0], tables["plan"].iloc[0]
    assert (smallest.verdict, smallest.metric) == ("failed", "sensitivity")
    assert (choice.selector, choice.test_verdict) == ("budget(22)", "passed")


@pytest.mark.slow
@pytest.mark.parametrize("is_lesion_local", [True, False])
def test_a_union_is_compared_with_its_control_without_controls_in_the_audit(is_lesion_local):
    """Of 64 patches in a row, 16 are tumour. If adjacent, most unions of two windows miss them."""
    tumour_rows = np.arange(16) * (1 if is_lesion_local else 4)
    coords, labels = np.c_[np.arange(64) * 256, np.zeros(64)], np.arange(120) % 2
    features = np.random.default_rng(0).random((120, 64, 2))
    features[..., 0] = labels[:, None] * np.isin(np.arange(64), tumour_rows)
    cohort = Cohort.of([Bag(f"s{i:03}", features[i], coords) for i in range(120)], labels)
    cohort = replace(cohort, table=cohort.table.assign(split=["val"] * 80 + ["test"] * 40))

    def detect_tumour(bag_features):
        return torch.stack([torch.tensor(0.5), bag_features[:, 0].max()])

    grid = {"sizes": [8], "repeats": [2], "window": 6, "draws": 2, "bootstrap": 100}
    curve = bagshift.plan(detect_tumour, cohort, 0.9, controls=False, **grid).tables["plan_curve"]
    assert curve.set_index("family")["control_is_better"]["union"] == is_lesion_local
