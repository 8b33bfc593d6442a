"""Sequential tests of whether a deployed rule's disagreement rates exceed its risk."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from bagshift.early_exit.answers import MonitoredRule
from bagshift.early_exit.confidence_sequence import (
    compute_log_wealth,
    compute_lower_bounds,
    compute_upper_bounds,
)

FALSE_ALARM_RATE = 0.05
"""For one rule: over all its decisions and groups, and however often it is checked."""
WITHIN, EXCEEDED, UNDETERMINED = "within", "exceeded", "undetermined"
SERIES_COLUMNS = ["rule", "column", "value", "decision"]
"""These identify a sequence. `column` and `value` are empty for all of a decision's patients."""


def track_rates(rule: MonitoredRule, slides: pd.DataFrame, groups: pd.DataFrame) -> pd.DataFrame:
    """Return the state of each sequence after each of its patients.

    Args:
        rule: the rule that gave every answer.
        slides: the verified slides in order of time, with `slide_id`, `patient_id`, `decision`,
            `full_decision` and `verified_at`.
        groups: their values in each column of `by`, with the same index. "" is in no group.
    """
    history = run_sequential_tests(rule, slides, groups)
    events, trials = history["disagreements"].to_numpy(), history["patients"].to_numpy()
    levels, has_alarm = history.pop("level").to_numpy(), history.pop("has_alarm")
    high = compute_upper_bounds(events, trials, levels)
    return history.assign(
        rate=events / trials,
        low=compute_lower_bounds(events, trials, levels),
        high=high,
        status=np.select([has_alarm, high <= rule.risk], [EXCEEDED, WITHIN], UNDETERMINED),
    )


def run_sequential_tests(
    rule: MonitoredRule, slides: pd.DataFrame, groups: pd.DataFrame
) -> pd.DataFrame:
    """Return the counts of `track_rates`, with each test's `level` and whether it `has_alarm`."""
    slides = slides.drop_duplicates(["patient_id", "full_decision"])
    groups, decisions = groups.loc[slides.index], slides["full_decision"].to_numpy(np.int64)
    # An abstention has no decision, and is no disagreement.
    differs = (slides["decision"] != slides["full_decision"]).fillna(False).to_numpy(bool)
    keys, members = [], []
    for column, value, level in _allocate_levels(groups):
        indices = np.flatnonzero(groups[column] == value) if column else np.arange(len(slides))
        for decision in np.unique(decisions[indices]):
            keys.append(
                (rule.id, column, value, rule.decisions[decision], level / len(rule.decisions))
            )
            members.append(indices[decisions[indices] == decision])
    series = np.repeat(np.arange(len(members)), list(map(len, members)))
    history = (
        pd.DataFrame(keys, columns=[*SERIES_COLUMNS, "level"]).iloc[series].reset_index(drop=True)
    )
    history = history.join(
        slides[["slide_id", "verified_at"]].iloc[np.concatenate(members)].reset_index(drop=True)
    )
    events = np.concatenate([differs[indices].cumsum() for indices in members])
    trials = np.concatenate([np.arange(1, len(indices) + 1) for indices in members])
    is_rejected = compute_log_wealth(events, trials, rule.risk) >= -np.log(history["level"])
    return history.assign(
        risk=rule.risk,
        patients=trials,
        disagreements=events,
        has_alarm=pd.Series(is_rejected).groupby(series).cummax(),
    )


def summarize_rates(history: pd.DataFrame, rules: Sequence[MonitoredRule]) -> pd.DataFrame:
    """Return each sequence's latest state and the time of its alarm, by rule, group and decision.

    Every decision has a row for all its patients, even if it has none yet.
    """
    alarms = history[history["status"] == EXCEEDED].drop_duplicates(SERIES_COLUMNS)
    alarms = alarms[SERIES_COLUMNS].assign(alarm_at=alarms["verified_at"])
    latest = history.drop_duplicates(SERIES_COLUMNS, keep="last").drop(
        columns=["slide_id", "verified_at"]
    )
    keys = pd.DataFrame(
        [(rule.id, "", "", decision, rule.risk) for rule in rules for decision in rule.decisions],
        columns=[*SERIES_COLUMNS, "risk"],
    )
    keys = pd.concat([keys, latest[keys.columns]]).drop_duplicates()
    rates = keys.merge(latest, how="left").merge(alarms, how="left")
    defaults = {"patients": 0, "disagreements": 0, "low": 0.0, "high": 1.0, "status": UNDETERMINED}
    return rates.fillna(defaults).astype({"patients": "int64", "disagreements": "int64"})


def _allocate_levels(groups: pd.DataFrame) -> Iterator[tuple[str, str, float]]:
    """Yield (column, value, significance level), for all patients and then for each group.

    All patients get half of `FALSE_ALARM_RATE`. The k-th group to appear gets 1 / (k (k + 1)) of
    the other half, so the levels sum to less than the whole, and a new group changes no other's.
    """
    yield "", "", FALSE_ALARM_RATE / 2
    pairs = (pair for row in groups.to_numpy() for pair in zip(groups.columns, row, strict=True))
    for rank, (column, value) in enumerate(dict.fromkeys(pair for pair in pairs if pair[1]), 1):
        yield column, value, FALSE_ALARM_RATE / 2 / (rank * (rank + 1))
