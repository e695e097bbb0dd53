"""The compiler lays out memory by what a trace says of each result, so the real ones must be the same."""

from torch import fx
from torch.utils._pytree import tree_leaves


class _Checked(fx.Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        if getattr(node.target, "namespace", None) == "onnxfit":
            for real, outline in zip(tree_leaves(result), tree_leaves(node.meta["val"]), strict=True):
                assert (real.shape, real.stride(), real.dtype) == (outline.shape, outline.stride(), outline.dtype)
        return result


def assert_outlines_fit(traced, tensors):
    _Checked(traced).run(*tensors)
