"""The stage `check`, which always runs: validate the parameters, and write inputs.json."""

import stat
from pathlib import Path

from bagshift.core.atomic_io import read_json, remove_partial_files, write_json
from bagshift.migrations import write_study_stamps
from bagshift.study import inputs, layout, stores
from bagshift.study.params import Params
from bagshift.tracking.store import check_server_uris

CHECKED_ARCHITECTURES = layout.LOCAL / "architectures.json"


def run(params: Params) -> None:
    check_server_uris()
    description = inputs.describe_inputs(params)
    _check_architectures(params, description["training"].get("models"))
    _invalidate_edited_outputs()
    for path in (layout.LOCAL, layout.PREPARED, layout.EXTERNAL, layout.RESULTS, layout.PLOTS):
        remove_partial_files(path)
    stores.back_up_stores()
    write_json(layout.INPUTS, description)
    write_study_stamps(layout.DVC_YAML, description)


def _check_architectures(params: Params, model_hashes: dict[str, str] | None) -> None:
    """Build each architecture. That imports torch, which is slow, so it runs only on a change."""
    train = params.train
    if {point.architecture for point in train.grid} == {"attention"}:
        return  # It accepts every size that `params` does.
    settings = {"models": model_hashes} | train.model_dump(
        mode="json", include={"architecture", "probes", "hidden", "attention", "sweep"}
    )
    if CHECKED_ARCHITECTURES.exists() and read_json(CHECKED_ARCHITECTURES) == settings:
        return
    from bagshift.models.catalogue import build
    from bagshift.study.initial_models import load_user_model

    configs = [(point.architecture, train.get_training_config(point)) for point in train.grid]
    sizes = {(architecture, config.hidden, config.attention) for architecture, config in configs}
    for architecture, hidden, attention in sorted(sizes):
        if architecture not in train.user_models:
            build(architecture, 1, 2, hidden=hidden, attention=attention)
    # A clone may lack the user's files, and then has the stored models.
    if not inputs.find_missing_files(
        params, "init_checkpoint", *(Path(f).name for f in train.factories)
    ):
        for architecture in train.user_models:
            load_user_model(train, architecture)
    write_json(CHECKED_ARCHITECTURES, settings)


def _invalidate_edited_outputs() -> None:
    """Make edited outputs writable, so that DVC verifies their cache entries.

    An output is a hard link to DVC's cache, so an edit in place corrupts the entry too. DVC does
    not verify a read-only entry, and would restore it over the output that a stage has remade.
    """
    if not layout.DVC_LOCK.exists():
        return
    lock_mtime_ns = layout.DVC_LOCK.stat().st_mtime_ns
    for file in filter(Path.is_file, (*layout.WORK.rglob("*"), *layout.RESULTS.rglob("*"))):
        if (status := file.stat()).st_mtime_ns > lock_mtime_ns and status.st_nlink > 1:
            file.chmod(status.st_mode | stat.S_IWUSR)
