"""The tables of a `predict` directory, which `monitor` reads back."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from bagshift.config.early_exit import Risk
from bagshift.core.atomic_io import check_format_version, read_json, write_json
from bagshift.core.errors import InputError
from bagshift.core.output_directory import recover_directory
from bagshift.core.settings import Settings
from bagshift.data.csv_files import get_column_types, read_csv, write_csv

if TYPE_CHECKING:
    from bagshift.early_exit.predictor import SlidePredictor

ANSWERS_FILE, ROWS_FILE, VERIFICATION_FILE = "answers.csv", "rows.parquet", "verification.json"
VERIFICATION_FORMAT = 1
VERIFIED_COLUMNS = ["slide_id", "decision", "full_decision", "verified_at"]

type SlideRecord = dict[str, Any]
"""A row of answers.csv, with the rows that were read and the keys of its request."""


class MonitoredRule(Settings):
    """What `monitor` needs to know about the rule that gave a directory's answers."""

    id: str
    model: str
    risk: Risk
    decisions: tuple[str, ...]


def build_table(records: list[SlideRecord], predictor: SlidePredictor) -> pd.DataFrame:
    """Return the rows of answers.csv."""
    counts = ["decision", "patches_read", "patches"]
    texts = ["map", "problem", *(["out_of_range"] if predictor.rule else [])]
    columns = ["slide_id", counts[0], "answer", *counts[1:], *predictor.decision_rule.task.columns]
    columns += texts
    if predictor.settings.verify_fraction or any("full_decision" in record for record in records):
        columns += ["full_decision", "verified_at"]
        counts, texts = [*counts, "full_decision"], [*texts, "verified_at"]
    table = pd.DataFrame(records, columns=columns).astype(dict.fromkeys(counts, "Int64"))
    for name in ("answer", *texts):
        table[name] = table[name].astype(object).fillna("").astype(str)
    is_simulated = any(record.get("simulated") for record in records)
    return table.assign(simulated_data=True) if is_simulated else table


def write_tables(records: list[SlideRecord], predictor: SlidePredictor, directory: Path) -> None:
    """Write the files of all of a directory's `records` into its staging `directory`."""
    table = build_table(records, predictor)
    write_csv(table, directory / ANSWERS_FILE)
    if (rule := predictor.rule) is None:
        return
    rows = pd.DataFrame(records, columns=["slide_id", "rows"]).explode("rows").dropna()
    rows = rows.rename(columns={"rows": "row"}).astype({"row": "int64"})
    rows.to_parquet(directory / ROWS_FILE, index=False)
    if "full_decision" in table:
        monitored = MonitoredRule(
            id=rule.id, model=rule.model.name, risk=rule.risk, decisions=rule.decisions
        )
        content = {"format": VERIFICATION_FORMAT, "rule": monitored.model_dump(mode="json")}
        write_json(directory / VERIFICATION_FILE, content | {"columns": get_column_types(table)})


def read_verified_slides(directory: Path) -> tuple[MonitoredRule, pd.DataFrame] | None:
    """Return a directory's rule and its verified slides, or None if verification was off.

    The table has `VERIFIED_COLUMNS` and `simulated`.

    Raises:
        InputError: if `directory` holds no predictions, or damaged ones.
    """
    answers_path = recover_directory(directory) / ANSWERS_FILE
    if not answers_path.is_file():
        raise InputError(f"{directory} has no {ANSWERS_FILE}. Give directories that predict wrote.")
    if not (path := directory / VERIFICATION_FILE).exists():
        return None
    try:
        content = read_json(path)
        check_format_version(content["format"], VERIFICATION_FORMAT, path)
        rule = MonitoredRule.parse(content["rule"], source=str(path))
        columns = content["columns"]
        header = list(pd.read_csv(answers_path, nrows=0))
        if any(header.index(name) != list(columns).index(name) for name in VERIFIED_COLUMNS):
            raise ValueError("its columns have changed")
        table = read_csv(answers_path, columns)
        table = table[table["full_decision"].notna()]
        times = pd.to_datetime(table["verified_at"], format="ISO8601", utc=True)
        if times.hasnans or not table["full_decision"].isin(range(len(rule.decisions))).all():
            raise ValueError("a verified_at or a full_decision is invalid")
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{answers_path} or {path.name} was edited or is damaged ({error}). Run predict again "
            "to rewrite both."
        ) from error
    return rule, table[VERIFIED_COLUMNS].assign(
        verified_at=times.dt.as_unit("us"), simulated="simulated_data" in table
    )
