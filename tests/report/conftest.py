import pytest
from report.factories import make_markup_audit


@pytest.fixture(scope="session")
def report_directory(tmp_path_factory):
    """Return the directory of the saved markup audit."""
    directory = tmp_path_factory.mktemp("report")
    make_markup_audit().save(directory)
    return directory
