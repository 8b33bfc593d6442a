"""Cached audits of synthetic cohorts, and helpers that render them."""

import io
import json
import re
from dataclasses import replace
from functools import cache

import factories
import numpy as np
import pandas as pd
import torch
from rich.console import Console

import bagshift
from bagshift import Bag, Cohort
from bagshift.analyses.comparison import compare_configurations
from bagshift.analyses.estimator import Estimator
from bagshift.config.audit import AuditSettings
from bagshift.report import sections as registry
from bagshift.report.audit_index import IndexedAudit
from bagshift.report.console import format_summary
from bagshift.report.page import render_page
from bagshift.report.plots import Plot
from bagshift.results.audit_tables import restore_predictions

FAST_SETTINGS = {"draws": 3, "bootstrap": 200, "workers": 1}
MARKUP_IDS = [
    "</script><img src=x onerror=alert(1)>",
    "=1+1",
    r"$\frac{a}$ & 50%_#",
    "../肺癌 \x1b[31m[bold]",
    "CON",
    "con",
]
MARKUP_CLASSES = ["<b>$x^$", "@癌[/red]"]


def make_certifiable_model():
    """Return a uniform-attention model on features 0 and 1, which supports certificates."""
    model = factories.make_model(sharpness=0)
    with torch.no_grad():
        model.net.embed.weight.copy_(torch.eye(16, factories.FEATURE_DIM))
        model.net.embed.bias.fill_(10)
        model.head.weight.copy_(2 * torch.eye(2, 16))
    return model


@cache
def make_audit(*selectors, slides=32, seeds=2, classes=2, **settings):
    models = [factories.make_detector(classes, noise=1 + seed) for seed in range(seeds)]
    cohort = factories.make_cohort(slides, classes, ordinal=classes > 2, split="test")
    return bagshift.audit(models, cohort, selectors or ["window(8)"], **FAST_SETTINGS | settings)


@cache
def make_markup_audit():
    """Return a simulated, scanned audit whose ids, classes and columns resemble markup."""
    bags = [
        factories.make_focal_bag(name, index % 2, index) for index, name in enumerate(MARKUP_IDS)
    ]
    for bag in bags:
        bag.simulated = True
    cohort = Cohort.of(bags, MARKUP_CLASSES * 3, classes=MARKUP_CLASSES)
    cohort = replace(cohort, table=cohort.table.assign(**{"<i>/site": ["-a", "+b"] * 3}))
    settings = {"scan": {"size": 8}, "by": ["<i>/site"], "max_drop": {"window(8)": 0.05}}
    return bagshift.audit(
        make_certifiable_model(), cohort, ["window(8)"], **FAST_SETTINGS, **settings
    )


@cache
def make_mislabelled_audit():
    """Return a scanned audit whose last slide's label contradicts its features."""
    bags = [factories.make_focal_bag(f"s{index}", index % 2, index) for index in range(4)]
    cohort = Cohort.of(bags, [0, 1, 0, 0])
    return bagshift.audit(
        make_certifiable_model(), cohort, ["window(8)"], scan={"size": 8}, **FAST_SETTINGS
    )


@cache
def make_evidence_audit():
    """Return an audit of two-image cases. Every fourth case lacks evidence labels."""
    bags = []
    for index in range(24):
        features = np.random.default_rng(index).standard_normal((2, factories.FEATURE_DIM))
        features[0, index % 2] += 3
        bags.append(Bag(f"c{index}", features, evidence=[1, 0] if index % 8 > 1 else [-1, -1]))
    cohort = Cohort.of(bags, [index % 2 for index in range(24)])
    selectors = ["evidence(positive)", "evidence(negative)"]
    return bagshift.audit(
        factories.make_detector(), cohort, selectors, mean_prediction=True, **FAST_SETTINGS
    )


