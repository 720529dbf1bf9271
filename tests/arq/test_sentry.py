import sys

from testbed.processes import Process


async def test_only_a_job_that_fails_is_an_error_in_sentry(server, spawn):
    no_dsn = {"SENTRY_DSN": "", "SENTRY_SPOTLIGHT": ""}
    process = spawn(Process(sys.executable, "-m", "tests.arq.sentry_app", server.url, env=no_dsn))
    await process.says("]\n")
    assert '9 ran, and Sentry has ["ZeroDivisionError"]' in process.output
