"""The loop that a competent user writes: data on the device, shuffled batches, the optimizer's default flags."""

from functools import partial

import torch
from torch._dynamo.exc import TorchDynamoException

from benchmarks.peers import networks
from benchmarks.peers.rounds import Unable, time_epochs

_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
}


def rounds(case, compiled):
    torch.set_num_threads(case.threads)
    torch.backends.cudnn.allow_tf32 = False  # fp32 means the same as in onnxfit
    recipe, device = case.recipe, torch.device(case.device)
    network, criterion = networks.build(case.name).to(device), networks.LOSSES[recipe.loss]
    data = {name: torch.from_numpy(column).to(device) for name, column in case.data().items()}

    def loss_in_fp32(target, **inputs):
        return criterion(network(**inputs), target)

    def loss_in_bf16(**batch):
        with torch.autocast(device.type, torch.bfloat16):
            return loss_in_fp32(**batch)

    loss_of = loss_in_bf16 if recipe.precision == "bf16" else loss_in_fp32
    if compiled:
        loss_of = torch.compile(loss_of)  # the network and the loss, forward and backward

    def train_epoch(optimizer, batches):
        total = 0.0
        for rows in torch.from_numpy(batches).to(device):
            loss = loss_of(**{name: column[rows] for name, column in data.items()})
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()  # waits for the device, the update included
        return total / len(batches)

    options = dict(recipe.optimizer)
    make_optimizer = partial(_OPTIMIZERS[options.pop("kind")], lr=options.pop("learning_rate"), **options)
    while True:
        try:
            result = time_epochs(case, partial(train_epoch, make_optimizer(network.parameters())))
        except TorchDynamoException as error:
            raise Unable(f"torch could not compile it: {str(error).strip().splitlines()[0]}") from error
        result.device_bytes = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None
        yield result
        network.load_state_dict(networks.build(case.name).state_dict())
