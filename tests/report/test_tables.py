"""Table values, units and escaping."""

import ast
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import factories
import numpy as np
import pandas as pd
import pytest
from report.factories import (
    FAST_SETTINGS,
    make_audit,
    make_evidence_audit,
    make_lesion_audit,
    make_markup_audit,
    make_study_audit,
    replace_values,
)
from sklearn.metrics import roc_auc_score

import bagshift
from bagshift import Cohort
from bagshift.report.audit_index import IndexedAudit
from bagshift.report.latex import render_latex
from bagshift.report.sections import build_sections
from bagshift.report.sections.slides import build_explorer
from bagshift.report.tables import Number, ReportTable
from bagshift.stats.metrics import METRICS


def get_tables(result):
    blocks = [block for section in build_sections(IndexedAudit(result)) for block in section.blocks]
    return {block.name: block for block in blocks if isinstance(block, ReportTable)}


def parse_numbers(cell):
    words = str(cell).replace("−", "-").replace("(", "").replace(")", "").split()
    return [float(word) for word in words if word not in ("±", "to")]


def test_levels_are_the_mean_and_sd_over_seeds_in_points():
    result = make_audit()
    views = result.predictions.query("selector == 'window(8)'").groupby(["model", "draw"])
    areas = pd.Series({key: 100 * roc_auc_score(rows.label, rows.prob_1) for key, rows in views})
    by_seed = areas.groupby(level=0).mean()
    _, row, _ = get_tables(result)["response"].rows
    assert row["Selector"] == "window(8)"
    assert parse_numbers(row["AUROC (%)"]) == pytest.approx(
        [by_seed.mean(), by_seed.std()], abs=0.005
    )


def test_count_and_geometry_add_up_to_the_total():
    [row] = get_tables(make_audit())["controls"].rows
    count, geometry = (parse_numbers(row[f"{part} (95% CI)"])[0] for part in ("Count", "Geometry"))
    assert geometry < 0
    assert count + geometry == pytest.approx(parse_numbers(row["Total"])[0], abs=0.011)


def test_a_study_keeps_validation_test_and_external_scores_apart():
    study_tables = get_tables(make_study_audit())
    assert study_tables["sweep"].title.startswith("Validation scores")
    assert [(row["α"], str(row["policy mean"])) for row in study_tables["sweep"].rows] == [
        ("0.5", "76.50 ± 0.71"),
        ("1 (chosen)", "81.50 ± 0.71"),
    ]
    assert list(map(str, study_tables["trials"].rows[1].values())) == [
        "plain (best)",
        "0.001",
        "80.00",
    ]
    rows = get_tables(make_audit(slides=8))["response"].rows[1]
    assert study_tables["external-1"].rows[1]["Change (95% CI)"] == rows["Change (95% CI)"]
    assert all(
        not row["Difference (95% CI)"].significant for row in make_insignificant_gains_table().rows
    )


def make_insignificant_gains_table():
    audit = replace_values(
        make_study_audit(), "comparisons", "seeds > 0", low=0.1, high=0.2, claim=False
    )
    return get_tables(audit.result)["gains"]


def test_the_averaged_prediction_is_a_table_of_its_own():
    result = make_evidence_audit()
    views = result.predictions.query("selector == 'evidence(random)'")
    means = views.groupby("slide_id")[["label", "prob_1"]].mean()
    table = get_tables(result)["mean-prediction"]
    [row] = [row for row in table.rows if row["Selector"] == "evidence(random)"]
    assert str(row["AUROC (%)"]) == f"{100 * roc_auc_score(means.label, means.prob_1):.2f}"
    assert "different quantity" in table.note


def test_an_undefined_metric_keeps_its_reason():
    table = get_tables(make_audit(slides=4, draws=1))["metrics"]
    assert "Undefined: there is only one draw." in table.footnote
    assert "undefined: there is only one draw" in table.frame.to_csv()


def test_new_metric_and_custom_selector_appear_automatically(monkeypatch):
    new = replace(METRICS["log_loss"], name="surprise", title="Surprise", in_points=True)
    monkeypatch.setitem(METRICS, "surprise", new)

    def leftmost(bag):
        return np.argsort(bag.coords[:, 0], kind="stable")[:8]

    result = bagshift.audit(
        factories.make_detector(), factories.make_cohort(6), [leftmost], **FAST_SETTINGS
    )
    rows = {row["Metric"]: row["custom(leftmost)"] for row in get_tables(result)["metrics"].rows}
    assert parse_numbers(rows["Surprise (%)"])[0] / 100 == pytest.approx(
        parse_numbers(rows["Log loss"])[0], abs=0.0006
    )


