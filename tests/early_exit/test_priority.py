"""A priority order, on simulated slides in which one patch decides the slide."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from early_exit import borderline
from typer.testing import CliRunner

import bagshift
from bagshift import Bag, InputError
from bagshift.cli.app import app
from bagshift.data.store import write_bag
from bagshift.early_exit.priority_tables import TablePriority
from bagshift.models.checkpoint import save_model
from bagshift.report.heatmaps import save_heatmaps

RISK, SIDE = 0.1, 14
COORDS = 256 * np.column_stack(np.divmod(np.arange(SIDE**2), SIDE))


def make_lesion_mask(slide_id):
    number = int(slide_id[1:])
    return (np.arange(SIDE**2) == np.random.default_rng(number).integers(SIDE**2)) & (
        number % 2 == 1
    )


def make_cohort(count, start=0):
    ids = [f"s{number:04d}" for number in range(start, start + count)]
    return borderline.to_cohort(
        Bag(
            name,
            np.c_[make_lesion_mask(name), np.full(SIDE**2, 5 + int(name[1:]) / 999)],
            COORDS,
            step=256,
        )
        for name in ids
    )


def detect_lesion(features):
    return 8 * features[:, :1].amax(0) - 4


def score_patches(slide, separation=3.0):
    noise = np.random.default_rng([1, int(slide.id[1:])]).standard_normal(len(slide.coords))
    return separation * make_lesion_mask(slide.id) + noise


calibrate = partial(bagshift.calibrate, detect_lesion, task="classification", risk=RISK)


@pytest.fixture(scope="module")
def priority_rule():
    return calibrate(make_cohort(60), priority=score_patches)


def write_tables(directory, cohort, **columns):
    directory.mkdir(exist_ok=True)
    for bag in cohort:
        table = pd.DataFrame(bag.coords, columns=["x", "y"]).assign(
            score=score_patches(bag), **columns
        )
        table.sample(frac=1, random_state=0).to_csv(directory / f"{bag.id}.csv", index=False)
    return directory


@pytest.mark.slow
def test_rule_reads_the_highest_scores_and_reports_both_savings(priority_rule):
    for bag in make_cohort(6, start=100):
        answer = bagshift.predict(detect_lesion, bag, priority_rule, priority=score_patches)
        assert set(answer.rows) == set(np.argsort(-score_patches(bag))[: len(answer.rows)])
    even_saving = calibrate(make_cohort(60)).saving
    assert priority_rule.saving > 2 * even_saving
    assert priority_rule.saving_without_priority == even_saving
    assert f"less than {1 / even_saving - 1 / priority_rule.saving:.1%} of" in str(priority_rule)


@pytest.mark.slow
@pytest.mark.parametrize("separation", [0, -3])
def test_useless_or_reversed_score_keeps_the_risk(separation):
    priority, misses = partial(score_patches, separation=separation), []
    for start in range(0, 400, 100):
        rule = calibrate(make_cohort(60, start), priority=priority, draws=1)
        misses += [
            bagshift.predict(detect_lesion, bag, rule, priority=priority).decision == 0
            for bag in list(make_cohort(40, start + 60))[1::2]
        ]
    assert np.mean(misses) <= RISK


@pytest.mark.slow
def test_ties_are_read_in_the_even_order(model, cohort, rule):
    def score_equally(slide):
        assert not hasattr(slide, "features")
        return np.zeros(len(slide))

    tied, bag = (
        bagshift.calibrate(model, cohort, rule.risk, priority=score_equally),
        borderline.make_bag(101),
    )
    assert tied.limits == rule.limits
    actual = bagshift.predict(model, bag, tied, priority=score_equally)
    assert actual.rows.tolist() == bagshift.predict(model, bag, rule).rows.tolist()


def test_rule_refuses_another_priority_or_none(priority_rule, model, rule, tmp_path):
    def edited(slide):
        return -score_patches(slide)

    edited.__name__, [bag] = "score_patches", make_cohort(1)
    loaded = bagshift.load_rule(priority_rule.save(tmp_path / "rule"))
    for message, priority in {
        "Give that as priority=": None,
        "not of the function <lambda>": lambda slide: score_patches(slide),
        "source code has changed": edited,
        "not of tables that name no model": write_tables(tmp_path / "scores", [bag]),
        "a function or a directory": np.zeros(3),
    }.items():
        with pytest.raises(InputError, match=message):
            bagshift.predict(detect_lesion, bag, loaded, priority=priority)
        with pytest.raises(InputError, match=message):
            bagshift.predict_all(detect_lesion, [bag], tmp_path / "out", loaded, priority=priority)
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="calibrated without priority="):
        bagshift.predict(model, borderline.make_bag(0), rule, priority=score_patches)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"priority": lambda slide: [1, 2]}, r"shape \(2,\)"),
        ({"priority": lambda slide: np.full(len(slide), np.nan)}, "NaN"),
        ({"priority": score_patches, "select": "window(9)"}, "fixed view"),
    ],
)
def test_invalid_priority_is_rejected(keywords, message):
    with pytest.raises(InputError, match=message):
        calibrate(make_cohort(2), **keywords)


def test_audit_reads_what_predict_reads(priority_rule, tmp_path):
    slides, name = make_cohort(8, start=100), f"adaptive({priority_rule.save(tmp_path)})"
    audit = partial(
        bagshift.audit, detect_lesion, slides, task="classification", draws=2, bootstrap=0
    )
    result = audit([name, f"union({name}, 2)"], priority=score_patches)
    expected = [
        len(bagshift.predict(detect_lesion, bag, priority_rule, priority=score_patches).rows)
        for bag in slides
    ]
    counts = result.predictions.query("draw == 0").groupby("selector")["n_patches"].agg(list)
    assert counts[name] == counts[f"union({name}, 2)"] == expected
    [point] = result.tables["stopping_curve"].query("risk == @RISK").itertuples()
    assert point.saving == pytest.approx(len(slides) * SIDE**2 / sum(expected))
    with pytest.raises(InputError, match="Give that as priority="):
        audit(name)
    with pytest.raises(InputError, match="priority: is for a selector adaptive"):
        audit("budget(8)", priority=score_patches)


@pytest.mark.slow
def test_tables_give_the_functions_rule_and_must_name_one_model(priority_rule, tmp_path):
    cohort = make_cohort(60)
    directory = write_tables(tmp_path / "scores", cohort, attention=0, model="small 1a2b")
    rule = calibrate(cohort, priority=directory)
    assert (rule.limits, rule.priority.name) == (priority_rule.limits, "small 1a2b")
    write_tables(directory, make_cohort(1, start=7), model="other")
    with pytest.raises(InputError, match="not of the tables of 'other'"):
        bagshift.predict(detect_lesion, cohort["s0007"], rule, priority=directory)
    with pytest.raises(InputError, match=r"mixes .* for slide 's0007'"):
        calibrate(cohort.subset(cohort.ids[:9]), priority=directory)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,y,score\n300,0,4\n0,0,1\n100,0,2\n200,0,3e0\n", [1, 2, 3, 4]),
        ("X;Y;Score\n0;0;0,5\n100;0;1,25\n200;0;-3\n300;0;4\n", [0.5, 1.25, -3, 4]),
        ("x,y,score\n0,0,7\n200,0,9\n", [7, 7, 9, 9]),
        ("x,y,score\n" + "".join(f"{50 * i},0,{i}\n" for i in range(8)), [1, 3, 5, 7]),
        ("x,y,score\n0,0,1\n100,0,2\n", "no score for 2 of the slide's 4 patches"),
        ("x,y,score\n0,0,1\n100,0,\n", "line 3: score is ''"),
        ("x,y,value\n0,0,1\n", "no column 'score'"),
    ],
    ids=["shuffled", "decimal comma", "coarser", "finer", "truncated", "blank", "no column"],
)
def test_table_is_matched_by_position(tmp_path, text, expected):
    bag = Bag("a", np.ones((4, 1)), [[0, 0], [100, 0], [200, 0], [300, 0]])
    (tmp_path / "a.csv").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            TablePriority(tmp_path).score_slide(bag)
    else:
        assert TablePriority(tmp_path).score_slide(bag)[0].tolist() == expected


@pytest.mark.slow
def test_commands_take_a_directory_and_predict_again_if_a_table_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(borderline.make_model(), "m.safetensors")
    (tmp_path / "scores").mkdir()
    for bag in borderline.make_cohort(12):
        write_bag(tmp_path / f"f/{bag.id}.h5", bag)
        table = pd.DataFrame(bag.coords, columns=["x", "y"]).assign(score=bag.features[:, 2])
        table.to_csv(f"scores/{bag.id}.csv", index=False)

    def run_command(line):
        line += " --model m.safetensors --features f --priority scores"
        return CliRunner().invoke(app, line.split(), catch_exceptions=False).output

    assert "Without that, it saves" in run_command(
        "calibrate --risk 0.3 --patient-column slide_id --out rule"
    )
    assert "The rule read" in run_command("audit --select adaptive(rule) --bootstrap 0 --out audit")
    run_command("predict --rule rule --out answers")
    table.assign(score=-table["score"]).to_csv(f"scores/{bag.id}.csv", index=False)
    assert "11 already finished" in run_command("predict --rule rule --out answers")


@pytest.mark.slow
def test_heatmap_tables_are_a_priority_even_for_an_id_that_is_no_file_name(model, tmp_path):
    bag = borderline.make_bag(0)
    bag = Bag("case 1/a", bag.features, bag.coords, step=256)
    heatmap = bagshift.heatmap(model, bag)
    save_heatmaps([heatmap], [bag.id], tmp_path)
    scores, record = TablePriority(tmp_path).score_slide(bag)
    assert scores == pytest.approx(heatmap.table["score"].to_numpy())
    assert record.name == heatmap.table["model"][0]


def test_rule_refuses_other_bound_numbers_and_never_resumes_a_function(tmp_path):
    def make_scorer(separation):
        return lambda slide: score_patches(slide, separation)

    cohort = make_cohort(24)
    for bind in (lambda value: partial(score_patches, separation=value), make_scorer):
        rule = calibrate(cohort, priority=bind(3.0), draws=1)
        with pytest.raises(InputError, match="priority"):
            bagshift.predict(detect_lesion, cohort["s0001"], rule, priority=bind(-3.0))
    for _ in range(2):
        table = bagshift.predict_all(
            detect_lesion, make_cohort(2), tmp_path, rule, priority=bind(3.0)
        )
    assert table.attrs["resumed"] == 0
