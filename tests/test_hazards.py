"""Every hazard through every entry point, so that no command can forget a check.

An entry point accepts a scenario if it passes a gate, returns a rule or an answer, or starts to
train. It must accept exactly the hazards that `HARMLESS` lists for it.
"""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from early_exit import borderline
from typer.testing import CliRunner

import bagshift
from bagshift import Bag, InputError
from bagshift.cli.app import app
from bagshift.core.errors import GateError
from bagshift.core.output_directory import OutputDirectory
from bagshift.data.feature_spec import FeatureSpec
from bagshift.data.provenance import Provenance
from bagshift.data.store import write_bag
from bagshift.models.checkpoint import save_model
from bagshift.study.stage_runner import run_stage
from bagshift.tasks.classification import Binary
from bagshift.tasks.decision_rule import DecisionRule

SLIDES_PER_SPLIT, GATE, TOLERANCE = 30, "budget(8)", 0.5
FAST = {"draws": 1, "bootstrap": 100}
FAST_OPTIONS = "--draws 1 --bootstrap 100"


@dataclass
class Scenario:
    """The inputs of a command, which a hazard modifies before they are written."""

    table: pd.DataFrame
    bags: dict[str, Bag]
    model: object
    classes: str = "low,high"
    after_writing: list = field(default_factory=list)

    def list_ids(self, *splits):
        return self.table["slide_id"][self.table["split"].isin(splits)].tolist()

    def set_metadata(self, **fields):
        self.model.card = replace(self.model.card, **fields)


def make_scenario():
    rng, rows, bags = np.random.default_rng(0), [], {}
    coords = 256 * np.stack(np.divmod(np.arange(24), 6), axis=1)
    for index, split in enumerate(np.repeat(["train", "val", "test"], SLIDES_PER_SPLIT)):
        slide_id, features = f"s{index:02}", rng.normal(size=(24, 8)) + 3 * np.eye(8)[index % 2]
        bags[slide_id] = Bag(slide_id, features, coords, step=256, extraction={"encoder": "uni_v1"})
        rows.append((slide_id, f"p{index}", ("low", "high")[index % 2], split))
    table = pd.DataFrame(rows, columns=["slide_id", "patient_id", "label", "split"])
    scenario = Scenario(table, bags, borderline.make_model())
    provenance = Provenance.from_ids("training", "patient_id", ["someone else"])
    scenario.set_metadata(provenance=provenance, feature_spec=FeatureSpec.from_bag(bags["s00"]))
    return scenario


def keep_inputs(scenario):
    pass


def copy_training_files(scenario):
    """The copies are renamed and reordered."""
    for slide_id, original_id in zip(
        scenario.list_ids("val", "test"), 2 * scenario.list_ids("train"), strict=True
    ):
        scenario.bags[slide_id].features = scenario.bags[original_id].features[::-1].copy()


def copy_validation_files(scenario):
    for slide_id, original_id in zip(
        scenario.list_ids("test"), scenario.list_ids("val"), strict=True
    ):
        scenario.bags[slide_id].features = scenario.bags[original_id].features


def mix_encoders(scenario):
    scenario.set_metadata(feature_spec=None)
    for bag in list(scenario.bags.values())[1::2]:
        bag.extraction = {"encoder": "resnet50"}


def train_on_another_encoder(scenario):
    scenario.set_metadata(feature_spec=FeatureSpec(feature_dim=8, extraction={"encoder": "phikon"}))


def train_on_these_patients(scenario):
    scenario.set_metadata(
        provenance=Provenance.from_ids("training", "patient_id", scenario.table["patient_id"])
    )


def remove_provenance_file(scenario):
    scenario.after_writing.append(
        lambda directory: next(directory.glob("*.provenance.json")).unlink()
    )


def remove_patients(scenario):
    scenario.table = scenario.table.drop(columns="patient_id")


def reverse_classes(scenario):
    scenario.classes = "high,low"


def mark_all_for_training_in_another_column(scenario):
    scenario.table["fold_1"] = "train"


def write_nan_features(scenario):
    def corrupt_files(directory):
        for path in directory.glob("features/*.h5"):
            with h5py.File(path, "r+") as file:
                file["features"][0, 0] = np.nan

    scenario.after_writing.append(corrupt_files)


def occupy_output_directory(scenario):
    def write_other_result(directory):
        with OutputDirectory(directory / "out", "comparison").stage() as staging:
            (staging / "summary.json").write_text("{}")

    scenario.after_writing.append(write_other_result)