def make_lesion_audit(directory):
    """Return an audit in which the left third of each positive slide is tumour."""
    cohort = factories.make_cohort(12, stage=["none", "micro", "none", "macro"] * 3)
    ring = [[0, 0], [700, 0], [700, 9999], [0, 9999], [0, 0]]
    feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    feature["properties"] = {"classification": {"name": "Tumor"}}
    for slide_id in cohort.ids[1::2]:
        (directory / f"{slide_id}.geojson").write_text(json.dumps(feature))
    cohort = replace(cohort, annotations=directory)
    return bagshift.audit(
        factories.make_detector(), cohort, ["window(8)"], stage="stage", **FAST_SETTINGS
    )


def replace_values(result, table, condition, **values):
    """Return `result`, indexed, with `values` in the rows of `table` that match `condition`."""
    changed = result.tables[table].copy()
    changed.loc[changed.eval(condition), list(values)] = list(values.values())
    return IndexedAudit(replace(result, tables=result.tables | {table: changed}))


@cache
def make_study_audit():
    """Return an audit with a study's tables, for three configurations of two seeds."""
    names = {"plain": 0.0, "matched α=0.5": 0.5, "matched α=1": 1.0}
    models = [factories.make_detector(noise=6 - index) for index in range(6)]
    predictions = restore_predictions(
        bagshift.audit(models, factories.make_cohort(32), ["window(8)"], **FAST_SETTINGS)
    )
    arms = {
        name: predictions.select_models([2 * index, 2 * index + 1])
        for index, name in enumerate(names)
    }
    pairs = [(name, "plain") for name in list(names)[1:]]
    estimator = Estimator.from_predictions(predictions, AuditSettings(draws=3, bootstrap=200))
    tables = compare_configurations(estimator, arms, pairs, require_seed_interval=True)
    alpha = tables["configurations"]["configuration"].map(names)
    tables["configurations"] = tables["configurations"].assign(
        alpha=alpha, objective=np.where(alpha > 0, "matched", "reference")
    )
    tables["sweep"] = pd.DataFrame(
        {"configuration": name, "alpha": alpha, "seed": seed, "selector": selector, "part": ""}
        | {"value": 0.7 + alpha / 10 + seed / 100}
        for name, alpha in list(names.items())[1:]
        for seed in (1, 2)
        for selector in ("reference", "policy mean")
    )
    tables["trials"] = pd.DataFrame(
        {"part": "", "configuration": "plain", "learning_rate": [1e-4, 1e-3]}
        | {"validation": [0.7, 0.8], "best": [False, True]}
    )
    result = make_audit()
    for table in ("metrics", "contrasts"):
        tables[f"external_{table}"] = make_audit(slides=8).tables[table].assign(cohort="elsewhere")
    run = {"part": "", "configuration": "matched α=1", "alpha": 1.0, "seed": 2}
    study = {"name": "toy", "cohort": "test", "folds": None, "selected": [run]}
    first, second = result.metadata.models
    records = [first, second.model_copy(update={"candidate": True})]
    return replace(
        with_metadata(result, study=study, models=records), tables=result.tables | tables
    )


def with_metadata(result, **entries):
    return replace(result, metadata=result.metadata.with_entries(**entries))


def with_gate(result, **record):
    """Return `result` with one gate, whose deciding metric is its only one."""
    return with_metadata(result, gates=[record | {"metrics": [record]}])


def format_terminal(result, **options):
    console = Console(**{"file": io.StringIO(), "width": 80} | options)
    return format_summary(result, console)


def get_headlines(audit):
    audit = audit if isinstance(audit, IndexedAudit) else IndexedAudit(audit)
    return {headline.label: headline.text for headline in registry.build_headlines(audit)}


def render_result(result):
    """Return the figures and the page, without encoding any image file."""
    sections = result.sections()
    plots = [block for section in sections for block in section.blocks if isinstance(block, Plot)]
    figures = {plot.name: plot.build_figure(simulated=False) for plot in plots}
    page = render_page(result.summarize(), sections, dict.fromkeys(figures, b""))
    text = page + format_terminal(result)
    assert "<table>" in result._repr_html_()
    assert not {"nan", "nan%", "None", "<NA>"} & set(re.split(r"[ <>,.]", text))
    return figures, page
