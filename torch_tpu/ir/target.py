"""A chip: its memories, rates, rounding and precisions."""

from dataclasses import dataclass

PRECISIONS = ("int8", "int16", "w4a8", "bf16", "f16", "f32")
KIB, MIB, GIB = 2**10, 2**20, 2**30


@dataclass(frozen=True)
class Memory:
    """One flat byte array.

    `bytes_per_cycle` is the rate of its DMA engine, which makes every copy whose outer end is in this memory.
    """

    name: str
    size: int
    bytes_per_cycle: float


@dataclass(frozen=True)
class Target:
    """`memories` runs from DDR inwards to local memory, the only one that compute touches."""

    name: str
    memories: tuple[Memory, ...]
    lanes: int
    macs_per_cycle: int
    command_cycles: int = 64
    rounding: str = "half_up"
    precisions: tuple[str, ...] = PRECISIONS

    @property
    def local(self) -> Memory:
        return self.memories[-1]

    @staticmethod
    def preset(name: str) -> "Target":
        return PRESETS[name]


def _chip(name: str, lanes: int, lane_bytes: int, macs: int, dma: int) -> Target:
    return Target(name, (Memory("ddr", 4 * GIB, dma), Memory("local", lanes * lane_bytes, 4 * lanes)), lanes, macs)


PRESETS = {
    target.name: target
    for target in (
        _chip("large", 64, 256 * KIB, 16384, 64),
        _chip("edge", 32, 32 * KIB, 1024, 16),
        _chip("tiny", 8, 32 * KIB, 256, 4),
        Target("mcu", (Memory("l3", GIB, 1), Memory("l2", 1536 * KIB, 8), Memory("l1", 128 * KIB, 32)), 8, 64),
    )
}
