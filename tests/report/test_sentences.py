"""Report sentences match the tables, and claim only what the intervals support."""

import io
import re
from dataclasses import replace

import factories
import numpy as np
import pandas as pd
import pytest
from report.factories import (
    FAST_SETTINGS,
    MARKUP_IDS,
    format_terminal,
    get_headlines,
    make_audit,
    make_certifiable_model,
    make_evidence_audit,
    make_markup_audit,
    make_study_audit,
    render_result,
    replace_values,
    with_gate,
    with_metadata,
)
from sklearn.metrics import roc_auc_score

import bagshift
from bagshift.report import sections as registry
from bagshift.report.audit_index import IndexedAudit
from bagshift.report.formatting import Scale, format_p_value, format_percent
from bagshift.report.page import render_page
from bagshift.report.sections import Headline, answer, metrics, plan, response, scan, training
from bagshift.report.sections.methods import describe_methods
from bagshift.report.summary import ReportSummary
from bagshift.report.tables import ReportTable

WINDOW = "selector == 'window(8)' and baseline == 'reference'"
GEOMETRY = "selector == 'window(8)' and baseline == 'budget(8)'"


def join_sentences(describe, audit):
    return " ".join(describe(audit if isinstance(audit, IndexedAudit) else IndexedAudit(audit)))


def make_gated_audit(**values):
    """Return an audit whose one gate has `values`."""
    result = make_audit()
    gate = {"part": "", "model": "m", "selector": "window(8)", "metric": "auroc", "patients": 32}
    gate |= {"tolerance": 0.05, "low": -0.9, "high": 0.9, "reason": "", "patients_needed": None}
    return with_gate(result, **gate | values)


@pytest.mark.parametrize(
    ("estimate", "low", "high", "expected"),
    [
        (-0.1234, -0.2, -0.05, "−12.34 pp (95% CI −20.00 to −5.00)"),
        (0.1, 0.05, 0.2, "+10.00 pp (95% CI +5.00 to +20.00)"),
        (-0.3, -0.7, 0.01, "+1.00), which is not significant"),
        (-0.3, -0.7, 0.0, "0.00), which is not significant"),
        (-0.3, -0.3, -0.3, "not significant, as the interval has no width"),
        (-0.3, np.nan, np.nan, "−30.00 pp, which is not tested"),
        (0.1, -0.3, -0.2, "not significant, as the estimate lies outside its interval"),
    ],
)
def test_an_effect_is_claimed_only_where_its_interval_excludes_zero(estimate, low, high, expected):
    row = {"estimate": estimate, "low": low, "high": high}
    assert Scale.from_name("auroc").describe_with_caveat(row).endswith(expected)
    sentence = answer.describe_effect(
        replace_values(make_audit(), "contrasts", WINDOW, **row), "window(8)"
    )
    assert ("(not " in sentence) == ("not " in expected)


@pytest.mark.slow
def test_answer_describes_the_candidate_on_the_page_and_in_the_terminal():
    study = make_study_audit()
    rows = study.predictions[study.predictions.model == study.metadata.models[1].name]
    reference, window_rows = (rows[rows.selector == entry] for entry in ("reference", "window(8)"))
    areas = [
        roc_auc_score(draw_rows.label, draw_rows.prob_1)
        for _, draw_rows in window_rows.groupby("draw")
    ]
    fall = 100 * (roc_auc_score(reference.label, reference.prob_1) - np.mean(areas))
    before = window_rows.slide_id.map(reference.groupby("slide_id").prob_1.first())
    flips = ((window_rows.prob_1 > 0.5) != (before > 0.5)).mean()
    texts = get_headlines(study)
    assert texts["Answer"].startswith(
        f"Yes. With one 8-patch window, the flip rate is {flips:.0%}, and "
        f"AUROC falls {fall:.0f} percentage points. With 8 random patches,"
    )
    missed = (window_rows.prob_1[window_rows.label == 1] < 0.5).mean()
    assert f"sensitivity falls: {missed:.0%} of the slides that are “1”" in texts["Most serious"]
    terminal = " ".join(format_terminal(study).split())
    assert texts["Answer"] in terminal
    assert "The candidate for deployment: matched α=1" in terminal


