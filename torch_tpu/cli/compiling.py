"""A model on its way to a program: loaded, given its shapes and options, calibrated and exported."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

import torch_tpu
from torch_tpu.backend.containers import tensors_in
from torch_tpu.backend.entry import backend
from torch_tpu.backend.session import session_of
from torch_tpu.cli import output, ranks
from torch_tpu.cli.feed import Feed, shown_batches
from torch_tpu.cli.inputs import with_given_shapes
from torch_tpu.cli.models import blaming_user, load_model
from torch_tpu.cli.options import CompileOptions, ModelOptions, PortOptions
from torch_tpu.cli.samples import Samples
from torch_tpu.compiler.config_file import read_config
from torch_tpu.compiler.options import parse_options
from torch_tpu.frontend.tracer import widened
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.precisions import FLOATS
from torch_tpu.program import Program
from torch_tpu.quant.calibration.ranges import METHODS
from torch_tpu.quant.calibration.table import CalibrationTable
from torch_tpu.tools.stages import Stages

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Compiling:
    """`options` are those of torch.compile, and `table` is the calibration in force."""

    def __init__(self, name: str, feed: Feed, model: ModelOptions, flags: CompileOptions) -> None:
        self.feed, self.flags, self.options = feed, flags, _options(flags)
        self.table: CalibrationTable | None = None
        if "calibration" in self.options:
            self.table = self.options["calibration"] = CalibrationTable.load(self.options["calibration"])
        self.policy = parse_options(self.options).policy
        self.source = load_model(name, model.weights)
        given = with_given_shapes(self.source.inputs, self.source.optional, model.input_shape or ())
        self.inputs = feed.completed(given, self.source.optional, flags.calibrate_on)

    @property
    def samples(self) -> Samples:
        return self.feed.samples(self.inputs)

    @property
    def calibration_samples(self) -> Samples | None:
        given = self.flags.calibrate_on or self.feed.options.samples
        return self.feed.samples(self.inputs, self.flags.calibrate_on) if given else None

    @property
    def needs_ranges(self) -> bool:
        precisions = {self.policy.precision, *(precision for _, precision in self.policy.overrides)}
        return self.table is None and not precisions <= set(FLOATS) and not self._is_quantised

    def arguments(self, arrays: Sequence[np.ndarray]) -> Arguments:
        pairs = zip(self.inputs, arrays, strict=True)
        return self.source.arguments({x.name: torch.tensor(y, dtype=getattr(torch, str(x.dtype))) for x, y in pairs})

    def example(self, index: int = 0) -> Arguments:
        """A batch of the samples. With none, noise for floats, and ones for integers, which suit ids and masks."""
        if samples := self.samples if self.feed.options.samples else self.calibration_samples:
            return self.arguments(samples.batch(index).arrays)
        rng = np.random.default_rng(0)
        return self.arguments(
            [rng.random(x.sizes) if "float" in str(x.dtype) else np.ones(x.sizes) for x in self.inputs]
        )

    def eager(self, arguments: Arguments) -> Any:
        remedy = f"Check that it takes {', '.join(map(str, self.inputs))}; --input-shape sets shapes and dtypes."
        with blaming_user("The model", remedy), torch.no_grad():
            return self.source.module(*arguments[0], **arguments[1])

    @cached_property
    def uncalibrated(self) -> Any:
        """The compiled model, once eager has shown that a failure would not be the model's own."""
        compiled = torch.compile(self.source.module, backend=backend, options=self.options)
        with _restoring(compiled):
            self.eager(self.example())
        return compiled

    @property
    def compiled(self) -> Any:
        self.ensure_ranges()
        return self.uncalibrated

    def ensure_ranges(self) -> None:
        """Calibrates, if need be. A model is never left in float for want of samples."""
        if self.needs_ranges and (samples := self.calibration_samples):
            self.calibrate(samples)
        elif self.needs_ranges:
            raise TpuError(
                "Integers need each tensor's range. Give --samples to calibrate on, a table with --calibration, "
                "or --precision f32."
            )

    def results(self, arrays: Sequence[np.ndarray], *, on_device: bool) -> list[np.ndarray]:
        """Every tensor that the model returns for one batch, from its initial state."""
        args, kwargs = self.arguments(arrays)
        with _restoring(self.compiled if on_device else self.uncalibrated), torch.no_grad():
            result = self.compiled(*args, **kwargs) if on_device else self.eager((args, kwargs))
        if not (found := [widened(y).numpy() for _, y in tensors_in(result)]):
            raise TpuError("The model returns no tensor. Return its results.")
        return found

    @cached_property
    def _is_quantised(self) -> bool:
        """Whether the model's own quantisers leave nothing to calibrate."""
        args, kwargs = self.example()
        trained = Stages(self.uncalibrated, args, kwargs).is_trained
        try:
            return trained and not torch_tpu.explain(self.uncalibrated, *args, **kwargs).gaps
        except TpuError:  # for want of a table; any other cause will come up again
            return False

    def calibrate(self, samples: Samples | None) -> CalibrationTable:
        """On noise, if there are no samples. That says nothing of accuracy, so it is not checked."""
        compiled, method = self.uncalibrated, self.flags.method or "auto"
        if not samples:
            session_of(compiled).settings = replace(session_of(compiled).settings, fidelity=None)
        with _restoring(compiled), torch_tpu.calibrate(compiled, method=method) as table, torch.no_grad():
            for args, kwargs in self._calls(samples) if samples else [self.example()]:
                compiled(*args, **kwargs)
        self.table = table
        return table

    def _calls(self, samples: Samples) -> Iterator[Arguments]:
        return (self.arguments(batch.arrays) for batch in shown_batches(samples, "Calibrating", *ranks.share()))

    def configure(self, **changes: Any) -> None:
        """Changes fields of the policy, and keeps what has been traced."""
        session_of(self.uncalibrated).configure(**changes)

    def batch_for_tuning(self, arrays: Sequence[np.ndarray]) -> Any:
        """As `refine` and `search_precision` take one."""
        args, kwargs = self.arguments(arrays)
        if args and kwargs and self.source.nesting is not None:
            raise TpuError("Tuning cannot mix positional and keyword inputs. Export the model with positional ones.")
        return {**dict(zip((x.name for x in self.inputs), args, strict=False)), **kwargs} if kwargs else args

    def stages(self, index: int = 0, calibrated: bool = True) -> Stages:
        compiled = self.compiled if calibrated else self.uncalibrated
        return Stages(compiled, *self.example(index), self.source.onnx_path)

    def export(self, ports: PortOptions) -> Program:
        preprocessing, pixels = self.feed.preprocessing, None
        if ports.pixel_input is not None:
            if ports.pixel_input.lower() not in ("nhwc", "nchw"):
                raise TpuError(f"--pixel-input {ports.pixel_input} is no layout. Give nhwc or nchw.")
            pixels = {"mean": preprocessing.mean, "std": preprocessing.std, "layout": ports.pixel_input}
        compiled, (args, kwargs) = self.compiled, self.example()
        with output.working("Compiling"):
            return torch_tpu.export(
                compiled,
                *args,
                cut_at=ports.cut_at or None,
                pixel_input=pixels,
                integer_inputs=ports.integer_inputs,
                integer_outputs=ports.integer_outputs,
                **kwargs,
            )


