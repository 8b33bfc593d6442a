"""The settings classes, the Python keywords and the command-line options agree."""

import ast
import inspect
from pathlib import Path

import pytest

import bagshift
from bagshift.api.keywords import document_keywords, parse_settings
from bagshift.cli.app import COMMANDS, load_command
from bagshift.cli.parsing import format_as_option
from bagshift.config.audit import AnalysisSettings, AuditSettings, PlanSettings, ScanSettings
from bagshift.config.cohort import CohortSettings
from bagshift.config.compute import ComputeSettings
from bagshift.config.early_exit import BatchSettings, PredictionSettings, StoppingSettings
from bagshift.config.models import ModelLoadingSettings, ModelSettings
from bagshift.config.training import TrainingSettings
from bagshift.core.parameters import Parameter, use_parameter_format
from bagshift.slides.settings import ExtractSettings


def select_fields(settings_class, *names):
    return {
        name: settings_class.model_fields[name] for name in names or settings_class.model_fields
    }


MODEL_FIELDS = select_fields(ModelSettings, "ensemble", "output")
COMPUTE_FIELDS = select_fields(ComputeSettings)
AUDIT_FIELDS = (
    select_fields(AuditSettings)
    | select_fields(CohortSettings, "bag")
    | MODEL_FIELDS
    | COMPUTE_FIELDS
)
DECISION_FIELDS = select_fields(AuditSettings, "threshold", "positive", "seed") | MODEL_FIELDS
PREDICTION_FIELDS = select_fields(PredictionSettings) | DECISION_FIELDS
# For each function: its command, its keywords that are settings, and its other keywords.
FUNCTIONS = {
    "audit": ("audit", AUDIT_FIELDS, "model cohort selectors validation task priority analyses"),
    "plan": (
        "plan",
        AUDIT_FIELDS | select_fields(PlanSettings),
        "model cohort selectors validation task priority analyses",
    ),
    "analyse": (
        "analyse",
        select_fields(AnalysisSettings) | select_fields(AuditSettings, "threshold"),
        "result labels id_column analyses",
    ),
    "calibrate": (
        "calibrate",
        select_fields(StoppingSettings)
        | select_fields(AuditSettings, "draws", "cap", "allow_seen")
        | DECISION_FIELDS
        | COMPUTE_FIELDS,
        "model cohort priority select validation task",
    ),
    "predict": (
        "predict",
        PREDICTION_FIELDS | select_fields(ComputeSettings, "device"),
        "model bag rule priority task",
    ),
    "predict_all": (
        "predict",
        PREDICTION_FIELDS | select_fields(BatchSettings) | COMPUTE_FIELDS,
        "model slides out rule priority encode_batch encoder coords extraction classes task",
    ),
    "scan": (
        "scan",
        select_fields(ScanSettings)
        | select_fields(AuditSettings, "threshold", "positive")
        | select_fields(ModelSettings, "output"),
        "model bag label task",
    ),
    "train": (
        "train",
        select_fields(TrainingSettings) | select_fields(ComputeSettings, "device"),
        "model cohort validation selectors out mlflow",
    ),
    "load_cohort": ("inspect", select_fields(CohortSettings), "split labelled skip_several_labels"),
    "load_model": ("audit", select_fields(ModelLoadingSettings), "source"),
}
PUBLIC_FUNCTIONS = [
    value for name in bagshift.__all__ if inspect.isfunction(value := getattr(bagshift, name))
]


def get_flags(command_name):
    options = load_command(command_name).params
    return {flag for option in options for flag in (*option.opts, *option.secondary_opts)}


@pytest.mark.parametrize("function_name", FUNCTIONS)
def test_python_keywords_match_the_settings_and_their_defaults(function_name):
    _, fields, other_keywords = FUNCTIONS[function_name]
    parameters = inspect.signature(getattr(bagshift, function_name)).parameters
    assert parameters.keys() == {*fields, *other_keywords.split()}
    for name, field in fields.items():
        default = parameters[name].default
        if field.is_required():
            assert default is inspect.Parameter.empty, name
        elif default is not None:  # None selects the field's default.
            # A field without a worker count means one worker.
            assert default == (1 if name == "workers" else field.default), name


