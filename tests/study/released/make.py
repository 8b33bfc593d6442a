"""Writes study.tar.xz. Run it with the first release, commit f730107, and its tests importable."""

import shutil
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from study import studies

with TemporaryDirectory() as temporary:
    folder = studies.make(Path(temporary) / "study", train=studies.ONE_RUN)
    studies.call(folder, "dvc", "repro")
    # The figures and DVC's cache would make it several times larger, and a rerun needs neither.
    for bulky in (".git", ".dvc/cache", ".dvc/tmp", "results"):
        shutil.rmtree(folder / bulky)
    for run in folder.glob("mlruns/artifacts/*/*/artifacts"):
        for path in (path for path in run.iterdir() if path.name != "models"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    studies.call(folder, "dvc", "config", "core.no_scm", "true")
    with tarfile.open(Path(sys.argv[0]).with_name("study.tar.xz"), "w:xz") as archive:
        archive.add(folder, "study")