@pytest.mark.parametrize(
    ("low", "flips", "word"),
    [
        (-0.01, 0.01, "Little."),
        (-0.1, 0.01, "These slides cannot tell."),
        (-0.1, 0.2, "For single"),
    ],
)
def test_the_answer_is_little_only_where_the_intervals_say_so(low, flips, word):
    audit = replace_values(make_audit(), "contrasts", "seeds > 0", estimate=0.0, low=low, high=0.01)
    audit = replace_values(audit.result, "metrics", "metric == 'flip_rate'", mean=flips)
    assert get_headlines(audit)["Answer"].startswith(word)
    guessing = replace_values(audit.result, "metrics", "metric == 'auroc'", mean=0.5)
    assert "no skill to lose" in answer.get_short_answer(guessing)


@pytest.mark.parametrize(
    ("gate", "expected", "advice"),
    [
        (
            {"verdict": "passed", "estimate": -0.01, "bound": -0.031},
            (
                "Passed. With one 8-patch window, AUROC falls 1 pp, and the 97.5% upper bound on "
                "its loss is 3.1 pp, within the tolerance of 5 pp."
            ),
            "the model may run on one 8-patch window",
        ),
        (
            {"verdict": "failed", "estimate": -0.0504, "bound": -0.2},
            "Failed. With one 8-patch window, AUROC falls 5.04 pp, beyond the tolerance of 5 pp.",
            "Do not deploy on one 8-patch window.",
        ),
        (
            {
                "verdict": "inconclusive",
                "estimate": -0.01,
                "bound": -0.08,
                "patients_needed": 300,
                "reason": "too few patients",
            },
            (
                "on its loss is 8 pp, beyond the tolerance of 5 pp. About 300 patients would "
                "settle it."
            ),
            "before you deploy",
        ),
        (
            {"verdict": "inconclusive", "estimate": 0.0, "bound": -0.01, "reason": "no patients"},
            "AUROC does not change. No verdict is possible: no patients.",
            "before you deploy",
        ),
    ],
)
def test_a_verdict_sets_the_bound_beside_the_tolerance(gate, expected, advice):
    texts = get_headlines(make_gated_audit(**gate))
    assert texts["Verdict"].endswith(expected)
    assert advice in texts["What to do"]


def test_a_control_is_never_the_answer():
    result = make_audit("components(1)", slides=8)
    worse = {"estimate": -0.9, "low": -0.95, "high": -0.8}
    audit = replace_values(result, "contrasts", "selector == 'matched(components(1))'", **worse)
    assert "With the largest tissue component" in get_headlines(audit)["Answer"]
    assert "With as many random patches" in get_headlines(audit)["Answer"]


def test_a_study_advises_by_the_stopping_rule_that_it_quotes():
    key = {"selector": ["adaptive(rule)"]}
    rate = {"measure": "differs", "stage": "", "decision": "1", "rate": 0.3, "low": 0.2}
    tables = {
        "adaptive_stopping": key | {"saving": 40.0, "calibration_slides": 0},
        "adaptive_stopping_rules": key | {"risk": 0.05, "view": ""},
        "adaptive_stopping_disagreement": key | rate,
    }
    study = make_study_audit()
    quoted = {name: pd.DataFrame(columns) for name, columns in tables.items()}
    texts = get_headlines(replace(study, tables=study.tables | quoted))
    assert texts["What to do"].startswith("Do not use the stopping rule")
    assert "40 times fewer patches" in texts["Stopping rule"]


def test_single_slide_reports_counts_and_no_cohort_statistics():
    bag = factories.make_grid_bag(patches=195)
    bag.features[:, 1] += 9
    settings = FAST_SETTINGS | {"scan": {"size": 8}}
    result = bagshift.audit(
        make_certifiable_model(), bagshift.Cohort.of([bag]), ["window(8)"], **settings
    )
    assert (
        get_headlines(result)["Every window"] == "All 195 windows of 8 patches keep the prediction."
    )
    assert "No draw of any selector flips it." in get_headlines(result)["Answer"]
    text = " ".join(
        s for entry in registry.build_sections(IndexedAudit(result)) for s in entry.sentences
    )
    _, page = render_result(result)
    assert "The slide is certified against every choice of 8 patches" in text
    assert not re.search(
        "[Ii]nterval|CI|significant", re.sub("(?s)<(style|script).*?</\\1>", "", page)
    )
    assert "of slides" not in text