@pytest.mark.parametrize("function_name", FUNCTIONS)
def test_every_setting_is_an_option_of_the_command(function_name):
    command_name, fields, _ = FUNCTIONS[function_name]
    # `scan` is a command, and the others have one option for each of their keys.
    names = fields.keys() - {"scan", "groups", "cvar", "teacher"}
    expected = {format_as_option(Parameter(name)) for name in names}
    assert expected <= get_flags(command_name)


@pytest.mark.parametrize("function_name", FUNCTIONS)
def test_every_keyword_is_documented(function_name):
    function = getattr(bagshift, function_name)
    for name in inspect.signature(function).parameters:
        assert f"\n    {name}: " in inspect.getdoc(function)


def test_help_shows_the_declared_description_and_default():
    options = {option.name: option for option in load_command("audit").params}
    assert (
        options["draws"].help == f"{AuditSettings.model_fields['draws'].description} Default: 10."
    )
    options = {option.name: option for option in load_command("analyse").params}
    assert "Default" not in options["bootstrap"].help  # The saved audit's value applies.


def test_shared_descriptions_are_added_to_the_args_section():
    @document_keywords
    def function(custom, cap):
        """Summary.

        Args:
            custom: described here.

        Returns:
            Nothing.
        """

    description = AuditSettings.model_fields["cap"].description
    assert function.__doc__.endswith(f"here.\n    cap: {description}\n\nReturns:\n    Nothing.")


def find_parameter_names():
    """Yield the literal name in each `Parameter(...)` and `parameter=...` of the package."""
    for path in Path(bagshift.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if not isinstance(node, ast.Call):
                continue
            arguments = [keyword.value for keyword in node.keywords if keyword.arg == "parameter"]
            if ast.unparse(node.func) == "Parameter":
                arguments += node.args[:1]
            elif ast.unparse(node.func) == "InputError":
                arguments += node.args[1:2]
            yield from (
                argument.value for argument in arguments if isinstance(argument, ast.Constant)
            )


def test_every_parameter_in_a_message_is_a_keyword_and_an_option():
    keywords = {
        name for function in PUBLIC_FUNCTIONS for name in inspect.signature(function).parameters
    }
    keywords |= ExtractSettings.model_fields.keys()  # `extract` takes them as `**overrides`.
    flags = set().union(*map(get_flags, COMMANDS))
    names = set(find_parameter_names())
    assert {"classes", "workers", "groups.tumour"} <= names
    # Only the commands `init` and `audit` reach the code that names these.
    options_only = {"budget", "no_ordinal", "reports", "report_embeddings", "text_encoder"}
    options_only |= {"mlflow", "register"}
    # These take Python objects, so no command can pass an invalid one.
    keywords_only = {"analyses", "settings", "cohort", "validation", "names"}
    assert {name.partition(".")[0] for name in names - options_only} - keywords == set()
    assert {format_as_option(Parameter(name)) for name in names - keywords_only} - flags == set()


def test_selectors_and_select_are_both_the_select_option():
    assert "selectors" in inspect.signature(bagshift.audit).parameters
    assert "select" in inspect.signature(bagshift.calibrate).parameters
    for keyword, command_name in (("selectors", "audit"), ("select", "calibrate")):
        assert format_as_option(Parameter(keyword)) == "--select"
        assert "--select" in get_flags(command_name)


@pytest.mark.parametrize(
    ("keywords", "parameter", "python_message", "cli_message"),
    [
        ({"draws": 0}, "draws", "draws: 0 is invalid", "--draws: 0 is invalid"),
        ({"max_drop": {"keep(0.5)": 5}}, "max_drop", "max_drop: 5 is not", "--max-drop: 5 is not"),
        ({"scan": {"size": 0}}, "scan", "scan: size: 0 is invalid", "--scan: size: 0 is invalid"),
        ({"scan": {"sise": 8}}, "scan", "Did you mean 'size'", "Did you mean 'size'"),
        ({"draws": 0, "cap_check": "x"}, None, "- cap_check: 'x'", "- --cap-check: 'x'"),
    ],
)
def test_validation_errors_carry_their_parameter(keywords, parameter, python_message, cli_message):
    with pytest.raises(bagshift.InputError, match=python_message) as error_info:
        parse_settings(AuditSettings, **keywords)
    assert error_info.value.parameter == parameter
    with use_parameter_format(format_as_option), pytest.raises(ValueError, match=cli_message):
        parse_settings(AuditSettings, **keywords)


def test_none_keeps_the_default():
    assert parse_settings(AuditSettings, draws=None, seed=3) == AuditSettings(seed=3)
