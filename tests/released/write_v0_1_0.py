"""Write `v0_1_0/`, the files that a user of release 0.1.0 (commit f730107) would have kept.

This ran once, and later releases must open its output unchanged, so do not run it on newer code.
All the data is made up. With that commit checked out in OLD:

    PYTHONPATH=OLD/src:OLD/tests python tests/released/write_v0_1_0.py OLD
"""

import json
import re
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import tifffile
import timm
import torch
import toys
from PIL import Image
from study import studies
from timm.models._hub import save_for_hf

import bagshift
from bagshift.data.store import write_bag, write_store
from bagshift.slides.extraction import extract
from bagshift.slides.settings import ExtractSettings

STORED = Path(__file__).resolve().parent / "v0_1_0"
TILING = {"target_mpp": 4, "patch_px": 32}
LEFT_OUT = ("figures/", "maps/", "report.html")


def train_checkpoint():
    study = studies.make(Path("study").absolute(), train=studies.ONE_RUN | {"epochs": 6})
    studies.run(study, last="train")
    *_, weights = studies.checkpoints(study).values()
    (STORED / "checkpoint.safetensors").write_bytes(weights)
    model = bagshift.load_model(STORED / "checkpoint.safetensors")
    card = vars(model.card) | {"trained_on": sorted(model.card.trained_on)}
    return model, card


def write_cohort():
    """Twelve slides of six patients, at two sites."""
    rows = [(f"t{i:02}", f"p{i // 2}", i // 2 % 2, "test", "AB"[i // 6]) for i in range(12)]
    for seed, (name, _, label, *_) in enumerate(rows):
        write_bag(f"features/{name}.h5", toys.focal_bag(name, label, seed, patches=20 + seed))
    table = pd.DataFrame(rows, columns=["slide_id", "patient_id", "label", "split", "site"])
    table.to_csv("labels.csv", index=False)
    cohort = bagshift.load_cohort("features", "labels.csv")
    write_store(STORED / "store", cohort)
    return cohort


def write_audit(model, cohort):
    settings = {"draws": 2, "bootstrap": 200, "by": ["site"], "scan": {"size": 8}}
    result = bagshift.audit(model, cohort, ["window(8)"], max_drop={"window(8)": 0.1}, **settings)
    folder = STORED / "audit"
    result.save(folder)
    manifest = folder / ".bagshift-files.json"
    names = [name for name in json.loads(manifest.read_text()) if not name.startswith(LEFT_OUT)]
    manifest.write_text(json.dumps(names, indent=2) + "\n")
    for name in LEFT_OUT:
        shutil.rmtree(folder / name) if name.endswith("/") else (folder / name).unlink()
    return {
        name: {"rows": len(table), "columns": list(table)}
        | {"sums": table.select_dtypes("number").sum().astype(float).to_dict()}
        for name, table in result.tables.items()
    }


def write_extraction():
    """Two slides through two tiny encoders, of which one has a centre crop in its config."""
    (STORED / "slides").mkdir()
    for seed, name in enumerate("ab"):
        blocks = np.random.default_rng(seed).integers((150, 40, 110), (250, 100, 200), (8, 12, 3))
        image = Image.new("RGB", (192, 128), (244, 243, 245))
        image.paste(Image.fromarray(blocks.astype("u1").repeat(8, 0).repeat(8, 1)), (32, 32))
        tifffile.imwrite(
            STORED / f"slides/{name}.tiff",
            np.asarray(image),
            tile=(64, 64),
            compression="zlib",
            resolution=(2500, 2500),
            resolutionunit="centimeter",
        )
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2}
    sums = {}
    for name, crop in (("whole", 1.0), ("cropping", 0.8)):
        torch.manual_seed(0)
        config = {"input_size": (3, 16, 16), "crop_pct": crop, "num_classes": 0}
        model = timm.create_model("test_vit", pretrained_cfg_overlay=config, **shape)
        save_for_hf(model, STORED / "encoders" / name, model_args=shape, safe_serialization=True)
        settings = ExtractSettings(encoder=str(STORED / "encoders" / name), **TILING)
        done = extract(STORED / "slides", STORED / "extracted", settings)
        sums[name] = {one: measured(bagshift.read_bag(done.features / f"{one}.h5")) for one in "ab"}
    return sums


def measured(bag):
    return {
        "shape": bag.features.shape,
        "features": float(np.abs(bag.features).sum(dtype=float)),
        "coords": bag.coords.sum(axis=0).tolist(),
        "step": bag.step,
        "mpp": bag.mpp,
        "fingerprint": bag.fingerprint,
    }


def copy_snippets(checkout):
    lines = ["The python and sh blocks of the README and the manual, as released.\n"]
    for page in [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]:
        blocks = re.findall(r"^```(?:python|sh)\n.*?^```\n", page.read_text("utf-8"), re.M | re.S)
        lines += [f"From {page.name}:\n", *blocks] if blocks else []
    (STORED / "snippets.txt").write_text("\n".join(lines), "utf-8")


if __name__ == "__main__":
    copy_from = Path(sys.argv[1]).resolve()
    STORED.mkdir()
    with TemporaryDirectory() as scratch, chdir(scratch):
        model, card = train_checkpoint()
        cohort = write_cohort()
        with torch.no_grad():
            logits = {bag.id: model(torch.from_numpy(bag.features)).tolist() for bag in cohort}
        recorded = {
            "card": card,
            "logits": logits,
            "store": {bag.id: measured(bag) for bag in cohort},
            "audit": write_audit(model, cohort),
            "extracted": write_extraction(),
        }
    (STORED / "recorded.json").write_text(json.dumps(recorded) + "\n")
    copy_snippets(copy_from)
    for lock in STORED.rglob(".bagshift.lock"):
        lock.unlink()
