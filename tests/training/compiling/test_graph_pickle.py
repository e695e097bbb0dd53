import io
import pickle

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from onnxfit.training.compiling import graph_pickle


def test_a_draw_with_no_tensor_argument_is_still_drawn_in_each_call():
    def noisy(x):
        return (torch.cat([x, torch.rand(3, dtype=torch.float32)]).sort().values.clone(memory_format=layout),)

    layout, x = torch.contiguous_format, torch.ones(2)
    graph = graph_pickle.loads(graph_pickle.dumps(make_fx(noisy, tracing_mode="fake")(x)))

    for seed in (1, 2):
        torch.manual_seed(seed)
        (found,) = graph(x)
        torch.manual_seed(seed)
        assert found.equal(*noisy(x))


def test_a_memory_format_needs_no_module_that_only_this_process_has():
    content = graph_pickle.dumps(make_fx(lambda x: x.clone(memory_format=torch.channels_last))(torch.ones(2, 3, 4, 5)))
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    Noting(io.BytesIO(content)).load()

    assert named <= {graph_pickle.__name__, "torch.fx.immutable_collections"}
    assert graph_pickle.loads(content)(torch.ones(2, 3, 4, 5)).stride() == (60, 1, 15, 3)
