import json
import logging
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import factories
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import bagshift
from bagshift.cli.app import COMMANDS, app
from bagshift.data.store import write_bag
from bagshift.models.checkpoint import save_model

MODEL = factories.make_model()


@pytest.fixture
def audit_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohort = factories.make_cohort(64, split=["val"] * 32 + ["test"] * 32)
    for bag in cohort:
        write_bag(f"features/{bag.id}.h5", bag)
    cohort.table[["slide_id", "patient_id", "label", "split"]].assign(site=["x", "y"] * 32).to_csv(
        "labels.csv", index=False
    )
    save_model(MODEL, "model.safetensors")
    return [
        *("--model", "model.safetensors", "--features", "features", "--labels", "labels.csv"),
        *("--out", "out", "--draws", 2, "--bootstrap", 100),
    ]


@pytest.mark.slow
def test_audit_matches_the_python_api_and_a_failed_gate_exits_with_3(
    run_command, audit_arguments, tmp_path
):
    status, output = run_command(
        "audit", *audit_arguments, "--split", "test", "--max-drop", "window(8)=0"
    )
    assert status == 3
    assert "window(8)" in output
    cohort = bagshift.load_cohort("features", "labels.csv", split="test")
    expected = bagshift.audit(MODEL, cohort, draws=2, bootstrap=100, max_drop={"window(8)": 0})
    pd.testing.assert_series_equal(pd.read_csv("out/contrasts.csv").low, expected.contrasts.low)
    assert json.loads((tmp_path / "out/summary.json").read_text())["gates"][0]["passed"] is False
    assert (tmp_path / "out/report.html").stat().st_size > 10_000


@pytest.mark.slow
def test_a_rerun_replaces_result_files_and_keeps_user_files(run_command, audit_arguments, tmp_path):
    assert run_command("scan", *audit_arguments, "--size", 8, "--split", "test")[0] == 0
    assert len(pd.read_csv("out/scan.csv")) == len(list(tmp_path.glob("out/maps/*.geojson"))) == 32
    (tmp_path / "out/notes.txt").write_text("mine")
    assert (
        run_command("plan", *audit_arguments, "--tolerance", 0.9, "--sizes", "4,8", "--size", 8)[0]
        == 0
    )
    assert pd.read_csv("out/plan.csv").selector[0] == "budget(4)"
    assert not (tmp_path / "out/scan.csv").exists()
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


def test_every_invalid_file_is_named_and_nothing_is_written(run_command, audit_arguments, tmp_path):
    for slide in ("s003", "s040"):
        with h5py.File(f"features/{slide}.h5", "r+") as file:
            file["features"][5, 0] = np.nan
    for arguments in (["audit", *audit_arguments], ["inspect", *audit_arguments[2:6]]):
        status, output = run_command(*arguments)
        assert status == 2
        assert "s003" in output
        assert "s040" in output
    assert not list(tmp_path.glob("out/[!.]*"))


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [
        (["--select", "windw(8)"], "Did you mean 'window'"),
        (["--max-drop", "window(8)"], "SELECTOR=LOSS"),
        (["--model", "absent.pt"], "absent.pt is not a file"),
        (["--classes", "a,b,c"], "classes"),
        (["--out", "other"], "--out is given more than once"),
        (["--probabilities", "--logits"], "--probabilities or --logits is given more than once"),
        (["--splits", "a.csv", "--splits", "b.csv"], "2 splits but 1 model"),
        (["--seed", "-1"], "--seed: -1 is invalid"),
        (["--workers", "0"], "--workers: 0 is invalid"),
        (["--output", "-1"], "--output: -1 is invalid"),
        (["--threshold", "high"], "--threshold: 'high' is not a number"),
        (["--level", "case"], "'slide' or 'patient'"),
    ],
)
def test_invalid_input_exits_with_2_and_a_message(
    run_command, audit_arguments, extra_arguments, message
):
    status, output = run_command("audit", *audit_arguments, *extra_arguments)
    assert status == 2
    assert message in output


