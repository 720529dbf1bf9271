"""Draws the main ratios, on a log scale."""

import matplotlib.pyplot as plt

AHEAD, BEHIND = "#2a78b5", "#c9662b"


def draw(rows, path):
    rows = [row for row in rows if row.theirs is not None and row.target is not None][::-1]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aiolocks", "font.size": 9})
    figure, axes = plt.subplots(figsize=(11, 0.27 * len(rows) + 1), layout="constrained")
    for y, row in enumerate(rows):
        axes.barh(y, row.score - 1, left=1, height=0.6, color=AHEAD if row.score >= 1 else BEHIND)
        axes.plot([min(row.scores), max(row.scores)], [y, y], color="black", linewidth=0.8)
        right = max(*row.scores, 1)
        axes.annotate(
            f"{row.score:.3g}x", (right, y), (6, 0), textcoords="offset points", va="center"
        )
    labels = [f"{row.work}, against {row.peer}".replace("`", "") for row in rows]
    scores = [1, *(score for row in rows for score in row.scores)]
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 200]
    axes.set(xscale="log", yticks=range(len(rows)), yticklabels=labels)
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_xlim(min(scores) / 1.3, max(scores) * 3)
    axes.set_title("Times better (black: range of rounds)", fontsize=9)
    axes.margins(y=0.02)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
