"""Comparisons of any number of audits: their names, tests, sentences, tables and figures."""

import re
from dataclasses import replace
from functools import cache

import factories
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from report.factories import FAST_SETTINGS, format_terminal, render_result
from scipy.stats import binomtest

import bagshift
from bagshift import InputError
from bagshift.models.catalogue import build
from bagshift.stats.hypothesis_tests import adjust_holm

COHORT = factories.make_cohort(32)
SELECTORS = ["window(8)", "window(16)"]


@cache
def run_audit(noise):
    return bagshift.audit(factories.make_detector(noise=noise), COHORT, SELECTORS, **FAST_SETTINGS)


@cache
def compare_three():
    audits = map(run_audit, (30, 0, 30))
    return bagshift.compare(*audits, names=["noisy", "clean", "twin"], metrics="f1")


def get_level(noise, selector, metric="auroc"):
    return run_audit(noise).metrics.set_index(["selector", "metric"]).loc[selector, metric]


@pytest.mark.slow
def test_each_difference_is_that_of_its_pair_and_p_values_are_adjusted_within_a_metric():
    table = compare_three().comparisons
    pair = bagshift.compare(
        first=run_audit(30), second=run_audit(0), names=["noisy", "clean"], metrics="f1"
    )
    actual = table.query("configuration == 'clean'").drop(columns="p_adjusted")
    pd.testing.assert_frame_equal(actual, pair.comparisons.drop(columns="p_adjusted"))
    assert set(table["baseline"]) == {"noisy"}
    family = table.query("metric == 'f1' and quantity == 'level'")
    assert len(family) == 2 * 5
    np.testing.assert_array_equal(family["p_adjusted"], adjust_holm(family["p_value"]))


@pytest.mark.slow
def test_two_models_are_described_and_the_better_one_is_preferred(tmp_path):
    noisy, clean = run_audit(30), run_audit(0)
    result = bagshift.compare(noisy, clean, names=("<noisy>", "clean"))
    before, after = (100 * get_level(noise, "reference")["mean"] for noise in (30, 0))
    text = " ".join(format_terminal(result).split())
    assert (
        f"With all patches, AUROC is {before:.1f}% for <noisy>, and significantly higher for "
        f"clean ({after - before:+.1f} pp)."
    ) in text
    assert "Prefer clean." in text
    assert "Prefer x." in repr(bagshift.compare(clean, noisy, names=["x", "y"]))
    assert "no reason to prefer either" in repr(bagshift.compare(clean, clean))
    numbered = repr(bagshift.compare(noisy, clean, names=["long " * 9, "b"]))
    assert "Model 2 is b." in numbered
    assert "Prefer model 2." in numbered
    result.write_tables(tmp_path)
    figures, page = render_result(bagshift.load_result(tmp_path))
    assert "clean against &lt;noisy&gt;." in page
    assert figures["comparison"].axes[0].get_xlabel().startswith("clean − <noisy>")


def test_three_models_are_each_compared_with_the_first():
    assert "Prefer clean to noisy. These slides do not separate noisy from twin." in repr(
        compare_three()
    )
    assert max(map(len, format_terminal(compare_three()).splitlines())) <= 80


@pytest.mark.slow
@pytest.mark.parametrize(
    ("p_value", "p_adjusted", "expected"),
    [(0.01, 0.1, "no reason to prefer"), (0.004, 0.02, "on more patients"), (1e-5, 1e-4, "Prefer")],
)
def test_preference_needs_significance_over_all_metrics(p_value, p_adjusted, expected):
    result = bagshift.compare(run_audit(0), run_audit(0), names=["a", "b"])
    values = {"estimate": 0.1, "claim": True, "p_value": p_value, "p_adjusted": p_adjusted}
    result.comparisons.loc[0, list(values)] = list(values.values())
    assert expected in repr(result)
    assert ("significantly higher" in repr(result)) == (p_adjusted < 0.05)


