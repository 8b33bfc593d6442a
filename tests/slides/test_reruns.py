import os
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import h5py
import numpy as np
import pytest
from filelock import FileLock
from slides.factories import (
    TISSUE_BOX,
    load_test_encoder,
    read_dataset,
    render_slide,
    save_encoder,
    update_settings,
    write_slide,
)

from bagshift import load_cohort
from bagshift.core.atomic_io import LOCK_FILE
from bagshift.core.errors import InputError
from bagshift.parallel import Compute
from bagshift.slides import tiled
from bagshift.slides.extraction import extract
from bagshift.slides.jobs import claim_worker_slot

KILL_DURING_SECOND_BAG_SCRIPT = """
import os, signal, sys
import h5py
from bagshift.slides.extraction import extract
from bagshift.slides.settings import ExtractSettings

write, file_names = h5py.Dataset.__setitem__, set()
def write_and_kill(dataset, *arguments):
    write(dataset, *arguments)
    file_names.add(dataset.file.filename)
    if len(file_names) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
h5py.Dataset.__setitem__ = write_and_kill
extract(sys.argv[1], sys.argv[2], ExtractSettings(encoder=sys.argv[3], batch_size=2))
"""


def test_rerun_skips_finished_bags_after_directories_move(
    slide_directory, output_directory, settings, tmp_path
):
    extract(slide_directory, output_directory, settings)
    (output_directory / "thumbnails/a.jpg").unlink()
    write_slide(slide_directory / "c.tiff", render_slide(TISSUE_BOX))
    moved = output_directory.rename(tmp_path / "moved")
    result = extract(
        slide_directory.rename(tmp_path / "slides2"), moved, update_settings(settings, batch_size=3)
    )
    assert (result.written, result.skipped) == (["c"], ["a", "b"])
    assert (moved / "thumbnails/a.jpg").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"patch_px": 128}, {"input_px": 32}, {"min_chroma": 0.03}, {"mask_method": "otsu"}]
)
def test_changed_settings_reencode_every_slide(slide_directory, output_directory, settings, change):
    extract(slide_directory, output_directory, settings)
    assert extract(
        slide_directory, output_directory, update_settings(settings, **change)
    ).written == ["a", "b"]


def test_changed_algorithm_version_reencodes_every_slide(
    slide_directory, output_directory, settings, monkeypatch
):
    extract(slide_directory, output_directory, settings)
    monkeypatch.setattr(tiled, "ALGORITHM_VERSION", tiled.ALGORITHM_VERSION + 1)
    assert extract(slide_directory, output_directory, settings).written == ["a", "b"]


def test_changed_weights_reencode_every_slide(
    slide_directory, output_directory, settings, tmp_path
):
    settings = update_settings(settings, encoder=str(save_encoder(tmp_path / "model", seed=1)))
    before = read_dataset(extract(slide_directory, output_directory, settings), "a")
    save_encoder(tmp_path / "model", seed=2)
    assert not np.allclose(
        read_dataset(extract(slide_directory, output_directory, settings), "a"), before
    )


