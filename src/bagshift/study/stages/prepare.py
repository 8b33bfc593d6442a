"""The stage `prepare`: simulate a cohort, or extract features from slides."""

import logging
from pathlib import Path

from bagshift.core.atomic_io import write_json
from bagshift.core.errors import InputError, raise_problems
from bagshift.core.parameters import Parameter, use_parameter_format
from bagshift.simulation.config import Simulation
from bagshift.slides.settings import ExtractSettings
from bagshift.study import inputs, layout
from bagshift.study.params import Params, format_as_key
from bagshift.study.yaml_files import read_yaml
from bagshift.tracking.store import find_study_root

logger = logging.getLogger("bagshift")


def run(params: Params) -> None:
    prepare, preparation = params.prepare, inputs.read_inputs()["preparation"]
    if inputs.find_missing_files(
        params, "prepare.simulation", "prepare.slides", "prepare.extract.encoder"
    ):
        logger.info(
            "The inputs of `prepare` are not on this machine, so the study needs `dvc pull`."
        )
    elif prepare.simulation is not None:
        from bagshift.simulation.cohorts import simulate

        simulation = Simulation.parse(read_yaml(prepare.simulation), str(prepare.simulation))
        simulate(layout.SIMULATED, simulation)
    elif prepare.slides is not None and prepare.extract is not None:
        _extract_features(prepare.slides, prepare.extract, params)
    write_json(layout.PREPARED_FROM, preparation)


def _extract_features(slides: Path, settings: ExtractSettings, params: Params) -> None:
    from bagshift.slides.extraction import extract
    from bagshift.study.stores import link_tree

    if not layout.EXTRACTED.exists():
        # A `dvc exp run --temp` workspace starts from the bags in the study's root.
        link_tree(find_study_root() / layout.EXTRACTED, layout.EXTRACTED)
    with use_parameter_format(_format_extraction_key):
        result = extract(slides, layout.EXTRACTED, settings, params.inference_compute)
    logger.info(
        "Extracted %d bags; %d were already finished.", len(result.written), len(result.skipped)
    )
    if result.contact_sheet:
        logger.info("Tissue masks, with likely failures first: %s", result.contact_sheet)
    failures = [f"{slide_id} has no features: {cause}" for slide_id, cause in result.failed.items()]
    if not params.data.skip_missing:
        raise_problems(failures)
    for failure in failures:
        logger.warning("%s", failure)
    features_directory = layout.EXTRACTED / result.features.name
    for source in (params.data, *params.data.external.values()):
        if source.features.parent == layout.EXTRACTED and source.features != features_directory:
            raise InputError(
                f"{source.features} is another encoder's. Set features to {features_directory}."
            )


def _format_extraction_key(parameter: Parameter) -> str:
    """Render `parameter` as a key of params.yaml, where `mpp` is not the key under `data`."""
    if parameter.name not in ExtractSettings.model_fields:
        return format_as_key(parameter)
    key = f"prepare.extract.{parameter.name}"
    return key if parameter.value is None else f"`{key}: {parameter.value}`"
