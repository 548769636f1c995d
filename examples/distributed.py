"""The training example on several ranks. Each calibrates on its own shard, and all get the table of the whole data.

torchrun --nproc-per-node 2 examples/distributed.py
"""

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from training import accuracy, digits, network, train_epoch

import torch_tpu


def main():
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(rank)
    train_x, train_y, test_x, test_y = digits()
    share = len(train_x) // ranks  # equal shares, so that every rank takes the same number of steps
    x, y = train_x[rank::ranks][:share], train_y[rank::ranks][:share]

    model = network()
    compiled = torch.compile(DistributedDataParallel(model), backend="tpu")
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for epoch in range(1, 4):
        train_epoch(compiled, optimiser, x, y)
        for buffer in model.buffers():  # each rank's last step left it its own BatchNorm statistics
            distributed.broadcast(buffer, 0)
        compiled.eval()
        with torch_tpu.calibrate(compiled), torch.no_grad():  # the ranks merge as they leave the block
            compiled(x[:128])
        eager, device = accuracy(model, test_x, test_y), accuracy(compiled, test_x, test_y)
        print(f"epoch {epoch}, rank {rank}: eager f32 {eager:.1%}, device int8 {device:.1%}\n", end="", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
