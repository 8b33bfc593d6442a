import shutil
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from early_exit import borderline
from PIL import Image
from slides.factories import (
    compute_reference_features,
    record_patch_reads,
    render_slide,
    save_encoder,
    write_slide,
)
from typer.testing import CliRunner

import bagshift
from bagshift import InputError
from bagshift.cli.app import app
from bagshift.core.output_directory import OutputDirectory
from bagshift.data.store import write_bag
from bagshift.models.catalogue import build
from bagshift.models.checkpoint import save_model
from bagshift.slides.encoder_loading import load_encoder
from bagshift.slides.encoders import PatchEncoder
from bagshift.slides.extraction import extract
from bagshift.slides.reader import SlideReader
from bagshift.slides.settings import ExtractSettings


def run_command(line):
    return CliRunner().invoke(app, line.split())


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    """Two slides, their features, and a rule whose limits stop both early."""
    directory = tmp_path_factory.mktemp("scanned")
    for seed, name in enumerate("ab"):
        write_slide(
            directory / f"slides/{name}.tiff", render_slide((128, 128, 1152, 896), seed=seed)
        )
    settings = ExtractSettings(encoder=str(save_encoder(directory / "tiny")), patch_px=96)
    cohort = bagshift.load_cohort(
        extract(directory / "slides", directory, settings).features, patient_column="slide_id"
    )
    torch.manual_seed(0)
    model = build("attention", cohort["a"].features.shape[1], 2, hidden=8, attention=4).eval()
    rule = bagshift.calibrate(model, cohort, 0.4).model_copy(update={"limits": (6, 6)})
    return directory, cohort, model, rule


@pytest.mark.slow
def test_a_raw_slide_is_answered_as_its_features_are_from_those_patches_alone(
    scanned, tmp_path, monkeypatch
):
    (directory, cohort, model, rule), corners = scanned, record_patch_reads(monkeypatch)
    slides = shutil.copytree(directory / "slides", tmp_path / "slides")
    (slides / "broken.svs").write_bytes(b"no slide")

    def predict_slides(**keywords):
        corners.clear()
        out, encoder = slides / "out", directory / "tiny"
        return bagshift.predict_all(model, slides, out, rule, encoder=encoder, **keywords)

    table = predict_slides().set_index("slide_id")
    rows, expected = pd.read_parquet(slides / "out/rows.parquet"), []
    for bag in cohort:
        answer = bagshift.predict(model, bag, rule)
        assert 11 < len(answer.rows) < len(bag) == table.patches[bag.id]
        assert rows.row[rows.slide_id == bag.id].tolist() == answer.rows.tolist()
        assert table.decision[bag.id] == answer.decision
        with Image.open(slides / "out" / table["map"][bag.id]) as picture:
            assert picture.width / picture.height == 1280 / 1024
        expected += map(tuple, bag.coords[answer.rows].tolist())
    assert sorted(corners) == sorted(expected)
    assert "OpenSlide cannot read" in table.problem["broken"]

    pd.testing.assert_frame_equal(predict_slides().set_index("slide_id"), table)
    assert not corners
    write_slide(slides / "b.tiff", render_slide((128, 128, 1152, 896), seed=5))
    assert predict_slides().attrs["resumed"] == 1
    assert predict_slides(draw=1).attrs["resumed"] == 0


def test_another_encoder_or_tiling_is_refused_before_any_slide(scanned, tmp_path):
    directory, _, model, rule = scanned
    for message, keywords in {
        "other weights": {"encoder": save_encoder(tmp_path / "tiny", seed=1)},
        "patch_px=128, not 96": {"encoder": directory / "tiny", "extraction": {"patch_px": 128}},
        "encoder=": {},
    }.items():
        with pytest.raises(InputError, match=message):
            bagshift.predict_all(model, directory / "slides", tmp_path / "out", rule, **keywords)
    assert not (tmp_path / "out").exists()