@pytest.mark.slow
def test_a_factory_and_a_selector_are_imported_from_a_user_module(
    run_command, audit_arguments, tmp_path
):
    (tmp_path / "mine.py").write_text(
        "def make(): return lambda x: x[:, :2].mean(0)\ndef first(bag): return range(5)\n"
    )
    audit_arguments[1] = "mine:make"
    assert run_command("audit", *audit_arguments, "--select", "custom(mine:first)")[0] == 0
    table = pd.read_parquet("out/predictions.parquet").query("selector == 'custom(mine:first)'")
    logits = torch.from_numpy(bagshift.read_bag("features/s000.h5").features[:5, :2]).mean(0)
    assert table.prob_0.iloc[0] == pytest.approx(logits.softmax(0)[0].item())


@pytest.mark.slow
def test_saved_audits_are_analysed_and_compared_without_their_inputs(
    run_command, audit_arguments, tmp_path
):
    assert (
        run_command("audit", *audit_arguments, "--split", "test", "--threshold", "youden")[0] == 0
    )
    shutil.rmtree("features")
    status, output = run_command("analyse", "out", "--by", "site")
    assert (status, "--labels" in output) == (2, True)
    analyse_arguments = [
        "--labels",
        "labels.csv",
        "--by",
        "site",
        "--max-drop",
        "keep(0.5)=0",
        "--out",
        "again",
    ]
    assert run_command("analyse", "out", *analyse_arguments)[0] == 3
    assert set(pd.read_csv("again/breakdown_metrics.csv").column) == {"label", "site"}
    options = ["--names", "a, b, c", "--metric", "f1", "--out", "both"]
    assert run_command("compare", "out", "again", "out", *options)[0] == 0
    comparisons = bagshift.load_result("both").comparisons
    assert set(comparisons.query("metric == 'f1'")["configuration"]) == {"b", "c"}
    assert not pd.read_csv("both/comparisons.csv").estimate.any()


def test_repeated_splits_pair_with_the_models(run_command, audit_arguments):
    save_model(other_model := factories.make_model(seed=1), "other.safetensors")
    ids = np.array([f"s{index:03}" for index in range(64)]).reshape(2, 32)
    for fold in (0, 1):
        pd.DataFrame({"train": ids[1 - fold], "test": ids[fold]}).to_csv(f"splits_{fold}.csv")
    folds = ["--splits", "splits_0.csv", "--model", "other.safetensors", "--splits", "splits_1.csv"]
    assert run_command("audit", *audit_arguments, *folds, "--select", "reference")[0] == 0
    table = pd.read_parquet("out/predictions.parquet")
    assert table.model.tolist() == ["model"] * 32 + ["other"] * 32
    expected = factories.predict_probabilities(
        other_model, bagshift.read_bag("features/s063.h5"), slice(None)
    )
    assert table.prob_1.iloc[-1] == pytest.approx(expected[1], abs=1e-6)


