"""The headline of a study: whether its training objective helped."""

from collections.abc import Iterator

from bagshift.report.audit_index import IndexedAudit
from bagshift.report.formatting import Row, is_missing, join_words
from bagshift.report.sections import Headline, headline
from bagshift.report.sections.training import (
    get_gains,
    list_significant_differences,
    sort_by_baseline_score,
)

MAX_CONFIGURATIONS = 3


@headline(order=25)
def state_training_outcome(audit: IndexedAudit) -> Iterator[Headline]:
    """Report the configurations that validation selected, or all if it selected the baseline."""
    gains: dict[str, list[Row]] = {}
    for row in get_gains(audit):
        if not is_missing(row["estimate"]):
            gains.setdefault(row["configuration"], []).append(row)
    if names := [name for name in audit.configurations if name in gains] or list(gains):
        sentences = [_describe_outcome(audit, gains[name]) for name in names[:MAX_CONFIGURATIONS]]
        sentences += ["The section Training has the others."] * (len(names) > len(sentences))
        yield Headline("Training", " ".join(sentences))


def _describe_outcome(audit: IndexedAudit, gains: list[Row]) -> str:
    """Describe the gain under the policy on which the baseline scores worst, and any loss.

    That policy does not depend on the gains, so its test needs no adjustment.
    """
    scale, name, baseline = audit.primary, gains[0]["configuration"], gains[0]["baseline"]
    gain = sort_by_baseline_score(audit, gains)[0]
    if gain["claim"]:
        outcome = "hurt" if scale.to_loss(gain["estimate"]) > 0 else "helped"
    elif gain["seeds"] == 1:
        outcome = "has only one seed, which cannot show an effect"
    else:
        outcome = "had no significant effect"
    text = (
        f"“{name}” {outcome}: with {audit.describe(gain['selector'])}, {scale.noun} "
        f"{scale.describe_change(gain['estimate'], 1)} against “{baseline}”."
    )
    losses = dict.fromkeys(
        metric.noun
        for metric, row in list_significant_differences(audit, name, baseline)
        if metric.to_loss(row["estimate"]) > 0
    )
    if losses and outcome != "hurt":
        text += f" Under some policies it is significantly worse in {join_words(losses)}."
    return text
