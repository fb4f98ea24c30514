"""A bar chart of the speed ratios."""

from matplotlib.figure import Figure


def plot_speed_ratios(results, path):
    """Save a chart with one bar for each case whose peer is another program that does the same job."""
    plotted_results = [result for result in results if not result.peer_name.startswith(("our ", "a ", "importing"))][
        ::-1
    ]
    figure = Figure(figsize=(9, 0.55 * len(plotted_results) + 0.8), layout="constrained")
    axes = figure.subplots()
    names = [f"{result.case}\nagainst {result.peer_name}".replace("`", "") for result in plotted_results]
    bars = axes.barh(names, [result.ratio for result in plotted_results], color="#3b6ea5")
    axes.bar_label(bars, [f"{result.ratio:.3g} ×" for result in plotted_results], padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlim=(0.5, 2 * max(result.ratio for result in plotted_results)),
        xlabel="Times as fast (log scale)",
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
