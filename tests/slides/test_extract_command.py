import subprocess
import sys
from pathlib import Path

import h5py
import pytest
import typer
from slides.factories import TISSUE_BOX, render_slide, write_slide
from typer.testing import CliRunner

from bagshift.cli.extract import extract
from bagshift.core.errors import InputError
from bagshift.slides.settings import ExtractSettings


@pytest.fixture
def run_command(slide_directory, output_directory, encoder_directory):
    app = typer.Typer()
    app.command()(extract)
    arguments = [
        str(slide_directory),
        "--encoder",
        str(encoder_directory),
        "--out",
        str(output_directory),
    ]
    return lambda *options: CliRunner().invoke(app, [*arguments, *options])


def test_failure_is_listed_and_rerun_with_mpp_succeeds(run_command, slide_directory):
    write_slide(slide_directory / "[bold]c.tiff", render_slide(TISSUE_BOX), mpp=None)
    first = run_command()
    assert "2 written, 0 already finished, 1 failed" in first.output
    assert isinstance(first.exception, InputError)
    assert "[bold]c: It states no resolution" in str(first.exception)
    second = run_command("--mpp", "0.5")
    assert second.exit_code == 0
    assert "1 written, 2 already finished, 0 failed" in second.output


def test_set_option_overrides_setting(run_command, output_directory):
    assert run_command("--set", "patch_px=128", "--set", "min_tissue_share = 0.9").exit_code == 0
    with h5py.File(output_directory / "features_tiny/a.h5") as file:
        assert len(file["coords"]) == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "patch_pix=1"], "Did you mean 'patch_px'"),
        (["--set", "patch_px"], "NAME=VALUE"),
        (["--set", "min_tissue_share=50"], "min_tissue_share is '50'. Input should be less"),
        (["--set", "saturation_floor=0.9"], "above saturation_ceiling"),
        (["--mpp", "nan"], "mpp"),
        (["--mpp", "0.5", "--set", "mpp=1"], "twice"),
        (["--device", "cpu,cuda:77"], "GPU"),
        (["--set", "precision=half"], "float16"),
        (["--coords", "missing"], "no coordinate file"),
        (["--mpp-table", "missing.csv"], "missing.csv"),
        (["--device", "abacus"], "Unknown device"),
        (["--device", "cuda:77"], "GPU"),
        (["--set", "encoder_recipe=virchov2"], "Did you mean 'virchow2'"),
    ],
)
def test_invalid_options_are_rejected_before_writing(
    run_command, output_directory, options, message
):
    error = run_command(*options).exception
    assert isinstance(error, InputError)
    assert message in str(error)
    assert not output_directory.exists()


def test_missing_extra_error_names_install_command(run_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    assert 'pip install ".[slides]"' in str(run_command().exception)


@pytest.mark.slow
def test_command_and_settings_import_no_heavy_modules():
    script = """
import sys, bagshift.cli.extract
assert not {"pydantic", "numpy"} & sys.modules.keys()
import bagshift.slides.settings
assert not {"torch", "numpy", "PIL", "openslide", "skimage"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_docs_list_every_setting_with_its_default():
    page = (Path(__file__).parents[2] / "docs/extracting.md").read_text(encoding="utf-8")
    for name, field in ExtractSettings.model_fields.items():
        default = f"{field.default:g} |" if type(field.default) in (int, float) else ""
        assert f"| `{name}` | {default}" in page
