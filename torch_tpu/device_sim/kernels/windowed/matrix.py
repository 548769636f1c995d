"""Launches convolutions and matrix products: chooses each one's loop, and lays out its record and scratch."""

import math
from collections.abc import Sequence

import numpy as np

from torch_tpu.device_sim.codegen.isa import Isa
from torch_tpu.device_sim.codegen.jit import kernel
from torch_tpu.device_sim.codegen.values import LANES
from torch_tpu.device_sim.kernels.epilogue import BATCH, Epilogue, finish_panels, finish_rows
from torch_tpu.device_sim.kernels.launch import (
    SLACK,
    Follower,
    Launch,
    Launcher,
    Lookahead,
    local,
    merged_axes,
)
from torch_tpu.device_sim.kernels.storage import INT32_MAX
from torch_tpu.device_sim.kernels.windowed import staging, winograd
from torch_tpu.device_sim.kernels.windowed.products import EVEN_BLOCK_PIXELS, THIN_ROWS, Loop, Product, multiply
from torch_tpu.device_sim.kernels.windowed.staging import Weights, element_bytes
from torch_tpu.device_sim.kernels.windowed.windows import (
    COPY_BYTES,
    Axis,
    Channels,
    Geometry,
    WindowPlan,
    aligned,
    window_geometry,
)
from torch_tpu.ir.commands import Compute
from torch_tpu.ir.ops import Conv, MatMul
from torch_tpu.ir.packing import PANEL, panel_layout
from torch_tpu.ir.tensors import DType, TensorType

_CHUNK_PIXELS = 288
_CHUNK_BYTES = 320 * 1024  # of staged inputs, which should stay in the second-level cache
_FEWEST_CHUNK_PIXELS = 48
_NEAR_BYTES = 40 * 1024  # of a register tile's weights, which stay in the first-level cache
_SHORTEST_FLUSH = 32  # products; if 32 bits hold fewer, 64-bit sums are quicker