def load_inputs(scenario, split=None):
    cohort = bagshift.load_cohort("features", "labels.csv", classes=scenario.classes, split=split)
    return bagshift.load_model("model.safetensors"), cohort


def run_command(scenario, line):
    """Return whether the command succeeded. Only bad input or a gate may make it fail."""
    line += " --model model.safetensors --features features --labels labels.csv --out out"
    error = CliRunner().invoke(app, f"{line} --classes {scenario.classes}".split()).exception
    if error and not isinstance(error, InputError | GateError):
        raise error
    return error is None


def audit_in_python(scenario):
    result = bagshift.audit(*load_inputs(scenario), [], max_drop={GATE: TOLERANCE}, **FAST)
    result.save("out")
    return result.gates_passed


def audit_on_command_line(scenario):
    return run_command(
        scenario, f"audit --split test --select {GATE} --max-drop {GATE}={TOLERANCE} {FAST_OPTIONS}"
    )


def analyse_saved_audit(scenario):
    bagshift.audit(*load_inputs(scenario, "test"), [GATE], **FAST).save("out")
    return bagshift.analyse("out", "labels.csv", max_drop={GATE: TOLERANCE}).gates_passed


def plan_in_python(scenario):
    result = bagshift.plan(
        *load_inputs(scenario), TOLERANCE, sizes=[8], repeats=[1], window=8, **FAST
    )
    result.save("out")
    return "passed" in set(result.tables["plan"]["test_verdict"])


def plan_on_command_line(scenario):
    line = (
        f"plan --split test --tolerance {TOLERANCE} --sizes 8 --repeats 1 --size 8 {FAST_OPTIONS}"
    )
    return run_command(scenario, line) and "passed" in set(
        pd.read_csv("out/plan.csv")["test_verdict"]
    )


def calibrate_in_python(scenario):
    return bagshift.calibrate(*load_inputs(scenario, "val"), 0.2, draws=1).save("out").exists()


def calibrate_on_command_line(scenario):
    return run_command(scenario, "calibrate --split val --risk 0.2 --draws 1")


def predict_in_python(scenario):
    return bagshift.predict_all(*load_inputs(scenario, "test"), "out")["problem"].eq("").all()


def predict_on_command_line(scenario):
    return run_command(scenario, "predict --split test")


def map_on_command_line(scenario):
    return run_command(scenario, "heatmap --slide s88 --slide s89")


def prepare_study(scenario):
    """Run the stages that precede training."""
    Path("params.yaml").write_text(
        f"data: {{features: features, labels: labels.csv, classes: [{scenario.classes}]}}\n"
        "views: {budget: 8}\nevaluate: {adaptive: {risk: 0.3}}\n"
    )
    for stage in ("check", "prepare", "ingest", "split"):
        run_stage(stage)
    return True


def call_served_model(scenario):
    from bagshift.tracking.packaging import package_model

    Path("packaged").mkdir()
    model = bagshift.load_model("model.safetensors")
    rule = DecisionRule.from_metadata(model.card, Binary(classes=("low", "high")))
    model_directory = package_model(model, rule, Path("packaged"))
    import mlflow.pyfunc  # `package_model` has imported it with its warnings filtered.

    served = mlflow.pyfunc.load_model(str(model_directory))
    with h5py.File("features/s89.h5") as file:
        try:
            return served.predict(file["features"][()]).argmax() == 1
        except mlflow.MlflowException:
            return False


HAZARDS = [
    *(keep_inputs, copy_training_files, copy_validation_files, mix_encoders),
    *(train_on_another_encoder, train_on_these_patients, remove_provenance_file, remove_patients),
    *(reverse_classes, mark_all_for_training_in_another_column, write_nan_features),
    occupy_output_directory,
]
HARMLESS_TO_CALIBRATION = {copy_validation_files, remove_provenance_file}
HARMFUL_TO_PREDICTION = {
    mix_encoders,
    train_on_another_encoder,
    write_nan_features,
    occupy_output_directory,
}
"""A prediction tests nothing, so leakage, patients and labels do not concern it."""
HARMLESS = {
    audit_in_python: set(),
    audit_on_command_line: set(),
    analyse_saved_audit: set(),
    plan_in_python: set(),
    plan_on_command_line: set(),
    calibrate_in_python: HARMLESS_TO_CALIBRATION,
    calibrate_on_command_line: HARMLESS_TO_CALIBRATION,
    predict_in_python: set(HAZARDS) - HARMFUL_TO_PREDICTION,
    predict_on_command_line: set(HAZARDS) - HARMFUL_TO_PREDICTION,
    map_on_command_line: set(HAZARDS) - HARMFUL_TO_PREDICTION,
    # A study trains its own model, on its own split, into its own directories.
    prepare_study: set(HAZARDS)
    - {
        copy_training_files,
        copy_validation_files,
        mix_encoders,
        remove_patients,
        write_nan_features,
    },
    # A request holds only an array.
    call_served_model: set(HAZARDS) - {write_nan_features},
}