def test_a_section_and_a_headline_need_only_their_decorators(monkeypatch):
    audit = IndexedAudit(make_audit())
    builtin = [entry.name for entry in registry.build_sections(audit)]
    for name in ("SECTIONS", "HEADLINES"):
        monkeypatch.setattr(registry, name, dict(getattr(registry, name)))

    @registry.section("Sizes")
    def sizes(audit):
        yield "How large <the> bags are."
        yield ReportTable.of("sizes", "By slide", audit.tables["slides"][["slide_id", "n_stored"]])

    @registry.headline(order=25)
    def stop(audit):
        yield Headline(registry.ADVICE, "Stop early.")

    sections = registry.build_sections(audit)
    assert [entry.name for entry in sections] == [*builtin[:-2], "sizes", *builtin[-2:]]
    assert "How large &lt;the&gt; bags are." in render_page(
        ReportSummary.from_audit(audit), sections[-3:-2], {}
    )
    assert format_terminal(audit.result).count("What to do: ") == 1
    assert "What to do: Stop early." in format_terminal(audit.result)


def test_each_term_is_explained_before_the_next_section_and_once():
    _, page = render_result(make_study_audit())
    parts = page.partition('id="terms"')[0].partition("<main>")[2].split('<details class="section"')
    for term in ("View", "Draw", "α", "Matched training"):
        [explained] = [index for index, part in enumerate(parts) if f"<dt>{term}</dt>" in part]
        assert all(f" {term.lower().split()[0]}" not in part for part in parts[:explained])


def test_geometry_is_the_contrast_with_the_control_and_count_is_the_controls_own():
    audit = replace_values(
        make_audit(), "contrasts", GEOMETRY, estimate=-0.07, low=-0.1, high=-0.02
    )
    count = audit.result.contrasts.query("selector == 'budget(8)' and metric == 'auroc'").iloc[0]
    sentence = " ".join(response.describe_geometry(audit, 2))
    assert "For window(8), the effect of geometry is significant" in sentence
    assert "control, budget(8), by −7.00 pp (95% CI −10.00 to −2.00)" in sentence
    assert f"count alone changes it by {count.estimate * 100:+.2f}".replace("-", "−") in sentence

    audit = replace_values(audit.result, "contrasts", GEOMETRY, high=0.02)
    assert "the effect of geometry is not significant" in response.describe_geometry(audit, 2)[0]


def test_caveats_are_listed():
    limited = make_audit("budget(64)", slides=7, seeds=1, bootstrap=0, level="patient")
    cautions = join_sentences(answer.list_caveats, limited)
    for limit in ("budget(64) left 71.4% of slides whole", "only 7 patients", "bootstrap was off"):
        assert limit in cautions
    assert "One model was audited" in cautions
    assert "per patient" in cautions
    assert answer.list_caveats(IndexedAudit(make_audit())) == []


def test_an_undefined_metric_is_given_with_its_reason():
    cohort = factories.make_cohort(4)
    result = bagshift.audit(
        factories.make_detector(), cohort.subset(cohort.ids[1::2]), **FAST_SETTINGS
    )
    assert "AUROC is undefined, since only one class is present" in join_sentences(
        answer.list_caveats, result
    )
    assert IndexedAudit(result).main_metric.name == "flip_rate"


def test_evidence_is_compared_on_the_cases_that_hold_both_kinds():
    result = make_evidence_audit()
    rows = result.predictions.query("selector == 'evidence(positive)'")
    other = result.predictions.query("selector == 'evidence(negative)'")
    true = [np.where(entry.label, entry.prob_1, entry.prob_0).mean() for entry in (rows, other)]
    assert (
        "On the 18 cases that hold both kinds of image, evidence(positive) against "
        f"evidence(negative) changes true-class probability by +{100 * (true[0] - true[1]):.2f}"
    ) in join_sentences(response.describe_evidence, result)


