"""What one compiled model tells its user: each warning once, at the user's own line."""

import inspect
import traceback
import warnings
from collections.abc import Hashable, Sequence

from torch_tpu.backend.module_paths import is_the_users
from torch_tpu.compiler.pipeline import HostOp
from torch_tpu.ir.errors import TpuError

_MOST_WARNED, _MOST_REFUSED = 5, 20  # host ops that one message lists
_SPELL = "torch_tpu.register_decomposition spells an op with supported ones."


class Notices:
    """If `strict`, an op on the host is an error."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._said: set[Hashable] = set()

    def say_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            _warn(message)

    def forget(self, *topics: Hashable) -> None:
        self._said.difference_update(topics)

    def refuse_if_strict(self, host_ops: Sequence[HostOp]) -> None:
        if host_ops and self.strict:
            listed = "".join(f"  {op}\n" for op in host_ops[:_MOST_REFUSED])
            remedy = f'Replace them, or pass fallback="warn" to run them on the host. {_SPELL}'
            raise TpuError(f"These cannot run on the device:\n{listed}{remedy}")

    def report(self, host_ops: Sequence[HostOp]) -> None:
        self.refuse_if_strict(host_ops)
        if unsaid := [op for op in host_ops if op.reason not in self._said]:
            self._said.update(op.reason for op in unsaid)
            listed = "; ".join(map(str, unsaid[:_MOST_WARNED]))
            more = f"; and {len(unsaid) - _MOST_WARNED} more" if len(unsaid) > _MOST_WARNED else ""
            _warn(f"running on the host: {listed}{more}. torch_tpu.explain lists them all. {_SPELL}")


def _warn(message: str) -> None:
    """Python shows a warning once for each line, so at a line of ours it would hide a second model's."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    level = next((level for level, file in enumerate(files, 1) if is_the_users(file)), 1)
    warnings.warn(f"torch_tpu: {message}", stacklevel=level)
