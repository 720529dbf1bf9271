"""On a 32-bit server, Lua's '%d' turns every fence and deadline into the same number."""

import re

from aiolocks.store import script
from testbed.processes import ROOT, python

DOCTOR = """if True:
    import sys
    from aiolocks.store import script
    source = script.source().replace(sys.argv[1].encode(), sys.argv[2].encode())
    script.source = lambda: source
    from aiolocks.cli import main
    sys.argv[1:] = ["doctor"]
    sys.exit(main())"""


def test_no_lua_formats_a_number_as_a_machine_integer():
    paths = list(ROOT.glob("aiolocks/**/*.lua"))
    code = [line.partition("--")[0] for path in paths for line in path.read_text().splitlines()]
    formats = [line for line in code if "format" in line]
    assert formats
    assert not [line for line in formats if re.search(r"%[-+ #0-9.]*[diuoxX]", line)]


async def test_doctor_reports_a_server_that_lets_a_second_entrant_in(server, spawn):
    # As on such a server, a record expires the moment that it is written.
    sound, saturated = "string.format('%.0f', number)", "tostring(math.min(number, 2 ^ 31 - 1))"
    assert sound.encode() in script.source()
    for digits, status in ((sound, 0), (saturated, 1)):
        doctor = spawn(python(DOCTOR, sound, digits, env={"AIOLOCKS_URL": server.url}))
        assert await doctor.exited() == status, doctor.output
        assert ("a second entrant was let in" in doctor.output) == bool(status)
