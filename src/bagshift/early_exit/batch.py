"""Batch prediction into a directory. Each slide is recorded as it finishes, so a run can resume."""

import uuid
from collections.abc import Callable, Collection, Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import batched, chain
from pathlib import Path
from urllib.parse import quote

import pandas as pd

from bagshift.core.atomic_io import read_json, remove_partial_files, write_json
from bagshift.core.errors import InputError, format_count, format_names
from bagshift.core.hashing import hash_json
from bagshift.core.output_directory import OutputDirectory
from bagshift.core.progress import track_progress
from bagshift.data.feature_spec import FeatureSpec
from bagshift.early_exit.answers import (
    ANSWERS_FILE,
    ROWS_FILE,
    VERIFICATION_FILE,
    VERIFIED_COLUMNS,
    SlideRecord,
    build_table,
    write_tables,
)
from bagshift.early_exit.lazy_bag import PatchRequests
from bagshift.early_exit.predictor import SlidePredictor
from bagshift.early_exit.reading import get_view_selector
from bagshift.early_exit.reading_map import draw_reading_map
from bagshift.early_exit.scheduler import run_jobs
from bagshift.early_exit.sources import LocatedSlide, OpenedSlide, SlideSource
from bagshift.models.fingerprinting import compute_fingerprint
from bagshift.parallel import Compute, map_in_threads
from bagshift.slides.output import MAPS_DIRECTORY, PREDICTION_RECORDS_DIRECTORY, save_image

FORMAT_VERSION = 2
MAX_JOBS = 256
"""Each job carries the model, and a Dask scheduler holds all jobs at once."""
MIN_JOBS, SLIDES_PER_JOB = 8, 64
"""A job's slides share batches, so a job gets this many if that leaves enough jobs."""
MAX_MAP_NAME_LENGTH = 200


def predict_slides(
    source: SlideSource, predictor: SlidePredictor, directory: Path, compute: Compute
) -> pd.DataFrame:
    """Predict `source`'s slides, add them to the tables in `directory`, and return their rows.

    A slide that fails has its cause in the column `problem`.

    Raises:
        InputError: if `directory` holds another kind of result, or other slides' answers from
            another model, rule or settings; or if the slides' encoders differ.
    """
    directory, ids = directory.resolve(), source.ids
    output_directory = OutputDirectory(directory, "predictions")
    output_directory.check_writable([ANSWERS_FILE, ROWS_FILE, VERIFICATION_FILE])
    request_key, cache_key = _compute_request_keys(predictor, source.extractor_fingerprint)
    job = PredictionJob(predictor, request_key, cache_key, directory, compute.device)
    with output_directory.lock():
        earlier_records = _read_earlier_records(directory, ids, request_key)
        (directory / PREDICTION_RECORDS_DIRECTORY).mkdir(exist_ok=True)
        for name in (PREDICTION_RECORDS_DIRECTORY, MAPS_DIRECTORY):
            remove_partial_files(directory / name)
        with closing(_iter_records(job, source, compute)) as results:
            progress = track_progress(results, "Predicting" if ids else "", len(ids))
            records = [record for _, record in sorted(progress, key=lambda result: result[0])]
        predicted_ids = {record["slide_id"] for record in records}
        all_records = [r for r in earlier_records if r["slide_id"] not in predicted_ids] + records
        FeatureSpec.check_one_model(
            (record["slide_id"], FeatureSpec.model_construct(**record["feature_spec"]))
            for record in all_records
            if "feature_spec" in record
        )
        with output_directory.stage(last=ANSWERS_FILE) as staging:
            write_tables(all_records, predictor, staging)
    table = build_table(records, predictor)
    table.attrs["resumed"] = sum(record.get("resumed", False) for record in records)
    return table


