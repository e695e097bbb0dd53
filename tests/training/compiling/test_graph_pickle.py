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