def test_slide_files_share_batches_and_one_failed_read_fails_one_slide(
    scanned, tmp_path, monkeypatch
):
    directory, _, model, rule = scanned
    batch_sizes, encode, read_patches = [], PatchEncoder._pool_features, SlideReader.read_patches

    def encode_and_record(encoder, images):
        batch_sizes.append(len(images))
        return encode(encoder, images)

    def read_or_fail(reader, coords, spec):
        if reader._path.name == "a.tiff":
            raise InputError("A tile is damaged.")
        return read_patches(reader, coords, spec)

    monkeypatch.setattr(PatchEncoder, "_pool_features", encode_and_record)
    options = {"rule": rule, "encoder": directory / "tiny", "batch_size": 64}
    table = bagshift.predict_all(model, directory / "slides", tmp_path / "a", **options)
    assert [size for size in batch_sizes if size > 1][:2] == [2 * 8, 2 * 3]
    monkeypatch.setattr(SlideReader, "read_patches", read_or_fail)
    damaged = bagshift.predict_all(model, directory / "slides", tmp_path / "b", **options)
    assert damaged["problem"].tolist() == ["A tile is damaged.", ""]
    assert damaged["patches_read"][1] == table["patches_read"][1]


TOOL_ATTRIBUTES = {
    "TRIDENT": {"patch_size": 96, "patch_size_level0": 96, "overlap": 0}
    | {"level0_magnification": 20, "target_magnification": 20},
    "CLAM": {"patch_size": 96, "patch_level": 0},
}


def write_tool_run(directory, tool, slides_directory, encoder, encoder_name, **changes):
    """Write the tool's coordinate and feature files, with plain code. Return their cohort."""
    coords = np.random.default_rng(0).permutation(96 * (np.argwhere(np.ones((9, 7))) + 2))
    for name in ("patches", f"features_{encoder_name}"):
        (directory / name).mkdir(parents=True)
    for path in sorted(slides_directory.iterdir()):
        with Image.open(path) as image:
            patches = [image.crop((x, y, x + 96, y + 96)) for x, y in coords.tolist()]
        suffix = "_patches" if tool == "TRIDENT" else ""
        for name in (f"patches/{path.stem}{suffix}.h5", f"features_{encoder_name}/{path.stem}.h5"):
            with h5py.File(directory / name, "w") as file:
                file.create_dataset("coords", data=coords).attrs.update(
                    TOOL_ATTRIBUTES[tool] | changes
                )
                if name.startswith("features"):
                    file["features"] = compute_reference_features(encoder, patches)
                    file["features"].attrs.update({"encoder": encoder_name} if suffix else {})
    return bagshift.load_cohort(directory / f"features_{encoder_name}", patient_column="slide_id")


@pytest.mark.slow
@pytest.mark.parametrize("tool", TOOL_ATTRIBUTES)
def test_rule_from_another_tools_features_reads_that_tools_patches(
    scanned, tmp_path, monkeypatch, tool
):
    directory, _, model, own_rule = scanned
    monkeypatch.chdir(tmp_path)
    slides, encoder = directory / "slides", directory / "tiny"
    cohort = write_tool_run(tmp_path / "run", tool, slides, encoder, "tiny")
    rule = bagshift.calibrate(model, cohort, 0.4).model_copy(update={"limits": (6, 6)})
    rule.save("rule")
    save_model(model, "m.safetensors")
    line = f"predict --model m.safetensors --rule rule --slides {slides} --encoder {encoder}"
    result = run_command(f"{line} --coords run --out actual")
    assert (result.exception, "cannot be checked" in result.output) == (None, True)
    expected = bagshift.predict_all(model, cohort, "expected", rule)
    assert (expected["patches_read"] < expected["patches"]).all()
    for name, read in (("answers.csv", pd.read_csv), ("rows.parquet", pd.read_parquet)):
        pd.testing.assert_frame_equal(read(f"actual/{name}"), read(f"expected/{name}"))

    write_tool_run(tmp_path / "larger", tool, slides, encoder, "tiny", patch_size=128)
    assert "another encoder or tiling" in str(
        run_command(f"{line} --coords larger --out x").exception
    )
    with pytest.raises(InputError, match="Leave coords= out"):
        bagshift.predict_all(model, slides, "y", own_rule, encoder=encoder, coords="run")
    if tool == "TRIDENT":
        assert "another tool's patches" in str(run_command(f"{line} --out x").exception)
        write_tool_run(tmp_path / "overlapping", tool, slides, encoder, "tiny", overlap=32)
        assert "overlap=32, not 0" in str(
            run_command(f"{line} --coords overlapping --out x").exception
        )


