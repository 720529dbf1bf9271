import pytest


@pytest.fixture
def framework():
    return "arq"
