"""Each preset at a tiny size, and studies that extract features or embed reports."""

import re
from contextlib import chdir

import factories
import numpy as np
import pandas as pd
import pytest
from slides.factories import TISSUE_BOX, render_slide, save_encoder, write_slide
from study import studies
from study.studies import ONE_RUN, edit_params, read_files, run_stages

import bagshift
from bagshift.core.atomic_io import read_json
from bagshift.data.store import open_store
from bagshift.data.text_embeddings import ReportEmbeddings
from bagshift.inference.leakage import count_leaked_ids
from bagshift.simulation.cohorts import simulate
from bagshift.simulation.config import Simulation
from bagshift.study import layout
from bagshift.study.scaffold import create_study
from bagshift.study.workspace import make_registered_names
from bagshift.study.yaml_files import format_yaml, read_yaml

pytestmark = pytest.mark.usefixtures("no_pages")


def run_preset(tmp_path, name, slides, full=False, last="evaluate", **changes):
    directory = tmp_path / name
    create_study(directory, name, full, None, {})
    simulation_path = directory / "data/simulation.yaml"
    simulation_path.write_text(format_yaml(read_yaml(simulation_path) | {"slides": slides}))
    studies.shrink_study(directory, **changes)
    run_stages(directory, last)
    return directory, bagshift.load_result(directory / layout.EVALUATION / layout.AUDIT)


@pytest.mark.slow
def test_panda_compares_every_objective_and_probe(tmp_path):
    probes = ["clam_sb", "dsmil", "transmil"]
    _, result = run_preset(
        tmp_path,
        "panda",
        36,
        full=True,
        views={"budget": 8, "cap": 24},
        train={"probes": probes, "probe_objectives": ["matched"]},
        evaluate={"aggregation": [2], "scan": {"size": 8}, "plan": {"sizes": [8], "repeats": [2]}},
    )
    arms = result.tables["configurations"]
    assert set(arms["architecture"]) == {"attention", *probes}
    assert {"worst", "matched+cvar+teacher", "matched-window"} < set(arms["objective"])
    assert {"scan", "plan", "comparisons"} < set(result.tables)


@pytest.mark.slow
def test_camelyon16_keeps_the_given_test_set_and_measures_retention(tmp_path):
    directory, result = run_preset(tmp_path, "camelyon16", 36, evaluate={"aggregation": []})
    labels = pd.read_csv(directory / layout.SIMULATED / "labels.csv")
    assert set(result.predictions["slide_id"]) == set(labels["slide_id"][labels["split"] == "test"])
    assert len(result.tables["retention"])


@pytest.mark.slow
def test_nsclc_audits_the_external_cohort_and_deletes_a_removed_one(tmp_path):
    directory, _ = run_preset(tmp_path, "nsclc", 50, last="report", evaluate={"aggregation": []})
    external_result = bagshift.load_result(directory / "results/external/second-site")
    assert external_result.predictions["slide_id"].str.startswith("sim_b").all()
    assert list(read_json(directory / layout.METRICS)["external"]) == ["second-site"]
    edit_params(directory, data={"external": None})
    edit_params(directory, data={"external": {}})
    run_stages(directory, "report")
    assert not list(directory.glob("*/**/second-site"))


@pytest.mark.slow
def test_cross_validation_audits_each_case_once_with_models_that_never_saw_it(tmp_path):
    data, directory = tmp_path / "data", tmp_path / "study"
    simulate(data, Simulation(kind="images", slides=120))
    labels = pd.read_csv(data / "labels.csv").drop_duplicates("case_id")
    pd.concat([labels, labels[:2].assign(diagnosis="other")]).to_csv(
        data / "labels.csv", index=False
    )
    sources = {"features": "features", "labels": "labels.csv", "evidence": "evidence.csv"}
    create_study(directory, "multi-image", False, None, {k: data / v for k, v in sources.items()})
    studies.shrink_study(
        directory,
        data={"exclude": {"classes_under": 8}},
        split={"folds": 3},
        train={"objectives": ["matched"], "alphas": [0.5, 2], "batch_size": 16},
        evaluate={"in_full": []},
    )
    run_stages(directory)
    result = bagshift.load_result(directory / layout.RESULTS / layout.AUDIT)
    store, split = open_store(directory / layout.STORE), pd.read_csv(directory / layout.SPLIT)
    reference = result.predictions.query("selector == 'reference'").set_index("slide_id")
    assert sorted(reference.index) == store.ids
    selection, runs = read_json(directory / layout.SELECTION), read_json(directory / layout.RUNS)
    assert len(selection) == studies.summarize_mlflow(directory)[1] == 6
    for part, choice in selection.items():
        sweep = pd.DataFrame(choice["sweep"]).query("selector == 'policy mean'")
        assert choice["alpha"] == sweep.groupby("alpha")["value"].mean().round(12).idxmax()
        [file] = runs[part][choice["configuration"]]
        model = bagshift.load_model(directory / layout.CHECKPOINTS / file)
        test_cohort = store.subset(split.query("part == @part and role == 'test'")["slide_id"])
        assert count_leaked_ids(model.card.provenance, test_cohort) == 0
        bag = test_cohort[test_cohort.ids[0]]
        scores = reference.loc[bag.id].filter(like="prob_").astype(float)
        expected = factories.predict_probabilities(model, bag, slice(None))
        np.testing.assert_allclose(scores[scores > 0], expected, atol=1e-5)

    notes = " ".join(result.metadata.notes)
    assert re.search("2 .*several labels", notes)
    assert f"Excluded {120 - 2 - len(store)} cases of classes" in notes


