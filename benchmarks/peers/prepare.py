"""Writes the workloads' files and measures the machine, in a process of its own so that the parent stays small.

Usage: python -m benchmarks.peers.prepare FOLDER DEVICE THREADS WORKLOAD...
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks import _real_models
from benchmarks._machine import processor
from benchmarks.peers import limits, networks
from benchmarks.peers.case import Case
from benchmarks.peers.recipes import RECIPES

_MOST_WEIGHTS_COPIED = 10**6  # JAX is a peer on the small models only


def write_files(case):
    """Files from an earlier run are kept, unless the code that makes them has changed."""
    facts_file = case.files / "facts.json"
    sources = (Path(networks.__file__), Path(_real_models.__file__))
    made_from = [repr(case.recipe), torch.__version__, *(path.read_text() for path in sources)]
    digest = hashlib.sha256("".join(made_from).encode()).hexdigest()
    if facts_file.exists() and json.loads(facts_file.read_text())["digest"] == digest:
        return
    case.files.mkdir(parents=True, exist_ok=True)
    network = networks.build(case.name)
    data = network.data(case.recipe.rows, np.random.default_rng(0))
    np.savez(case.dataset, **data)
    network.export(case.files)
    if sum(each.numel() for each in network.parameters()) <= _MOST_WEIGHTS_COPIED:
        np.savez(case.weights, **{name: each.numpy() for name, each in network.state_dict().items()})
    batch = {name: torch.from_numpy(column[: case.recipe.batch_size]) for name, column in data.items()}
    flops = limits.flops_of_a_step(network, networks.LOSSES[case.recipe.loss], **batch)
    facts_file.write_text(json.dumps({"digest": digest, "flops": flops}))


def main(folder, device, threads, *names):
    torch.set_num_threads(int(threads))
    cases = [Case(name, RECIPES[name], Path(folder), device, int(threads)) for name in names]
    cases = [case for case in cases if case.recipe.precision == "fp32" or limits.has_bf16(device)]
    for case in cases:
        write_files(case)
    machine = {
        "name": processor() if device == "cpu" else f"{torch.cuda.get_device_name(device)}, {processor()}",
        "torch": torch.__version__,
        "peaks": {each: limits.peak_rate(device, each) for each in sorted({case.recipe.precision for case in cases})},
    }
    (Path(folder) / "machine.json").write_text(json.dumps(machine))


if __name__ == "__main__":
    main(*sys.argv[1:])
