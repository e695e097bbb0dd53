"""The operators, one module for each family. Importing this package registers them all."""

from onnxfit.runtime import plugins
from onnxfit.runtime.ops import (  # noqa: F401
    activations,
    control_flow,
    creation,
    elementwise,
    indexing,
    layout,
    linear_algebra,
    losses,
    padding,
    quantisation,
    random,
    reductions,
    rounding,
    sequences,
    shapes,
    signals,
)
from onnxfit.runtime.ops.attention import attention, linear_attention, rotary  # noqa: F401
from onnxfit.runtime.ops.contrib import fused_attention, fused_layers, fused_normalisation, pre_standard  # noqa: F401
from onnxfit.runtime.ops.ml import features, models, svms, trees  # noqa: F401
from onnxfit.runtime.ops.normalisation import batch_normalisation, normalisation  # noqa: F401
from onnxfit.runtime.ops.recurrent import layers  # noqa: F401
from onnxfit.runtime.ops.spatial import convolution, pooling, regions, resize, sampling  # noqa: F401

plugins.load_plugins()  # last, so that a plugin's operator replaces any other
