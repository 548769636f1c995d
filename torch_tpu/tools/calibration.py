"""`calibrate`: runs the user's own loop with observers in place."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch

from torch_tpu.backend.kept_samples import KeptSamples
from torch_tpu.backend.observations import Collector
from torch_tpu.backend.session import Session, session_of
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.quant.calibration.contents import Contents, merge_attributes, merge_observations
from torch_tpu.quant.calibration.ranges import METHODS
from torch_tpu.quant.calibration.table import CalibrationTable
from torch_tpu.tools.fidelity.check import Check
from torch_tpu.tools.origins import origins

T = TypeVar("T")
_CONSTANT = (
    "every input of this calibration held one value throughout, so its ranges will not fit real data. "
    "Calibrate on real samples."
)


def calibrate(
    compiled: Any, *, method: str = "auto", distributed: bool = True
) -> AbstractContextManager[CalibrationTable]:
    """A block in which calls to `compiled` return float results and record ranges. After it, calls run in integers.

    On leaving, it runs a few of those calls in integers, and widens layers until they reach the option `fidelity`.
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
        found = Contents.of(collector.observations, method, names.structure(), digest or names.digest())
        return replace(found, origins=origins(session, found.entries), attributes=dict(collector.attributes))

    with session.lock:
        if session.collector:
            raise TpuError("This model is already being calibrated. Leave that block before opening another.")
        session.check_weights()
        session.collector = collector
    in_job = distributed and torch.distributed.is_available() and torch.distributed.is_initialized()
    table, gather = CalibrationTable(contents), _from_all_ranks if in_job else _alone
    try:
        try:
            yield table
        except Exception as error:
            collector.fail(f"Calibration stopped with {error!r}.")
            raise
        finally:
            session.collector = None
            if in_job:
                _merge_ranks(collector)
        observed = contents()
    finally:
        session.configure()  # lets go of the observed graphs
    kept, collector.kept = collector.kept, KeptSamples()
    check = Check(session, observed, kept, gather)
    table._source = check.table
    session.configure(calibration=check.table)
    session.table = table
    if collector.is_constant:
        session.notices.say_once("constant", _CONSTANT)
    check.conclude()


def _alone(value: T) -> list[T]:
    return [value]


def _from_all_ranks(value: T) -> list[T]:
    shares: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(shares, value)
    return shares


def _merge_ranks(collector: Collector) -> None:
    """A rank that failed takes part too, so that the others raise and do not wait for it."""
    names = ("observations", "attributes", "batches", "varied", "failure")
    shares = _from_all_ranks([getattr(collector, name) for name in names])
    collector.observations, collector.attributes, collector.batches = {}, {}, 0
    for rank, (observations, attributes, batches, varied, failure) in enumerate(shares):
        merge_observations(collector.observations, observations)
        merge_attributes(collector.attributes, attributes)
        collector.batches += batches
        collector.varied |= varied
        if failure and not collector.failure:
            collector.failure = TpuError(f"On rank {rank}: {failure}")
