"""Put the results into docs/performance.md and its plot: `python -m benchmarks.render [RESULTS [PAGE]]`.

A table goes between `<!-- bench NAME -->` and `<!-- /bench -->`. NAME is a part, a case, or `machine`.
"""

import re
import sys
from pathlib import Path

from benchmarks import race
from benchmarks.__main__ import NAMES, RESULTS
from benchmarks.figures import HEADER, by_entrant, markdown, number, row
from benchmarks.results import load
from benchmarks.rig import ROOT

MARKED = re.compile(r"(<!-- bench (\S+) -->).*?(<!-- /bench -->)", re.DOTALL)
COLOURS = {"ours": "#1f6feb", "bare": "#c9d1d9"}
PEER_COLOUR = "#e8912d"


def describe(case):
    runs, at_once, steps, size = race.CASES[case]
    count = f"{runs} runs, {at_once} at a time" if runs > 1 else "1 run"
    return f"{count}, {steps:,} steps of {size:,} B"


def tables(name, cases):
    if name == "machine":
        return _machines(cases)
    chosen = [each for each in NAMES if each in cases and name in (each, each.partition(".")[0])]
    if not chosen:
        sys.exit(f"There are no results for {name!r}. Run `python -m benchmarks {name}` first.")
    if not name.startswith("race"):
        return markdown([HEADER, *(row(figure) for each in chosen for figure in cases[each]["figures"])])
    return "\n\n".join(
        f"**`{case}`**: {describe(case)}\n\n{markdown(by_entrant(cases[f'race.{case}']['figures']))}"
        for case in (each.removeprefix("race.") for each in chosen)
    )


def _machines(cases):
    def listed(versions):
        return ", ".join(
            f"{name} ({listed(each)})" if isinstance(each, dict) else f"{name} {each}"
            for name, each in versions.items()
        )

    parts = {}
    for name, case in cases.items():
        parts.setdefault((case["date"], case["hardware"], listed(case["versions"])), {})[name.partition(".")[0]] = None
    return "\n".join(f"- {', '.join(names)}: {'; '.join(machine)}." for machine, names in parts.items())


def plot(cases, path):
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    speeds = {
        case: {each.label: each.value for each in cases[f"race.{case}"]["figures"] if each.unit == race.SPEED}
        for case in ("one", "many", "long")
        if f"race.{case}" in cases
    }
    if not speeds:
        return
    # The floors that make no HTTP call are in the tables. Here they would dwarf the rest.
    names = [
        name
        for name, entrant in race.ENTRANTS.items()
        if any(name in each for each in speeds.values()) and (entrant.module != "bare" or "http" in entrant.mode)
    ]
    colours = [COLOURS.get(race.ENTRANTS[name].module, PEER_COLOUR) for name in names]
    figure = Figure(figsize=(11, 4.2), dpi=140, layout="constrained")
    panels = figure.subplots(1, len(speeds), sharey=True, squeeze=False)[0]
    for axes, (case, speed) in zip(panels, speeds.items(), strict=True):
        bars = axes.barh(names, [speed.get(name, 0) for name in names], color=colours, height=0.7)
        axes.bar_label(bars, [number(speed[name]) if name in speed else "" for name in names], padding=3, fontsize=9)
        axes.set_title(f"{case}: {describe(case)}", fontsize=9.5, loc="left")
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle("Steps per second, with a model that answers at once (more is better)", fontweight="bold")
    key = {"bide": COLOURS["ours"], "peers (LangGraph has no server)": PEER_COLOUR, "bare Temporal": COLOURS["bare"]}
    handles = [Patch(color=colour, label=label) for label, colour in key.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)


def fill(page, cases):
    text, count = MARKED.subn(lambda found: f"{found[1]}\n\n{tables(found[2], cases)}\n\n{found[3]}", page.read_text())
    if not count:
        sys.exit(f"{page} has no <!-- bench NAME --> and <!-- /bench --> markers.")
    page.write_text(text)


def main(results=RESULTS, page=ROOT / "docs/performance.md"):
    cases = load(Path(results))
    fill(Path(page), cases)
    plot(cases, Path(page).parent / "images/performance.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