def _restoring(compiled: Any) -> AbstractContextManager[Any]:
    """A model may keep state between calls, and its program must start from the state that it was built with."""
    return session_of(compiled).snapshot((), {})


def _options(flags: CompileOptions) -> dict[str, Any]:
    options = {} if flags.config is None else read_config(flags.config)
    if flags.method is not None and flags.method not in METHODS:
        raise TpuError(f"--method {flags.method} is unknown. {suggestion(flags.method, METHODS)}")
    if flags.calibrate_on and flags.calibration:
        raise TpuError("--calibration gives a table, and --calibrate-on would make another. Give one of them.")
    if flags.calibrate_on:
        options.pop("calibration", None)
    named = ("target", "precision", "scheme", "objective", "calibration")
    options |= {key: value for key in named if (value := getattr(flags, key)) is not None}
    if flags.fidelity is not None:
        options["fidelity"] = _fidelity(flags.fidelity)
    if flags.method and "calibration" in options:
        raise TpuError("--method applies to a new calibration. Choose a table's ranges again with `torch-tpu table`.")
    for text in flags.override or ():
        pattern, _, precision = text.rpartition("=")
        if not pattern:
            raise TpuError(f"--override {text} has no glob or no precision. Write it as 'layer4.*=bf16'.")
        kept = {key: value for key, value in options.get("overrides", {}).items() if key != pattern}
        options["overrides"] = {**kept, pattern: precision}
    return options


def _fidelity(text: str) -> float | bool:
    try:
        return text.lower() != "none" and float(text)
    except ValueError:
        raise TpuError(f"--fidelity {text} is no number. Give a centred cosine such as 0.99, or none.") from None
