"""Small planned programs for tests of the file format, the exporters and the diagnostics."""

import dataclasses
import functools

from tests import graphs
from tests.graph_maker import U8, GraphMaker
from torch_tpu.ir.errors import TpuError, VerifyError
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.target import Target
from torch_tpu.ir.tensors import F32
from torch_tpu.lowering.planning import plan

HOSTILE_NAMES = (
    "<script>document.title='hacked'</script>",
    "=1+1",
    "../x",
    "*/ #error /*",
    '"><img src=x onerror=alert(1)>',
    "a\nb\x1b[2J\\",
    "??/",
    "层%41{{7*7}}",
)


@functools.cache
def random_executable(seed, floats=False, kinds=None, length=8, levels=None):
    """On a random small target, with more local memory if the graph needs it."""
    graph, target = graphs.random_graph(seed, floats, length, kinds), graphs.random_target(seed, levels)
    try:
        return plan(graph, target)
    except VerifyError:
        raise
    except TpuError:
        return plan(graph, Target.preset("mcu" if len(target.memories) == 3 else "tiny"))


def small_cnn(names=(), dtype="float32"):
    """Takes 1×3×12×12, channels first, through eight ops to ten logits. `names` renames the ops and their outputs."""
    maker = GraphMaker(1)
    x = maker.conv(maker.input((1, 12, 12, 3), U8, dtype), 24, (3, 3), relu=True)
    x = maker.add(x, maker.conv(maker.conv(x, 24, (3, 3), groups=24), 24, (1, 1)))
    x = maker.reshape(maker.reduce(maker.pool(x, "max", (2, 2), stride=2), "sum", (1, 2)), (1, 24))
    graph = maker.finish([maker.conv(x, 10, kind=F32 if dtype == "float32" else U8)])
    for op, name in zip(graph.ops, names, strict=False):
        object.__setattr__(op, "name", name)
        object.__setattr__(op.output, "name", name)
    image = dataclasses.replace(
        graph.inputs[0], name=names[0] if names else "image", shape=(1, 3, 12, 12), order=(0, 2, 3, 1)
    )
    logits = dataclasses.replace(graph.outputs[0], name=names[3] if names else "logits", dtype=dtype)
    return Graph((image,), graph.ops, (logits,))


@functools.cache
def planned_cnn(names=(), dtype="float32", target="tiny"):
    """With so little local memory that it needs tiles."""
    return plan(small_cnn(names, dtype), Target.preset(target).with_local_memory("5 KiB"))
