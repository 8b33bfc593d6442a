"""Verification in `predict_all`, and `monitor`'s sequential tests."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from early_exit import borderline

import bagshift
from bagshift import InputError
from bagshift.cli.app import main
from bagshift.data.csv_files import write_csv
from bagshift.early_exit.confidence_sequence import (
    BETTING_FRACTIONS,
    compute_log_wealth,
    compute_lower_bounds,
    compute_upper_bounds,
)
from bagshift.early_exit.monitoring import FALSE_ALARM_RATE


def compute_alarm_probability(rate, risk, level, patient_count):
    """Return the exact probability that the wealth ever reaches 1 / `level`."""
    probabilities = np.ones(1)
    for count in range(1, patient_count + 1):
        probabilities = np.convolve(probabilities, [1 - rate, rate])
        wealth = compute_log_wealth(np.arange(len(probabilities)), count, risk)
        probabilities = probabilities[wealth < -np.log(level)]
    return 1 - probabilities.sum()


def test_wealth_is_the_mean_of_constant_bets():
    outcomes, risk = np.array([0, 1, 0, 0, 1, 1, 0]), 0.05
    expected = np.mean([np.prod(1 + c / risk * (outcomes - risk)) for c in BETTING_FRACTIONS])
    assert np.exp(compute_log_wealth(3, 7, risk)) == pytest.approx(expected)


@pytest.mark.parametrize("risk", [0.02, 0.05])
def test_false_alarm_probability_is_within_the_level(risk):
    assert 0.01 < compute_alarm_probability(risk, risk, 0.05, 1000) <= 0.05


def test_four_times_the_risk_is_caught_within_120_patients():
    assert compute_alarm_probability(0.2, 0.05, FALSE_ALARM_RATE / 4, 120) >= 0.9


@pytest.mark.slow
def test_confidence_sequence_covers_the_rate_at_all_times():
    trials, miss_count = np.arange(1, 151), 0
    for events in (np.random.default_rng(0).random((60, 150)) < 0.3).cumsum(axis=1):
        low, high = (f(events, trials, 0.05) for f in (compute_lower_bounds, compute_upper_bounds))
        miss_count += ((low > 0.3) | (high < 0.3)).any()
    assert miss_count <= 6
    assert high[-1] - low[-1] < 0.3


@pytest.fixture(scope="module")
def slides():
    return borderline.make_cohort(30, start=100)


@pytest.fixture(scope="module")
def verified_directory(tmp_path_factory, model, rule, slides):
    directory = tmp_path_factory.mktemp("verified")
    bagshift.predict_all(model, slides, directory, rule, verify_fraction=1)
    return directory


@pytest.fixture
def write_answers(verified_directory, tmp_path):
    """Return a function that writes a directory of verified (slide id, decision, full decision)."""

    def write_directory(name, rows, day=1):
        directory = shutil.copytree(verified_directory, tmp_path / name)
        table = pd.DataFrame(rows, columns=["slide_id", "decision", "full_decision"])
        times = pd.date_range(f"2027-01-{day:02d}", periods=len(table), freq="s", tz="UTC")
        table = table.astype({"decision": "Int64"}).assign(verified_at=times.astype(str))
        header = pd.read_csv(directory / "answers.csv", nrows=0).columns
        write_csv(table.reindex(columns=header)[::-1], directory / "answers.csv")
        return directory

    return write_directory


@pytest.mark.slow
def test_verification_adds_the_whole_slides_decision_and_changes_no_answer(
    model, rule, slides, verified_directory, tmp_path
):
    plain = bagshift.predict_all(model, slides, tmp_path, rule)
    assert "full_decision" not in plain
    table = bagshift.predict_all(model, slides, tmp_path, rule, verify_fraction=0.5)
    pd.testing.assert_frame_equal(table[plain.columns], plain)
    is_verified = table["full_decision"].notna()
    assert 9 < is_verified.sum() == len(slides) - table.attrs["resumed"] < 21
    expected = pd.Series([bagshift.predict(model, bag).decision for bag in slides])
    assert table["full_decision"][is_verified].tolist() == expected[is_verified].tolist()

    # Other contents, and a run without verification, keep the same slides and their times.
    bags = [bagshift.Bag(bag.id, -bag.features, bag.coords, step=256, mpp=0.5) for bag in slides]
    sampled = [
        bagshift.predict(model, bag, rule, verify_fraction=0.5).full_decision for bag in bags
    ]
    assert pd.notna(sampled).tolist() == is_verified.tolist()
    assert bagshift.predict_all(model, bags, tmp_path, rule)["verified_at"].equals(
        table["verified_at"]
    )

    rates = bagshift.monitor(verified_directory).rates
    differs = plain["decision"] != expected
    assert differs.any()
    assert rates["patients"].tolist() == expected.value_counts().sort_index().tolist()
    assert rates["disagreements"].tolist() == differs.groupby(expected).sum().tolist()


def test_verification_needs_a_rule_and_a_fraction(model, rule, slides, tmp_path):
    with pytest.raises(InputError, match="verify_fraction: needs rule="):
        bagshift.predict_all(model, slides, tmp_path, verify_fraction=0.05)
    with pytest.raises(InputError, match="verify_fraction: 5 is invalid"):
        bagshift.predict_all(model, slides, tmp_path, rule, verify_fraction=5)


def test_statuses_and_an_alarm_that_stays_raised(write_answers):
    first = write_answers("a", [(f"a{i}", 0, 0) for i in range(80)] + [("abstained", None, 0)])
    result = bagshift.monitor(first)
    assert result.rates["status"].tolist() == ["within", "undetermined"]
    assert (result.alarm, result.rates["disagreements"].sum()) == (False, 0)
    assert "not a pass" in repr(result)
    second = write_answers("b", [(f"b{i}", 0, 1) for i in range(12)], day=2)
    third = write_answers("c", [(f"c{i}", 1, 1) for i in range(200)], day=3)
    result = bagshift.monitor([third, first, second])
    [row] = result.rates.query("status == 'exceeded'").itertuples()
    assert (row.decision, row.patients, row.alarm_at.day) == ("1", 212, 2)
    assert result.alarm
    assert row.rate < row.risk


def test_patient_counts_once_for_a_decision_by_their_first_slide(write_answers):
    first = write_answers("a", [("=z", 0, 0), ("007", 1, 0), ("c", 0, 1)])
    second = write_answers("b", [("a", 1, 0), ("=z", 1, 0)], day=2)
    labels = pd.DataFrame(
        {"slide_id": ["=z", "007", "c", "a"], "case_id": ["p1", "p1", "p1", "p2"]}
    )
    result = bagshift.monitor([second, first], labels=labels)
    assert result.history["slide_id"].tolist() == ["=z", "a", "c"]
    assert not result.notes
    unlabelled = bagshift.monitor([second, first])
    assert unlabelled.history["slide_id"].tolist() == ["=z", "007", "a", "c"]
    assert "no known patient" in unlabelled.notes[0]


def test_new_group_changes_no_earlier_result(write_answers):
    first = write_answers("a", [(f"z{i}", i % 5 == 0, 0) for i in range(200)])
    second = write_answers("b", [(f"a{i}", 1, 0) for i in range(9)], day=2)
    ids = [*(f"z{i}" for i in range(200)), *(f"a{i}" for i in range(9))]
    labels = pd.DataFrame({"slide_id": ids, "patient_id": ids, "site": [name[0] for name in ids]})
    before, after = (bagshift.monitor(paths, "site", labels) for paths in (first, [first, second]))
    unchanged = after.history[~after.history["slide_id"].str.startswith("a")]
    pd.testing.assert_frame_equal(unchanged.reset_index(drop=True), before.history)
    assert after.rates.query("status == 'exceeded'")["value"].tolist() == ["a"]
    pd.testing.assert_frame_equal(bagshift.monitor(first).rates, before.rates[:2])


def test_rules_are_never_pooled(model, cohort, slides, verified_directory, tmp_path):
    other = bagshift.calibrate(model, cohort, 0.3, draws=1)
    bagshift.predict_all(model, slides.subset(slides.ids[:5]), tmp_path, other, verify_fraction=1)
    rates = bagshift.monitor([verified_directory, tmp_path]).rates
    assert rates.groupby(["risk", "rule"])["patients"].sum().tolist() == [30, 5]


def test_unusable_input_is_rejected(model, slides, verified_directory, tmp_path):
    bagshift.predict_all(model, slides.subset(slides.ids[:1]), tmp_path / "plain")
    edited = shutil.copytree(verified_directory, tmp_path / "edited")
    pd.read_csv(edited / "answers.csv").to_csv(edited / "answers.csv")
    labels = pd.DataFrame({"slide_id": slides.ids})
    for message, arguments in {
        "No slide was verified": [tmp_path / "plain"],
        "has no answers.csv": [tmp_path],
        "was edited": [edited],
        "Give labels=": [verified_directory, "site"],
        "no column 'site'": [verified_directory, "site", labels],
    }.items():
        with pytest.raises(InputError, match=message):
            bagshift.monitor(*arguments)
    assert "Nothing was verified" in repr(
        bagshift.monitor([verified_directory, tmp_path / "plain"])
    )


@pytest.mark.slow
def test_command_exits_with_3_writes_the_page_and_updates_one_mlflow_run(
    write_answers, tmp_path, monkeypatch
):
    pytest.importorskip("mlflow")
    from bagshift.tracking.store import connect

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    write_answers("a", [("a", 0, 0)])
    write_answers("b", [(f"b{i}", 0, 1) for i in range(12)], day=2)
    for line, expected_status in (("a --mlflow", 0), ("a b --mlflow --out page", 3), ("x", 2)):
        monkeypatch.setattr(sys, "argv", ["bagshift", "monitor", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert exit_info.value.code == expected_status
    page = (tmp_path / "page/report.html").read_text(encoding="utf-8")
    assert "Each rate over time" in page
    assert ">Risk</th>" in page
    assert 'id="terms"' not in page
    assert "Alarm: the disagreement rate exceeds the risk for “1”" in page
    with connect() as client:
        [run] = client.search_runs(
            [client.get_experiment_by_name("bagshift monitoring").experiment_id]
        )
        history = client.get_metric_history(run.info.run_id, "alarm")
        rates = pd.read_csv(client.download_artifacts(run.info.run_id, "rates.csv"))
    assert [(point.step, point.value) for point in history] == [(1, 0), (13, 1)]
    assert (run.data.metrics["rate/1_1"], rates["patients"].tolist()) == (1, [1, 12])


@pytest.mark.slow
def test_result_does_not_replace_predictions(verified_directory):
    with pytest.raises(InputError, match="already holds predictions"):
        bagshift.monitor(verified_directory).save(verified_directory)


def test_failed_rerun_keeps_the_verified_pairs(model, rule, slides, verified_directory, tmp_path):
    def raise_error(rows):
        raise OSError("The share is offline.")

    directory = shutil.copytree(verified_directory, tmp_path / "answers")
    bags = [bagshift.LazyBag(bag.id, bag.coords, raise_error, step=256, mpp=0.5) for bag in slides]
    table = bagshift.predict_all(model, [next(iter(slides)), *bags[1:]], directory, rule)
    assert table["problem"][1:].str.contains("offline").all()
    pd.testing.assert_frame_equal(
        bagshift.monitor(directory).rates, bagshift.monitor(verified_directory).rates
    )
