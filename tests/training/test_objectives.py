"""Each objective against a loss computed in closed form, or with one forward pass per view."""

import math
from dataclasses import replace

import factories
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference_implementations import plain_forward
from scipy.stats import entropy

from bagshift import InputError
from bagshift.config.training import Configuration, Objective, TrainingConfig
from bagshift.models.catalogue import ARCHITECTURES
from bagshift.selection.sampler import Sampler
from bagshift.tasks.base import compute_kl_divergence
from bagshift.tasks.regression import Regression
from bagshift.tasks.resolution import infer_cohort_task
from bagshift.tasks.survival import Survival
from bagshift.training.batches import Deletion, MinibatchLoader
from bagshift.training.module import MILLightningModule
from bagshift.training.objectives import (
    compute_contrastive_loss,
    compute_policy_risk,
    compute_regret_cvar,
)
from bagshift.training.run import Run, TrainValidationData

LOSSES = torch.tensor([[1.0, 1, 2, 2], [2, 4, 1, 1], [1, 2, 7, 6]])
POLICIES = ("keep(0.5)", "budget(8)", "window(8)")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("reference", 1.5), ("matched", (1.5 + 2 * 3) / 3), ("worst", (1.5 + 2 * 4) / 3)],
)
def test_policy_risk(name, expected):
    assert compute_policy_risk(Objective(name), 2.0, LOSSES).item() == pytest.approx(expected)


def test_cvar_averages_the_worst_regrets_and_detaches_the_reference():
    losses = LOSSES.clone().requires_grad_()
    # The regrets are 2 and 0 under the first policy, and 0.5 and 4.5 under the second.
    value = compute_regret_cvar(losses, torch.tensor([7, 7, 3, 3]), tail_fraction=0.5)
    assert value.item() == pytest.approx((4.5 + 2) / 2)
    assert compute_regret_cvar(
        losses, torch.tensor([7, 7, 3, 3]), tail_fraction=1
    ).item() == pytest.approx(7 / 4)
    value.backward()
    assert not losses.grad[0].any()


def test_divergence_is_from_teacher_to_student():
    actual = compute_kl_divergence(
        torch.tensor([[0.9, 0.1]]), torch.tensor([[[0.5, 0.5]], [[0.9, 0.1]]])
    )
    assert actual.item() == pytest.approx((0.9 * math.log(1.8) + 0.1 * math.log(0.2)) / 2)


def test_value_and_hazard_divergences_match_their_distributions():
    teacher, student = torch.tensor([[0.3, -1.0]]), torch.tensor([[[1.0, 0.5]]])
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(normal(teacher, 1), normal(student, 1)).mean()
    assert Regression().compute_divergence(None, teacher, student).item() == pytest.approx(
        expected.item()
    )

    def compute_bin_probabilities(logits):
        first, second = logits.sigmoid().flatten().tolist()
        return [first, (1 - first) * second, (1 - first) * (1 - second)]

    expected = entropy(*map(compute_bin_probabilities, (teacher, student)))
    assert Survival().compute_divergence(None, teacher, student).item() == pytest.approx(
        expected, rel=1e-5
    )


def test_equal_reports_are_positives_in_both_directions():
    torch.manual_seed(0)
    queries, reports = torch.randn(3, 4), torch.randn(3, 4)
    logits = F.cosine_similarity(queries[:, None], reports[None], dim=2) / 0.5
    targets = torch.tensor([[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 1]])
    expected = (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
    actual = compute_contrastive_loss(queries[None], reports, torch.tensor([5, 5, 9]), 0.5)
    assert actual.mean().item() == pytest.approx(expected.item(), rel=1e-5)


def make_module(objective, architecture="attention", **config):
    cohort = factories.make_cohort(8, 3, site=list("aabbaabb"))
    config = TrainingConfig(batch_size=8, cvar={"environment": "site"}, **config)
    configuration = Configuration(architecture, Objective.parse(objective), 2.0)
    run = Run(
        TrainValidationData(infer_cohort_task(cohort), cohort, cohort),
        configuration,
        0,
        config,
        POLICIES,
    )
    return MILLightningModule(factories.make_model(architecture, 3), run)


def test_shared_step_equals_one_forward_per_view():
    module = make_module("worst+cvar+teacher", class_weights=True)
    module.teacher = factories.make_model(classes=3, seed=1).requires_grad_(False)
    [[batch]] = module.loader
    actual = module.compute_loss(batch)

    views = [batch.features[rows] for rows in batch.views]
    logits = torch.stack(list(map(plain_forward(module.model), views))).view(4, 8, 3)
    labels = torch.tensor(batch.slide_indices) % 3
    weights = (8 / 3 / torch.tensor([3, 3, 2]))[labels]
    losses = torch.stack([F.cross_entropy(x, labels, reduction="none") * weights for x in logits])
    sites = torch.tensor(batch.slide_indices) // 2 % 2
    regrets = [
        (row[sites == site].mean() - losses[0, sites == site].mean().detach()).relu()
        for row in losses[1:]
        for site in (0, 1)
    ]
    teacher_probabilities = torch.stack(
        list(map(plain_forward(module.teacher), views[:8]))
    ).softmax(1)
    divergence = sum(
        F.kl_div(x.log_softmax(1), teacher_probabilities, reduction="batchmean") for x in logits[1:]
    )
    risk = (losses[0].mean() + 2 * max(row.mean() for row in losses[1:])) / 3
    expected = risk + 0.5 * sum(sorted(regrets)[3:]) / 3 + 0.5 * divergence / 3

    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    parameters = list(module.model.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, parameters) for loss in (actual, expected))
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("objective", ["deletion", "matched-window", "worst+cvar+teacher"])
def test_every_objective_trains_every_architecture(architecture, objective):
    module = make_module(objective, architecture)
    [[batch]] = module.loader
    optimiser, initial_loss = (
        torch.optim.SGD(module.model.parameters(), 1e-3),
        module.compute_loss(batch),
    )
    initial_loss.backward()
    optimiser.step()
    assert module.compute_loss(batch) < initial_loss


def test_teacher_is_a_moving_average():
    module = make_module("matched+teacher")
    initial_weights = module.teacher.head.weight.clone()
    module.model.head.weight.data += 1
    module.update_teacher()
    torch.testing.assert_close(module.teacher.head.weight, initial_weights + 0.01)


def test_held_out_policy_is_never_drawn():
    assert list(map(str, make_module("matched-window").loader.selectors))[1:] == list(POLICIES[:2])


def test_held_out_policy_is_not_drawn_when_nested():
    run = replace(make_module("matched-window").run, policies=(*POLICIES, "union(window(8), 2)"))
    assert run.training_policies == list(POLICIES[:2])


def test_deletion_removes_up_to_half():
    views = Sampler(factories.make_grid_bag(patches=9)).views(
        Deletion(), list(map(str, range(200)))
    )
    assert set(map(len, views)) == {5, 6, 7, 8, 9}


def test_minibatches_cover_every_slide_once_and_reach_the_batch_size():
    loader = MinibatchLoader(factories.make_cohort(23), [Deletion()], 8, seed=0, cap=20)
    first_epoch = [batch.slide_indices for chunk in loader for batch in chunk]
    assert sorted(np.concatenate(first_epoch)) == list(range(23))
    assert min(map(len, first_epoch)) >= 8
    loader.epoch = 1
    assert [batch.slide_indices for chunk in loader for batch in chunk] != first_epoch


@pytest.mark.parametrize("expression", ["mached", "matched+ema", "reference+cvar", "matched-windw"])
def test_invalid_objective_is_refused(expression):
    with pytest.raises(InputError):
        Objective.parse(expression)