OBJECTIVES = ["reference", "deletion", "matched", "worst+cvar+teacher"]


@pytest.mark.parametrize(("name", "bag"), [("regression", "slide"), ("survival", "patient")])
@pytest.mark.slow
def test_a_value_is_learnt_with_every_objective_and_reloaded_as_audited(tmp_path, name, bag):
    directory, result = run_preset(
        tmp_path,
        name,
        150,
        last="register",
        data={"bag": bag},
        views={"cap": 128, "policies": ["window(32)"]},
        train={"objectives": OBJECTIVES, "epochs": 6, "learning_rate": 0.02},
    )
    reference_rows = result.tables["configurations"].query(
        "selector == 'reference' and metric in ('ccc', 'c_index')"
    )
    assert len(reference_rows) == len(OBJECTIVES)
    assert (reference_rows["mean"] > {"regression": 0.4, "survival": 0.55}[name]).all()
    assert result.predictions["slide_id"].str.startswith("patient").all() == (bag == "patient")
    with chdir(directory):
        model = bagshift.load_model(f"models:/{name}@audited")
    assert (model.card.task, model.card.threshold) == (name, 42 if name == "regression" else None)
    split = pd.read_csv(directory / layout.SPLIT)
    test_cohort = open_store(directory / layout.STORE).subset(
        split.query("role == 'test'")["slide_id"]
    )
    repeated_audit = bagshift.audit(
        model, test_cohort.by_patient() if bag == "patient" else test_cohort, [], cap=128
    )
    expected = result.predictions.query("selector == 'reference'")
    np.testing.assert_allclose(repeated_audit.predictions["value"], expected["value"], rtol=1e-5)


def test_no_two_parts_share_a_registered_name():
    names = make_registered_names("s", ["北京 fold 1", "上海 fold 1", "A B", "A/B", "C"])
    assert len(set(names.values())) == 5
    assert names["C"] == "s-C"


def create_retrieval_study(tmp_path, reports):
    """On the user's own files, whose label table holds the reports too."""
    data, directory = tmp_path / "data", tmp_path / "study"
    simulate(data, Simulation(kind="reports", slides=120))
    table = pd.read_csv(data / "labels.csv").merge(pd.read_csv(data / "reports.csv"))
    table.assign(diagnostics=table["report"] * 3).to_csv(data / "labels.csv", index=False)
    sources = {"features": data / "features", "labels": data / "labels.csv"}
    reports = {"texts": data / "labels.csv"} | reports
    create_study(directory, "retrieval", False, None, sources | {"reports": reports})
    studies.shrink_study(directory)
    return directory


@pytest.mark.slow
def test_report_text_is_in_no_output(tmp_path, capsys, caplog):
    directory = create_retrieval_study(
        tmp_path, {"embeddings": tmp_path / "data/report_embeddings.npz"}
    )
    run_stages(directory)
    outputs = [
        *read_files(directory).values(),
        "".join([*capsys.readouterr(), caplog.text]).encode(),
    ]
    outputs += [pd.read_parquet(file).to_csv().encode() for file in directory.rglob("*.parquet")]
    report_phrase = b"Sections show"
    code = read_files(next(directory.glob("mlruns/**/models/*/code"))).values()
    assert not any(report_phrase in content for content in outputs if content not in code)

    split, reports = (
        pd.read_csv(directory / layout.SPLIT),
        ReportEmbeddings.load(directory / layout.REPORTS),
    )
    hashes = reports.subset(split["slide_id"]).hashes
    assert len(set(hashes)) < len(hashes)
    assert (split.groupby(hashes)["role"].nunique() == 1).all()


@pytest.mark.slow
def test_reports_are_embedded_from_their_text(tmp_path, public_data):
    directory = create_retrieval_study(
        tmp_path, {"encoder": "sentence-transformers/all-MiniLM-L6-v2"}
    )
    run_stages(directory, "evaluate")
    assert ReportEmbeddings.load(directory / layout.REPORTS).embeddings.shape[1] == 384
    assert read_json(directory / layout.METRICS)["simulated"]


@pytest.mark.slow
def test_a_study_starts_from_slides_and_never_uses_another_encoders_features(
    tmp_path, capsys, caplog
):
    prepare = {"slides": "data/slides", "extract": {"encoder": str(save_encoder(tmp_path / "one"))}}
    directory = studies.create_tiny_study(
        tmp_path / "study",
        prepare=prepare,
        data={"features": "work/prepared/extracted/features_one"},
        views={"policies": ["window(2)"]},
        train=ONE_RUN,
    )
    studies.write_cohort(directory / "data", roles=["train", "train", "val", "val", "test", "test"])
    for index in range(6):
        write_slide(
            directory / f"data/slides/s{index:02d}.tiff", render_slide(TISSUE_BOX, seed=index)
        )
    run_stages(directory, "evaluate")
    assert read_json(directory / layout.METRICS)["simulated"] is False
    run_stages(directory, "prepare")
    assert "Extracted 0 bags; 6 were already" in capsys.readouterr().out + caplog.text
    edit_params(
        directory, prepare={"extract": {"encoder": str(save_encoder(tmp_path / "two", seed=1))}}
    )
    with pytest.raises(bagshift.InputError, match="another encoder's"):
        run_stages(directory, "prepare")
