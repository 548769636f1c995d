"""`calibrate`: runs the user's own loop with observers in place."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from torch_tpu.backend.observations import Collector
from torch_tpu.backend.session import Session, session_of
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.quant.calibration.contents import Contents, merge_observations
from torch_tpu.quant.calibration.observer import Observation
from torch_tpu.quant.calibration.ranges import METHODS
from torch_tpu.quant.calibration.table import CalibrationTable


def calibrate(
    compiled: Any, *, method: str = "auto", distributed: bool = True
) -> AbstractContextManager[CalibrationTable]:
    """A block in which calls to `compiled` return float results and record ranges. After it, calls run in integers.

    Each block starts afresh. One that raises, sees no batch or runs in train mode keeps the previous table. In a
    torch.distributed job every rank must enter the block, and all leave with the table of all their data, unless
    `distributed` is false.
    """
    if not isinstance(method, str) or method not in METHODS:
        raise TpuError(f"Unknown calibration method: {method!r}. {suggestion(method, METHODS)}")
    return _calibrating(session_of(compiled), method, distributed)


@contextmanager
def _calibrating(session: Session, method: str, distributed: bool) -> Iterator[CalibrationTable]:
    collector = Collector()

    def contents() -> Contents:
        if collector.failure:
            raise collector.failure
        if not collector.batches:
            raise TpuError(
                "Calibration saw no batch, so the previous calibration, if any, stands. "
                "Call the compiled model inside the block."
            )
        digest = session.check_weights()
        names = session.names() if digest else collector.names or session.names()
        return Contents.of(collector.observations, method, names.structure(), digest or names.digest())

    with session.lock:
        if session.collector:
            raise TpuError("This model is already being calibrated. Leave that block before opening another.")
        session.check_weights()
        session.collector = collector
    table, ranks = (
        CalibrationTable(contents),
        distributed and torch.distributed.is_available() and torch.distributed.is_initialized(),
    )
    try:
        try:
            yield table
        except Exception as error:
            collector.fail(f"Calibration stopped with {error!r}.")
            raise
        finally:
            session.collector = None
            if ranks:
                _merge_ranks(collector)
        table._source = contents()
        session.configure(calibration=table._source)
        session.table = table
    finally:
        session.configure()  # lets go of the observed graphs


def _merge_ranks(collector: Collector) -> None:
    """A rank that failed takes part too, so that the others raise and do not wait for it."""
    shares: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(shares, (collector.observations, collector.batches, collector.failure))
    merged: dict[str, Observation] = {}
    for rank, (observations, _, failure) in enumerate(shares):
        merge_observations(merged, observations)
        if failure and not collector.failure:
            collector.failure = TpuError(f"On rank {rank}: {failure}")
    collector.observations, collector.batches = merged, sum(batches for _, batches, _ in shares)
