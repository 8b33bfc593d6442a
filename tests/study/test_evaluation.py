"""What the main audit says of other cohorts and other configurations."""

import pandas as pd

from bagshift.config.study import TrainSection
from bagshift.results.audit_tables import AuditTables
from bagshift.results.schema import AuditMetadata
from bagshift.study.stages.evaluate import add_external_results


def make_audit(*notes):
    metadata = AuditMetadata(
        task="binary",
        classes=["0", "1"],
        class_groups=[],
        positive_class=1,
        labelled=True,
        simulated=True,
        slide_count=1,
        versions={},
        notes=list(notes),
    )
    tables = {name: pd.DataFrame({"value": [1]}) for name in ("metrics", "contrasts")}
    return AuditTables(metadata, tables, {})


def test_external_results_come_with_their_notes():
    external = {"cptac": make_audit("14 slides were skipped.")}
    main = add_external_results(make_audit("Main."), external)
    assert main.metadata.notes == ["Main.", "cptac: 14 slides were skipped."]
    assert main.tables["external_metrics"]["cohort"].tolist() == ["cptac"]


def test_the_baseline_of_a_comparison_does_not_depend_on_the_order_of_the_objectives():
    names = ("matched+cvar", "worst", "matched", "reference")
    forward_pairs, reversed_pairs = (
        TrainSection(
            objectives=order, probes=("dsmil",), probe_objectives=order, batch_size=8
        ).pairs
        for order in (names, names[::-1])
    )
    assert forward_pairs == reversed_pairs
    pairs = {(str(arm.objective), str(baseline.objective)) for arm, baseline in forward_pairs}
    assert {("matched", "reference"), ("matched+cvar", "matched")} <= pairs
    assert "reference" not in dict(pairs)
