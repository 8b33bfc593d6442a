"""Write `v0_2_0/`, the files that a user of release 0.2.0 (commit 54ef136) would have kept.

Later releases must open this output unchanged, so do not run the script on newer code. All the
data is simulated. With that commit checked out in OLD:

    PYTHONPATH=OLD/src:OLD/tests python tests/released/write_v0_2_0.py OLD
"""

import json
import re
import shutil
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
import toys
from study import studies

import bagshift
from bagshift.data.store import write_bag, write_store

OUTPUT_DIRECTORY = Path(__file__).resolve().parent / "v0_2_0"
USER_MODELS = """import torch


class MeanClassifier(torch.nn.Module):
    returns_probabilities = False

    def __init__(self, gain=2.0):
        super().__init__()
        self.gain = gain
        self.register_buffer("weight", torch.eye(8)[:, :2])

    def forward(self, features):
        return self.gain * features.mean(0) @ self.weight
"""


def write_study():
    """A study with a gate and a stopping rule, whose MLflow store holds a registered model."""
    directory = studies.make(
        Path("study").absolute(),
        train=studies.ONE_RUN | {"epochs": 6},
        evaluate={"adaptive": {"risk": 0.3}, "max_drop": {"budget(8)": 0.9}},
    )
    studies.call(directory, "dvc", "repro")
    [weights] = studies.checkpoints(directory).values()
    Path("files/checkpoint.safetensors").write_bytes(weights)
    for name in (".git", ".dvc/cache", ".dvc/tmp", "results"):
        shutil.rmtree(directory / name)
    for run in directory.glob("mlruns/artifacts/*/*/artifacts"):
        for path in (path for path in run.iterdir() if path.name != "models"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    studies.call(directory, "dvc", "config", "core.no_scm", "true")
    write_archive(directory, "study")


def write_cohort():
    """48 slides of 24 patients: half for validation, and half for testing."""
    rows = [
        (f"t{index:02}", f"p{index // 2}", index // 2 % 2, ("val", "test")[index // 24])
        for index in range(48)
    ]
    for seed, (slide_id, _, label, _) in enumerate(rows):
        write_bag(f"features/{slide_id}.h5", toys.focal_bag(slide_id, label, seed, 60 + seed))
    table = pd.DataFrame(rows, columns=["slide_id", "patient_id", "label", "split"])
    table.assign(site=["A", "B"] * 24).to_csv("labels.csv", index=False)
    write_store("files/store", bagshift.load_cohort("features", "labels.csv"))


def summarize_tables(result):
    return {
        name: {"rows": len(table), "columns": list(table)}
        | {"sums": table.select_dtypes("number").sum().astype(float).to_dict()}
        for name, table in result.tables.items()
    }


def write_results():
    """Run in `files/`. Return the values that later releases must reproduce."""
    Path("user_models.py").write_text(USER_MODELS)
    model = bagshift.load_model("checkpoint.safetensors")
    module = bagshift.load_model("user_models.py:MeanClassifier")
    cohort, validation, test = (
        bagshift.load_cohort("store", split=split) for split in (None, "val", "test")
    )
    decisions = {}
    for name, deployed in (("rule", model), ("module_rule", module)):
        bagshift.calibrate(deployed, validation, 0.2, draws=2).save(name)
        table = bagshift.predict_all(deployed, test, f"{name}_answers", name)
        decisions[name] = table[["slide_id", "decision", "patches_read"]].to_dict("list")
    options = {"draws": 2, "bootstrap": 200}
    results = {
        "audit": bagshift.audit(
            model,
            test,
            ["window(8)", "adaptive(rule)"],
            by=["site"],
            scan={"size": 8},
            max_drop={"window(8)": 0.1},
            **options,
        ),
        "plan": bagshift.plan(
            module, cohort, 0.4, sizes=[8, 32], repeats=[2], window=8, threshold="youden", **options
        ),
    }
    audits = [bagshift.audit(one, test, ["window(8)"], **options) for one in (model, module)]
    results["comparison"] = bagshift.compare(*audits)
    for name, result in results.items():
        result.save(name)
    with torch.no_grad():
        logits = {bag.id: model(torch.from_numpy(bag.features)).tolist() for bag in test}
    return {
        "card": vars(model.card) | {"trained_on": sorted(model.card.trained_on)},
        "logits": logits,
        "fingerprints": {bag.id: bag.fingerprint for bag in cohort},
        "decisions": decisions,
        "tables": {name: summarize_tables(result) for name, result in results.items()},
    }


def write_archive(directory, name):
    def is_cache(path):
        return path.name == "__pycache__" or path.suffix in (".png", ".pdf", ".svg")

    for path in list(filter(is_cache, directory.rglob("*"))):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with tarfile.open(OUTPUT_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
        archive.add(directory, name)


def copy_snippets(checkout):
    lines = ["The python and sh blocks of the README and the manual, as released.\n"]
    for page in [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]:
        blocks = re.findall(r"^```(?:python|sh)\n.*?^```\n", page.read_text("utf-8"), re.M | re.S)
        lines += [f"From {page.name}:\n", *blocks] if blocks else []
    (OUTPUT_DIRECTORY / "snippets.txt").write_text("\n".join(lines), "utf-8")


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    copy_snippets(Path(sys.argv[1]).resolve())
    with TemporaryDirectory() as temporary, chdir(temporary):
        Path("files").mkdir()
        write_study()
        write_cohort()
        with chdir("files"):
            Path("expected.json").write_text(json.dumps(write_results()) + "\n")
        write_archive(Path("files"), "files")
