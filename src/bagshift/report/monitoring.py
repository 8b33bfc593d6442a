"""The result of `monitor`, and its page."""

from __future__ import annotations  # `inspect.signature` cannot evaluate TYPE_CHECKING imports.

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bagshift.core.errors import format_count
from bagshift.core.output_directory import OutputDirectory
from bagshift.data.csv_files import write_csv
from bagshift.early_exit.answers import MonitoredRule
from bagshift.early_exit.monitoring import (
    EXCEEDED,
    FALSE_ALARM_RATE,
    SERIES_COLUMNS,
    UNDETERMINED,
    WITHIN,
)
from bagshift.report.audit_index import to_rows
from bagshift.report.formatting import (
    Row,
    escape_unprintable,
    format_rate,
)
from bagshift.report.plots import BLUE, GREEN, GREY, RED, Plot, add_panels, format_label
from bagshift.report.sections import Block, Headline, Section
from bagshift.report.summary import ReportSummary
from bagshift.report.tables import Cell, Number, ReportTable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RATES_FILE, HISTORY_FILE = "rates.csv", "history.csv"
MAX_PANELS, PANEL_COLUMN_COUNT = 24, 3
MAX_LISTED_ALARMS = 5
STATUS_COLOURS = {EXCEEDED: RED, WITHIN: GREEN, UNDETERMINED: BLUE}


