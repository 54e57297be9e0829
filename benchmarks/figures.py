"""A measured value beside what it is compared with, and the tables that show them."""

from typing import NamedTuple


class Figure(NamedTuple):
    label: str
    value: float
    unit: str
    against: str
    reference: float
    """What `against` measured in the same run."""

    @property
    def ratio(self):
        return f"{number(self.value / self.reference)}x" if self.reference > 0 else "-"


def tenfold(label, unit, measured):
    """The larger size against the usual one. `measured` maps each to its value, and `label` has a {} for the size."""
    (usual, reference), (large, value) = measured.items()
    return Figure(label.format(f"{large:,}"), value, unit, f"at {usual:,}", reference)


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


HEADER = ["Figure", "Measured", "Against", "Ratio"]


def row(figure):
    against = f"{number(figure.reference)} {figure.against}"
    return [figure.label, f"{number(figure.value)} {figure.unit}", against, figure.ratio]


def by_entrant(figures):
    """A race's table: a row for each entrant, and a column for each measure."""
    columns = list(dict.fromkeys((each.unit, each.against) for each in figures))
    rows = {each.label: ["-"] * len(columns) for each in figures}
    for each in figures:
        rows[each.label][columns.index((each.unit, each.against))] = f"{number(each.value)} ({each.ratio})"
    header = ["Entrant", *(f"{unit} (to {against})" for unit, against in columns)]
    return [header, *([label, *cells] for label, cells in rows.items())]


def markdown(table):
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [table[0], ["-" * width for width in widths], *table[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
