"""The stock engine in the mode `serve`, with its own code for joining a weight group and loading.

The shared stand-in for the GPU says yes to both. This one runs the engine's `ModelRunner` methods
on the CPU, with a model that prints the sum of each tensor that it is given.
"""

import asyncio
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[3] / "shared" / "engines"))

import run_tokenspeed as stock
import torch
from tokenspeed.runtime.execution import model_runner

METHODS = {
    "InitWeightsUpdateGroupReqInput": "init_weights_update_group",
    "UpdateWeightsFromDistributedReqInput": "update_weights_from_distributed",
    "DestroyWeightsUpdateGroupReqInput": "destroy_weights_update_group",
}


class TorchWithoutGpu:
    cuda = SimpleNamespace(set_device=id, synchronize=id)

    def device(self, name):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def build_device(global_rank, **options):
    def load_weights(tensors):
        for name, tensor in tensors:
            sys.stdout.write(f"LOADED {global_rank} {name} {tensor.sum().item():g}\n")
            sys.stdout.flush()

    def update_weights(_, request):
        return getattr(model_runner.ModelRunner, METHODS[type(request).__name__])(runner, request)

    runner = SimpleNamespace(global_rank=global_rank, gpu_id=0, _weight_update_pg=None)
    runner.model = SimpleNamespace(load_weights=load_weights)
    stock.Device.update_weights = update_weights
    return stock.build_device(**options)


# At module level, so that the spawned schedulers get it too.
model_runner.torch = TorchWithoutGpu()
stock.event_loop.build_device_side = build_device

if __name__ == "__main__":
    flags = ["--model", stock.model.folder(), *stock.FLAGS, *sys.argv[2:]]
    asyncio.run(stock.serve(stock.engine._launch_subprocesses(stock.prepare_server_args(flags))[0]))