@pytest.mark.slow
def test_known_encoder_must_be_the_one_that_the_tool_recorded(
    scanned, tmp_path, monkeypatch, caplog
):
    directory, _, model, _ = scanned
    slides, encoder = directory / "slides", directory / "tiny"
    rule = bagshift.calibrate(
        model, write_tool_run(tmp_path, "TRIDENT", slides, encoder, "uni_v1"), 0.4
    )

    def predict_as(recipe_name):
        monkeypatch.setattr(
            "bagshift.slides.tiled.load_encoder",
            lambda settings: replace(load_encoder(settings), recipe_name=recipe_name),
        )
        caplog.clear()
        return bagshift.predict_all(
            model, slides, tmp_path / "out", rule, encoder=encoder, coords=tmp_path
        )

    with pytest.raises(InputError, match="is phikon-v2, and the rule was calibrated on 'uni_v1'"):
        predict_as("phikon-v2")
    assert (predict_as("uni")["problem"].tolist(), caplog.text) == (["", ""], "")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(borderline.make_model(), "m.safetensors")
    for bag in borderline.make_cohort(24):
        write_bag(tmp_path / f"f/{bag.id}.h5", bag)
    return tmp_path


def test_the_commands_need_no_labels_and_go_past_a_damaged_file(workspace):
    options = "--model m.safetensors --features f"
    assert "--risk" in run_command(f"calibrate {options} --out rule").output
    line = f"calibrate {options} --risk 0.2 --out rule"
    assert "are unknown" in str(run_command(line).exception)
    assert run_command(f"{line} --patient-column slide_id").exit_code == 0
    (workspace / "f/s0000.h5").write_bytes(b"cut short")
    result = run_command(f"predict {options} --rule rule --out answers")
    assert "23 slides: read" in result.output
    assert "s0000: " in str(result.exception)
    table = pd.read_csv("answers/answers.csv").set_index("slide_id")
    answer = bagshift.predict(borderline.make_model(), borderline.make_bag(5), "rule")
    assert [*table.loc["s0005", ["decision", "patches_read"]]] == [
        answer.decision,
        len(answer.rows),
    ]
    assert len([*workspace.glob("answers/maps/*.jpg")]) == 23

    assert (
        "already finished"
        not in run_command(f"predict {options} --classes a,b --out answers").output
    )
    table = pd.read_csv("answers/answers.csv").dropna(subset="answer")
    assert table["patches_read"].equals(table["patches"])
    assert {*table["answer"]} == {"a", "b"}
    assert not (workspace / "answers/rows.parquet").exists()


