"""The check that a model is a rule's own, cached because a service repeats it for every slide."""

from collections import deque

from bagshift.core.hashing import hash_json
from bagshift.early_exit.rule import Rule
from bagshift.models.base import MILModel
from bagshift.models.fingerprinting import compute_fingerprint
from bagshift.models.introspection.object_graph import ObjectGraph

_accepted_states: deque[object] = deque(maxlen=16)


def check_model(model: MILModel, rule: Rule) -> None:
    """Raise an `InputError` unless `rule` was calibrated for `model`.

    The fingerprint calls the model on probe bags. That is skipped only if every weight, attribute
    and function that the model references has the contents that passed an earlier check.
    """
    graph = ObjectGraph(model)
    contents = hash_json(list(graph.hash_values().items()))
    state = contents, graph.code, graph.library_code, rule.model, rule.task, rule.n_features
    if state not in _accepted_states.copy():
        rule.check_model(compute_fingerprint(model, rule.n_features))
        if graph.is_complete:
            _accepted_states.append(state)
