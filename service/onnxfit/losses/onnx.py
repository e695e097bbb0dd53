"""A user's own loss, uploaded as an ONNX graph from the output and the target to a loss."""

from dataclasses import replace

import torch
from torch import Tensor

from onnxfit.losses.base import LossFunction, implements, on_values
from onnxfit.runtime.interpreter import RunOptions
from onnxfit.runtime.module import OnnxModule
from onnxfit.targets.loss_graphs import fit_loss_graph
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm


@implements("onnx")
class GraphLoss(LossFunction):
    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        assert pair.loss_graph is not None
        graph, target = fit_loss_graph(pair.loss_graph, pair)
        return replace(on_values(term), row_shape=pair.output.row_shape, graph=graph, target=target)

    def __init__(self, term: LossTerm, device: torch.device, absent: tuple[int, ...] = ()) -> None:
        super().__init__(term, device)
        assert term.graph is not None
        self._fitted = term.graph
        self.graph: OnnxModule = OnnxModule(term.graph.program, options=RunOptions(device, widen_halves=True))

    def elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        assert target is not None
        fitted, rows = self._fitted, output.shape[0]
        dtype = torch.float64 if fitted.output_dtype.itemsize == 8 else torch.float32
        (loss,) = self.graph({fitted.output_input: output.to(dtype), fitted.target_input: target}).values()
        if not fitted.is_per_row:
            return self.shared_out(loss, rows)
        loss = loss.reshape(rows, -1)
        return loss.sum(1) if self.spec.reduction == "sum" else loss.mean(1)

    def elements_per_row(self) -> int:
        return 1
