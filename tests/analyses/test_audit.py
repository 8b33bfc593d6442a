import subprocess
import sys
from dataclasses import replace

import factories
import numpy as np
import pandas as pd
import pytest
import torch
from reference_implementations import plain_forward
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import bagshift
from bagshift import Bag, Cohort, InputError, selector
from bagshift.data.provenance import Provenance
from bagshift.models.catalogue import ARCHITECTURES
from bagshift.results.audit_tables import FORMAT_VERSION

SELECTORS = ["keep(0.5)", "budget(8)", "window(8)"]


def get_cell(table, column, **filters):
    [cell] = table.loc[(table[list(filters)] == pd.Series(filters)).all(axis=1), column]
    return cell


def get_probabilities(table):
    return table.filter(like="prob_").to_numpy()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_shared_encoding_equals_one_forward_pass_per_view(architecture):
    model, cohort = factories.make_model(architecture, 3), factories.make_cohort(3, 3)
    selectors = [*SELECTORS, "union(window(8), 3)", "components(1)"]
    table = bagshift.audit(model, cohort, selectors, draws=2, bootstrap=0, cap=50).predictions
    forward = plain_forward(model)
    for row, actual in zip(table.itertuples(), get_probabilities(table), strict=True):
        bag = cohort[row.slide_id]
        rows = selector(row.selector)(bag, row.draw, cap=50)
        with torch.no_grad():
            expected = model.probabilities(forward(torch.from_numpy(bag.features[rows]))[None])[0]
        assert row.n_patches == len(rows)
        assert actual == pytest.approx(expected.numpy(), abs=1e-5)


def test_mean_averages_the_probabilities_of_the_windows_that_union_joins():
    calls, cohort = [], factories.make_cohort(1)

    def record_call(features):
        calls.append(features)
        return factories.make_detector()(features)

    result = bagshift.audit(record_call, cohort, ["mean(window(8), 4)"], draws=1, controls=False)
    windows = {
        tuple(features.flatten().tolist()): features for features in calls if len(features) == 8
    }.values()
    expected = np.mean(
        [factories.make_detector()(features).double().softmax(0).numpy() for features in windows],
        axis=0,
    )
    assert get_probabilities(result.predictions)[1] == pytest.approx(expected)
    union = selector("union(window(8), 4)")(cohort["s000"])
    assert len(torch.cat(list(windows)).unique(dim=0)) == len(union)
    assert result.predictions["coverage"][1] == len(union) / 60


def test_metrics_average_draws_then_seeds():
    models, cohort = (
        [factories.make_detector(4, noise) for noise in (0, 2, 4)],
        factories.make_cohort(24, 4, True),
    )
    result = bagshift.audit(models, cohort, SELECTORS, draws=3, bootstrap=50)
    cells = result.predictions.groupby(["selector", "model", "draw"]).apply(
        lambda table: cohen_kappa_score(
            table.label, get_probabilities(table).argmax(1), weights="quadratic"
        )
    )
    seeds = cells.groupby(["selector", "model"]).mean().unstack()
    window = {"selector": "window(8)", "metric": "qwk"}
    assert get_cell(result.metrics, "mean", **window) == pytest.approx(
        seeds.loc["window(8)"].mean()
    )
    assert get_cell(result.metrics, "sd", **window) == pytest.approx(seeds.loc["window(8)"].std())
    for baseline in ("reference", "budget(8)"):
        gaps = seeds.loc["window(8)"] - seeds.loc[baseline]
        assert get_cell(result.contrasts, "estimate", baseline=baseline, **window) == pytest.approx(
            gaps.mean()
        )
        seed_rows = result.tables["seeds"].query("selector == 'window(8)' and metric == 'qwk'")
        assert seed_rows[seed_rows.baseline == baseline].estimate.tolist() == pytest.approx(
            gaps.tolist()
        )


def test_patient_level_and_mean_prediction_match_scikit_learn():
    cohort, models = (
        factories.make_cohort(30, per_patient=3),
        [factories.make_detector(noise=n) for n in (9, -9)],
    )
    result = bagshift.audit(
        models, cohort, ["window(8)"], draws=3, bootstrap=0, level="patient", mean_prediction=True
    )
    table = result.predictions.query("selector == 'window(8)'")
    table = table.merge(cohort.table[["slide_id", "patient_id"]])

    def compute_auroc(rows):
        patients = rows.groupby("patient_id")[["label", "prob_1"]].mean()
        return roc_auc_score(patients.label, patients.prob_1)

    key = {"selector": "window(8)", "metric": "auroc"}
    per_cell = table.groupby(["model", "draw"]).apply(compute_auroc).mean()
    assert get_cell(result.metrics, "mean", **key) == pytest.approx(per_cell)
    pooled = get_cell(result.tables["mean_prediction_metrics"], "mean", **key)
    assert pooled == pytest.approx(compute_auroc(table))
    assert pooled != pytest.approx(per_cell)


