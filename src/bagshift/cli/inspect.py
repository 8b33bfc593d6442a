"""`bagshift inspect`."""

from typer import echo

from bagshift.cli.option_groups import COHORT, LESION_GROUPS
from bagshift.cli.options import OptionValues, add_options
from bagshift.core.errors import raise_problems


@add_options(COHORT, LESION_GROUPS)
def inspect(values: OptionValues) -> None:
    """Show what is read from the features and labels, and list every problem."""
    from bagshift.data.inspection import inspect_cohort

    cohort_keywords = dict(values[COHORT])
    features = cohort_keywords.pop("features")
    inspection = inspect_cohort(features, groups=values[LESION_GROUPS], **cohort_keywords)
    column_width = max((len(name) for name, _ in inspection.facts), default=0)
    for name, text in inspection.facts:
        echo(f"{name:<{column_width}}  {text}")
    for note in inspection.notes:
        echo(f"Note: {note}")
    raise_problems(inspection.problems, limit=None)
    echo("No problems found.")