def test_a_table_without_labels_gives_patients_and_the_split(workspace):
    ids = [f"s{index:04d}" for index in range(24)]
    columns = {"patient_id": [slide_id[:4] + str(index // 2) for index, slide_id in enumerate(ids)]}
    columns["split"] = ["train"] * 8 + ["val"] * 16
    pd.DataFrame({"slide_id": ids} | columns).to_csv("t.csv", index=False)
    line = "calibrate --model m.safetensors --features f --labels t.csv --risk 0.2 --out rule"
    assert "training slides" in str(run_command(line).exception)
    assert run_command(f"{line} --split val").exit_code == 0
    assert max(bagshift.load_rule("rule").patients) <= 8


def test_answers_replace_nothing_of_anyone_elses(workspace):
    model, cohort = borderline.make_model(), borderline.make_cohort(2)
    (workspace / "mine").mkdir()
    (workspace / "mine/answers.csv").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        bagshift.predict_all(model, cohort, "mine")
    with OutputDirectory(workspace / "audit", "audit").stage() as staging:
        (staging / "summary.json").write_text("{}")
    with pytest.raises(InputError, match="already holds an audit"):
        bagshift.predict_all(model, cohort, "audit")


def test_a_cluster_gives_the_same_rule_and_answers(scanned, tmp_path):
    distributed = pytest.importorskip("distributed")
    directory, cohort, model, rule = scanned
    options = {"processes": False, "n_workers": 1, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        cluster_options = {"scheduler": cluster.scheduler_address, "encoder": directory / "tiny"}
        cluster_table = bagshift.predict_all(
            model, directory / "slides", tmp_path / "a", rule, **cluster_options
        )
        calibrated = bagshift.calibrate(model, cohort, 0.4, scheduler=cluster.scheduler_address)
    pd.testing.assert_frame_equal(
        cluster_table, bagshift.predict_all(model, cohort, tmp_path / "b", rule)
    )
    assert calibrated == bagshift.calibrate(model, cohort, 0.4)


def test_later_batch_adds_to_the_answers_of_the_same_request(tmp_path):
    model, first, second = (
        borderline.make_model(),
        *(borderline.make_cohort(2, start) for start in (50, 60)),
    )
    rule = bagshift.calibrate(model, borderline.make_cohort(24), 0.3, draws=1)
    for cohort in (first, second):
        assert (
            bagshift.predict_all(model, cohort, tmp_path, rule)["slide_id"].tolist() == cohort.ids
        )
    saved = pd.read_csv(tmp_path / "answers.csv").set_index("slide_id")
    assert saved.index.tolist() == first.ids + second.ids
    row_counts = pd.read_parquet(tmp_path / "rows.parquet").groupby("slide_id").size()
    assert row_counts.to_dict() == saved["patches_read"].to_dict()
    with pytest.raises(InputError, match="2 other slides"):
        bagshift.predict_all(borderline.make_model(seed=1), second, tmp_path)
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "answers.csv").set_index("slide_id"), saved
    )


def test_answers_are_not_resumed_for_another_footprint(tmp_path):
    def classify_by_patch_size(features, coords, patch_size):
        return torch.tensor([0.0, patch_size - 300.0]) + 0 * features.mean()

    classify_by_patch_size.returns_probabilities = False
    bag, decisions = borderline.make_bag(0), []
    for footprint in (256, 512):
        cohort = borderline.to_cohort(
            [bagshift.Bag("a", bag.features, bag.coords, footprint=footprint)]
        )
        decisions += bagshift.predict_all(classify_by_patch_size, cohort, tmp_path)[
            "decision"
        ].tolist()
    assert decisions == [0, 1]


def test_long_non_ascii_ids_get_distinct_maps(tmp_path):
    bag = borderline.make_bag(0)
    cohort = borderline.to_cohort(
        bagshift.Bag("Срез_" * 12 + end, bag.features, bag.coords) for end in "12"
    )
    table = bagshift.predict_all(borderline.make_model(), cohort, tmp_path)
    assert sorted(table["map"]) == sorted(
        f"maps/{path.name}" for path in tmp_path.glob("maps/*.jpg")
    )
    assert table["map"].nunique() == 2


def test_feature_files_absent_from_the_table_are_reported(workspace, caplog):
    cohort = bagshift.load_cohort(
        "f", pd.DataFrame({"slide_id": [f"s{n:04d}" for n in range(23)]}), labelled=False
    )
    bagshift.predict_all(borderline.make_model(), cohort, "answers")
    assert "1 feature file that the table does not list: 's0023'" in caplog.text
