import pytest
from early_exit import borderline

import bagshift


@pytest.fixture(scope="session")
def model():
    return borderline.make_model()


@pytest.fixture(scope="session")
def cohort():
    return borderline.make_cohort(60)


@pytest.fixture(scope="session")
def rule(model, cohort):
    return bagshift.calibrate(model, cohort, risk=borderline.RISK)
