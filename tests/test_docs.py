"""The manual's commands and snippets, run on a simulated cohort as a reader would run them."""

import inspect
import re
from pathlib import Path

import pytest
from manual_runner import find_code_blocks, parse_commands, run_snippets
from mkdocs.commands.build import build
from mkdocs.config import load_config
from ruamel.yaml import YAML

import bagshift
from bagshift.cli.app import COMMANDS, load_command
from bagshift.study.params import Params
from bagshift.study.presets import merge_values

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_only_a_comment_sets_a_nonzero_expected_status():
    code = "bagshift audit \\\n  --max-drop 'x=0'  # exits with status 3\n"
    code += "bagshift audit --max-drop x=1\n"
    assert list(parse_commands(code)) == [
        (["bagshift", "audit", "--max-drop", "x=0"], 3),
        (["bagshift", "audit", "--max-drop", "x=1"], 0),
    ]


@pytest.mark.slow
def test_commands_and_snippets_run(tmp_path):
    run_snippets("\n".join(page.read_text("utf-8") for page in PAGES), tmp_path)
    assert bagshift.load_result(tmp_path / "gate").gates_passed
    assert "Brier score" in (tmp_path / "extended/report.html").read_text(encoding="utf-8")
    assert "most focused slides" in (tmp_path / "focus/report.html").read_text(encoding="utf-8")
    assert "Poisson deviance" in (tmp_path / "counts/report.html").read_text(encoding="utf-8")


def test_bash_blocks_use_existing_options():
    commands = [
        arguments[1:]
        for page in PAGES
        for _, code in find_code_blocks(page.read_text("utf-8"), "bash")
        for arguments, _ in parse_commands(code)
        if arguments[0] == "bagshift"
    ]
    assert commands
    for name, *arguments in commands:
        options = load_command(name).params
        flags = {flag for option in options for flag in option.opts + option.secondary_opts}
        assert {argument for argument in arguments if argument.startswith("--")} <= flags


def test_parameter_snippets_are_valid():
    snippets = [
        code for page in PAGES for _, code in find_code_blocks(page.read_text("utf-8"), "yaml")
    ]
    required_params = {"data": {"features": "features", "labels": "labels.csv"}}
    assert [
        Params.parse(merge_values(required_params, YAML(typ="safe").load(code)))
        for code in snippets
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(directory)))
    return directory


def read_section(page, anchor):
    """Return the HTML from the heading with id `anchor` to the next heading."""
    pattern = rf'<h\d id="{re.escape(anchor)}"(.*?)(?=<h\d|<footer)'
    [html] = re.findall(pattern, page.read_text("utf-8"), re.S)
    return html


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (_, summary) in COMMANDS.items() if summary])
def test_the_site_describes_every_option(site, name):
    html = read_section(site / "commands.html", f"bagshift-{name}")
    described = re.findall(r"<td><code>(.*?)</code></td>\s*<td>[^<\[]", html)
    options = [option for option in load_command(name).params if option.param_type_name == "option"]
    assert {flag for option in options for flag in option.opts} <= {*" ".join(described).split()}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*bagshift.__all__} - {"__version__"}))
def test_the_site_describes_every_keyword(site, name):
    html = read_section(site / "api.html", f"bagshift.{name}")
    value = getattr(bagshift, name)
    keywords = set(inspect.signature(value).parameters)
    if inspect.isclass(value):  # A dataclass's fields are described as its attributes.
        html += " ".join(
            re.findall(rf'id="bagshift\.{name}\.(\w+)"', (site / "api.html").read_text("utf-8"))
        )
        assert keywords <= set(re.findall(r"\w+", html))
    elif len(keywords) > 1:  # The summary line may describe a single argument.
        pattern = r'<b><code>\**(\w+)</code></b>(?:(?!</li>).)*?doc-md-description">\s*<p>\S'
        assert keywords <= set(re.findall(pattern, html, re.S))


@pytest.mark.slow
def test_the_site_loads_nothing_from_another_host(site):
    remote_url_pattern = (
        r"""(?:<(?:script|img|iframe|link)\b[^>]*(?:src|href)=|url\()["']?(?:https?:)?//[^"')]+"""
    )
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert len(files) > len(PAGES)
    assert [
        url for file in files for url in re.findall(remote_url_pattern, file.read_text("utf-8"))
    ] == []