@pytest.mark.slow
def test_clams_published_checkpoint_gives_its_recorded_probability(
    run_command, public_data, tmp_path
):
    directory = public_data / "clam_cptac"
    arguments = [
        *(
            "audit",
            "--model",
            directory / "s_0_checkpoint.pt",
            "--features",
            directory / "features",
        ),
        *("--labels", directory / "labels.csv", "--out", tmp_path),
    ]
    status, output = run_command(*arguments)
    assert status == 2
    assert "--classes" in output
    assert run_command(*arguments, "--classes", "LUAD,LSCC")[0] == 0
    reference = pd.read_parquet(tmp_path / "predictions.parquet").query("selector == 'reference'")
    assert reference.prob_0.item() == pytest.approx(0.9961867, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], {"numpy", "pydantic", "pandas", "torch"}),
        (["audit", "--help"], {"pandas", "torch"}),
        (["predict", "--modle", "m"], {"pandas", "torch"}),
        (["init", "--help"], {"pandas", "torch"}),
        (["scan", "--model=m", "--features=f", "--out=o", "--draws=0"], {"pandas", "torch"}),
    ],
)
def test_help_and_usage_errors_import_no_slow_modules(arguments, forbidden_modules):
    command = [sys.executable, "-X", "importtime", "-m", "bagshift", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == (0 if "--help" in arguments else 2)
    assert not forbidden_modules & set(process.stderr.split())


@pytest.mark.slow
def test_work_without_a_model_does_not_import_torch():
    stages = ("check", "prepare", "ingest", "split", "annotate")
    modules = ["api.saved", "api.monitoring", *(f"study.stages.{stage}" for stage in stages)]
    script = "".join(f"import bagshift.{module};" for module in modules)
    script += "import sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_help_lists_the_visible_commands_and_groups_options(run_command):
    listed_commands = re.findall(r"^  ([a-z]+)  ", run_command("--help")[1], re.M)
    assert listed_commands == [name for name in COMMANDS if name != "stage"]
    assert "Did you mean 'audit'" in run_command("audti")[1]
    sections = dict(
        re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", run_command("audit", "--help")[1], re.M)
    )
    assert "--max-drop" in sections["Release gates"]
    assert "--workers" in sections["Compute"]


def test_stage_prints_info_to_stdout_and_warnings_to_stderr(monkeypatch):
    def run_stage(name: str):
        logger = logging.getLogger("bagshift")
        logger.debug("detail")
        logger.info("running %s", name)
        logger.warning("careful")

    monkeypatch.setattr("bagshift.cli.study.stage", run_stage)
    for _ in range(2):  # A handler left over from the first call would duplicate each line.
        result = CliRunner().invoke(app, ["stage", "train"], catch_exceptions=False)
        assert (result.stdout, result.stderr) == ("running train\n", "careful\n")


@pytest.mark.parametrize("extra_columns", [[], ["site", "age"]])
def test_calibrate_needs_no_label_column(run_command, audit_arguments, extra_columns):
    table = pd.read_csv("labels.csv").assign(age=range(64))
    table[["slide_id", "patient_id", *extra_columns]].to_csv("labels.csv", index=False)
    status, output = run_command("calibrate", *audit_arguments[:8], "--risk", 0.2, "--draws", 2)
    assert status == 0, output
    assert "calibrated without labels" in output
    assert bagshift.load_rule("out").risk == 0.2


@pytest.mark.slow
def test_predict_advises_an_audit_unless_the_rule_is_approved(
    run_command, audit_arguments, monkeypatch
):
    pd.read_csv("labels.csv").assign(split="val").to_csv("labels.csv", index=False)
    run_command("calibrate", *audit_arguments[:8], "--risk", 0.2, "--draws", 2)
    rule = bagshift.load_rule("out")
    monkeypatch.setattr(bagshift, "load_rule", lambda source: rule)
    for alias in ("audited", "approved"):
        arguments = *audit_arguments[:6], "--out", alias, "--rule", f"models:/m@{alias}"
        status, output = run_command("predict", *arguments)
        assert status == 0, output
        assert "may have shaped the model" in output
        assert ("Audit the rule" in output) == (alias == "audited")


@pytest.mark.parametrize("fault", ["conflicting_rows", "undeclared_class"])
def test_calibrate_reports_invalid_labels(run_command, audit_arguments, tmp_path, fault):
    table = pd.read_csv("labels.csv")
    if fault == "conflicting_rows":
        table = pd.concat([table, table[:1].assign(label=1)])
    else:
        table.loc[0, "label"] = 7
    table.to_csv("labels.csv", index=False)
    status, output = run_command(
        "calibrate", *audit_arguments[:8], "--risk", 0.2, "--classes", "0,1"
    )
    assert status == 2
    assert "s000" in output
    assert not (tmp_path / "out/rule.json").exists()


def test_the_version_is_the_installed_one(run_command):
    assert run_command("--version") == (0, f"bagshift {version('bagshift')}\n")