def _iter_records(
    job: PredictionJob, source: SlideSource, compute: Compute
) -> Generator[tuple[int, SlideRecord]]:
    """Yield each slide's index in `source` and its record, in the order in which they finish."""
    if not compute.is_distributed:
        yield from job.iter_records(source)
        return
    ids = source.ids
    job_size = min(SLIDES_PER_JOB, len(ids) // max(MIN_JOBS, 2 * compute.workers))
    job_size = max(job_size, -(-len(ids) // MAX_JOBS))
    chunks = [source.select_slides(chunk) for chunk in batched(ids, job_size, strict=False)]
    yield from enumerate(chain.from_iterable(compute.map(job, chunks)))


def _compute_request_keys(predictor: SlidePredictor, extractor_fingerprint: str) -> tuple[str, str]:
    """Return two keys for a run.

    Runs with equal first keys are not known to differ, so their answers may share a table. Runs
    with equal second keys are known to agree, so one may resume the other's answers.
    """
    rule, decision_rule, reading = predictor.rule, predictor.decision_rule, predictor.settings
    model = compute_fingerprint(predictor.model, predictor.feature_dim)
    settings = [
        [FORMAT_VERSION, extractor_fingerprint, reading.draw, predictor.seed, reading.selected],
        [decision_rule.kind, decision_rule.to_dict(), rule and rule.model_dump(mode="json")],
    ]
    is_cacheable = model.cache_key and not (
        rule and get_view_selector(rule, reading.selected).files()
    )
    identity = model.model_copy(update={"is_complete": True, "libraries": None}).cache_key
    cache_key = hash_json([settings, model.cache_key]) if is_cacheable else uuid.uuid4().hex
    return hash_json([settings, identity]), cache_key


def _read_earlier_records(
    directory: Path, ids: Collection[str], request_key: str
) -> list[SlideRecord]:
    """Return the records of slides that earlier runs answered and that are not among `ids`."""
    current_paths = {_get_record_path(directory, slide_id) for slide_id in ids}
    paths = set((directory / PREDICTION_RECORDS_DIRECTORY).glob("*.json")) - current_paths
    records = sorted(filter(None, map(_read_record, paths)), key=lambda record: record["slide_id"])
    answered = (record for record in records if "problem" not in record or "request" in record)
    if conflicts := [
        record["slide_id"] for record in answered if record.get("request") != request_key
    ]:
        raise InputError(
            f"{directory} holds answers for {format_count(len(conflicts), 'other slide')} "
            f"({format_names(conflicts, 3)}) from another model, rule, setting or release. Include "
            "those slides in a cohort, a directory or a list to predict them again, or choose "
            "another directory."
        )
    return records


def _get_record_path(directory: Path, slide_id: str) -> Path:
    return directory / PREDICTION_RECORDS_DIRECTORY / f"{hash_json(slide_id)}.json"


def _read_record(path: Path) -> SlideRecord:
    """Return the record at `path`, or {} if it is missing or damaged."""
    with suppress(FileNotFoundError, ValueError):
        return dict(read_json(path))
    return {}


@dataclass
class StartedSlide:
    """A slide's record so far. If `opened` is None, it was resumed or has failed."""

    record: SlideRecord
    opened: OpenedSlide | None = None
    files: ExitStack = field(default_factory=ExitStack)


@dataclass(frozen=True)
class PredictionJob:
    """The callable that a worker applies to a chunk of slides."""

    predictor: SlidePredictor
    request_key: str
    cache_key: str
    directory: Path
    device: str

    def __call__(self, source: SlideSource) -> list[SlideRecord]:
        if not (self.directory / PREDICTION_RECORDS_DIRECTORY).is_dir():
            raise InputError(f"A worker cannot see {self.directory}. Use a shared file system.")
        results = sorted(self.iter_records(source), key=lambda result: result[0])
        return [record for _, record in results]

    def iter_records(self, source: SlideSource) -> Generator[tuple[int, SlideRecord]]:
        """Yield each slide's index in `source` and its record, as it finishes."""
        predictor = self.predictor.to_device(self.device)
        with source.open_stream(self.device) as (slides, encoder, thread_count):
            started = map_in_threads(
                lambda slide: self._start_slide(*slide), slides, thread_count, thread_count
            )
            jobs = (self._finish_slide(*indexed, predictor) for indexed in enumerate(started))
            yield from run_jobs(jobs, encoder)

    def _start_slide(self, slide_id: str, locate: Callable[[], LocatedSlide]) -> StartedSlide:
        """Resume the slide's record, or open the slide."""
        earlier = _read_record(_get_record_path(self.directory, slide_id))
        started, priority = StartedSlide({"slide_id": slide_id}), self.predictor.priority
        # A repeated run keeps a verified slide, and its position in the monitored sequence.
        if earlier.get("request") == self.request_key and "verified_at" in earlier:
            started.record["verified_at"] = earlier["verified_at"]
        elif self.predictor.is_sampled_for_verification(slide_id):
            started.record["verified_at"] = datetime.now(UTC).isoformat(timespec="microseconds")
        try:
            slide = locate()
            content = [slide.content, priority.hash_inputs(slide_id) if priority else ""]
            key = None if None in content else hash_json([self.cache_key, content])
            is_current = (
                key and earlier.get("key") == key and started.record.keys() <= earlier.keys()
            )
            if is_current and (self.directory / earlier["map"]).exists():
                return StartedSlide(earlier | {"resumed": True})
            started.record |= {"key": key, "request": self.request_key}
            started.opened = slide.open(started.files)
        except InputError as error:
            started.record = self._record_failure(slide_id, error)
        return started

    def _finish_slide(
        self, index: int, started: StartedSlide, predictor: SlidePredictor
    ) -> PatchRequests[tuple[int, SlideRecord]]:
        record = started.record
        path = _get_record_path(self.directory, record["slide_id"])
        with started.files:
            try:
                if started.opened is not None:
                    record |= yield from self._predict_slide(started.opened, predictor, record)
            except InputError as error:
                record = self._record_failure(record["slide_id"], error)
        if not record.get("resumed"):
            write_json(path, record)
        return index, record

    def _record_failure(self, slide_id: str, error: InputError) -> SlideRecord:
        """Keep an earlier verified pair of decisions, whose loss could clear a monitor's alarm."""
        earlier = _read_record(_get_record_path(self.directory, slide_id))
        record = {"slide_id": slide_id, "problem": str(error)}
        if earlier.get("request") == self.request_key and "full_decision" in earlier:
            record |= {name: earlier[name] for name in (*VERIFIED_COLUMNS, "request", "simulated")}
        return record

    def _predict_slide(
        self, slide: OpenedSlide, predictor: SlidePredictor, record: SlideRecord
    ) -> PatchRequests[SlideRecord]:
        answer = yield from predictor.request_answer(slide.bag, verify="verified_at" in record)
        layout, map_name = predictor.get_layout(slide.bag), ""
        # A run that is killed after it has replaced the map must not leave the old record.
        _get_record_path(self.directory, layout.id).unlink(missing_ok=True)
        if map_image := draw_reading_map(layout, answer.rows, slide.thumbnail):
            path = self.directory / MAPS_DIRECTORY / _make_map_name(layout.id)
            map_name = save_image(map_image, path).relative_to(self.directory).as_posix()
        return {
            "decision": answer.decision,
            "answer": answer.name,
            "patches_read": len(answer.rows),
            "patches": answer.n_patches,
            **answer.scores,
            "out_of_range": answer.out_of_range,
            **({} if answer.full_decision is None else {"full_decision": answer.full_decision}),
            "map": map_name,
            "simulated": layout.simulated,
            "feature_spec": FeatureSpec.from_bag(layout).model_dump(mode="json"),
            "rows": answer.rows.tolist() if predictor.rule else [],
        }


def _make_map_name(slide_id: str) -> str:
    name = quote(slide_id, safe=" ")
    if len(name) > MAX_MAP_NAME_LENGTH:
        name = f"{name[: MAX_MAP_NAME_LENGTH - 33]}-{hash_json(slide_id)}"
    return f"{name}.jpg"