def test_curves_and_the_cap_check_stay_out_of_the_headline():
    unions = [f"union(window(8), {repeats})" for repeats in (1, 2, 3)]
    audit = IndexedAudit(make_audit("window(8)", *unions, slides=8, cap=64, cap_check=True))
    assert audit.main_selectors == ["reference", "window(8)", "budget(8)"]
    assert "uncapped" not in audit.selectors
    assert "2 slides had more than 64 patches" in metrics.describe_cap_check(audit)


def test_a_plan_says_when_it_is_inconclusive_and_when_nothing_qualifies():
    cohort = factories.make_cohort(16, split=["val"] * 8 + ["test"] * 8)
    grid = {"sizes": [2, 50], "repeats": [1], "window": 2}
    result = bagshift.plan(factories.make_detector(), cohort, 0.01, **grid, **FAST_SETTINGS)
    text, saved = (
        join_sentences(plan.describe_choices, result),
        result.tables["plan"]["work_saved"][0],
    )
    assert (
        f"budget(50) stays within that on the validation slides, where it saves {saved:.1%}" in text
    )
    assert "patients would settle it" in get_headlines(result)["What to do"]
    assert "of the work of encoding whole slides" in get_headlines(result)["What to do"]
    assert "The test slides are inconclusive" in text
    assert "union of windows on the grid qualifies" in text
    assert result.plot("plan").axes[-1].get_title().endswith("none qualifies")


def test_a_scan_says_whether_it_is_a_sample():
    exact = make_markup_audit()
    flips = exact.tables["blind_spots"].groupby("slide_id")["flipped"].mean()
    assert (
        f"On the average slide, {flips.mean():.0%} of windows"
        in get_headlines(exact)["Every window"]
    )

    settings = FAST_SETTINGS | {"scan": {"size": 8, "anchors": 5}}
    sampled = bagshift.audit(factories.make_detector(), factories.make_cohort(4), [], **settings)
    assert "outside the sample may be worse" in get_headlines(sampled)["Every window"]
    assert join_sentences(scan.describe_certificates, sampled) == ""
    assert "a sample of at most 5 patches" in describe_methods(IndexedAudit(sampled))


@pytest.mark.parametrize(
    ("deletions", "expected"),
    [([1, 2, 7, 9, None, None], "losing 7 patches or fewer"), ([1, 2, *[None] * 4], "no loss")],
)
def test_slides_that_never_flip_count_in_the_median(deletions, expected):
    result = make_markup_audit()
    table = result.tables["scan"].assign(
        deletions_to_flip=pd.array(deletions, "Int64"), min_margin=[1, 1, 0, -1, -1, -1]
    )
    sentences = join_sentences(
        scan.describe_certificates, replace(result, tables=result.tables | {"scan": table})
    )
    assert "33.3% of slides are certified against every choice of 8 patches" in sentences
    none = replace(result, tables=result.tables | {"scan": table.assign(min_margin=-1)})
    assert join_sentences(scan.describe_certificates, none).startswith(
        "No slide is certified against every choice"
    )
    assert expected in sentences


def test_training_effect_requires_significance_over_seeds():
    study = make_study_audit()
    rows = "configuration == 'matched α=1' and quantity == 'level' and selector == 'window(8)'"
    numbers = {"estimate": 0.05, "low": 0.02, "high": 0.08, "seed_low": 0.01, "seed_high": 0.09}
    audit = replace_values(study, "comparisons", rows, **numbers, claim=True)
    assert next(training.describe_training_effect(audit)) == (
        "Under window(8), training as matched α=1 rather than plain changes AUROC by +5.00 pp "
        "(95% CI +2.00 to +8.00 over patients, and +1.00 to +9.00 over 2 seeds)."
    )
    audit = replace_values(
        audit.result, "comparisons", rows, estimate=0.07, seed_low=-0.1, claim=False
    )
    assert "not significant, as the interval over seeds" in next(
        training.describe_training_effect(audit)
    )


