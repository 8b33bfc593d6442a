"""Turn the public TCGA-BRCA cancer and lymphocyte maps into bags and a table of labels.

The maps are the images in PNGs/brca of https://github.com/mathbiol/tcgatil, by Le et al. (2020)
and Saltz et al. (2018). Each shows one slide at 50 µm a pixel. Red is one network's probability of
lymphocytes, green is another's probability of cancer, and blue marks tissue. Both the features and
the labels are computed from those colours, so the labels are model-labelled.
"""

import argparse
import hashlib
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from PIL import Image

PATCH_SIZE = 4  # A patch is 4 × 4 pixels of a map, or 200 µm.
# Coordinates are in pixels of 0.5 µm. The maps do not give the scanners' own resolutions.
MPP, STEP = 0.5, 400


def read_patches(map_path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tissue patches' (N, 2) coordinates, and (N, 16) cancer and lymphocyte values."""
    with Image.open(map_path) as image:
        pixels = np.asarray(image.convert("RGB")) / 255
    rows, columns = pixels.shape[0] // PATCH_SIZE, pixels.shape[1] // PATCH_SIZE
    grid = pixels[: rows * PATCH_SIZE, : columns * PATCH_SIZE].reshape(
        rows, PATCH_SIZE, columns, PATCH_SIZE, 3
    )
    lymphocytes, cancer, tissue = grid.transpose(4, 0, 2, 1, 3).reshape(
        3, rows, columns, PATCH_SIZE**2
    )
    y, x = np.nonzero((tissue > 0.5).mean(axis=-1) >= 0.5)
    return np.column_stack([x, y]) * STEP, cancer[y, x], lymphocytes[y, x]


def compute_features(cancer: np.ndarray, lymphocytes: np.ndarray) -> np.ndarray:
    """Return (N, 4) features from 0 to 1, quantised to 1/32 so that the files compress well."""
    is_infiltrated = (cancer > 0.5) & (lymphocytes > 0.5)
    columns = [cancer.mean(1), 2 * cancer.std(1), lymphocytes.mean(1), is_infiltrated.mean(1)]
    return (np.round(np.column_stack(columns) * 32) / 32).astype(np.float16)


def compute_labels(cancer: np.ndarray, lymphocytes: np.ndarray) -> dict[str, float | str]:
    """Return the slide's cancer percentage, and whether at least 0.5% of that has lymphocytes."""
    is_cancer = cancer > 0.5
    percent = round(100 * float(is_cancer.mean()), 1)
    infiltrated = is_cancer.any() and (lymphocytes[is_cancer] > 0.5).mean() >= 0.005
    return {
        "cancer_percent": percent,
        "cancer_group": "high" if percent >= 25 else "low",
        "til_group": "high" if infiltrated else "low",
    }


def assign_split(slide_id: str) -> dict[str, str]:
    """Return the slide's ids and split, by the hash of the patient id that starts its barcode."""
    patient = slide_id[:12]
    quarter = hashlib.sha256(patient.encode()).digest()[0] % 4
    split = ("train", "train", "val", "test")[quarter]
    return {"slide_id": slide_id, "patient_id": patient, "split": split}


def write_bag(path: Path, features: np.ndarray, coords: np.ndarray) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=features, compression="gzip")
        coords_dataset = file.create_dataset("coords", data=coords, compression="gzip")
        coords_dataset.attrs.update(patch_size_level0=STEP, mpp=MPP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", type=Path, help="the directory of TCGA-*.png maps")
    parser.add_argument("out", type=Path, help="a new directory, for features/ and labels.csv")
    arguments = parser.parse_args()
    if not (map_paths := sorted(arguments.maps.glob("TCGA-*.png"))):
        parser.error(f"{arguments.maps} holds no TCGA-*.png. Give the directory PNGs/brca.")
    if arguments.out.exists():
        parser.error(f"{arguments.out} already exists. Give a new directory.")

    (arguments.out / "features").mkdir(parents=True)
    label_rows = []
    for map_path in map_paths:
        try:
            coords, cancer, lymphocytes = read_patches(map_path)
        except OSError as error:
            print(f"Left out {map_path.name}, which cannot be read: {error}")
            continue
        if len(coords) == 0:
            print(f"Left out {map_path.name}, which shows no tissue.")
            continue
        bag_path = arguments.out / "features" / f"{map_path.stem}.h5"
        write_bag(bag_path, compute_features(cancer, lymphocytes), coords)
        label_rows.append(assign_split(map_path.stem) | compute_labels(cancer, lymphocytes))
    pd.DataFrame(label_rows).to_csv(arguments.out / "labels.csv", index=False)
    print(f"Wrote {len(label_rows)} bags and their labels to {arguments.out}.")


if __name__ == "__main__":
    main()
