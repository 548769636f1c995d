"""One of two gloo ranks on loopback. Every table that it writes should equal the one from a single process."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import torch_tpu
from tests.harness import assert_near, small_cnn, tpu
from tests.planted import fragile


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(minutes=3), world_size=2, rank=rank)
    torch.manual_seed(0)
    model, batches = small_cnn(), [torch.randn(4, 3, 6, 6) * gain for gain in (1, 9, 2, 0.1, 3)]

    def calibrate(name, compiled, shard, **options):
        with torch_tpu.calibrate(compiled, **options) as table, torch.no_grad():
            for batch in shard:
                compiled(batch)
        table.save(folder / f"{name}-{rank}.table")
        return compiled(batches[0])

    outside = tpu(DistributedDataParallel(model))
    outside.train()(batches[rank]).sum().backward()
    gradients = [model.head.weight.grad.clone() for _ in range(2)]
    distributed.all_gather(gradients, model.head.weight.grad)
    assert torch.equal(*gradients)
    for buffer in model.buffers():
        distributed.broadcast(buffer, 0)

    expected = calibrate("alone", tpu(model.eval()), batches, distributed=False)
    shard = batches[rank::2]
    assert_near(calibrate("outside", outside.eval(), shard), expected, 0)
    assert_near(calibrate("inside", DistributedDataParallel(tpu(model)).eval(), shard), expected, 0)
    compiled = tpu(model)
    assert_near(calibrate("idle", compiled, batches * rank), expected, 0)

    torch.manual_seed(1)
    net, rows = fragile(), torch.randn(2, 64, 16)
    with torch_tpu.calibrate(widened := tpu(net)) as table:
        widened(rows[rank])
    tables = [None, None]
    distributed.all_gather_object(tables, table._text())
    assert tables[0] == tables[1] and '"widened"' in tables[0]

    with pytest.raises(torch_tpu.TpuError, match="NaN"):
        calibrate("failed", compiled, [batches[0] * (torch.nan if rank else 1)])
    assert_near(compiled(batches[0]), expected, 0)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
