"""The audit of a stopping rule: what it saves, and how often it differs from the whole slide."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bagshift.analyses.base import Analysis, Tables
from bagshift.analyses.estimator import Estimator
from bagshift.analyses.leakage import RULE_LEAKAGE_TABLE
from bagshift.core.errors import InputError, format_count
from bagshift.core.parameters import Parameter
from bagshift.data.feature_spec import FeatureSpec
from bagshift.early_exit.estimates import estimate_breakdown, estimate_disagreement, estimate_saving
from bagshift.early_exit.reading import draw_reading_orders
from bagshift.early_exit.risk_curve import RuleTrace, trace_risks
from bagshift.early_exit.rule import Rule
from bagshift.early_exit.selector import Adaptive, find_adaptive_selectors
from bagshift.early_exit.trials import predict_rounds
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.inference.leakage import SlideHashes, hash_slides
from bagshift.inference.predictions import Predictions
from bagshift.selection.base import Selector


class SlideTraces(NamedTuple):
    hashes: list[SlideHashes]
    records_encoder: bool
    traces: dict[Adaptive, RuleTrace]


@dataclass(frozen=True)
class EarlyExitAnalysis(Analysis):
    """The audit of each `adaptive(...)` selector.

    Args:
        selectors: the audit's.
        draw_count: the audit's number of draws.
    """

    selectors: Sequence[Selector]
    draw_count: int
    checked: set[tuple[Adaptive, str]] = field(default_factory=set, compare=False, init=False)

    def on_slide(self, slide: EncodedSlide) -> SlideTraces | None:
        from bagshift.models.fingerprinting import compute_fingerprint

        if not (rule_selectors := find_adaptive_selectors(self.selectors)):
            return None
        for selector in rule_selectors:
            if (selector, slide.fold.name) not in self.checked:
                for model in slide.fold.models:
                    selector.rule.check_model(compute_fingerprint(model, selector.rule.n_features))
                self.checked.add((selector, slide.fold.name))
        traces = {s: self._trace_rule(s, slide) for s in rule_selectors if s in self.selectors}
        records_encoder = FeatureSpec.from_bag(slide.bag).records_encoder
        return SlideTraces(hash_slides(slide.bag), records_encoder, traces)

    def _trace_rule(self, selector: Adaptive, slide: EncodedSlide) -> RuleTrace:
        rule, sampler = selector.rule, slide.samplers[0]
        draws = list(map(str, range(self.draw_count)))
        if rule.view is not None:
            readings = selector.read_slide(sampler, draws)
            return RuleTrace(
                None, None, np.mean([reading.is_answered for reading in readings]).item()
            )
        orders = draw_reading_orders(sampler, draws, rule.order, selector.get_priorities(sampler))
        outputs, scales = predict_rounds(slide, sampler, orders)
        is_in_range = np.ones(scales.shape, bool)
        if (input_range := rule.input_range) is not None:
            is_in_range = np.vectorize(input_range.describe_feature_scale)(scales) == ""
            is_in_range &= not input_range.describe_patch_count(sampler.size)
        return RuleTrace(
            slide.fold.get_decision_task(0).compute_decision_scores(outputs), is_in_range, 1.0
        )

    def keep(self, results: list[Any], predictions: Predictions) -> Tables:
        if results[0] is None:
            return {}
        leaked_counts = {
            selector: _count_calibration_slides(selector.rule, results, predictions)
            for selector in find_adaptive_selectors(self.selectors)
        }
        leakage = [
            {
                "selector": str(selector),
                "rule": str(part),
                "calibration_slides": leaked_counts[part],
                "missing_files": " ".join(part.rule.provenance.missing_files),
            }
            for selector in self.selectors
            for part in find_adaptive_selectors([selector])
        ]
        rules, answered, curve = [], [], []
        for selector in results[0].traces:
            name, rule = str(selector), selector.rule
            traces = [slide.traces[selector] for slide in results]
            warning = rule.feature_spec.describe_unverified_encoder(results[0].records_encoder)
            rules.append(
                {
                    "selector": name,
                    "risk": rule.risk,
                    "view": rule.view or "",
                    "threshold": _format_threshold(predictions),
                    "calibration_slides": leaked_counts[selector],
                    "notes": "\n".join(
                        filter(None, [rule.describe_priority(), *rule.notes, warning])
                    ),
                }
            )
            if rule.view is None:
                curve += [
                    {"selector": name} | row for row in trace_risks(rule, traces, predictions)
                ]
            else:
                answered += [
                    {"selector": name, "slide_id": slide_id, "answered": trace.answered_fraction}
                    for slide_id, trace in zip(predictions.slides["slide_id"], traces, strict=True)
                ]
        tables = {
            RULE_LEAKAGE_TABLE: leakage,
            "stopping_rules": rules,
            "stopping_answered": answered,
            "stopping_curve": curve,
        }
        return {name: pd.DataFrame(rows) for name, rows in tables.items() if rows}

    def tables(self, predictions: Predictions, estimator: Estimator) -> Tables:
        savings, rates, breakdown = [], [], []
        for rule in _list_rules(predictions):
            name = rule["selector"]
            if rule["threshold"] != _format_threshold(predictions):
                raise InputError(
                    f"{name} followed the audit's own threshold. Leave {Parameter('threshold')} "
                    "out, or calibrate and audit again."
                )
            key = {"selector": name, "risk": rule["risk"]}
            savings.append(key | estimate_saving(predictions, estimator, name))
            rates += [key | row for row in estimate_disagreement(predictions, estimator, name)]
            breakdown += [key | row for row in estimate_breakdown(predictions, estimator, name)]
        tables = {
            "stopping": savings,
            "stopping_disagreement": rates,
            "stopping_breakdown": breakdown,
        }
        return {name: pd.DataFrame(rows) for name, rows in tables.items() if rows}

    def notes(self, predictions: Predictions, estimator: Estimator) -> list[str]:
        notes = []
        for rule in _list_rules(predictions):
            name = rule["selector"]
            notes.append(
                f"{name} keeps decisions, not scores. An early score is not the whole slide's, so "
                "its metrics of ranking and calibration carry no guarantee."
            )
            if rule["view"]:
                notes.append(f"Where {name} gives no answer, the whole slide counts as read.")
            if leaked_count := rule["calibration_slides"]:
                notes.append(
                    f"{name} was calibrated on {format_count(leaked_count, 'slide')} of this "
                    "audit, or on their patients, so its rates here are no test of it. Audit "
                    "other slides."
                )
        return notes


def _count_calibration_slides(
    rule: Rule, slides: list[SlideTraces], predictions: Predictions
) -> int:
    provenance, patients = rule.provenance, predictions.slides["patient_id"]
    leaked_patients = provenance.match_ids("calibration", "patient_id", patients.unique())
    is_leaked = patients.isin(leaked_patients) & predictions.slide_metadata["patient_known"]
    metadata = predictions.slide_metadata
    bag_hashes = zip(metadata["likeness"], metadata["fingerprint"], strict=True)
    has_leaked_features = [
        any(
            provenance.contains_features("calibration", *hashes)
            for hashes in (whole, *slide.hashes)
        )
        for slide, whole in zip(slides, bag_hashes, strict=True)
    ]
    return int((is_leaked | np.array(has_leaked_features)).sum())


def _list_rules(predictions: Predictions) -> list[dict[str, Any]]:
    table = predictions.kept.get("stopping_rules")
    return [] if table is None else table.to_dict("records")


def _format_threshold(predictions: Predictions) -> str:
    threshold = predictions.decision_task.threshold
    return "" if threshold is None else " ".join(map(str, np.ravel(threshold)))
