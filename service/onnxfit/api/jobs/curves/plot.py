"""Plots a job's curves, and decides which of them share a panel."""

from onnxfit.api.jobs.curves.thinning import at_most
from onnxfit.drawing.plot import Panel, Series, plot_svg
from onnxfit.schemas.descriptions import LEADING_SCORES
from onnxfit.store.jobs.packing import Chunked

_LOSS, _PARTS, _PENALTIES, _RATE = "Loss", "Each loss, unweighted", "Penalties", "Learning rate"
# These fall by orders of magnitude. Other metrics lie near 0 to 1, and schedules are known by their linear shape.
_ON_LOG_AXES = (_LOSS, _PARTS, _PENALTIES, "MAE", "RMSE", "Perplexity")
_METRIC_TITLES = {"auc": "AUC", "mae": "MAE", "rmse": "RMSE", "r2": "R²", "iou": "IoU", "map50": "mAP50", "map": "mAP"}
_METRIC_TITLES |= {"entity_f1": "Entity F1", "mrr": "MRR", "ndcg_at_10": "nDCG at 10"}
_MOST_POINTS = 3 * 2048  # enough for more intervals than a plot has pixels across; the plot thins what is left


def curves_svg(title: str, curves: Chunked, per: str) -> str:
    """Plot the curves as SVG: any leading metrics, the losses, the other metrics, and the learning rate last."""
    leading = [_panel_of(name) for name in LEADING_SCORES]
    panels: dict[str, list[Series]] = {title: [] for title in (*leading, _LOSS, _PARTS, _PENALTIES)}
    for name, chunks in sorted(curves.items(), key=lambda curve: (_panel_of(curve[0]) == _RATE, curve[0])):
        points = at_most(_MOST_POINTS, chunks)
        panels.setdefault(_panel_of(name), []).append(Series(name, points[per], points["value"]))
    if len(panels[_PARTS]) == 1:
        del panels[_PARTS]  # a lone loss has the shape of the sum
    shown = [
        # Validation has the second colour everywhere, as it has beside the training loss.
        Panel(name, series, log=name in _ON_LOG_AXES, first_colour=int(series[0].name.startswith("validation/")))
        for name, series in panels.items()
        if series
    ]
    return plot_svg(title, per, shown or [Panel(_LOSS, [])])


def _panel_of(name: str) -> str:
    match name.split("/", 2):
        case ["learning_rate", *_]:
            return _RATE
        case [_, "loss"]:
            return _LOSS
        case [_, "loss", _]:
            return _PARTS
        case [_, "penalty", _]:
            return _PENALTIES
        case _:
            metric = name.removeprefix("validation/")
            return _METRIC_TITLES.get(metric, metric.replace("_", " ").capitalize())
