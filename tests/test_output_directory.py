"""Atomic writes, and what an output directory allows a command to replace."""

import itertools
import os
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import get_args
from unittest.mock import MagicMock

import pytest

from bagshift import InputError, load_result
from bagshift.core import atomic_io, output_directory
from bagshift.core.hashing import hash_json
from bagshift.core.output_directory import (
    KIND_DESCRIPTIONS,
    MANIFEST_FILE,
    OutputDirectory,
    OutputKind,
    recover_directory,
)

RELEASED = Path(__file__).parent / "released"
KINDS = get_args(OutputKind.__value__)


def write_result(directory, contents, last="", kind="study"):
    with OutputDirectory(directory, kind).stage(last) as staging:
        for name, text in contents.items():
            atomic_io.write_text(staging / name, text)


def read_visible_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    texts = {path.relative_to(directory).as_posix(): path.read_text() for path in paths}
    return {name: text for name, text in texts.items() if not name.startswith(".")}


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def list_files(directory):
    return OutputDirectory(directory, "study").list_files()


@pytest.fixture
def released_files(tmp_path):
    with tarfile.open(RELEASED / "v0_2_0/files.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copytree(RELEASED / "v0_1_0/audit", tmp_path / "files/audit_0_1_0")
    return tmp_path / "files"


def test_failed_write_leaves_only_the_old_file(tmp_path):
    def write_partially():
        with atomic_io.write_atomically(tmp_path / "a") as temporary_path:
            temporary_path.write_text("ne")
            raise OSError("No space left on device")

    atomic_io.write_text(tmp_path / "a", "old")
    with pytest.raises(OSError, match="No space"):
        write_partially()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_stage_replaces_listed_files_and_keeps_user_files(tmp_path):
    write_result(tmp_path, {"a": "1", "figures/deep/old": "1"})
    (tmp_path / "notes").write_text("user")
    write_result(tmp_path, {"a": "2"})
    assert read_visible_files(tmp_path) == {"a": "2", "notes": "user"}
    assert not (tmp_path / "figures").exists()
    with pytest.raises(InputError, match="'notes', which BagShift did not write"):
        write_result(tmp_path, {"a": "3", "notes": "3"})
    assert read_visible_files(tmp_path) == {"a": "2", "notes": "user"}


@pytest.mark.parametrize("existing_kind", KINDS)
def test_result_of_another_kind_is_refused(tmp_path, existing_kind):
    write_result(tmp_path, {"a": "1"}, kind=existing_kind)
    before = read_all_files(tmp_path)
    for kind in set(KINDS) - {existing_kind}:
        with pytest.raises(InputError, match=f"already holds {KIND_DESCRIPTIONS[existing_kind]}"):
            write_result(tmp_path, {"a": "2"}, kind=kind)
    assert read_all_files(tmp_path) == before


def test_extraction_records_its_kind_when_it_locks(tmp_path):
    for _ in range(2):
        with OutputDirectory(tmp_path, "features").lock():
            pass
    with pytest.raises(InputError, match="already holds extracted features"):
        OutputDirectory(tmp_path, "audit").check_writable()


@pytest.mark.parametrize(
    ("name", "expected_kind"),
    [
        ("audit_0_1_0", "audit"),
        ("audit", "audit"),
        ("comparison", "comparison"),
        ("rule", "rule"),
        ("rule_answers", "predictions"),
        ("store", "store"),
    ],
)
def test_kind_of_a_released_directory_is_inferred(released_files, name, expected_kind):
    directory = released_files / name
    before = read_all_files(directory)
    OutputDirectory(directory, expected_kind).check_writable()
    for kind in set(KINDS) - {expected_kind}:
        with pytest.raises(InputError, match=f"already holds {KIND_DESCRIPTIONS[expected_kind]}"):
            write_result(directory, {"a": "1"}, kind=kind)
    assert read_all_files(directory) == before


def test_released_rule_is_kept_when_replaced(released_files):
    directory = released_files / "rule"
    old_rule = (directory / "rule.json").read_text()
    write_result(directory, {"rule.json": "new"}, kind="rule")
    assert read_visible_files(directory) == {"rule.json": "new", "kept-1/rule.json": old_rule}


def test_users_own_rule_json_is_not_taken_for_a_rule(tmp_path):
    (tmp_path / "rule.json").write_text("{}")
    OutputDirectory(tmp_path, "audit").check_writable()
    with pytest.raises(InputError, match="did not write"):
        write_result(tmp_path, {"rule.json": "new"}, kind="rule")


@pytest.mark.parametrize(("name", "other"), [("comparison", "audit"), ("audit", "comparison")])
def test_save_does_not_replace_the_other_kind_of_report(released_files, name, other):
    before = read_all_files(released_files / other)
    with pytest.raises(InputError, match=f"already holds an? {other}"):
        load_result(released_files / name).save(released_files / other)
    assert read_all_files(released_files / other) == before


def test_nested_results_do_not_affect_each_other(tmp_path):
    write_result(tmp_path / "inner", {"a": "1"}, kind="predictions")
    write_result(tmp_path, {"a": "1", "tables/b": "1"}, kind="audit")
    write_result(tmp_path / "inner", {"a": "2"}, kind="predictions")
    write_result(tmp_path, {"a": "3"}, kind="audit")
    with pytest.raises(InputError, match="inner holds another result"):
        write_result(tmp_path, {"inner/b": "4"}, kind="audit")
    assert read_visible_files(tmp_path) == {"a": "3", "inner/a": "2"}


def test_stale_manifest_entry_does_not_delete_a_nested_result(tmp_path):
    write_result(tmp_path, {"inner/a": "1"})
    shutil.rmtree(tmp_path / "inner")
    write_result(tmp_path / "inner", {"a": "1"}, kind="audit")
    write_result(tmp_path, {"b": "1"})
    assert read_visible_files(tmp_path) == {"b": "1", "inner/a": "1"}


def test_result_saved_into_a_staging_directory_is_committed(tmp_path):
    with OutputDirectory(tmp_path, "rule").stage() as staging:
        write_result(staging, {"rule.json": "1"}, kind="rule")
    assert list_files(tmp_path) == ["rule.json"]


@pytest.mark.parametrize("new_files", [{"a": "2", "deep/b": "2"}, {"a": "2"}])
def test_edited_file_is_moved_to_a_backup(tmp_path, caplog, new_files):
    for number, edited_text in enumerate(["x", "y"], 1):
        write_result(tmp_path, {"a": "1", "deep/b": "1"})
        stat = (tmp_path / "deep/b").stat()
        (tmp_path / "deep/b").write_text(edited_text)
        os.utime(tmp_path / "deep/b", ns=(stat.st_atime_ns, stat.st_mtime_ns))
        write_result(tmp_path, new_files)
        assert f"kept-{number}, as they may hold your edits: 'deep/b'" in caplog.text
    assert read_visible_files(tmp_path) == new_files | {"kept-1/deep/b": "x", "kept-2/deep/b": "y"}


def test_warning_reaches_stderr_without_logging_configuration(tmp_path):
    write_result(tmp_path, {"a": "1"})
    (tmp_path / "a").write_text("edited")
    code = (
        "import sys\n"
        "from bagshift.core.output_directory import OutputDirectory\n"
        "with OutputDirectory(sys.argv[1], 'study').stage(): pass"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True
    )
    assert (result.stdout, "kept-1" in result.stderr) == ("", True)


def test_files_listed_without_digests_are_backed_up_unless_unchanged(tmp_path):
    for name in ("same", "changed", "dropped"):
        (tmp_path / name).write_text("1")
    atomic_io.write_json(tmp_path / MANIFEST_FILE, ["same", "changed", "dropped", "deleted"])
    write_result(tmp_path, {"same": "1", "changed": "2"})
    write_result(tmp_path, {"same": "1", "changed": "3"})
    backups = {"kept-1/changed": "1", "kept-1/dropped": "1"}
    assert read_visible_files(tmp_path) == {"same": "1", "changed": "3"} | backups


@pytest.mark.parametrize("content", ["{", "3", "{}", '{"format": 2}'])
def test_damaged_manifest_is_reported(tmp_path, content):
    (tmp_path / MANIFEST_FILE).write_text(content)
    with pytest.raises(InputError, match="is damaged"):
        write_result(tmp_path, {"a": "1"})


@pytest.mark.parametrize("link", [Path.hardlink_to, Path.symlink_to])
def test_links_into_a_cache_are_replaced_and_the_cache_is_unchanged(tmp_path, link):
    directory, cache = tmp_path / "out", tmp_path / "cache"
    write_result(directory, {"a": "1", "b": "1"})
    cache.mkdir()
    for name in ("a", "b", MANIFEST_FILE):
        (directory / name).rename(cache / name).chmod(0o444)
        link(directory / name, cache / name)
    write_result(directory, {"a": "2"})
    assert read_visible_files(directory) == {"a": "2"}
    assert read_visible_files(cache) == {"a": "1", "b": "1"}
    assert list_files(cache) == ["a", "b"]


def test_file_in_place_of_a_directory_is_refused(tmp_path):
    (tmp_path / "figures").write_text("user")
    with pytest.raises(InputError, match="'figures', which BagShift did not write"):
        write_result(tmp_path, {"figures/a": "1"})
    for name in ("figures", "figures/deep"):
        with pytest.raises(InputError, match="figures is a file"):
            write_result(tmp_path / name, {"a": "1"})
    assert read_visible_files(tmp_path) == {"figures": "user"}


def run_until_killed(kill_step, function, monkeypatch):
    """Call `function`, failing file-system changes from `kill_step` on. Return whether any did."""
    steps = itertools.count()

    def make_interruptible(operation):
        def call(*arguments, **keywords):
            if next(steps) >= kill_step:
                raise KeyboardInterrupt
            return operation(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, make_interruptible(getattr(os, name)))
        # The operating system releases the lock of a killed process.
        patch.setattr(output_directory, "FileLock", lambda *_, **__: MagicMock(lock_counter=1))
        try:
            function()
        except KeyboardInterrupt:
            return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("recovery_kill_step", [0, 3, 6])
def test_kill_at_any_step_leaves_one_complete_result_and_the_users_edit(
    tmp_path, monkeypatch, recovery_kill_step
):
    old_files = dict.fromkeys(["a", "b", "removed/c", "edited"], "old")
    new_files = dict.fromkeys(["a", "b", "added/d", "edited"], "new")
    outcomes = set()
    for step in itertools.count():
        write_result(directory := tmp_path / str(step), old_files, last="a")
        (directory / "edited").write_text("user")
        replace = partial(write_result, directory, new_files, last="a")
        was_killed = run_until_killed(step, replace, monkeypatch)
        if (directory / "a").exists():
            assert (directory / "b").read_text() == (directory / "a").read_text()
        run_until_killed(recovery_kill_step, partial(recover_directory, directory), monkeypatch)
        actual = read_visible_files(recover_directory(directory))
        outcomes.add(actual["a"])
        if actual["a"] == "old":
            assert actual == old_files | {"edited": "user"}
        else:
            assert [actual.pop(name) for name in list(actual) if "kept" in name] == ["user"]
            assert (actual, set(list_files(directory))) == (new_files, set(new_files))
        if not was_killed:
            break
    assert outcomes == {"old", "new"}


@pytest.mark.slow
def test_kill_at_any_step_leaves_a_loadable_audit(tmp_path, monkeypatch):
    released = RELEASED / "v0_1_0/audit"
    shutil.copytree(released, source := tmp_path / "source", ignore=shutil.ignore_patterns(".*"))
    for name in ("summary.json", "slides.csv"):
        (source / name).write_text((source / name).read_text().replace("site", "ward"))

    def save_audit(directory):
        with OutputDirectory(directory, "audit").stage(last="summary.json") as staging:
            shutil.copytree(source, staging, dirs_exist_ok=True)

    def read_top_files(directory):
        return {path.name: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}

    files_by_column = {"site": read_top_files(released), "ward": read_top_files(source)}
    loaded_values = {}
    for step in itertools.count():
        directory = shutil.copytree(released, tmp_path / str(step))
        was_killed = run_until_killed(step, partial(save_audit, directory), monkeypatch)
        actual = read_top_files(recover_directory(directory))
        [column] = [name for name, files in files_by_column.items() if actual == files]
        if column not in loaded_values:
            loaded_values[column] = load_result(directory).tables["slides"][column].tolist()
        if not was_killed:
            break
    assert loaded_values == {column: list("AAAAAABBBBBB") for column in files_by_column}


def test_manifest_cannot_delete_a_file_outside_its_directory(tmp_path):
    (tmp_path / "outside").write_text("user")
    atomic_io.write_json(tmp_path / "out" / MANIFEST_FILE, ["../outside"])
    write_result(tmp_path / "out", {"a": "1"})
    assert (tmp_path / "outside").read_text() == "user"


def test_second_writer_is_refused_while_the_lock_is_held(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with (
            OutputDirectory(tmp_path, "study").lock(),
            pytest.raises(InputError, match="Another BagShift"),
        ):
            pool.submit(write_result, tmp_path, {"a": "1"}).result()
        pool.submit(write_result, tmp_path, {"a": "2"}).result()
    assert read_visible_files(tmp_path) == {"a": "2"}


def test_lock_removes_stale_partial_files_but_not_the_active_staging_directory(tmp_path):
    (tmp_path / ".killed.bagshift-partial").mkdir()
    directory = OutputDirectory(tmp_path, "study")
    with directory.stage() as staging:
        assert not (tmp_path / ".killed.bagshift-partial").exists()
        (staging / "a").write_text("1")
        with directory.lock():
            pass
    assert read_visible_files(tmp_path) == {"a": "1"}


def test_json_hash_ignores_key_order_but_not_list_order():
    assert hash_json({"a": 1, "b": [1, 2]}) == hash_json({"b": [1, 2], "a": 1})
    assert hash_json([1, 2]) != hash_json([2, 1])


def test_later_format_version_is_refused():
    atomic_io.check_format_version(1, 2, "file")
    with pytest.raises(InputError, match="Upgrade"):
        atomic_io.check_format_version(3, 2, "file")
