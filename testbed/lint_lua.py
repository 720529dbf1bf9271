"""Runs luacheck on the Lua as Redis gets it, and reports by the files that it was joined from."""

import re
import shutil
import subprocess
import sys

from aiolocks.store import script

from .processes import ROOT

REDIS_GLOBALS = ["redis", "cjson", "cmsgpack", "KEYS", "ARGV"]
OPTIONS = ["--no-config", "--std=lua51", "--max-line-length=110", "--formatter=plain", "--codes"]


def check(source, paths):
    """Returns the warnings about `source`, which contains the text of each of `paths`."""
    starts = {source[: source.index(path.read_text("utf-8"))].count("\n"): path for path in paths}

    def locate(match):
        line = int(match[1])
        start = max(each for each in starts if each < line)
        return f"{starts[start].relative_to(ROOT)}:{line - start}"

    command = ["luacheck", "-", *OPTIONS, "--read-globals", *REDIS_GLOBALS]
    done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
    if done.returncode == 0:
        return ""
    output = done.stdout + done.stderr or f"luacheck exited with {done.returncode}\n"
    return re.sub(r"(?:^stdin:|(?<=on )line )(\d+)", locate, output, flags=re.MULTILINE)


def main():
    if not shutil.which("luacheck"):
        sys.exit("luacheck was not found: `apt install lua-check`, or `brew install luacheck`")
    joined = set(ROOT.glob("aiolocks/store/lua/*.lua"))
    warnings = check(script.source().decode(), joined)
    for path in sorted(set(ROOT.glob("aiolocks/**/*.lua")) - joined):
        warnings += check(path.read_text("utf-8"), [path])
    sys.exit(warnings.rstrip() or 0)


if __name__ == "__main__":
    main()