class _Setup:
    """What all of an op's tiles share."""

    def __init__(self, op: Conv | MatMul, isa: Isa, weight: TensorType, channels: int) -> None:
        x = op.inputs[0].type
        self.op, self.isa, self.channels, self.epilogue = op, isa, channels, Epilogue(op)
        self.flush = INT32_MAX // max(x.magnitude * weight.magnitude, 1) // 4 * 4 if self.epilogue.form.wide else 0
        self.mode = _mode(x, weight, isa, self.epilogue.form.wide, self.flush)
        if self.mode == "wide":
            self.epilogue, self.flush = Epilogue(op, wide=True), 0
        self.size = element_bytes(self.mode)
        self.gathers = op.depth > channels and (channels % 4 > 0 or channels < LANES)
        ready = x.dtype.itemsize == self.size and (self.mode == "quads" or x.zero_point == 0)
        self.stage_pixels = 0 if ready and not self.gathers else kernel(staging.stage_pixels, isa, x.dtype, self.mode)
        self.finish = kernel(finish_rows, isa, self.epilogue.form)
        batches = isa.panels == BATCH and op.output.shape[-1] >= BATCH * LANES
        self.finish_panels = kernel(finish_panels, isa, self.epilogue.form) if batches else 0
        even = self.mode == "quads" and isa.run == 1 and not (op.depth if self.gathers else channels) % 8
        far = isa.register_bits == 512 and op.depth * self.size * LANES * isa.panels > _NEAR_BYTES
        self.loop = Loop(self.mode, self.flush > 0, 2 if even or self.mode == "pairs" else 1, far)
        self.finishes_in_registers = isa.panels == BATCH and self.epilogue.form.narrow and not self.epilogue.form.wide
        padding = np.array(x.zero_point if self.mode == "quads" else 0, f"u{self.size}")
        self.padding = np.broadcast_to(padding, channels)
        self._last_weights: tuple[int, int] | None = None

    def launch(
        self,
        command: Compute,
        geometry: Geometry,
        outputs: Channels,
        stager: int,
        weights: Weights,
        place: Sequence[int],
        thin: DType | None = None,
    ) -> Launch:
        """`place` is the local address of the first panel's weights, and the bytes from one panel to the next."""
        op, x, size = self.op, self.op.inputs[0], self.size
        per_pixel = op.depth if self.gathers else self.channels * math.prod(axis.stride for axis in geometry.axes)
        chunk = min(max(_CHUNK_BYTES // (per_pixel * size), _FEWEST_CHUNK_PIXELS), _CHUNK_PIXELS)
        plan = WindowPlan(geometry, outputs, chunk, self._by_pixels(command, geometry.pixels), self.padding)
        panel_bytes = -(-op.depth // LANES) * LANES * LANES * size
        columns = plan.scratch + panel_bytes * self.isa.panels
        slab = columns + aligned(self.gathers * plan.chunk * (op.depth * size + COPY_BYTES) + SLACK)
        slab_bytes = math.prod(axis.inputs for axis in geometry.axes) * self.channels * size if self.stage_pixels else 0
        product = Product(
            stage_pixels=self.stage_pixels,
            stage_weights=stager,
            finish=self.finish,
            finish_panels=self.finish_panels,
            channels=self.channels,
            zero_point=x.type.zero_point,
            group_stride=self.channels * x.dtype.itemsize,
            output_itemsize=op.output.dtype.itemsize,
            weights=place[0],
            panel_stride=place[1],
            flush_bytes=self.flush * size,
            staged_weights=plan.scratch,
            staged_panel_bytes=panel_bytes,
            columns=columns * self.gathers,
            slab=slab,
        )
        record = [*Lookahead(), *Follower(), *product, *weights, *self.epilogue.record(command), *plan.record]
        products = plan.vectors * -(-op.depth * size // 4)
        steps = -(-products // (self.isa.rows * self.isa.panels))
        loop = self.loop._replace(steps=size, far=False, thin=thin) if thin else self.loop
        # Threads may cut chunks down to a dozen pixels, and no further, so every piece holds a whole tile.
        whole_panels = outputs.lanes == LANES and not outputs.last % LANES and not outputs.width % LANES
        if self.finishes_in_registers and whole_panels and min(geometry.pixels, 2 * plan.chunk) >= EVEN_BLOCK_PIXELS:
            loop = loop._replace(form=self.epilogue.form)
        work, scratch = 4 * plan.vectors + (4 * products if thin else products // 2), slab + slab_bytes + SLACK
        return Launch(
            kernel(multiply, self.isa, loop),
            record,
            work,
            scratch,
            steps=steps,
            leads=0 if geometry.outer else len(Lookahead()),
        )

    def _by_pixels(self, command: Compute, pixels: int) -> bool:
        """Whether less would cross between the cores' caches if each thread took pixels, rather than panels.

        The threads shared the copying of new weights, so those lie in different caches. Old ones lie in all.
        Pixels are shared too where a thread's panels would not fill a register tile.
        """
        weights, previous = (command.parameters, command.origin[-1]), self._last_weights
        self._last_weights, outputs = weights, command.output.shape[-1]
        old = weights == previous and isinstance(self.op, Conv)
        return (
            old or outputs < 2 * self.isa.panels * LANES or pixels * (self.channels + outputs) > self.op.depth * outputs
        )


def _mode(x: TensorType, weight: TensorType, isa: Isa, wide: bool, flush: int) -> str:
    if x.dtype.is_float:
        return "real"
    if isa.quads and not wide and x.dtype is DType.U8 and weight.dtype in (DType.I4, DType.I8):
        return "quads"
    fit = all(kind.qmin - kind.zero_point >= -(2**15) and kind.qmax - kind.zero_point < 2**15 for kind in (x, weight))
    return "pairs" if fit and (not wide or flush >= _SHORTEST_FLUSH) else "wide"


def conv_launcher(op: Conv, isa: Isa) -> Launcher:
    setup, panel, dtype = _Setup(op, isa, op.weight.type, op.weight.shape[-1]), panel_layout(op), op.weight.dtype
    ready = panel.lanes == LANES and (dtype, setup.mode) in ((DType.I8, "quads"), (DType.F32, "real"))
    stager = 0 if ready else kernel(staging.stage_panel, isa, dtype, setup.mode)
    weights = Weights(op.depth, panel.lanes * panel.run * dtype.itemsize // (2 if dtype is DType.I4 else 1), 0)
    patches = winograd.Winograd(op, isa, setup.epilogue, weights.stride) if winograd.suits(op, isa) else None

    def launch(command: Compute) -> Launch:
        first = command.origin[-1]
        outputs = Channels(first, first + command.output.shape[-1], panel.width, panel.panels, panel.lanes)
        place = command.parameters + panel.epilogue_bytes, panel.nbytes
        geometry = window_geometry(op, command)
        if patches and winograd.pays(geometry):
            return patches.launch(command, geometry, outputs, place)
        if geometry.pixels <= THIN_ROWS and panel.lanes == LANES and not dtype.is_float:
            return setup.launch(command, geometry, outputs, 0, weights, place, thin=dtype)
        return setup.launch(command, geometry, outputs, stager, weights, place)

    return launch


def matmul_launcher(op: MatMul, isa: Isa) -> Launcher:
    kind = op.inputs[1].type
    setup = _Setup(op, isa, kind, op.depth)
    stager = kernel(staging.stage_rows if op.transposed else staging.stage_columns, isa, kind.dtype, setup.mode)

    def launch(command: Compute) -> Launch:
        (a, b), y = map(local, command.inputs), local(command.output)
        *batch, rows, columns = command.output.shape
        outer = merged_axes(batch, [side.strides[:-2] for side in (a, y, b)])
        geometry = Geometry(a.offset, y.offset, [Axis(rows, rows, a.strides[-2], y.strides[-2])], outer)
        outputs = Channels(0, columns, columns, -(-columns // PANEL), PANEL)
        place = b.offset, PANEL * (b.strides[-2] if op.transposed else kind.dtype.itemsize)
        return setup.launch(
            command, geometry, outputs, stager, Weights(op.depth, b.strides[-2], kind.zero_point), place
        )

    return launch
