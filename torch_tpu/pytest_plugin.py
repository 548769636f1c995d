"""The pytest plugin: `--tpu-target`, and the `tpu` fixture.

Every suite in the environment loads this file, so it imports torch only once a test uses the fixture.
"""

import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import torch_tpu

if TYPE_CHECKING:
    from torch_tpu import Comparison, Target


class Tpu:
    """Compiles for the target that `--tpu-target` names, and leaves a report beside the test if parity fails."""

    def __init__(self, target: "Target", test: pytest.Item) -> None:
        self.target, self._test = target, test

    def compile(self, model: Any, calibrate_on: Iterable[Any] | None = None, **options: Any) -> Any:
        """A batch to calibrate on is a tensor, a tuple of arguments, or a dict of keywords. A tensor is one batch."""
        import torch

        options.setdefault("target", self.target)
        compiled = torch.compile(model, backend="tpu", options=options)
        if calibrate_on is not None:
            with torch_tpu.calibrate(compiled), torch.no_grad():
                for batch in [calibrate_on] if isinstance(calibrate_on, torch.Tensor | Mapping) else calibrate_on:
                    if isinstance(batch, Mapping):
                        compiled(**batch)
                    else:
                        compiled(*(batch if isinstance(batch, tuple | list) else (batch,)))
        return compiled

    def assert_parity(
        self,
        compiled: Any,
        /,
        *args: Any,
        min_cosine: float | None = None,
        min_euclidean: float | None = None,
        min_centred_cosine: float | None = None,
        **kwargs: Any,
    ) -> "Comparison":
        """As `torch_tpu.testing.assert_parity`."""
        __tracebackhide__ = True
        floors = {"min_cosine": min_cosine, "min_euclidean": min_euclidean, "min_centred_cosine": min_centred_cosine}
        try:
            return torch_tpu.testing.assert_parity(compiled, *args, **floors, **kwargs)
        except AssertionError as failure:
            if comparison := getattr(failure, "comparison", None):
                failure.add_note(self._report(compiled, comparison, args, kwargs))
            raise

    def _report(self, compiled: Any, comparison: "Comparison", args: Any, kwargs: Any) -> str:
        """A model in several programs is shown by its largest, beside the error of all."""
        from torch_tpu.backend.session import session_of

        contents, path = session_of(compiled).settings.policy.calibration, _report_path(self._test)
        try:
            program = max(torch_tpu.explain(compiled, *args, **kwargs).programs, key=lambda each: each.stats.cycles)
            path.parent.mkdir(parents=True, exist_ok=True)
            program.report(path, comparison, contents and torch_tpu.CalibrationTable(contents))
        except (torch_tpu.TpuError, OSError, ValueError) as error:
            return f"No report could be written: {error}"
        self._test.user_properties.append(("tpu_report", str(path)))
        return f"The report is {path}"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torch_tpu")
    group.addoption(
        "--tpu-target",
        action="append",
        metavar="TARGET",
        help="A preset or a TOML file for the tpu fixture (default: edge). Repeat it to run each such test on several.",
    )
    group.addoption(
        "--tpu-reports", metavar="FOLDER", help="Where failed parity tests leave reports (default: beside each)."
    )


def pytest_configure(config: pytest.Config) -> None:
    for name in config.getoption("tpu_target") or ():
        try:
            _target(name, config)
        except torch_tpu.TpuError as error:
            raise pytest.UsageError(f"--tpu-target: {error}") from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    names = metafunc.config.getoption("tpu_target") or ()
    if "tpu_target" in metafunc.fixturenames and len(names) > 1:
        metafunc.parametrize("tpu_target", names, indirect=True)


@pytest.fixture
def tpu_target(request: pytest.FixtureRequest) -> "Target":
    """The `Target` that --tpu-target names."""
    return _target(
        getattr(request, "param", None) or (request.config.getoption("tpu_target") or ["edge"])[0], request.config
    )


@pytest.fixture
def tpu(request: pytest.FixtureRequest, tpu_target: "Target") -> Tpu:
    """Has `compile(model, calibrate_on=batches, **options)`, `assert_parity(compiled, *args)` and `target`."""
    if (stale := _report_path(request.node)).is_file():
        stale.unlink()
    return Tpu(tpu_target, request.node)


def _target(name: str, config: pytest.Config) -> "Target":
    """A path starts from where pytest was run, wherever a test has moved to since."""
    from torch_tpu.ir.target import PRESETS, resolve_target

    path = config.invocation_params.dir / name
    return resolve_target(path if name not in PRESETS and path.is_file() else name)


def _report_path(test: pytest.Item) -> Path:
    """The digest keeps apart tests whose names differ only in what a file name cannot hold."""
    folder, name = test.config.getoption("tpu_reports"), re.sub(r"[^A-Za-z0-9_-]+", "_", test.name).strip("_")[:100]
    place = test.config.invocation_params.dir / folder if folder else test.path.parent
    return place / f"{name}.{zlib.crc32(test.nodeid.encode(errors='replace')):08x}.tpu.html"
