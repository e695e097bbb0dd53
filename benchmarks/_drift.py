"""Tables whose rows have drifted, and the ONNX files of models that were fitted on them.

A drift gives three tables, each with a column `target`: the old rows, the new rows, and new rows to test on.
"""

import numpy as np
import pandas as pd
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType as Floats
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import datasets

from onnxfit.graph.onnxruntime import open_session


def bundled(name):
    table = getattr(datasets, f"load_{name}")(as_frame=True).frame
    return table.set_axis([*(f"x{at}" for at in range(table.shape[1] - 1)), "target"], axis=1)


def red_wine(folder):
    table = pd.read_csv(folder / "winequality-red.csv", sep=";").drop_duplicates()
    return table.set_axis([*table.columns[:-1].str.replace(" ", "_"), "target"], axis=1)


def in_thirds(table, seed, drift=None):
    table = table.sample(frac=1, random_state=seed)
    old, new, test = (table[third::3] for third in range(3))
    return (old, drift(new), drift(test)) if drift else (old, new, test)


def miscalibrated(factor):
    """Every second instrument reads too high."""
    return lambda rows: rows.assign(**(rows[rows.columns[:-1:2]] * factor))


def moved_by_a_pixel(rows):
    images = rows.iloc[:, :-1].to_numpy().reshape(-1, 8, 8)
    moved = pd.DataFrame(np.roll(images, 1, axis=2).reshape(-1, 64), rows.index, rows.columns[:-1])
    return moved.assign(target=rows.target)


def bike_hires(folder, seed, new_rows, as_text=True):
    """A real drift: 3,000 hours of 2011 are the old rows, and 2012, with two thirds more hires, gives the new ones."""
    hours = pd.read_csv(folder / "bike-sharing.csv").sample(frac=1, random_state=seed)
    table = hours[["temp", "hum", "windspeed", "workingday"]].assign(hour=hours.hr, weather=hours.weathersit.clip(1, 3))
    if as_text:
        table = table.assign(hour=table.hour.map("h{}".format), weather=table.weather.map("w{}".format))
    table = table.assign(target=hours.cnt.astype(float))
    earlier, later = table[hours.yr == 0], table[hours.yr == 1]
    return earlier[:3000], later[:new_rows], later[-2000:]


def features_of(rows):
    """A frame if any column is text, and else one array."""
    features = rows.drop(columns="target")
    return features if len(features.select_dtypes("number").columns) < features.shape[1] else np.float32(features)


def as_onnx(fitted, features):
    """By the converter that the library's users take."""
    library = type(fitted).__module__.partition(".")[0]
    if library in ("xgboost", "lightgbm"):
        convert = convert_xgboost if library == "xgboost" else convert_lightgbm
        return convert(fitted, initial_types=[("X", Floats([None, features.shape[1]]))]).SerializeToString()
    if isinstance(features, np.ndarray):
        return to_onnx(fitted, features[:1]).SerializeToString()
    numbers = features.select_dtypes("number")
    types = [(name, (FloatTensorType if name in numbers else StringTensorType)([None, 1])) for name in features]
    return to_onnx(fitted, initial_types=types).SerializeToString()


def predictions_of(model, rows):
    """By onnxruntime: numbers, or each class's probability."""
    features = features_of(rows)
    if isinstance(features, np.ndarray):
        feeds = {"X": features}
    else:
        numbers = features.select_dtypes("number")
        feeds = {name: features[[name]].to_numpy(np.float32 if name in numbers else object) for name in features}
    found = open_session(model).run(None, feeds)[-1]
    return np.array([list(row.values()) for row in found]) if isinstance(found, list) else found


def skill(predictions, rows):
    """One less the squared error over a constant guess's: the R² of numbers, and the Brier skill of probabilities."""
    truth, predictions = rows.target.to_numpy(), predictions.reshape(len(rows), -1)
    truth = truth[:, None] if predictions.shape[1] == 1 else truth[:, None] == np.arange(predictions.shape[1])
    return 1 - np.square(predictions - truth).mean() / truth.var(axis=0).mean()
