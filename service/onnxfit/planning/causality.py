"""Checks that a model which is to learn answers cannot see them before it predicts them."""

import numpy as np

from onnxfit.errors import InvalidSpec
from onnxfit.graph.quantised.rounding import rounds_activations
from onnxfit.graph.tokens import token_inputs
from onnxfit.runtime.batches import run_reference
from onnxfit.runtime.registry import is_random_in_inference
from onnxfit.targets.probing import ProbedOutput
from onnxfit.transformer_names import is_decoder

_ROUNDING = 1e-2  # of how much the changed token's own scores move


def check_is_causal(output: ProbedOutput) -> None:
    """Refuse an encoder, whose loss would fall to nothing by copying: its first token must not see its second."""
    probe, program = output.probe, output.probe.model.program
    inputs = token_inputs(probe.model)
    is_noisy = rounds_activations(program) or any(map(is_random_in_inference, program.graph.walk()))
    if inputs is None or is_decoder(program.graph.inputs) or is_noisy or output.reading.layout or not output.row_shape:
        return
    feeds = {name: feed.take(probe.dataset, np.zeros(1, np.int64)) for name, feed in probe.binding.rows.items()}
    changed = feeds[inputs.ids.name].copy()
    changed.flat[1] = int(changed.flat[1] == 0)
    scores = []
    for fed in (feeds, feeds | {inputs.ids.name: changed}):
        result = run_reference(probe.runner, probe.binding, fed, 1)[output.reading.name]
        scores.append(result.reshape(-1, output.row_shape[-1])[:2].astype(np.float64))
    first, second = np.abs(scores[1] - scores[0]).max(axis=1)
    if first > _ROUNDING * second > 0:
        raise InvalidSpec(
            "Chats and completions train a decoder, but this model's tokens see those that follow them, as an "
            "encoder's do. It would learn to copy the answers, and not to write them.",
            "not_a_decoder",
        )
