import pytest

from testbed.in_memory import InMemory


@pytest.fixture(params=["real", "in memory"])
def server(request):
    if request.param == "in memory":
        return InMemory()
    real = request.getfixturevalue("shared_server")
    real.client.flushall()
    return real
