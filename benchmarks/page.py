"""Puts a full run's tables and chart on the benchmark page."""

from itertools import groupby

from .rows import COLUMNS, header, line

START, END = "<!-- results: written by `make bench` -->", "<!-- end of results -->"


def write(results, failed, path):
    from . import chart  # the ARQ environment has no matplotlib

    parts = [f"Incomplete, since these cases failed: {', '.join(failed)}."] if failed else []
    for group, rows in groupby(results, lambda result: result[0].split(".")[0]):
        table = [header(COLUMNS), *(line(row.cells) for _, row in rows)]
        parts += [f"## {group.title()}", "\n".join(table)]
    before, rest = path.read_text().split(START)
    path.write_text("\n\n".join([before + START, *parts, END + rest.split(END)[1]]))
    chart.draw([row for _, row in results], path.with_suffix(".svg"))
