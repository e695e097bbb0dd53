"""Runs exported graphs as a user would: in onnxruntime, with its own optimisations on."""

import numpy as np
import onnxruntime


def runner(content):
    """A function from inputs to outputs, both by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(content, options)
    names = [each.name for each in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def assert_close(found, wanted):
    """`wanted` holds tensors, for every output."""
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        np.testing.assert_allclose(found[name], tensor.detach().numpy(), rtol=1e-4, atol=2e-6, err_msg=name)
