"""The real `dvc repro`: one study is interrupted in every stage, and then rerun and cloned."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from study import studies
from study.studies import edit_params, read_checkpoints, read_files, run_program, summarize_mlflow

from bagshift.study import layout

pytestmark = pytest.mark.slow


def kill_group(dvc):
    os.killpg(dvc.pid, signal.SIGKILL)


def send_sigint(dvc):
    os.killpg(dvc.pid, signal.SIGINT)


def kill_dvc_process(dvc):
    dvc.kill()


GIT_ENVIRONMENT = studies.make_environment(
    **{f"GIT_{role}_{key}": "t" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
)
INTERRUPTIONS = [
    ("work/inputs.json", kill_group),
    ("work/prepared/*", send_sigint),
    ("work/.store.building/*/s09.h5", kill_group),
    ("work/split.csv", kill_dvc_process),
    ("work/lesions/*", kill_group),
    ("work/checkpoints/*.safetensors", kill_dvc_process),
    ("work/checkpoints/*.safetensors", send_sigint),
    ("work/selection.json", kill_group),
    ("work/evaluation/audit/metrics.csv", send_sigint),
    ("mlruns/artifacts/*/metrics.csv", kill_group),
    ("results/audit/metrics.csv", kill_group),
    ("mlruns/artifacts/*/MLmodel", send_sigint),
]
"""In the order of the stages: the file about to be written, and the signal sent just then."""


def interrupt_repro(directory, file_pattern, send_signal):
    paused, log = directory.parent / "paused", directory.parent / "log"
    paused.unlink(missing_ok=True)
    path = filter(None, [str(Path(__file__).with_name("pausing")), os.environ.get("PYTHONPATH")])
    env = studies.make_environment(
        PAUSE_BEFORE=f"*/{file_pattern}", PAUSED=str(paused), PYTHONPATH=os.pathsep.join(path)
    )
    with (
        log.open("w") as out,
        studies.start_program(directory, "dvc", "repro", env=env, stdout=out) as dvc,
    ):
        studies.wait_until(lambda: paused.exists() or dvc.poll() is not None)
        assert paused.exists(), log.read_text()
        children = psutil.Process(dvc.pid).children(recursive=True)
        send_signal(dvc)
        assert dvc.wait(studies.TIMEOUT_SECONDS) != 0
        studies.wait_until(lambda: all(map(studies.has_ended, children)))
    assert "Traceback" not in log.read_text(), log.read_text()
    return log.read_text()


def list_stages(output):
    return re.findall(r"Running stage '(\w+)'", output)


@pytest.fixture(scope="module")
def resumed_study(tmp_path_factory):
    """The study after every interruption and one complete run, and the log of each attempt."""
    directory = studies.create_tiny_study(
        tmp_path_factory.mktemp("dvc") / "my study", compute={"workers": 2}
    )
    logs = []
    for file_pattern, send_signal in INTERRUPTIONS:
        logs.append(interrupt_repro(directory, file_pattern, send_signal))
        if send_signal is send_sigint and "checkpoints" in file_pattern:
            edit_params(directory, compute={"workers": 1})
    return directory, [*logs, run_program(directory, "dvc", "repro")]


def test_interrupted_study_equals_an_uninterrupted_one(resumed_study, finished):
    directory, logs = resumed_study
    assert {list_stages(log)[-1] for log in logs} == set(studies.STAGES)
    assert read_checkpoints(directory) == read_checkpoints(finished)
    assert read_files(directory / layout.EVALUATION) == read_files(finished / layout.EVALUATION)
    assert (
        read_files(directory / layout.RESULTS).keys()
        == read_files(finished / layout.RESULTS).keys()
    )
    assert not list(directory.rglob("*.bagshift-partial"))


def test_finished_runs_are_kept(resumed_study):
    reused_counts = [
        int(count) for count in re.findall(r"(\d) already trained", "".join(resumed_study[1]))
    ]
    assert reused_counts[0] == 0
    assert 0 < reused_counts[1] <= reused_counts[2] < 4


def test_mlflow_is_left_with_no_running_run_and_one_version(resumed_study, finished):
    runs, version_count = summarize_mlflow(resumed_study[0])
    assert list(runs.values()) == ["FINISHED"] * len(summarize_mlflow(finished)[0])
    assert version_count == 1
    assert not studies.query_mlflow(
        resumed_study[0], "SELECT name FROM runs WHERE status = 'RUNNING'"
    )


def test_second_repro_reruns_nothing(resumed_study):
    directory = resumed_study[0]
    before = summarize_mlflow(directory)
    output = run_program(directory, "dvc", "repro")
    assert list_stages(output) == ["check", "register"]
    assert "warning" not in output.lower()
    assert summarize_mlflow(directory) == before


def test_dvc_shows_the_metrics_and_plots(resumed_study):
    directory = resumed_study[0]
    assert "auroc.window(8)" in run_program(directory, "dvc", "metrics", "show")
    plots = json.loads(run_program(directory, "dvc", "plots", "show", "--json"))
    assert set(plots["data"]) == {"results/plots/response.csv", "results/plots/alpha.csv"}
    assert "errors" not in plots


def test_output_edited_in_place_is_regenerated_despite_the_cache(resumed_study):
    directory = resumed_study[0]
    path = directory / layout.SPLIT
    content, mode = path.read_bytes(), path.stat().st_mode
    # As root would, who writes to a read-only file without changing its mode.
    path.chmod(0o644)
    path.write_bytes(content.replace(b"test", b"train", 1))
    path.chmod(mode)
    assert list_stages(run_program(directory, "dvc", "repro", "split")) == ["check", "split"]
    assert path.read_bytes() == content


def run_git(directory, *arguments):
    return subprocess.check_output(
        ["git", *arguments], cwd=directory, text=True, env=GIT_ENVIRONMENT
    )


def test_second_ingest_leaves_the_store_linked_to_the_cache(resumed_study):
    directory = resumed_study[0]
    files = sorted((directory / layout.STORE).rglob("*.h5"))
    before = [file.stat().st_ino for file in files]
    with studies.edit_labels(directory) as table:
        table["remark"] = "new"
    assert list_stages(run_program(directory, "dvc", "repro", "ingest")) == ["check", "ingest"]
    assert [file.stat().st_ino for file in files] == before
    assert set(before) <= {file.stat().st_ino for file in (directory / ".dvc/cache").rglob("*")}


def test_clone_trains_and_evaluates_from_a_pulled_store(resumed_study, tmp_path):
    directory, clone = resumed_study[0], tmp_path / "clone"
    run_program(directory, "dvc", "repro")
    assert run_git(directory, "status", "--short").split()[1::2] == [
        "data.dvc",
        "params.yaml",
        "dvc.lock",
    ]
    assert str(directory.parent) not in (directory / "dvc.lock").read_text()
    run_git(directory, "add", ".")
    run_git(directory, "commit", "-m", "Run")
    run_git(tmp_path, "clone", "-q", directory, clone)
    run_program(clone, "dvc", "remote", "add", "--local", "-d", "origin", directory / ".dvc/cache")
    run_program(clone, "dvc", "pull")
    assert not (clone / "data/features").exists()
    edit_params(clone, train={"seeds": [1, 3], "alphas": [2]})
    output = run_program(clone, "dvc", "repro", "evaluate")
    assert list_stages(output) == ["check", "prepare", "train", "select", "evaluate"]
    assert "Training 1 run; 1 already" in output


def test_temporary_and_queued_experiments_change_nothing_until_applied(study):
    def read_state():
        """Return the name and the description of each study run, the aliases and the stars."""
        runs = studies.query_mlflow(
            study,
            "SELECT name, note.value FROM runs JOIN tags AS kind USING (run_uuid) "
            "JOIN tags AS note USING (run_uuid) WHERE kind.key = 'kind' AND kind.value = 'study' "
            "AND note.key = 'mlflow.note.content' ORDER BY start_time",
        )
        aliases = studies.query_mlflow(study, "SELECT alias, version FROM registered_model_aliases")
        return (
            runs,
            aliases,
            studies.query_mlflow(study, "SELECT name FROM runs WHERE name LIKE '★%'"),
        )

    def run_dvc(*arguments):
        return run_program(study, "dvc", *arguments, env=GIT_ENVIRONMENT)

    [study_run], aliases, starred = read_state()
    changes = ["-S", "train.dropout=0.25", "-S", "data.mpp=0.5"]
    output = run_dvc("exp", "run", "--temp", "--name", "drop25", *changes)
    assert {"ingest", "register"} < set(list_stages(output))
    run_dvc("exp", "run", "--queue", "--name", "seed5", "-S", "train.seeds=[1,5]")
    run_dvc("exp", "run", "--run-all")
    runs, *actual = read_state()
    assert (runs[0], actual) == (study_run, [aliases, starred])
    assert [name.split()[:3] for name, _ in runs[1:]] == [
        ["drop25", "no", "gate"],
        ["seed5", "no", "gate"],
    ]
    assert (set(summarize_mlflow(study)[0].values()), summarize_mlflow(study)[1]) == (
        {"FINISHED"},
        1,
    )

    run_dvc("exp", "apply", "drop25")
    assert "train" not in list_stages(run_dvc("repro"))
    runs, aliases, _ = read_state()
    assert (runs[0][0], aliases) == (f"{study_run[0]} · superseded by #2", [("audited", 2)])
    assert runs[-1][0] == runs[1][0].replace("drop25", "#2")
