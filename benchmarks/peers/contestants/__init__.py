"""Each module has `rounds(case, ...)`, which yields a `Round` whenever it is asked, or raises `Unable`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Contestant:
    title: str
    module: str
    arguments: tuple = ()
    cache: str | None = None  # the folder of its compiled code, if it compiles
    tolerance: float = 0.0  # of its loss, where the workload's own is less


BASELINE = "eager"
CONTESTANTS = {
    BASELINE: Contestant("Hand-written torch loop", "torch_loop", (False,)),
    "compile": Contestant("The same under `torch.compile`", "torch_loop", (True,), "cache-torch"),
    "jax": Contestant("JAX, one `lax.scan` an epoch", "jax_scan", cache="cache-jax"),
    # On MiniLM its loss is 0.25% from torch's after a few steps.
    "ort": Contestant("onnxruntime-training", "ort_training", tolerance=1e-2),
    "off": Contestant("onnxfit, `compile: off`", "trainer", ("off",)),
    "on": Contestant("onnxfit, `compile: on`", "trainer", ("on",), "cache"),
    "api": Contestant("onnxfit, `compile: on`, through the API", "service", cache="cache"),
}