def test_slides_come_most_fragile_first():
    result = make_audit()
    first = result.predictions[result.predictions.model == result.metadata.models[0].name]
    wide = first.assign(decided=first.prob_1 > 0.5)
    reference = wide.query("selector == 'reference'").set_index(["model", "slide_id"]).decided
    window_rows = wide.query("selector == 'window(8)'").join(
        reference.rename("whole"), on=["model", "slide_id"]
    )
    flips = (window_rows.decided != window_rows.whole).groupby(window_rows.slide_id).mean()
    frame = build_explorer(IndexedAudit(result)).frame.set_index("Slide")
    assert frame["window(8)"].to_dict() == pytest.approx(flips.to_dict())
    assert frame[["window(8)", "budget(8)"]].max(axis=1).is_monotonic_decreasing


def test_latex_escapes_every_special_character():
    row = {"a_b": r"[x] \in{y} $&%#~^<", "α": Number("−1 ± 2", significant=True)}
    text = render_latex(ReportTable("t", "50% of", "", [row]), simulated=False)
    assert r"\caption{50\% of." in text
    assert r"a\_b & $\alpha$ \\" in text
    assert (
        r"{[}x{]} \textbackslash{}in\{y\} \$\&\%\#\textasciitilde{}\textasciicircum{}"
        r"\textless{} & \textbf{$-$1 $\pm$ 2} \\"
    ) in text


@pytest.mark.slow
def test_latex_has_every_character_that_the_report_itself_writes():
    sources = Path(bagshift.report.__file__).parent.rglob("*.py")
    constants = (
        node.value
        for path in sources
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and "\n" not in node.value
    )
    characters = {char for text in constants for char in text if not char.isascii()}
    assert "†" in characters
    table = ReportTable("t", "", "", [{"": char} for char in characters])
    assert "U+" not in render_latex(table, simulated=False)


@pytest.mark.slow
def test_every_table_compiles_and_fits_the_page(tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not on the PATH")
    cohort = factories.make_cohort(80, split=["val"] * 40 + ["test"] * 40)
    model, grid = factories.make_detector(), {"sizes": [8], "repeats": [1], "window": 2}
    bagshift.calibrate(model, cohort.select_split("val"), risk=0.3).save(tmp_path / "rule")
    curves = [
        f"{family}(window(8), {count})" for family in ("union", "mean") for count in (1, 2, 3)
    ]
    values = Cohort.of(cohort, task="survival", times=np.arange(80) + 1, events=[1] * 80)
    folds = [cohort.subset(cohort.ids[:40]), cohort.subset(cohort.ids[40:])]
    results = [
        *(
            make_study_audit(),
            make_markup_audit(),
            make_evidence_audit(),
            make_lesion_audit(tmp_path),
        ),
        make_audit(
            "window(8)",
            *curves,
            "components(1)",
            "components(2)",
            "components(3)",
            slides=9,
            classes=3,
        ),
        bagshift.plan(model, cohort, 0.8, **grid, **FAST_SETTINGS),
        bagshift.audit(model, folds[1], f"adaptive({tmp_path / 'rule'})", **FAST_SETTINGS),
        bagshift.audit(
            lambda features: features[:, 1].mean(), values, "window(8)", **FAST_SETTINGS
        ),
        bagshift.audit(
            [model, factories.make_detector(noise=2)], folds, "window(8)", **FAST_SETTINGS
        ),
        bagshift.compare(*[make_audit()] * 3, names=["a_1", "50% & <b>", "c"], metrics="ece"),
    ]
    tables = [
        block
        for result in results
        for section in result.sections()
        for block in section.blocks
        if isinstance(block, ReportTable)
    ]
    assert {"stopping-metrics", "gates", "plan", "folds", "models"} <= {t.name for t in tables}
    body = "\\clearpage\n".join(render_latex(table, simulated=True) for table in tables)
    assert set(re.findall(r"U\+(\w+)", body)) <= {"764C"}  # A character of `MARKUP_CLASSES`.
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{preamble}\n{body}\\end{{document}}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    assert re.findall("(?:Overfull|Float too large).*\n.*", process.stdout) == []


def test_tables_define_the_terms_that_are_not_the_fields():
    footnote = get_tables(make_audit())["metrics"].footnote
    assert all(
        f"{term}: " in footnote for term in ("Skill loss", "Dispersion", "True-class margin")
    )
    assert "Bound: the one-sided 97.5%" in get_tables(make_markup_audit())["gates"].footnote


def test_blank_values_of_a_column_are_a_named_group():
    cohort = factories.make_cohort(8, site=["north", "north", "", " "] * 2)
    result = bagshift.audit(
        factories.make_detector(), cohort, "window(8)", by="site", **FAST_SETTINGS
    )
    rows = get_tables(result)["by-column-1"].rows
    assert {(row["Group"], str(row["Slides"])) for row in rows} == {
        ("north", "4"),
        ("(missing)", "4"),
    }
    assert set(build_explorer(IndexedAudit(result)).frame["site"]) == {"north", "(missing)"}


def test_no_cell_of_a_csv_is_a_formula(report_directory):
    cells = set()
    for path in report_directory.glob("tables/*.csv"):
        cells |= set(pd.read_csv(path, dtype=str, header=None).fillna("").to_numpy().ravel())
    assert {"'=1+1", "'+b", "'-a", "'@癌[/red]"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "@"))]
