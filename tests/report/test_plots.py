"""`result.plot` with a metric, selectors and the user's axes."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from report.factories import make_audit, make_markup_audit
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from bagshift import InputError

SIZES = ("window(16)", "window(4)")


def get_line(axes, label):
    [line] = (line for line in axes.lines if line.get_label().startswith(label))
    return line


def test_size_curve_has_a_line_and_a_band_for_each_family():
    result, axes = make_audit(*SIZES, seeds=1, metrics="auprc"), Figure().subplots()
    assert result.plot("sizes", metric="auprc", ax=axes) is axes.figure
    levels = 100 * result.metrics.query("metric == 'auprc'").set_index("selector")[["mean", "low"]]
    for family, band in zip(("window", "budget"), axes.collections, strict=True):
        expected = levels.loc[[f"{family}(4)", f"{family}(16)"]]
        np.testing.assert_allclose(get_line(axes, family).get_data(), [[4, 16], expected["mean"]])
        assert band.get_paths()[0].vertices[:, 1].min() == pytest.approx(expected["low"].min())
    assert axes.get_ylabel() == "AUPRC (%)"
    assert {"sizes", "curves"} <= {section.name for section in result.sections()}


def test_roc_and_reliability_curves_match_scikit_learn():
    result = make_audit(*SIZES, seeds=1, metrics="auprc")
    views = result.predictions.query("selector == 'window(4)'")
    area = np.mean([roc_auc_score(rows.label, rows.prob_1) for _, rows in views.groupby("draw")])
    line = get_line(result.plot("roc").axes[0], f"window(4): {area:.3f}")
    assert np.trapezoid(line.get_ydata(), line.get_xdata()) == pytest.approx(area, abs=0.003)
    _, markers = result.plot("reliability", selectors="window(4)").axes[0].collections
    expected = calibration_curve(views.label, views.prob_1, n_bins=10)
    np.testing.assert_allclose(markers.get_offsets().T[::-1], expected)


def test_response_on_users_axes_shows_the_chosen_metric_and_marks_simulated_data():
    result, axes = make_markup_audit(), Figure().subplots()
    result.plot(metric="flip_rate", selectors="budget(8)", ax=axes)
    row = result.contrasts.query("selector == 'budget(8)' and metric == 'flip_rate'").iloc[0]
    assert axes.lines[2].get_xdata() == pytest.approx([100 * row.estimate])
    assert [label.get_text() for label in axes.get_yticklabels()] == ["budget(8)"]
    assert axes.get_title("right") == "SIMULATED DATA"
    assert len(axes.figure.axes) == 1


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        (None, {"metric": "f1"}, r"bagshift.analyse with metrics=\['f1'\]"),
        (None, {"metric": "aurok"}, "Did you mean 'auroc'"),
        (None, {"selectors": ["window(9)"]}, r"Did you mean 'window\(8\)'"),
        ("sizes", {}, "several sizes"),
        ("roc", {"metric": "auroc"}, "shows no metric"),
        ("confusion", {"metric": "auroc"}, "takes no metric or selectors"),
        ("confusion", {"ax": "any"}, "several panels"),
    ],
)
def test_unsupported_requests_are_explained(name, keywords, message):
    with pytest.raises(InputError, match=message):
        make_audit().plot(name, **keywords)
