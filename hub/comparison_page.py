"""`comparison.html`: a comparison as one page that needs no other file, and its plot."""

from markupsafe import Markup

from ..formats.comparison import Comparison
from .pages import render
from .plot import plot_qualities

PAGE, PLOT = "comparison.html", "comparison.svg"


def comparison_files(comparison: Comparison) -> dict[str, str]:
    plot = plot_qualities(comparison.qualities)
    page = render("comparison.html.jinja", comparison=comparison, plot=Markup(plot or ""))
    return {PAGE: page, **({PLOT: plot} if plot else {})}