def test_latex_table_has_each_score_with_its_interval():
    latex = compare_three().to_latex(selectors=["reference", "window( 8 )"])
    assert r"Model & reference & window(8) \\" in latex
    cells = (
        "{:.1f} ({:.1f} to {:.1f})".format(*100 * get_level(30, name)[["mean", "low", "high"]])
        for name in ("reference", "window(8)")
    )
    assert f"twin & {' & '.join(cells)}" in latex
    assert re.search(r"clean & [\d.]+\{\*\}", latex)
    assert r"\caption{F1 (\%) by model" in compare_three().to_latex(metric="f1")
    with pytest.raises(InputError, match=r"bagshift.compare with metrics=\['auprc'\]"):
        compare_three().to_latex(metric="auprc")


def test_figures_share_a_users_figure():
    result, figure = compare_three(), Figure()
    left, right = figure.subplots(1, 2)
    assert result.plot("sizes", ax=left) is result.plot(metric="f1", ax=right) is figure
    expected = [100 * get_level(0, selector)["mean"] for selector in SELECTORS]
    assert any(list(line.get_ydata()) == pytest.approx(expected) for line in left.lines)
    rows = result.comparisons.query("metric == 'f1' and quantity == 'level'")
    points = [line.get_xdata()[0] for line in right.lines if line.get_markeredgewidth() == 1.3]
    assert sorted(points) == pytest.approx(sorted(100 * rows["estimate"]))


@pytest.mark.slow
def test_models_are_named_by_checkpoint_then_architecture_then_directory(tmp_path):
    def audit_checkpoint(name, architecture, directory=None):
        model = build(architecture, factories.FEATURE_DIM, 2, hidden=8, attention=4).eval()
        model.card = replace(model.card, name=name)
        result = bagshift.audit(model, COHORT.subset(COHORT.ids[:4]), [], bootstrap=0)
        if directory is None:
            return result
        (tmp_path / directory).mkdir(parents=True)
        result.write_tables(tmp_path / directory)
        return tmp_path / directory

    result = bagshift.compare(
        audit_checkpoint("old", "mlp", "old"),
        audit_checkpoint("best", "mlp"),
        audit_checkpoint("best", "attention", "run1/audit"),
        audit_checkpoint("best", "attention", "run2/audit"),
    )
    assert list(result.metadata.compared) == [
        "old",
        "best (mlp)",
        "best (attention, run1/audit)",
        "best (attention, run2/audit)",
    ]
    assert "CI" not in result.to_latex("differences")
    twins = bagshift.compare(tmp_path / "old", tmp_path / "old")
    assert list(twins.metadata.compared) == ["old #1", "old #2"]


@pytest.mark.parametrize("names", [["a"], ["a", "a"], ["a", ""], "ab", ["a", "b", "c"]])
def test_invalid_names_are_rejected(names):
    with pytest.raises(InputError, match="names: must be 2 different names"):
        bagshift.compare(run_audit(0), run_audit(30), names=names)


def test_a_few_unanimous_patients_of_one_class_are_not_significant():
    labels = [1] * 4 + [0] * 96
    bags = [
        bagshift.Bag(f"s{index}", np.full((4, 2), (index / 999 - 1, 2 * label - 1)))
        for index, label in enumerate(labels)
    ]
    cohort = bagshift.Cohort.of(bags, labels, [bag.id for bag in bags])
    audits = [
        bagshift.audit(lambda x, column=column: 9 * x[:, column].mean(), cohort, [], bootstrap=200)
        for column in (0, 1)
    ]
    table = bagshift.compare(*audits, names=["blind", "perfect"]).comparisons.set_index("metric")
    rows = table.loc[["sensitivity", "balanced_accuracy", "auroc"]]
    assert rows["p_value"].tolist() == [binomtest(4, 4).pvalue] * 3
    assert not rows["claim"].any()