@pytest.fixture(scope="module", params=HAZARDS, ids=lambda hazard: hazard.__name__)
def written_scenario(request, tmp_path_factory):
    scenario, directory = make_scenario(), tmp_path_factory.mktemp("scenario")
    request.param(scenario)
    scenario.table.to_csv(directory / "labels.csv", index=False)
    save_model(scenario.model, directory / "model.safetensors")
    for slide_id, bag in scenario.bags.items():
        write_bag(directory / f"features/{slide_id}.h5", bag)
    for modify_files in scenario.after_writing:
        modify_files(directory)
    return request.param, scenario, directory


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", HARMLESS, ids=lambda entry: entry.__name__)
def test_entry_point_accepts_only_harmless_inputs(
    written_scenario, entry_point, tmp_path, monkeypatch
):
    hazard, scenario, directory = written_scenario
    monkeypatch.chdir(shutil.copytree(directory, tmp_path / "scenario"))
    monkeypatch.setattr("bagshift.report.writing.write_report", lambda *_: None)
    try:
        is_accepted, reason = entry_point(scenario), ""
    except InputError as error:
        is_accepted, reason = False, str(error)
    assert is_accepted == (hazard is keep_inputs or hazard in HARMLESS[entry_point]), reason


@pytest.mark.slow
@pytest.mark.parametrize("from_files", [False, True])
@pytest.mark.parametrize(
    "correction",
    [
        {"label": "low"},
        {"patient_id": [f"p{index % 6}" for index in range(SLIDES_PER_SPLIT)]},
        {"split": "train"},
        {"fold_0": "validation"},
    ],
    ids=lambda correction: next(iter(correction)),
)
def test_analyse_rejects_table_that_contradicts_audit(correction, from_files, tmp_path):
    scenario = make_scenario()
    table = scenario.table.query("split == 'test'")
    bags = [scenario.bags[slide_id] for slide_id in table["slide_id"]]
    cohort = bagshift.Cohort.of(
        bags, list(table["label"]), list(table["patient_id"]), ["low", "high"]
    )
    if from_files:
        for bag in bags:
            write_bag(tmp_path / f"{bag.id}.h5", bag)
        cohort = bagshift.load_cohort(tmp_path, table, classes=scenario.classes)
    result = bagshift.audit(scenario.model, cohort, [GATE], **FAST)
    assert "breakdown_metrics" in bagshift.analyse(result, table.assign(site="A"), by="site").tables
    with pytest.raises(InputError, match=f"column '{next(iter(correction))}'"):
        bagshift.analyse(result, table.assign(**correction))


@pytest.mark.slow
def test_audit_scores_training_rows_only_when_asked(tmp_path):
    scenario = make_scenario()
    for bag in scenario.bags.values():
        write_bag(tmp_path / f"{bag.id}.h5", bag)

    def list_audited_ids(split=None, **options):
        cohort = bagshift.load_cohort(
            tmp_path, scenario.table, classes=scenario.classes, split=split
        )
        return (
            bagshift.audit(scenario.model, cohort, [], **FAST, **options)
            .tables["slides"]["slide_id"]
            .tolist()
        )

    assert list_audited_ids() == scenario.list_ids("test")
    assert list_audited_ids("train") == scenario.list_ids("train")
    assert list_audited_ids(allow_seen=True) == list(scenario.bags)


def test_error_carries_its_parameter_and_keeps_paths_unchanged():
    with pytest.raises(InputError, match=r"^risk: ") as raised:
        bagshift.calibrate(None, None, risk=2)
    assert raised.value.parameter == "risk"
    with pytest.raises(InputError, match="run --old copy"):
        bagshift.load_cohort("run --old copy/features")
