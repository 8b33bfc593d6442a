"""`bagshift init`, on simulated cohorts and on the user's own."""

import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch
from study import studies
from typer.testing import CliRunner

import bagshift
from bagshift.cli.app import app
from bagshift.core.atomic_io import write_text
from bagshift.core.settings import NAME_PATTERN
from bagshift.study.mlflow_sync import get_source_tags
from bagshift.study.params import Params
from bagshift.study.presets import TEMPLATE, merge_values
from bagshift.study.scaffold import make_study_name
from bagshift.study.yaml_files import format_yaml, read_yaml

PRESETS = sorted(path.parent.name for path in TEMPLATE.glob("pipelines/*/preset.yaml"))
COHORT_OPTIONS = ["--features", "my data/features", "--labels", "my data/labels.csv"]
PANDA_OPTIONS = ["--preset", "panda", *COHORT_OPTIONS]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).output


def run_init(*arguments):
    output = run_command("init", "my study", *arguments)
    return Params.read(Path("my study/params.yaml")), output


def simulate_cohort(preset, slides=40):
    run_command("simulate", "my data", "--preset", preset, "--slides", str(slides))
    return pd.read_csv("my data/labels.csv", keep_default_na=False)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_new_study_is_valid_commented_and_committed(preset):
    params, output = run_init("--preset", preset, "--full")
    assert len(params.train.objectives) > 2
    assert "simulated" in output
    assert output.endswith("cd 'my study' && dvc repro\n")
    assert subprocess.check_output(["git", "status", "--short"], cwd="my study") == b""
    settings = Path("my study/.dvc/config").read_text()
    assert "analytics = false" in settings
    assert "check_update = false" in settings


def test_seeds_epochs_and_gates_replace_the_presets():
    options = "--seed", "5", "--seed", "6", "--epochs", "2", "--max-drop", "window(16)=0.1"
    params, output = run_init(*options)
    assert (params.train.seeds, params.train.epochs) == ((5, 6), 2)
    assert params.evaluate.max_drop == {"window(16)": 0.1}
    assert "2 seeds" in output


def test_a_study_is_named_after_its_directory():
    assert run_init()[0].name == "my-study"
    names = {
        make_study_name(Path(directory))
        for directory in ("肺", "肝", "肺 2", "肝 2", "_a", "a" * 200)
    }
    assert len(names) == 6
    assert all(re.fullmatch(NAME_PATTERN, name) for name in names)


def test_an_edit_marks_the_commit_dirty_and_an_output_does_not(monkeypatch):
    run_init()
    monkeypatch.chdir("my study")
    for output in ("dvc.lock", "data.dvc", "results/metrics.json"):
        write_text(Path(output), "changed")
    assert get_source_tags()["mlflow.source.git.dirty"] == "false"
    studies.edit_params(Path(), select={"draws": 3})
    assert get_source_tags()["mlflow.source.git.dirty"] == "true"


def test_the_template_lists_every_parameter():
    def list_keys(values):
        for key, value in values.items():
            yield key
            if isinstance(value, dict):
                yield from (f"{key}.{child_key}" for child_key in list_keys(value))

    template = TEMPLATE / "params.yaml"
    assert set(list_keys(read_yaml(template))) == set(list_keys(Params.read(template).model_dump()))


def test_each_comment_stays_above_its_parameter_whatever_the_values():
    def list_comments(text):
        return re.findall(r"((?: *#.*\n)+) *(\w+):", text)

    template = (TEMPLATE / "params.yaml").read_text("utf-8")
    changes = {
        "data": {"external": {"b": {"features": "no", "labels": "a: b"}}, "classes": ["1", "yes"]},
        "train": {"sweep": {"learning_rate": [1e-5]}, "seeds": []},
        "evaluate": {"scan": None, "selectors": ["union(window(8), 2)"]},
    }
    values = merge_values(read_yaml(TEMPLATE / "params.yaml"), changes)
    write_text(Path("out.yaml"), text := format_yaml(values, template))
    assert read_yaml(Path("out.yaml")) == values
    assert list_comments(text) == list_comments(template)


@pytest.mark.parametrize(
    ("cohort", "options", "metric"),
    [
        ("nsclc", ["--classes", "LUAD,LSCC"], "AUROC"),
        ("panda", ["--label-column", "isup_grade", "--ordinal"], "QWK"),
        ("regression", ["--task", "regression"], "CCC"),
        ("survival", ["--time-column", "months", "--event-column", "died"], "C-index"),
    ],
)
def test_without_a_preset_the_data_decide_the_task(cohort, options, metric):
    simulate_cohort(cohort, 20)
    params, output = run_init(*COHORT_OPTIONS, *options)
    assert metric in output
    assert params.views.cap is None
    assert "gate" in output


@pytest.mark.parametrize(
    ("preset", "column", "ids", "is_challenge_table"),
    [
        ("panda", "image_id", [f"{index:032x}" for index in range(1, 21)], True),
        ("panda", "image_id", [f"biopsy{index}" for index in range(20)], False),
        ("camelyon16", "slide_id", [f"test_{index:03d}" for index in range(20)], True),
        (
            "camelyon16",
            "slide_id",
            [f"node_{i:03d}" for i in range(20)],
            False,
        ),
    ],
)
def test_only_in_the_challenges_own_tables_is_a_slide_a_patient(
    preset, column, ids, is_challenge_table
):
    table = simulate_cohort(preset, 20).drop(columns=["patient_id", "split"], errors="ignore")
    for old_id, new_id in zip(table.pop("slide_id"), ids, strict=True):
        Path(f"my data/features/{old_id}.h5").rename(f"my data/features/{new_id}.h5")
    extra_columns = {"gleason_score": "3+3"} if preset == "panda" else {}
    table.assign(**{column: ids}, **extra_columns).to_csv("my data/labels.csv", index=False)
    params, output = run_init("--preset", preset, *COHORT_OPTIONS)
    assert params.data.patient_column == (column if is_challenge_table else None)
    assert ("Set data.patient_column" in output) != is_challenge_table


