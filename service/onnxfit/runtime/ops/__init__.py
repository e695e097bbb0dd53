"""The operators, one module for each family. Importing this package registers them all."""

from onnxfit.runtime import adapter
from onnxfit.runtime.ops import (  # noqa: F401
    activations,
    arithmetic,
    batch_normalisation,
    casts,
    control_flow,
    convolution,
    creation,
    cumulative,
    dropout,
    gathering,
    layout,
    linear_algebra,
    logic,
    normalisation,
    padding,
    pooling,
    ranking,
    recurrent,
    reductions,
    regions,
    resize,
    sampling,
    scattering,
    sequences,
    shapes,
)

adapter.register_trusted_converters()
adapter.load_plugins()  # last, so that a plugin's operator replaces any other