def test_breakdowns_and_stages_use_only_their_slides():
    stages = ["None", "Micro", "None", "Macro"] * 6
    cohort = factories.make_cohort(24, site=list("xxxyyy") * 4, stage=stages)
    result = bagshift.audit(
        factories.make_detector(noise=9),
        cohort,
        [],
        bootstrap=20,
        by=["site"],
        stage="stage",
        strata=["site"],
    )
    table = result.predictions.merge(cohort.table[["slide_id", "site", "stage"]])
    for name, group, rows in [
        ("breakdown_metrics", "y", table[table.site == "y"]),
        ("stage_metrics", "Micro", table[table.stage != "Macro"]),
    ]:
        actual = get_cell(result.tables[name], "mean", value=group, metric="auroc")
        assert actual == pytest.approx(roc_auc_score(rows.label, rows.prob_1))


def test_copies_of_a_patients_slide_do_not_narrow_the_interval():
    single = factories.make_cohort(20)
    copies = [Bag(f"{bag.id}_{k}", bag.features, bag.coords) for bag in single for k in range(4)]
    labels, patients = (np.repeat(single.table[c], 4).tolist() for c in ("label", "patient_id"))
    intervals = [
        bagshift.audit(factories.make_detector(noise=9), cohort, [], bootstrap=200).metrics.iloc[0][
            ["low", "high"]
        ]
        for cohort in (single, Cohort.of(copies, labels, patients))
    ]
    assert intervals[0].tolist() == pytest.approx(intervals[1].tolist())


def test_results_do_not_depend_on_the_other_selectors_slides_or_threads():
    model, cohort = factories.make_model(), factories.make_cohort(12)
    torch.set_num_threads(2)
    full = bagshift.audit(model, cohort, SELECTORS, draws=4, bootstrap=0).predictions
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)
    partial = bagshift.audit(model, cohort.subset(["s007"]), ["window(8)"], draws=2).predictions
    merged = partial.merge(full, on=["slide_id", "selector", "draw"], validate="1:1")
    assert len(merged) == 5
    assert merged.prob_1_x.tolist() == pytest.approx(merged.prob_1_y.tolist(), abs=1e-6)


def test_default_selectors_and_unrestricted_fractions():
    result = bagshift.audit(factories.make_model(), factories.make_cohort(6))
    views = result.tables["selectors"].set_index("selector")
    assert list(views.index) == [
        "reference",
        "keep(0.75)",
        "keep(0.5)",
        "budget(128)",
        "window(128)",
    ]
    assert views.unrestricted.tolist() == [1, 0, 0, 1, 1]
    assert len(result.predictions) == 6 * 41
    full = result.contrasts.query("selector == 'window(128)' and metric == 'log_loss'")
    assert not full[["estimate", "low", "high"]].to_numpy().any()


def test_unlabelled_audit_reports_flip_rate():
    result = bagshift.audit(
        factories.make_detector(), Cohort.of(factories.make_cohort(12)), ["window(8)"], draws=3
    )
    decisions = result.predictions.assign(is_positive=lambda table: table.prob_1 > 0.5)
    decisions = decisions.pivot(
        index="slide_id", columns=["selector", "draw"], values="is_positive"
    )
    flips = decisions["window(8)"].ne(decisions["reference", 0], axis=0).to_numpy().mean()
    assert get_cell(
        result.metrics, "mean", selector="window(8)", metric="flip_rate"
    ) == pytest.approx(flips)
    assert "auroc" not in set(result.metrics.metric)


def test_auroc_of_one_class_is_undefined_with_a_reason():
    cohort = factories.make_cohort(8).subset(["s000", "s002"])
    row = bagshift.audit(factories.make_model(), cohort, []).metrics.iloc[0]
    assert (row.metric, row.undefined) == ("auroc", "only one class is present")
    assert np.isnan(row["mean"])


def test_evidence_is_compared_on_mixed_cases_only():
    evidence = [[1, 0, 0], [1, 1, 1], [0, 1, -1], [0, 0, 0]]
    bags = [
        factories.make_grid_bag(f"c{i}", 3, i, evidence=labels) for i, labels in enumerate(evidence)
    ]
    selectors = ["evidence(positive)", "evidence(negative)"]
    result = bagshift.audit(
        factories.make_model(), Cohort.of(bags, [0, 1, 0, 1]), selectors, bootstrap=0
    )
    means = result.predictions.query("slide_id in ('c0', 'c2')").groupby("selector").prob_0.mean()
    for baseline in ("reference", "evidence(negative)", "evidence(random)"):
        key = {"selector": selectors[0], "baseline": baseline, "metric": "true_probability"}
        assert get_cell(result.contrasts, "estimate", **key) == pytest.approx(
            means[selectors[0]] - means[baseline]
        )
        assert get_cell(result.contrasts, "slides", **key) == 2


def test_the_cap_check_predicts_on_every_stored_patch():
    model, cohort = factories.make_model(), factories.make_cohort(4)
    table = bagshift.audit(model, cohort, [], cap=10, cap_check=True).predictions
    expected = [factories.predict_probabilities(model, bag, slice(None)) for bag in cohort]
    assert get_probabilities(table[table.selector == "uncapped"]) == pytest.approx(
        np.array(expected)
    )
    assert set(table[table.selector == "reference"].n_patches) == {10}


