"""Advice follows the verdicts, and recommends nothing that the audit could not test."""

from dataclasses import replace
from functools import cache

import factories
import pandas as pd
import pytest
from report.factories import (
    FAST_SETTINGS,
    get_headlines,
    make_audit,
    replace_values,
    with_gate,
    with_metadata,
)

import bagshift

RULE = "adaptive(rule)"
RECOMMENDATION = "`bagshift predict` applies the stopping rule"


def add_gate(result, selector, verdict, **values):
    record = {"selector": selector, "metric": "auroc", "tolerance": 0.05, "verdict": verdict}
    record |= {"estimate": -0.01, "low": -0.02, "high": 0.0, "bound": -0.03, "patients": 32}
    return with_gate(result, **record | values)


def add_rule(result, patient_counts, prefix=""):
    """Return `result` with a rule that never differed, on this many patients of each decision."""
    rates = {"measure": "differs", "stage": "", "decision": ["0", "1"], "rate": 0.0, "low": 0.0}
    tables = {
        "stopping": {"selector": [RULE], "saving": 40.0, "calibration_slides": 0},
        "stopping_rules": {"selector": [RULE], "risk": 0.05, "view": ""},
        "stopping_disagreement": {"selector": RULE, "patients": patient_counts} | rates,
    }
    return replace(
        with_metadata(result, patient_count=sum(patient_counts)),
        tables=result.tables
        | {prefix + name: pd.DataFrame(columns) for name, columns in tables.items()},
    )


def get_advice(result):
    return get_headlines(result)["What to do"]


@pytest.mark.parametrize(
    ("patient_counts", "expected"),
    [([3, 2], "5 patients cannot test"), ([97, 3], "3 decided “1”"), ([50, 50], RECOMMENDATION)],
)
def test_rule_is_recommended_only_on_enough_patients(patient_counts, expected):
    advice = get_advice(add_rule(make_audit(), patient_counts))
    assert expected in advice
    assert (RECOMMENDATION in advice) == (expected == RECOMMENDATION)


def test_rule_advice_neither_hides_nor_overrules_a_gate():
    result = add_rule(make_audit(), [50, 50])
    assert get_advice(add_gate(result, "window(8)", "failed")).startswith("Do not deploy on one")
    leaked = add_gate(result, "window(8)", "inconclusive", reason="the slides are training slides")
    assert RECOMMENDATION not in get_advice(leaked)
    assert "may run" not in get_advice(add_gate(add_rule(result, [3, 2]), RULE, "passed"))


def test_study_with_gates_leaves_its_rule_to_the_rules_own_gate():
    study = add_rule(make_audit(), [50, 50], prefix="adaptive_")
    assert f"If you accept a risk of 5%, {RECOMMENDATION}" in get_advice(study)
    advice = get_advice(add_gate(study, "window(8)", "passed"))
    assert "If you accept" not in advice
    assert "If the rule passed its own gate" in advice


def test_gate_advice_claims_no_more_than_the_verdict():
    pooled = add_gate(make_audit(), "window(8)", "passed", pooled=True)
    assert "Gate the checkpoint that you deploy." in get_advice(pooled)
    unsettled = add_gate(make_audit(), "window(8)", "inconclusive", reason="too few patients")
    assert "Audit more patients" not in get_advice(unsettled)


@cache
def run_plan(controls=True):
    cohort = factories.make_cohort(80, split=["val"] * 40 + ["test"] * 40)
    grid = {"sizes": [8], "repeats": [1], "window": 2}
    return bagshift.plan(
        factories.make_detector(), cohort, 0.8, controls=controls, **grid, **FAST_SETTINGS
    )


def set_test_verdict(result, family, verdict):
    return replace_values(result, "plan", f"family == {family!r}", test_verdict=verdict).result


@pytest.mark.slow
@pytest.mark.parametrize("controls", [True, False])
def test_plan_never_recommends_a_window_that_its_control_beats(controls):
    result = set_test_verdict(run_plan(controls), "window", "passed")
    result = set_test_verdict(set_test_verdict(result, "union", "failed"), "budget", "inconclusive")
    advice = get_advice(result)
    assert advice.startswith("Keep all patches for now. The plan chose 8 random patches")
    assert advice.endswith("As many random patches do better than window(8).")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        ("passed", "8 random patches. That is the smallest choice"),
        ("inconclusive", "Possibly 8 random patches."),
        ("failed", "No smaller number is confirmed to stay within the tolerance of 80 pp."),
    ],
)
def test_plan_answers_how_few_patches_are_enough(verdict, expected):
    result = set_test_verdict(set_test_verdict(run_plan(), "union", "failed"), "budget", verdict)
    assert result.summarize().question == "How few patches are enough?"
    assert get_headlines(result)["Answer"].startswith(expected)


def test_plan_advice_yields_to_gates():
    confirmed = set_test_verdict(
        set_test_verdict(run_plan(), "union", "failed"), "budget", "passed"
    )
    assert get_advice(confirmed).startswith("Use 8 random patches")
    assert "Use " not in get_advice(add_gate(confirmed, "budget(8)", "failed"))
    unconfirmed = set_test_verdict(confirmed, "budget", "failed")
    assert "Keep all" not in get_advice(add_gate(unconfirmed, "budget(8)", "passed"))


@pytest.mark.parametrize(
    ("patient_counts", "rule_advice"), [([50, 50], RECOMMENDATION), ([97, 3], "3 decided “1”")]
)
def test_rule_advice_does_not_hide_a_confirmed_plan(patient_counts, rule_advice):
    result = set_test_verdict(run_plan(), "union", "failed")
    result = add_rule(result, patient_counts, prefix="adaptive_")
    advice = get_advice(set_test_verdict(result, "budget", "passed"))
    assert advice.startswith("Use 8 random patches")
    assert rule_advice in advice
    assert "Keep all" not in get_advice(set_test_verdict(result, "budget", "failed"))
