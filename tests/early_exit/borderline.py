"""Slides whose decisions are close enough that a few patches often get them wrong."""

import factories
import numpy as np
import torch

from bagshift import Bag, Cohort

RISK = 0.2


def make_bag(number, class_count=2, patch_count=150):
    noise = factories.make_grid_bag(f"s{number:04d}", patch_count + number % 11, number)
    features = noise.features.copy()
    features[:, number % class_count] += np.random.default_rng(number).uniform(0, 1.5)
    return Bag(noise.id, features, noise.coords, step=256, mpp=0.5)


def make_cohort(slide_count=40, start=0, classes=2):
    return to_cohort(make_bag(number, classes) for number in range(start, start + slide_count))


def to_cohort(bags, labels=None):
    """Return a cohort in which each slide is its own patient."""
    bags = list(bags)
    return Cohort.of(bags, labels, patients=[bag.id for bag in bags])


def make_model(classes=2, seed=0):
    """Return random attention over a head that reads feature c for class c."""
    model, identity = (
        factories.make_model(classes=classes, seed=seed),
        torch.eye(factories.FEATURE_DIM),
    )
    with torch.no_grad():
        model.net.embed.weight.copy_(torch.cat([identity, -identity]))
        model.net.embed.bias.zero_()
        model.head.weight.copy_(5 * torch.cat([identity, -identity], dim=1)[:classes])
    return model


def make_mean_classifier(classes=2, shift=0.0):
    def classify_mean(features):
        return 5 * features[:, :classes].mean(0) + shift

    return classify_mean