def test_own_data_gets_the_papers_sizes_the_budget_and_only_columns_that_exist():
    simulate_cohort("panda").drop(columns="data_provider").to_csv("my data/labels.csv", index=False)
    params, output = run_init(*PANDA_OPTIONS, "--budget", "16")
    assert params.data.features == Path("my data/features").resolve()
    assert (params.train.hidden, params.prepare.simulation) == (512, None)
    assert params.train.objectives == ("reference", "matched")
    assert {"window(16)", "stripe(16)"} <= set(map(str, params.selectors))
    assert (params.split.stratify, params.evaluate.strata) == ((), ())
    assert "no column 'data_provider'" in output
    assert "Found 40 slides" in output
    studies.run_stages(Path("my study"), "split")


def test_the_named_column_finds_the_sheet_of_a_workbook():
    table = simulate_cohort("panda")[["slide_id", "patient_id", "isup_grade"]]
    with pd.ExcelWriter("labels.xlsx") as workbook:
        for name in ("remark", "outcome"):
            table.rename(columns={"isup_grade": name}).to_excel(
                workbook, sheet_name=name, index=False
            )
    options = ["--features", "my data/features", "--labels", "labels.xlsx"]
    assert "Found 40 slides" in run_init(*options, "--label-column", "outcome")[1]


@pytest.mark.parametrize(
    ("preset", "hint"),
    [("nsclc", "data.external"), ("camelyon16", "--annotations"), ("multi-image", "--evidence")],
)
def test_init_names_the_presets_missing_inputs(preset, hint):
    simulate_cohort(preset, 20)
    assert hint in run_init("--preset", preset, *COHORT_OPTIONS)[1]


@pytest.mark.parametrize(("budget", "is_warned"), [("16", False), ("511", True)])
def test_init_warns_of_a_budget_that_leaves_most_bags_whole(budget, is_warned):
    simulate_cohort("panda", 20)
    assert (
        "leaves most bags whole" in run_init(*PANDA_OPTIONS, "--budget", budget)[1]
    ) == is_warned


def test_init_warns_of_a_setting_that_the_data_cannot_meet():
    simulate_cohort("multi-image")
    assert "data.exclude leaves nothing" in run_init("--preset", "multi-image", *COHORT_OPTIONS)[1]


@pytest.mark.parametrize(
    ("flags", "task"),
    [([], "ordinal, and its primary metric is QWK"), (["--no-ordinal"], "task is multiclass")],
)
def test_init_prints_the_task_and_the_cap(flags, task):
    simulate_cohort("panda", 20)
    params, output = run_init(*PANDA_OPTIONS, "--label-column", "isup_grade", *flags)
    assert params.data.ordinal == (not flags)
    assert task in output
    assert "at most 512" in output


def test_text_grades_need_their_order():
    table = simulate_cohort("panda")
    table["isup_grade"] = [("low", "mid", "high")[grade // 2] for grade in table["isup_grade"]]
    table.to_csv("my data/labels.csv", index=False)
    with pytest.raises(bagshift.InputError, match="classes"):
        run_init(*PANDA_OPTIONS)
    assert not Path("my study").exists()
    assert run_init(*PANDA_OPTIONS, "--classes", "low,mid,high")[0].data.classes == (
        "low",
        "mid",
        "high",
    )


def test_features_without_coordinates_turn_the_spatial_settings_off():
    simulate_cohort("panda")
    for path in list(Path("my data/features").iterdir()):
        torch.save(torch.from_numpy(bagshift.read_bag(path).features), path.with_suffix(".pt"))
        path.unlink()
    params, output = run_init(*PANDA_OPTIONS, "--full")
    assert "no coordinates" in output
    assert not any(bagshift.selector(expression).needs_coords for expression in params.selectors)
    studies.run_stages(Path("my study"), "split")


@pytest.mark.slow
def test_dvc_works_without_git(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert shutil.which("git") is None
        assert "git is missing" in run_init()[1]
    assert "register" in studies.run_program("my study", "dvc", "stage", "list")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epochs", "0"], "epochs"),
        (["--preset", "pandas"], "Did you mean 'panda'"),
        ([*PANDA_OPTIONS, "--ordinal", "--no-ordinal"], "not both"),
        (COHORT_OPTIONS[:2], "both .*features.* and .*labels"),
        (["--preset", "retrieval", *COHORT_OPTIONS], "Retrieval needs"),
    ],
)
def test_invalid_arguments_create_no_directory(arguments, message):
    simulate_cohort("retrieval", 4)
    with pytest.raises(bagshift.InputError, match=message):
        run_init(*arguments)
    assert not Path("my study").exists()


def test_non_empty_directory_is_unchanged():
    Path("my study").mkdir()
    Path("my study/params.yaml").write_text("mine")
    with pytest.raises(bagshift.InputError, match="already exists"):
        run_init()
    assert Path("my study/params.yaml").read_text() == "mine"
