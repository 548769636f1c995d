"""The `tpu` backend of torch.compile. Loading it installs the hook that gives each compiled model its own state."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from torch_tpu.backend import dynamo
from torch_tpu.backend.dynamo_graph import Segment
from torch_tpu.backend.first_sizes import Guess
from torch_tpu.backend.session import CURRENT, Session
from torch_tpu.compiler.config_file import settings_of
from torch_tpu.compiler.options import Settings
from torch_tpu.ir.errors import TpuError


def backend(module: fx.GraphModule, example_inputs: Sequence[Any], **_: Any) -> Callable[..., Any]:
    """Returns a lazy runner: the work depends on the model's state and on concrete shapes, which only a call has."""
    segment = Segment(module)

    def run(*args: Any) -> Any:
        call = CURRENT.get(None)
        if call is None:
            raise TpuError("The tpu backend was called outside torch.compile. Use torch.compile(model, backend='tpu').")
        return call.run(segment, args + segment.lifted)

    return run


def _wrap(settings: Settings, compilation: dynamo.Compilation) -> Any:
    session, eager = Session(settings, compilation), compilation.eager

    def entry(*args: Any, **kwargs: Any) -> Any:
        if dynamo.is_traced():  # the outer compiler takes over
            return eager(*args, **kwargs)
        return session.call(args, kwargs)

    entry._tpu = session  # type: ignore[attr-defined]
    return entry


def _guess() -> Guess | None:
    call = CURRENT.get(None)
    return call.guess if call and not call.visits else None


dynamo.install(backend, settings_of, _wrap, _guess)
