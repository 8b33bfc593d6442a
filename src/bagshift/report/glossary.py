"""The report's terms, each defined where a page first uses it."""

import re
from collections.abc import Iterable

from bagshift.report.selectors import get_family
from bagshift.selection.parser import SELECTORS

TERMS = {
    # Term: (a pattern that detects its use, its definition). The field's own terms are not defined.
    "Selector": (r"\bselector", "A rule for which {patches} the model is given."),
    "View": (r"\bviews?\b", "The {patches} that a selector took from one {slide}."),
    "Reference": (
        r"\breference",
        "All of a {slide}'s {patches}, or a fixed subset if they exceed the cap.",
    ),
    "Draw": (r"\bdraws?\b", "One random sample of a selector. Metrics are means over draws."),
    "Candidate": (r"\bcandidate", "The checkpoint that validation selected for deployment."),
    "Flip rate": (r"\bflip", "The fraction of decisions that differ from the reference view's."),
    "Control": (r"\bcontrols?\b", "As many {patches} as a selector takes, sampled uniformly."),
    "pp": (r"\bpp\b", "Percentage points."),
    "Gate": (r"\bgates?\b", "A non-inferiority test, whose margin is the tolerance."),
    "Window": (r"\bwindow", "A contiguous region: a patch and its nearest neighbours."),
    "Anchor": (r"\banchor", "The patch at the centre of a window."),
    "Policy": (r"\bpolic(y|ies)", "A selector that the study trains and validates with."),
    "Reference training": (r"training as .* reference", "Training on reference views alone."),
    "Matched training": (
        r"(?<!count-)\bmatched(?![(\w]| cosine| control)",
        "Training on each policy's views as well as the reference view, to match deployment.",
    ),
    "α": (r"α", "The loss weight of restricted views, relative to the reference view."),
}
TABLE_TERMS = {
    "Skill loss": "the relative drop, from the reference view, in balanced accuracy above chance.",
    "Dispersion": "the SD of a prediction across draws, averaged over slides.",
    "True-class margin": "the true class's probability minus the highest other class's.",
    "Probability shift": "the change in the probability of the reference view's predicted class.",
    "Bound": "the one-sided 97.5% limit of the change, from a Bayesian bootstrap with worst-case "
    "pseudo-observations.",
}
"""The terms that a table defines in its caption, since its LaTeX file must stand alone."""
FAMILIES = {
    "keep": "That fraction of the {patches}, drawn at random from the whole {slide}.",
    "budget": "That many {patches}, drawn at random from the whole {slide}.",
    "window": "That many neighbouring patches, around a random one.",
    "stripe": "That many patches along one horizontal or vertical line.",
    "components": "Only that many of the largest connected components of tissue.",
    "evidence": "One image: labelled as showing the diagnosis, as not showing it, or either.",
    "matched": "As many {patches} as the selector in brackets takes, but drawn at random.",
    "union": "The {patches} of that many draws, joined into one bag.",
    "mean": "The average of the separate predictions on that many draws.",
    "custom": "A selector written by the user.",
    "even": "That many patches, evenly spaced over the tissue.",
    "core": "A disc that many millimetres across, like a tissue microarray's core.",
    "slides": "That many of a patient's slides.",
    "covered": "The patches that another tool's coordinates also cover.",
    "adaptive": "Early-exit inference, by a stopping rule with conformal risk control.",
}


class Glossary:
    """Tracks the terms that a page has used, so that each is defined once."""

    def __init__(self, selectors: Iterable[str], bag_noun: str, patch_noun: str) -> None:
        terms = dict(TERMS)
        for name in dict.fromkeys(map(get_family, selectors)):
            docstring = (
                (SELECTORS[name].__doc__ or "").partition("\n")[0] if name in SELECTORS else ""
            )
            if name != "reference" and (meaning := FAMILIES.get(name, docstring)):
                terms[f"{name}(…)"] = rf"\b{re.escape(name)}\(", meaning
        self.defined: dict[str, str] = {}
        self._definitions = {
            term: (pattern, meaning.replace("{slide}", bag_noun).replace("{patches}", patch_noun))
            for term, (pattern, meaning) in terms.items()
        }

    def collect_new_terms(self, text: str) -> dict[str, str]:
        """Return the undefined terms in `text`, and those that their definitions use."""
        new_terms = {
            term: meaning
            for term, (pattern, meaning) in self._definitions.items()
            if term not in self.defined and re.search(pattern, text, re.IGNORECASE)
        }
        self.defined |= new_terms
        return new_terms | self.collect_new_terms(" ".join(new_terms.values())) if new_terms else {}
