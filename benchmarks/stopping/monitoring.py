"""The false alarms and the power of `monitor`, which is checked after every slide."""

from pathlib import Path

import numpy as np
import pandas as pd

import bagshift
from bagshift.early_exit.answers import MonitoredRule
from bagshift.early_exit.monitoring import run_sequential_tests
from bagshift.early_exit.sequential_test import find_stopping_rounds
from benchmarks.stopping.replay import DRAW_COUNT, Replay, Results
from benchmarks.stopping.risk import load_held_out_slides

RISK, HIGH_RATE = 0.05, 0.2
RULE = MonitoredRule(id="rule", model="model", risk=RISK, decisions=("0", "1"))
HISTORY_COUNT, SLIDE_COUNT, MAX_DELAY = 400, 2000, 120


def find_alarms(
    decisions: np.ndarray,
    differs: np.ndarray,
    sites: np.ndarray | None = None,
    patients: np.ndarray | None = None,
) -> pd.DataFrame:
    """Return the rows of the monitor's history that have an alarm."""
    indices = np.arange(len(decisions))
    slides = pd.DataFrame(
        {
            "slide_id": indices,
            "patient_id": indices if patients is None else patients,
            "decision": decisions ^ differs,
            "full_decision": decisions,
            "verified_at": indices,
        }
    )
    history = run_sequential_tests(
        RULE, slides, pd.DataFrame({} if sites is None else {"site": sites}, indices)
    )
    return history[history["has_alarm"]]


def format_frequency(outcomes: list[bool]) -> str:
    return f"{np.mean(outcomes):.1%} of {len(outcomes):,} histories"


def measure_simulated_alarms() -> Results:
    rng, alarms, detections = np.random.default_rng(0), [], []
    for _ in range(2 * HISTORY_COUNT):
        decisions, sites = rng.integers(2, size=SLIDE_COUNT), rng.choice([*"ABC"], SLIDE_COUNT)
        alarms.append(len(find_alarms(decisions, rng.random(SLIDE_COUNT) < RISK, sites)) > 0)
        differs = rng.random(MAX_DELAY) < HIGH_RATE
        detections.append(len(find_alarms(np.ones(MAX_DELAY, int), differs)) > 0)
    label = f"Simulated, at its risk, {SLIDE_COUNT:,} slides of 3 sites: any alarm (at most 5%)"
    yield label, format_frequency(alarms)
    label = f"Simulated, at 4 times its risk: alarm within {MAX_DELAY} patients (at least 90%)"
    yield label, format_frequency(detections)


def find_disagreements(replay: Replay, limits: np.ndarray) -> np.ndarray:
    """Return (slides, draws), whether the rule with these `limits` differs from the whole slide."""
    answers = []
    for evidence, scores in zip(replay.evidence, replay.scores, strict=True):
        leaders = scores.argmax(axis=-1)
        answers.append(
            leaders[np.arange(DRAW_COUNT), find_stopping_rounds(evidence, leaders, limits)]
        )
    return np.array(answers) != replay.decisions[:, None]


def tune_disagreements(replay: Replay, rate: float, slide_mask: np.ndarray) -> np.ndarray:
    """Return `find_disagreements` for the lowest limits that keep each decision's rate ≤ `rate`."""
    low, high = np.full(2, -5.0), np.full(2, 15.0)
    for _ in range(16):
        middle = (low + high) / 2
        differs = find_disagreements(replay, np.exp(middle))
        is_above = np.array(
            [differs[slide_mask & (replay.decisions == d)].mean() > rate for d in (0, 1)]
        )
        low, high = np.where(is_above, middle, low), np.where(is_above, high, middle)
    return find_disagreements(replay, np.exp(high))


def measure_hospitals(data_directory: Path) -> Results:
    """Use the lymphocyte model on real breast slides, whose source sites are the hospitals.

    There are only 363, so the long histories resample slides and reading orders, as new patients.
    """
    directory, rng = data_directory / "tcga_brca_maps", np.random.default_rng(0)
    cohort = load_held_out_slides(directory)
    replay = Replay.from_cohort(bagshift.load_model(directory / "models/til.pt"), cohort)
    sites, decisions = cohort.table["site"].to_numpy(str), replay.decisions
    all_slides = np.ones(len(sites), bool)

    def monitor_slides(
        slides: np.ndarray, differs: np.ndarray, **columns: np.ndarray
    ) -> pd.DataFrame:
        outcomes = differs[slides, rng.integers(DRAW_COUNT, size=len(slides))]
        return find_alarms(
            decisions[slides], outcomes, **{k: v[slides] for k, v in columns.items()}
        )

    def describe_rates(differs: np.ndarray, mask: np.ndarray = all_slides) -> str:
        return " and ".join(f"{differs[mask & (decisions == d)].mean():.1%}" for d in (0, 1))

    alarms, names = [], np.unique(sites)
    for _ in range(HISTORY_COUNT // 2):
        is_calibration = np.isin(sites, rng.permutation(names)[: len(names) // 2])
        differs = find_disagreements(replay, replay.fit_limits(is_calibration, RISK, slice(10)))
        slides = rng.permutation(np.flatnonzero(~is_calibration))
        alarms.append(
            len(monitor_slides(slides, differs, sites=sites, patients=replay.patients)) > 0
        )
    label = f"Breast slides: calibrated at half of {len(names)} sites, any alarm at the others"
    yield label, format_frequency(alarms)

    at_risk = tune_disagreements(replay, RISK, all_slides)
    histories = rng.integers(len(sites), size=(HISTORY_COUNT, SLIDE_COUNT))
    alarms = [len(monitor_slides(slides, at_risk)) > 0 for slides in histories]
    label = f"  rates of {describe_rates(at_risk)}, {SLIDE_COUNT:,} resampled slides: any alarm"
    yield label, format_frequency(alarms)

    too_high = tune_disagreements(replay, HIGH_RATE, all_slides)
    decision = max((0, 1), key=lambda d: too_high[decisions == d].mean())
    histories = rng.choice(np.flatnonzero(decisions == decision), (2 * HISTORY_COUNT, MAX_DELAY))
    alarms = [len(monitor_slides(slides, too_high)) > 0 for slides in histories]
    label = (
        f"  a rate of {too_high[decisions == decision].mean():.1%}: alarm within {MAX_DELAY} "
        "patients"
    )
    yield label, format_frequency(alarms)

    # The largest site's rule fails, and the other sites' keeps its risk.
    is_failing = sites == pd.Series(sites).mode()[0]
    mixed = np.where(
        is_failing[:, None], tune_disagreements(replay, HIGH_RATE, is_failing), at_risk
    )
    decision = max((0, 1), key=lambda d: mixed[is_failing & (decisions == d)].mean())
    is_counted, alarms = is_failing & (decisions == decision), []
    for _ in range(HISTORY_COUNT // 4):
        slides = rng.choice(np.flatnonzero(decisions == decision), 4 * SLIDE_COUNT)
        slides = slides[: np.flatnonzero(is_counted[slides])[MAX_DELAY - 1] + 1]
        alarms.append(
            (monitor_slides(slides, mixed, sites=sites)["value"] == sites[is_failing][0]).any()
        )
    label = (
        f"  one site at {mixed[is_counted].mean():.1%}: its own alarm within {MAX_DELAY} of its "
        "patients"
    )
    yield label, format_frequency(alarms)
