import pytest


@pytest.fixture
def framework():
    return "taskiq"