def test_model_receives_coordinates():
    cohort = factories.make_cohort(2)
    result = bagshift.audit(lambda x, coords: coords.mean(0) / 999, cohort, ["window(8)"], draws=1)
    expected = cohort["s001"].coords[selector("window(8)")(cohort["s001"])].mean(0) / 999
    actual = get_cell(result.predictions, "prob_1", slide_id="s001", selector="window(8)")
    assert actual == pytest.approx(1 / (1 + np.exp(expected[0] - expected[1])))


def test_audit_preserves_training_mode():
    model = factories.make_model("clam_sb").train()
    bagshift.audit(model, factories.make_cohort(2), [])
    assert model.training


def test_result_round_trips_through_disk(tmp_path):
    names = ["=1+1", "'quoted", "007", "NA", "-x", 'é,"y"']
    bags = [factories.make_grid_bag(name, seed=i) for i, name in enumerate(names)]
    cohort = Cohort.of(bags, [0, 1] * 3)
    result = bagshift.audit(
        factories.make_model(), cohort, SELECTORS, draws=2, bootstrap=9, scan={"size": 8}
    )
    result.write_tables(tmp_path)
    loaded = bagshift.load_result(tmp_path)
    assert loaded.summary == result.summary
    assert list(loaded.tables) == list(result.tables)
    for name, table in result.tables.items():
        pd.testing.assert_frame_equal(loaded.tables[name], table, check_exact=True, obj=name)
    assert "\n'=1+1," in (tmp_path / "slides.csv").read_text()
    summary = tmp_path / "summary.json"
    summary.write_text(
        summary.read_text().replace(f'"format_version": {FORMAT_VERSION}', '"format_version": 99')
    )
    with pytest.raises(InputError, match="Upgrade"):
        bagshift.load_result(tmp_path)


def test_training_slides_are_refused_by_id_patient_and_content():
    model, cohort = factories.make_model(), factories.make_cohort(4, per_patient=2)
    model.card = replace(
        model.card, provenance=Provenance.from_training(cohort.subset(["s000"]), cohort.subset([]))
    )
    renamed = Cohort.of([Bag("other", cohort["s000"].features, cohort["s000"].coords)])
    for overlapping, message in [
        (cohort, "1 of these slides"),
        (cohort.subset(["s001"]), "1 of these patients"),
        (renamed, "another name"),
    ]:
        with pytest.raises(InputError, match=message):
            bagshift.audit(model, overlapping, [])
        assert len(bagshift.audit(model, overlapping, [], allow_seen=True).predictions) == len(
            overlapping
        )
    assert len(bagshift.audit(model, cohort.subset(["s002"]), []).predictions) == 1


COHORT_WITHOUT_COORDS = Cohort.of([Bag("bare", np.ones((9, factories.FEATURE_DIM)))], [0])


@pytest.mark.parametrize(
    ("cohort", "settings", "message"),
    [
        (COHORT_WITHOUT_COORDS, {"selectors": ["window(4)"]}, "needs coordinates.*'bare'"),
        (Cohort.of([Bag("wide", np.ones((9, 3)))]), {}, "takes 8 features"),
        (factories.make_cohort(6, 3), {}, "'2'"),
        (Cohort.of(factories.make_cohort(2), ["LUAD", "LSCC"]), {}, "classes="),
        (Cohort.of(factories.make_cohort(2), [0, 1], ["p", "p"]), {"level": "patient"}, "disagree"),
        (factories.make_cohort(2), {"draws": 10_000, "bootstrap": 100_000}, "limit of 20,000,000"),
        (
            factories.make_cohort(2),
            {"selectors": "mean(budget(2), 1000)", "draws": 500},
            "limit is 100,000",
        ),
        (
            factories.make_cohort(2),
            {"max_drop": {"window(8):dispersion": 0.1}},
            "not a metric that a gate can test",
        ),
        (factories.make_cohort(2), {"draws": 0}, "draws: 0 is invalid"),
        (factories.make_cohort(2), {"by": ["site"]}, "no column 'site'"),
        (factories.make_cohort(2), {"max_drop": {"window(8)": 5}}, "write 0.05"),
        (factories.make_cohort(2), {"max_drop": {"window(8)": 0.1}, "bootstrap": 0}, "interval"),
        (factories.make_cohort(2), {"selectors": [lambda b: [0], lambda b: [1]]}, "Rename one"),
    ],
)
def test_invalid_settings_raise_input_error(cohort, settings, message):
    with pytest.raises(InputError, match=message):
        bagshift.audit(factories.make_model(), cohort, **settings)


@pytest.mark.slow
def test_audit_does_not_import_training_or_plotting_libraries():
    code = (
        "import sys, numpy, bagshift as b;"
        "b.audit(lambda x: x.mean(0), b.Cohort.of([b.Bag('a', numpy.eye(2) * 3)]));"
        "print({'mlflow', 'dvc', 'lightning', 'optuna', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