@dataclass(frozen=True, eq=False, repr=False)
class MonitorResult:
    """The disagreement rates of deployed stopping rules. `bagshift.monitor` returns one."""

    rates: pd.DataFrame
    """A row for each `rule`, whole-slide `decision`, and `value` of a `column`, which are empty for
    all patients. It has `patients`, `disagreements`, their `rate` between `low` and `high`, the
    `risk`, a `status` of "within", "exceeded" or "undetermined", and `alarm_at`."""
    history: pd.DataFrame
    """The same after each patient, with the `slide_id` and its time `verified_at`."""
    rules: Sequence[MonitoredRule]
    """Each rule's `id`, `model`, `risk` and `decisions`."""
    notes: Sequence[str]
    """What was assumed or left out."""
    simulated: bool
    """Whether any verified slide was simulated."""

    @property
    def alarm(self) -> bool:
        """Whether any rate has been shown to exceed its rule's risk. False is not a pass."""
        return bool((self.rates["status"] == EXCEEDED).any())

    def plot(self) -> Figure:
        """Return the figure of each rate over time."""
        return self._make_plot().build_figure(self.simulated)

    def save(self, directory: str | Path) -> None:
        """Write rates.csv, history.csv and report.html, replacing an earlier result of `monitor`.

        Args:
            directory: the output directory.

        Raises:
            InputError: if it has contents that this result may not replace.
        """
        from bagshift.report.writing import write_report

        summary, sections = self._summarize(), [self._build_section()]
        with OutputDirectory(directory, "monitoring").stage(last=RATES_FILE) as staging:
            for name, table in ((RATES_FILE, self.rates), (HISTORY_FILE, self.history)):
                table = table.assign(simulated_data=True) if self.simulated else table
                write_csv(table, staging / name)
            write_report(summary, sections, staging, [RATES_FILE, HISTORY_FILE])

    def __repr__(self) -> str:
        summary = self._summarize()
        lines = [summary.subject + " The data are simulated." * self.simulated]
        lines += [headline.text for headline in summary.headlines]
        lines += [
            f"  {self._name_series(row)}: {_describe_rate(row)}"
            for row in to_rows(self.rates)
            if not row["column"] or row["status"] == EXCEEDED
        ]
        return "\n".join(map(escape_unprintable, [*lines, *(f"Note: {n}" for n in self.notes)]))

    def _summarize(self) -> ReportSummary:
        rules = "; ".join(
            f"rule {rule.id} for {rule.model}, with a risk of {100 * rule.risk:g}%"
            for rule in self.rules
        )
        times = self.history["verified_at"]
        return ReportSummary(
            title="Monitoring",
            question="Does the stopping rule still keep its risk?",
            subject=f"Verified from {times.min():%Y-%m-%d} to {times.max():%Y-%m-%d}: {rules}.",
            simulated=self.simulated,
            headlines=list(self._iter_headlines()),
            table=ReportTable("summary", "", "", []),
            descriptions=[],
            changes=[],
            caveats=list(self.notes),
        )

    def _iter_headlines(self) -> Iterator[Headline]:
        rows = to_rows(self.rates)
        if alarms := [row for row in rows if row["status"] == EXCEEDED]:
            has_groups = any(row["column"] for row in rows)
            names = "; ".join(
                self._name_series(row) + ", all patients" * (has_groups and not row["column"])
                for row in alarms[:MAX_LISTED_ALARMS]
            )
            names += "; …" * (len(alarms) > MAX_LISTED_ALARMS)
            yield Headline("Answer", f"Alarm: the disagreement rate exceeds the risk for {names}.")
            yield Headline(
                "What to do",
                "Calibrate again on recent slides. An alarm need not mean a distribution shift, "
                "since the risk is an average over calibration sets and covers no subgroup.",
                "bad",
            )
        elif open_count := sum(row["status"] == UNDETERMINED for row in rows):
            yield Headline(
                "Answer",
                f"No alarm, which is not a pass: with so few patients, {open_count:,} of "
                f"{format_count(len(rows), 'rate')} could be on either side of the risk.",
            )
        else:
            yield Headline("Answer", "No alarm. Every rate is shown to be within the risk.")

    def _name_series(self, row: Row) -> str:
        group = f", {row['column']} {row['value']}" if row["column"] else ""
        return f"“{row['decision']}”{group}" + f", rule {row['rule']}" * (len(self.rules) > 1)

    def _build_section(self) -> Section:
        rows: list[dict[str, Cell]] = [
            {
                **({"Rule": row["rule"]} if len(self.rules) > 1 else {}),
                "Group": f"{row['column']} {row['value']}" if row["column"] else "All",
                "Whole slide": row["decision"],
                "Patients": Number(f"{row['patients']:,}"),
                "Differed": Number(f"{row['disagreements']:,}"),
                "Rate (confidence sequence)": Number(format_rate(row)),
                "Risk": Number(f"{100 * row['risk']:g}%"),
                "Status": row["status"]
                + ("" if pd.isna(row["alarm_at"]) else f" on {row['alarm_at']:%Y-%m-%d}"),
            }
            for row in to_rows(self.rates)
        ]
        note = (
            "Each patient counts once for a decision, by their first verified slide. The status "
            f"is “{EXCEEDED}” once the interval has lain above the risk, “{WITHIN}” while it lies "
            f"below, and otherwise “{UNDETERMINED}”."
        )
        sentences = [
            "How often the early decision differed from the whole slide's.",
            "The intervals are confidence sequences, so they may be checked after every slide. A "
            f"rule that keeps its risk raises any alarm with a probability of at most "
            f"{FALSE_ALARM_RATE:.0%}. An alarm stays raised.",
        ]
        blocks: list[Block] = [
            self._make_plot(),
            ReportTable("rates", "The latest rates", note, rows),
        ]
        return Section("rates", "Disagreement rates", sentences, blocks, folded=False)

    def _make_plot(self) -> Plot:
        rates = self.rates[self.rates["patients"] > 0]
        ranks = (rates["column"] != "") * (1 + (rates["status"] != EXCEEDED))
        rows = to_rows(rates.loc[ranks.sort_values(kind="stable").index[:MAX_PANELS]])
        histories = self.history.groupby(SERIES_COLUMNS)

        def draw(figure: Figure) -> None:
            panels = add_panels(figure, len(rows), PANEL_COLUMN_COUNT, row_gap=0.12)
            for axes, row in zip(panels, rows, strict=True):
                history = histories.get_group(tuple(row[name] for name in SERIES_COLUMNS))
                _draw_history(axes, history, row)
                axes.set_title(format_label(f"{self._name_series(row)}: {row['status']}", 36, 2))
            figure.supylabel("Differs from the whole slide (%)", size=8)
            figure.supxlabel("Verified patients, in order of time", size=8)

        caption = (
            "The rate so far, inside its confidence sequence. The dashed line is the risk, and a "
            "vertical line marks the alarm."
        )
        if len(rates) > MAX_PANELS:
            caption += f" Only {MAX_PANELS} are drawn, with alarms first. {HISTORY_FILE} has all."
        height = 0.3 + 2.1 * -(-len(rows) // PANEL_COLUMN_COUNT)
        return Plot("monitoring", "Each rate over time", caption, height, draw)


def _draw_history(axes: Axes, history: pd.DataFrame, latest: Row) -> None:
    colour, counts = STATUS_COLOURS[latest["status"]], history["patients"]
    axes.fill_between(
        counts, 100 * history["low"], 100 * history["high"], color=colour, alpha=0.15, lw=0
    )
    axes.plot(counts, 100 * history["rate"], color=colour, marker="o", markevery=[-1])
    axes.axhline(100 * latest["risk"], color=GREY, ls="--", lw=0.8)
    for count in counts[history["status"] == EXCEEDED][:1]:
        axes.axvline(count, color=RED, lw=0.8)
    top = 100 * min(1, max(4 * latest["risk"], 1.3 * latest["high"]))
    axes.set(xlim=(0, 1.05 * latest["patients"]), ylim=(-0.03 * top, 1.03 * top))
    axes.locator_params(axis="x", nbins=4, integer=True)
    times = history["verified_at"]
    axes.set_xlabel(f"{times.iloc[0]:%Y-%m-%d} to {times.iloc[-1]:%Y-%m-%d}", color=GREY, size=7)


def _describe_rate(row: Row) -> str:
    if not row["patients"]:
        return f"{row['status']}, with no verified patient"
    patients = format_count(row["patients"], "patient")
    return f"{row['status']}. {row['disagreements']:,} of {patients} differed, {format_rate(row)}"
