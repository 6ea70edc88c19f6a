"""The README's chart: fetchd beside each peer that it has a target against."""

import matplotlib.pyplot as plt

OURS, THEIRS = "#1f6feb", "#9aa4b2"


def draw(results, path):
    bars = []
    for work in dict.fromkeys(result.work for result in results):
        group = [result for result in results if result.work == work]
        bars.append((work, "", 0, None))
        bars.append(("fetchd", f"{group[0].our_seconds:.2f} s", group[0].our_seconds, OURS))
        for each in group:
            label = f"{each.peer_seconds:.2f} s ({each.ratio:.1f}x)"
            bars.append((each.peer, label, each.peer_seconds, THEIRS))
    names, labels, seconds, colours = zip(*bars, strict=True)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fetchd"}
    figure, axes = plt.subplots(figsize=(8, 0.28 * len(bars) + 0.7), layout="constrained")
    drawn = axes.barh(range(len(bars)), seconds, color=[each or "none" for each in colours])
    axes.bar_label(drawn, labels, padding=4)
    axes.set_yticks(range(len(bars)), names)
    for label, colour in zip(axes.get_yticklabels(), colours, strict=True):
        label.set_fontweight("normal" if colour else "bold")
    axes.set(xlabel="Seconds for the whole process", xlim=(0, 1.25 * max(seconds)))
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
