"""Retrieval targets: an embedding and a hash of each case's report. The text is never stored."""

import hashlib
import os
import unicodedata
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bagshift.core.atomic_io import check_format_version, write_atomically
from bagshift.core.errors import InputError, format_names, import_extra
from bagshift.data.tables.columns import find_column_by_alias
from bagshift.data.tables.files import open_table

FORMAT_VERSION = 1
ID_ALIASES = (("slide_id",), ("case_id",))
TEXT_COLUMN = "report"


@dataclass(frozen=True, eq=False)
class ReportEmbeddings:
    """The ids (N,), text hashes (N,) and embeddings (N, D) of N cases."""

    ids: NDArray[np.str_]
    hashes: NDArray[np.str_]
    """Equal if two reports differ only in case, spacing or Unicode form."""
    embeddings: NDArray[np.float32]

    def subset(self, ids: Sequence[str]) -> ReportEmbeddings:
        rows = pd.Index(self.ids).get_indexer(pd.Index(ids))
        return ReportEmbeddings(self.ids[rows], self.hashes[rows], self.embeddings[rows])

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, format=FORMAT_VERSION, **vars(self))

    @classmethod
    def load(cls, path: Path) -> ReportEmbeddings:
        with np.load(path) as arrays:
            check_format_version(int(arrays["format"]), FORMAT_VERSION, path)
            return cls(arrays["ids"], arrays["hashes"], arrays["embeddings"])


def read_report_embeddings(
    ids: Sequence[str], texts: Path | None, embeddings: Path | None, encoder: str | None
) -> tuple[ReportEmbeddings, list[str]]:
    """Return the report embeddings of the cases `ids`, and notes on truncated reports.

    Args:
        ids: the case ids, in the order of the result.
        texts: a table of case ids and reports. Without it, the embeddings are hashed instead.
        embeddings: an .npz file with one vector per case id.
        encoder: the sentence-transformers model that embeds `texts` if `embeddings` is None.

    Raises:
        InputError: if a case has no report, several reports or an invalid embedding.
    """
    report_texts = None if texts is None else _read_texts(texts, ids)
    notes: list[str] = []
    if embeddings is not None:
        vectors = _read_embeddings(embeddings, ids)
    elif report_texts is not None and encoder is not None:
        vectors, notes = _embed_texts(report_texts, encoder)
    else:
        raise InputError(
            "Retrieval needs reports.embeddings, or reports.texts and reports.encoder."
        )
    contents = (
        [vector.tobytes() for vector in vectors]
        if report_texts is None
        else map(_normalize_text, report_texts)
    )
    hashes = [hashlib.sha256(content).hexdigest() for content in contents]
    return ReportEmbeddings(np.array(ids), np.array(hashes), vectors), notes


def _normalize_text(text: str) -> bytes:
    # Punctuation is significant: "HER2+" and "HER2-" are different reports.
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).encode()


def _read_texts(path: Path, ids: Sequence[str]) -> list[str]:
    # These messages quote no cell or header, because either could be the text of a report.
    text_table = open_table(path)
    id_column = find_column_by_alias(text_table, ID_ALIASES, "case ids")
    text_column = find_column_by_alias(text_table, ((TEXT_COLUMN,),), "reports")
    if id_column is None or text_column is None:
        raise InputError(f"{path} needs the columns case_id (or slide_id) and {TEXT_COLUMN}.")
    table = text_table.cells
    table = table[table[id_column].isin(ids) & (table[text_column] != "")]
    if len(duplicate_ids := table[id_column][table[id_column].duplicated()]):
        raise InputError(
            f"{path} has several reports for {format_names(duplicate_ids)}. Keep one per case."
        )
    reports = dict(zip(table[id_column], table[text_column], strict=True))
    if missing_ids := [case_id for case_id in ids if case_id not in reports]:
        raise InputError(f"{path} has no report for {format_names(missing_ids)}.")
    return [reports[case_id] for case_id in ids]


def _read_embeddings(path: Path, ids: Sequence[str]) -> NDArray[np.float32]:
    try:
        with np.load(path) as arrays:
            vectors = {
                case_id: arrays[case_id].astype(np.float32).ravel()
                for case_id in ids
                if case_id in arrays
            }
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read {path} as an .npz file with one array of numbers per case id."
        ) from error
    if missing_ids := [case_id for case_id in ids if case_id not in vectors]:
        raise InputError(f"{path} has no embedding for {format_names(missing_ids)}.")
    embedding_dim = len(vectors[ids[0]])
    if invalid_ids := [
        case_id
        for case_id, vector in vectors.items()
        if len(vector) != embedding_dim or not 0 < abs(vector).sum() < np.inf
    ]:
        raise InputError(
            f"In {path}, {format_names(invalid_ids)} should be {embedding_dim} finite numbers, "
            "not all zero."
        )
    return np.stack(list(vectors.values()))


def _embed_texts(texts: list[str], encoder: str) -> tuple[NDArray[np.float32], list[str]]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        model = import_extra("sentence_transformers", "text").SentenceTransformer(encoder)
    except OSError as error:
        raise InputError(f"Cannot load the text encoder {encoder!r}: {error}") from error
    tokens = model.tokenizer(texts, verbose=False)["input_ids"]
    truncated_count = sum(len(token_ids) > model.max_seq_length for token_ids in tokens)
    note = (
        f"{truncated_count} reports were truncated to the encoder's {model.max_seq_length} tokens."
    )
    vectors = model.encode(texts, show_progress_bar=False).astype(np.float32)
    return vectors, [note] if truncated_count else []
