"""Draws every ratio against a peer, on a log scale."""

import matplotlib.pyplot as plt

AHEAD, BEHIND = "#2a78b5", "#c9662b"


def draw(rows, path):
    rows = [row for row in rows if row.theirs is not None and row.target is not None][::-1]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aiolocks", "font.size": 9})
    figure, axes = plt.subplots(figsize=(11, 0.27 * len(rows) + 1), layout="constrained")
    for y, row in enumerate(rows):
        axes.barh(y, row.score - 1, left=1, height=0.6, color=AHEAD if row.score >= 1 else BEHIND)
        axes.plot([min(row.scores), max(row.scores)], [y, y], color="black", linewidth=0.8)
        axes.plot(row.target, y, "|", color="crimson", markersize=13, markeredgewidth=1.5)
        right = max(*row.scores, row.target, 1)
        axes.annotate(
            f"{row.score:.3g}x", (right, y), (6, 0), textcoords="offset points", va="center"
        )
    labels = [f"{row.work}, against {row.peer}".replace("`", "") for row in rows]
    axes.set(xscale="log", yticks=range(len(rows)), yticklabels=labels, xlim=(0.4, 600))
    axes.set_xticks([0.5, 1, 2, 5, 10, 50, 200], ["0.5x", "1x", "2x", "5x", "10x", "50x", "200x"])
    axes.set_title("Times better than the peer (black: range of rounds; red: target)", fontsize=9)
    axes.margins(y=0.02)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