@pytest.mark.parametrize(
    ("estimate", "claim", "expected"),
    [
        (0.05, True, "helped: with one 8-patch window, AUROC rises 5 pp against “plain”."),
        (-0.05, True, "hurt: with one 8-patch window, AUROC falls 5 pp against “plain”."),
        (0.05, False, "had no significant effect: with one 8-patch window, AUROC rises 5 pp"),
    ],
)
def test_study_summary_says_whether_the_selected_training_helped(estimate, claim, expected):
    audit = replace_values(make_study_audit(), "comparisons", "seeds > 0", claim=False)
    rows = "configuration == 'matched α=1' and selector == 'window(8)' and metric == 'auroc'"
    audit = replace_values(audit.result, "comparisons", rows, estimate=estimate, claim=claim)
    assert get_headlines(audit)["Training"].startswith(f"“matched α=1” {expected}")
    loss = "selector == 'reference' and metric == 'sensitivity'"
    audit = replace_values(audit.result, "comparisons", loss, estimate=-0.2, claim=True)
    is_reported = "significantly worse in sensitivity" in get_headlines(audit)["Training"]
    assert is_reported == (estimate > 0)


@pytest.mark.parametrize(
    ("geometry", "settings", "expected"),
    [
        ({"mpp": 0.5}, {}, " (about 0.41 mm across)"),  # The area is 8 × (128 µm)².
        ({"unit": "um"}, {}, " (about 0.82 mm across)"),
        ({}, {}, ""),
        ({"mpp": 0.5}, {"cap": 20}, ""),
    ],
)
def test_window_size_is_given_in_millimetres_where_it_is_known(geometry, settings, expected):
    cohort = bagshift.Cohort.of([factories.make_grid_bag(name, **geometry) for name in "ab"])
    result = bagshift.audit(
        factories.make_model(), cohort, "window(8)", **settings, **FAST_SETTINGS
    )
    assert f"one 8-patch window{expected}, " in get_headlines(bagshift.analyse(result))["Answer"]


def test_values_of_alpha_that_tied_are_named():
    assert "tied" not in join_sentences(training.describe_selection, make_study_audit())
    audit = replace_values(make_study_audit(), "sweep", "alpha > 0", value=0.8)
    assert "α=0.5 and 1 tied" in join_sentences(training.describe_selection, audit)


def test_the_methods_follow_the_settings():
    default_text = describe_methods(IndexedAudit(make_audit()))
    for phrase in ("32 slides from 32 patients", "3 draws", "200 bootstrap", "over 2 seeds"):
        assert phrase in default_text
    other = describe_methods(
        IndexedAudit(make_audit(slides=6, seeds=1, bootstrap=0, cap=30, level="patient"))
    )
    for phrase in ("at most 30 of the stored", "No confidence intervals", "per patient"):
        assert phrase in other
    assert "6 simulated slides (each counted as one patient)" in describe_methods(
        IndexedAudit(make_markup_audit())
    )


def test_the_console_fits_80_columns_and_keeps_text_as_text():
    text = format_terminal(make_markup_audit())
    assert "Simulated data" in text
    with_notes = with_metadata(make_markup_audit(), notes=MARKUP_IDS)
    text = format_terminal(with_notes)
    assert "[U+001B][31m[bold]" in text
    ascii_only = format_terminal(with_notes, file=io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert rb"\u80ba" in ascii_only.encode("ascii")

    result = make_audit("components(1)", *(f"budget({size})" for size in range(1, 13)), slides=8)
    lines = format_terminal(result).splitlines()
    assert max(map(len, lines)) <= 80
    assert "Only the 8 largest changes." in " ".join(" ".join(lines).split())
    row = result.contrasts.query("selector == 'budget(1)' and metric == 'auroc'").iloc[0]
    [line] = [line for line in lines if line.startswith("budget(1) ")]
    assert f"{row.estimate * 100:+.1f}" in line


def test_rounding_hides_neither_a_sign_nor_an_exception():
    assert Scale.from_name("auroc").format_interval(-0.1, -1e-6) == "−10.00 to −0.00"
    assert Scale.from_name("auroc").format_interval(-0.0003, 0.0123, brief=True) == "−0.03 to +1.2"
    assert Scale.from_name("log_loss").format_mean_sd(0.4567, 0.01) == "0.457 ± 0.010"
    assert list(map(format_p_value, [0.0004, 0.0502, 1, np.nan])) == [
        "<0.001",
        "0.051",
        "1.000",
        "",
    ]
    assert list(map(format_percent, [0, 1e-5, 0.5, 0.99999, 1])) == [
        "0%",
        "<0.1%",
        "50.0%",
        ">99.9%",
        "100%",
    ]