def test_modified_slide_is_reencoded_despite_equal_size_and_mtime(
    slide_directory, output_directory, settings
):
    extract(slide_directory, output_directory, settings)
    before = (slide_directory / "a.tiff").stat()
    shutil.copyfile(slide_directory / "b.tiff", slide_directory / "a.tiff")
    os.utime(slide_directory / "a.tiff", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (slide_directory / "a.tiff").stat().st_size == before.st_size
    result = extract(slide_directory, output_directory, settings)
    assert (result.written, result.skipped) == (["a"], ["b"])
    assert np.array_equal(read_dataset(result, "a"), read_dataset(result, "b"))


def test_mpp_affects_only_slides_without_resolution(slide_directory, output_directory, settings):
    write_slide(slide_directory / "b.tiff", render_slide((0, 0, 1024, 512)), mpp=None)
    extract(slide_directory, output_directory, update_settings(settings, mpp=0.5))
    result = extract(slide_directory, output_directory, update_settings(settings, mpp=0.25))
    assert (result.written, result.skipped) == (["b"], ["a"])
    assert read_dataset(result, "b", "coords").tolist() == [[0, 0], [512, 0]]


def test_failing_slide_leaves_no_stale_bag(slide_directory, output_directory, settings):
    assert extract(slide_directory, output_directory, settings).written == ["a", "b"]
    (slide_directory / "a.tiff").write_bytes(b"")
    write_slide(slide_directory / "b.tiff", render_slide())
    result = extract(slide_directory, output_directory, settings)
    assert (list(result.failed), list(result.features.iterdir())) == (["a", "b"], [])


def test_foreign_feature_files_are_not_modified(slide_directory, output_directory, settings):
    (output_directory / "features_tiny").mkdir(parents=True)
    with h5py.File(output_directory / "features_tiny/a.h5", "w") as file:
        file["features"] = np.ones((3, 4))
    before = (output_directory / "features_tiny/a.h5").read_bytes()
    with pytest.raises(InputError, match=r"did not write.*'a\.h5'"):
        extract(slide_directory, output_directory, settings)
    assert (output_directory / "features_tiny/a.h5").read_bytes() == before


def test_features_directory_never_mixes_settings(slide_directory, output_directory, settings):
    extract(slide_directory / "a.tiff", output_directory, settings)
    extract(slide_directory / "b.tiff", output_directory, settings)
    with pytest.raises(InputError, match=r"other settings.*'a\.h5'"):
        extract(
            slide_directory / "b.tiff", output_directory, update_settings(settings, patch_px=128)
        )
    assert extract(slide_directory, output_directory, settings).skipped == ["a", "b"]


def test_failed_run_loses_no_finished_bag(slide_directory, output_directory, settings):
    extract(slide_directory, output_directory, settings)
    assert (
        len(
            extract(
                slide_directory, output_directory, update_settings(settings, target_mpp=0.05)
            ).failed
        )
        == 2
    )
    assert extract(slide_directory, output_directory, settings).skipped == ["a", "b"]
    assert not list(output_directory.glob(".earlier*"))


def test_changed_settings_archive_bags_and_log_the_path(
    slide_directory, output_directory, settings, caplog
):
    before = read_files(extract(slide_directory, output_directory, settings).features)
    [archive] = extract(
        slide_directory, output_directory, update_settings(settings, patch_px=128)
    ).earlier
    assert f"(patch_px=256). They are kept in {archive}," in caplog.text
    assert read_files(archive) == before
    steps = [load_cohort(directory)["a"].step for directory in (archive, output_directory)]
    assert steps == [256, 128]
    restored = extract(slide_directory, output_directory, settings)
    assert (restored.skipped, read_files(restored.features)) == (["a", "b"], before)
    assert [load_cohort(directory)["a"].step for directory in restored.earlier] == [128]


def test_foreign_and_edited_images_are_not_overwritten(slide_directory, output_directory, settings):
    (output_directory / "thumbnails").mkdir(parents=True)
    (output_directory / "thumbnails/a.jpg").write_bytes(b"another tool's")
    extract(slide_directory, output_directory, settings)
    edited = (output_directory / "contours/b.jpg").read_bytes().replace(b"JFIF", b"MINE")
    (output_directory / "contours/b.jpg").write_bytes(edited)
    original_contours = (output_directory / "contours/a.jpg").read_bytes()

    result = extract(slide_directory, output_directory, update_settings(settings, patch_px=128))

    assert (output_directory / "thumbnails/a.jpg").read_bytes() == b"another tool's"
    assert (output_directory / "contours/b.jpg").read_bytes() == edited
    assert (output_directory / "contours/a.jpg").read_bytes() != original_contours
    displaced_paths = [
        output_directory / "thumbnails/a.bagshift-1.jpg",
        output_directory / "contours/b.bagshift-1.jpg",
    ]
    assert (
        result.displaced
        == displaced_paths
        == sorted(output_directory.rglob("*.bagshift-*.jpg"), reverse=True)
    )


def test_archived_bag_is_restored_without_encoding(slide_directory, output_directory, settings):
    write_slide(slide_directory / "b.tiff", render_slide(TISSUE_BOX), mpp=None)
    features = extract(
        slide_directory, output_directory, update_settings(settings, mpp=0.5)
    ).features
    before = read_files(features)
    assert list(extract(slide_directory, output_directory, settings).failed) == ["b"]
    assert list(read_files(features)) == ["a.h5"]
    assert extract(slide_directory / "a.tiff", output_directory, settings).skipped == ["a"]
    assert extract(
        slide_directory, output_directory, update_settings(settings, mpp=0.5)
    ).skipped == ["a", "b"]
    assert read_files(features) == before


def test_archived_bag_is_not_restored_for_another_source(
    slide_directory, output_directory, settings
):
    before = read_dataset(extract(slide_directory, output_directory, settings), "a")
    (slide_directory / "a.tiff").write_bytes(b"")
    extract(slide_directory, output_directory, settings)
    write_slide(slide_directory / "a.tiff", render_slide(TISSUE_BOX, seed=5))
    result = extract(slide_directory, output_directory, settings)
    assert result.written == ["a"]
    assert not np.allclose(read_dataset(result, "a"), before)


def test_concurrent_writer_is_rejected(slide_directory, output_directory, settings):
    output_directory.mkdir()
    with (
        FileLock(output_directory / LOCK_FILE),
        pytest.raises(InputError, match="Another BagShift command"),
    ):
        extract(slide_directory, output_directory, settings)


@pytest.mark.slow
def test_killed_run_leaves_only_complete_bags_of_its_settings(
    slide_directory, output_directory, settings, tmp_path
):
    write_slide(slide_directory / "c.tiff", render_slide(TISSUE_BOX))
    features = extract(
        slide_directory, output_directory, update_settings(settings, patch_px=128)
    ).features
    command = [
        sys.executable,
        "-c",
        KILL_DURING_SECOND_BAG_SCRIPT,
        slide_directory,
        output_directory,
        settings.encoder,
    ]
    assert subprocess.run(command, check=False).returncode == -9
    assert [file.name for file in features.glob("*.h5")] == ["a.h5"]

    resumed = extract(slide_directory, output_directory, update_settings(settings, batch_size=2))
    uninterrupted = extract(
        slide_directory, tmp_path / "unbroken", update_settings(settings, batch_size=2)
    )
    assert (resumed.written, resumed.skipped) == (["b", "c"], ["a"])
    assert read_files(resumed.features) == read_files(uninterrupted.features)


def test_full_disk_aborts_run_and_leaves_no_partial_file(
    slide_directory, output_directory, settings, monkeypatch
):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(h5py.Dataset, "__setitem__", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        extract(slide_directory, output_directory, settings)
    assert read_files(output_directory / "features_tiny") == {}


@pytest.mark.slow
def test_worker_processes_write_identical_files(
    slide_directory, output_directory, settings, tmp_path, monkeypatch
):
    (slide_directory / "c.svs").write_text("not a slide")
    serial = extract(slide_directory, output_directory, settings)
    monkeypatch.chdir(tmp_path)
    distributed_result = extract(
        slide_directory.relative_to(tmp_path), "spread", settings, Compute(workers=2)
    )
    assert distributed_result.written == ["a", "b"]
    assert (read_files(distributed_result.features), distributed_result.failed) == (
        read_files(serial.features),
        serial.failed,
    )


@pytest.mark.slow
def test_dask_cluster_writes_identical_files_and_loads_encoder_once(
    slide_directory, output_directory, settings, tmp_path, monkeypatch
):
    from distributed import LocalCluster

    serial = extract(slide_directory, output_directory, settings)
    loads, load = [], tiled.load_encoder
    monkeypatch.setattr(
        tiled, "load_encoder", lambda *arguments: loads.append(arguments) or load(*arguments)
    )
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **options) as cluster:
        compute = Compute(scheduler=cluster.scheduler_address)
        distributed_result = extract(slide_directory, tmp_path / "spread", settings, compute)
    assert distributed_result.written == ["a", "b"]
    assert (read_files(distributed_result.features), len(loads)) == (read_files(serial.features), 1)


def read_files(slide_directory):
    return {file.name: file.read_bytes() for file in slide_directory.iterdir()}


def test_default_mask_continues_directory_from_earlier_release(
    slide_directory, output_directory, settings, caplog
):
    features = extract(slide_directory, output_directory, settings, mask_method="otsu").features
    for path in features.iterdir():
        with h5py.File(path, "r+") as file:
            del file.attrs["precision"]
    write_slide(slide_directory / "c.tiff", render_slide(TISSUE_BOX))

    result = extract(slide_directory, output_directory, settings)

    assert (result.skipped, result.written) == (["a", "b"], ["c"])
    assert len({bag.extraction["recipe"] for bag in load_cohort(features)}) == 1
    assert "Otsu" in caplog.text
    switched = extract(slide_directory, output_directory, settings, mask_method="optical_density")
    assert (len(switched.written), len(switched.earlier)) == (3, 1)
    assert len(extract(slide_directory, output_directory, settings).skipped) == 3
    assert load_cohort(features)["a"].extraction["mask_method"] == "optical_density"


def test_explicit_otsu_is_not_inherited_by_later_run(slide_directory, output_directory, settings):
    extract(slide_directory, output_directory, settings, mask_method="otsu")
    assert extract(slide_directory, output_directory, settings).written == ["a", "b"]


def test_new_settings_at_their_defaults_leave_study_parameters_unchanged(settings):
    assert len(settings.model_dump(mode="json")) == 23
    assert update_settings(settings, mask_method="otsu").model_dump()["mask_method"] == "otsu"


def test_changed_hub_revision_is_recorded_and_reencodes(
    slide_directory, output_directory, tmp_path, caplog
):
    snapshots = tmp_path / "models--lab--tiny/snapshots"
    for seed, revision in enumerate(("0a1b", "2c3d")):
        directory = save_encoder(snapshots / revision, seed)
        encoder = replace(load_test_encoder(directory), name="tiny")
        with patch.object(tiled, "load_encoder", return_value=encoder):
            result = extract(slide_directory, output_directory, encoder=directory)
        assert result.written == ["a", "b"]
        assert load_cohort(result.features)["a"].extraction["revision"] == revision
    assert "(revision=0a1b)" in caplog.text


@pytest.mark.slow
def test_each_listed_device_gets_its_own_process(
    slide_directory, output_directory, settings, tmp_path
):
    serial = extract(slide_directory, output_directory, settings)
    parallel = extract(slide_directory, tmp_path / "parallel", settings, device="cpu:0,cpu:1")
    assert read_files(parallel.features) == read_files(serial.features)


def test_worker_claims_lowest_free_slot(tmp_path):
    with FileLock(tmp_path / "0.lock"), FileLock(tmp_path / "2.lock"):
        assert [claim_worker_slot(tmp_path)[0] for _ in range(2)] == [1, 1]


def test_concurrent_slides_write_identical_files(
    slide_directory, output_directory, settings, tmp_path, monkeypatch
):
    """A GPU has several slides in progress at once, which this forces on the CPU."""
    (slide_directory / "a0.svs").write_text("not a slide")
    serial = extract(slide_directory, output_directory, settings, batch_size=1)
    monkeypatch.setattr("bagshift.slides.jobs.GPU_TYPES", ["cpu"])
    concurrent = extract(slide_directory, tmp_path / "concurrent", settings, batch_size=1)
    assert (concurrent.written, concurrent.failed) == (["a", "b"], serial.failed)
    assert read_files(concurrent.features) == read_files(serial.features)
