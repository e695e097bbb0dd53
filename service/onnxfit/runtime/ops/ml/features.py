"""The preprocessing of ai.onnx.ml, on numbers. No signature has the attributes for text, so such nodes are refused."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.ir import ML
from onnxfit.graph.stored import Array
from onnxfit.runtime.ops.common import table
from onnxfit.runtime.registry import operator
from onnxfit.runtime.values import Unsupported


@operator("Scaler", domain=ML)
def scaler(x: Tensor, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Tensor:
    if x.dtype != torch.float64:
        x = x.float()
    rows = x.reshape(-1, max(len(offset), len(scale)))
    return ((rows - table(np.array(offset), rows)) * table(np.array(scale), rows)).float().reshape(x.shape)


@operator("Normalizer", domain=ML)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    if norm not in ("MAX", "L1", "L2") or x.ndim > 2:
        raise Unsupported(f"the norm {norm!r} on {x.ndim} axes")
    x = x.float()
    if norm == "MAX":
        size = x.amax(-1, keepdim=True)  # the signed maximum, not that of the magnitudes
    else:
        order = int(norm[1])
        size = torch.linalg.vector_norm(x, order, -1, keepdim=True)
    return x / size.masked_fill(size == 0, 1)


@operator("Imputer", domain=ML)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    imputed: Sequence[float]
    if x.is_floating_point():
        imputed, replaced = imputed_value_floats, replaced_value_float
    else:
        imputed, replaced = imputed_value_int64s, replaced_value_int64
    if len(imputed) != x.shape[min(1, x.ndim - 1)]:
        imputed = imputed[:1]  # as onnxruntime does
    rows = x.reshape(-1, len(imputed))
    missing = rows.isnan() if math.isnan(replaced) else rows == replaced
    return torch.where(missing, table(np.array(imputed), x).to(x.dtype), rows).reshape(x.shape)


@operator("Binarizer", domain=ML)
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x > threshold).to(x.dtype)


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(x: Tensor, *, cats_int64s: Sequence[int], zeros: int = 1) -> Tensor:
    """One-hot encode integer categories. Of a category that is listed twice, the last position counts.

    Where `zeros` forbids an unknown category, its row is NaN: raising an error would mean reading the device.
    """
    last_positions = {category: position for position, category in enumerate(cats_int64s)}
    is_last = np.array([last_positions[category] == position for position, category in enumerate(cats_int64s)])
    matches = (x.long().unsqueeze(-1) == table(np.array(cats_int64s, np.int64), x)) & table(is_last, x)
    if x.is_floating_point():
        matches = matches & x.isfinite().unsqueeze(-1)  # what these become as integers depends on the device
    if zeros:
        return matches.float()
    return matches.float() / matches.any(-1, keepdim=True)


@operator("LabelEncoder", domain=ML, since=2)
def label_encoder_of_lists(
    x: Tensor,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
) -> Tensor:
    """LabelEncoder before opset 4, where NaN matches no key."""
    keys, values = _array(keys_floats, keys_int64s), _array(values_floats, values_int64s)
    default = default_float if values_floats else default_int64
    return _look_up(x, keys[~np.isnan(keys)], values[~np.isnan(keys)], default)


@operator("LabelEncoder", domain=ML, since=4)
def label_encoder(
    x: Tensor,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",
    default_tensor: Array | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_tensor: Array | None = None,
) -> Tensor:
    keys = _array(keys_floats, keys_int64s) if keys_tensor is None else keys_tensor
    values = _array(values_floats, values_int64s) if values_tensor is None else values_tensor
    if keys.dtype.kind not in "if" or values.dtype.kind not in "if":
        raise Unsupported("text keys or values")
    if default_tensor is not None:
        default = default_tensor.item()
    elif values.dtype.kind == "f":
        default = default_float
    else:
        default = default_int64
    return _look_up(x, keys, values, default)


def _array(floats: Sequence[float], integers: Sequence[int]) -> Array:
    return np.array(floats, np.float32) if floats else np.array(integers, np.int64)


def _look_up(x: Tensor, keys: Array, values: Array, default: float) -> Tensor:
    """Map each element of `x` to its key's value, by bisection since a vocabulary may be large.

    Of equal keys, the first counts.
    """
    keys, firsts = np.unique(keys, return_index=True)  # NaN sorts last
    choices = np.append(values[firsts], np.array(default, values.dtype))
    numbers = keys[~np.isnan(keys)]
    x = x.detach()
    positions = torch.full_like(x, len(keys), dtype=torch.int64)
    if len(numbers):
        ordered = table(numbers, x)
        nearest = torch.searchsorted(ordered, x.contiguous()).clamp(max=len(numbers) - 1)
        positions = torch.where(ordered[nearest] == x, nearest, positions)
    if len(numbers) < len(keys):
        positions = positions.masked_fill(x.isnan(), len(numbers))
    like = x.new_empty(0, dtype=torch.float64 if values.dtype == np.float64 else torch.float32)
    return table(choices, like)[positions]


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    return torch.atleast_2d(x).index_select(-1, indices.reshape(-1))


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Concatenate the inputs, each cut or padded with zeros to its stated width."""
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        part = torch.atleast_2d(x).flatten(1).float()
        parts.append(F.pad(part, (0, width - part.shape[1])))
    return torch.cat(parts, 1)
