"""The state of one compiled model, and of one call to it."""

import threading
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from torch_tpu.backend import dynamo, first_sizes
from torch_tpu.backend.containers import tensors_in
from torch_tpu.backend.drift import InputWatch, changed_attributes
from torch_tpu.backend.dynamo_frames import CUT
from torch_tpu.backend.dynamo_graph import Captured, Context, Counts, Segment
from torch_tpu.backend.eager_gaps import Visit, eager_code
from torch_tpu.backend.eager_semantics import run_captured
from torch_tpu.backend.kept_samples import Recording
from torch_tpu.backend.module_paths import ModelNames, check_size, parameter_names, port_names, reachable, unwrapped
from torch_tpu.backend.observations import Collector
from torch_tpu.backend.plain_copies import Copies, Copy, warn_of_unconverted
from torch_tpu.backend.shape_cache import Site, Variant
from torch_tpu.backend.snapshot import Snapshot
from torch_tpu.backend.warn_once import Notices
from torch_tpu.compiler.options import Settings
from torch_tpu.compiler.pipeline import Compiled, HostOp, Ports, compile_graph, fold, observed
from torch_tpu.compiler.stage_text import dump_stages
from torch_tpu.frontend.roles import Roles
from torch_tpu.frontend.tracer import widened
from torch_tpu.fx_ir.graph import layer_of, with_bodies
from torch_tpu.ir.errors import TpuError, suggestion
from torch_tpu.ir.garbage import uncollected
from torch_tpu.quant.calibration.contents import Contents, merge_attributes
from torch_tpu.quant.calibration.table import CalibrationTable
from torch_tpu.quant.policy import matches
from torch_tpu.quant.weights.cache import WeightCache

CURRENT: ContextVar["Call"] = ContextVar("torch_tpu call")
MAX_IDLE_SITES = 32  # kept beside those of the latest call; the least recently used go first
_EXPORTED_TO_EVAL = "Export it in eval mode, or call torchao.quantization.pt2e.move_exported_model_to_eval(model)."
_GROWING = (
    "{} grows with each call, and each new length needs a program of its own, which is slow. Use a static cache: "
    'one of a fixed size, written with index_copy_. With transformers, pass cache_implementation="static" to generate.'
)
_TRANSFORMED = HostOp("torch.func", "a call under vmap, grad or another transform runs in eager")
_ALIASED = HostOp(
    "inputs", "an input that is written to shares memory with another, so its whole graph runs on the host"
)


def session_of(compiled: Any) -> "Session":
    """The state behind a compiled model or function, also inside a wrapper such as DistributedDataParallel."""
    while compiled is not None:
        if isinstance(session := getattr(dynamo.compiled_function(compiled), "_tpu", None), Session):
            return session
        compiled = compiled._modules.get("module") if isinstance(compiled, torch.nn.Module) else None
    raise TpuError("This was not compiled for the tpu backend. Pass what torch.compile(model, backend='tpu') returned.")


def _is_empty(call: "Call") -> bool:
    sizes = [x.numel() for _, x in tensors_in([call.args, call.kwargs])]
    return bool(sizes) and not any(sizes)


class Session:
    def __init__(self, settings: Settings, compilation: dynamo.Compilation) -> None:
        self.eager, self.compiled, _, compile_module = compilation
        self.root = dynamo.root_of(self.eager)
        if self.root is not None:
            check_size(self.root)
        self.lock = threading.RLock()
        self.sites: dict[Hashable, Site] = {}
        self.cache = WeightCache()
        self.states: set[str] = set()  # the model's tensors that its calls change, which are no weights
        self.collector: Collector | None = None
        self.table: CalibrationTable | None = None  # the one that `calibrate` last yielded, which `refine` adds to
        self.copies = Copies.of(self.root, self.eager, compile_module)
        self.notices = Notices(strict=settings.fallback == "error")
        self._audits: dict[Hashable, list[HostOp]] = {}
        self._digest: str | None = None
        self._layers: set[str] = set()
        self._classes = dynamo.ClassWatch()
        self._dumped = self._calls = 0
        self._settled = self._was_training = False
        self._by_caller = True
        # The module of a torch.export program has no modes: its `training` is always true, and `eval` raises.
        self._has_modes = self.root is not None and "eval" not in vars(self.root)
        self.settings = settings
        self.configure(overrides=settings.policy.overrides)

    def configure(self, **changes: Any) -> None:
        """Changes fields of the policy. Programs are built again when next needed."""
        if "overrides" in changes:
            changes["overrides"] = tuple((unwrapped(pattern), precision) for pattern, precision in changes["overrides"])
        with self.lock:
            self.settings = replace(self.settings, policy=replace(self.settings.policy, **changes))
            self._audits.clear()
            table = self.settings.policy.calibration
            self._old_table = bool(table and not any(entry.seen.readers for entry in table.entries.values()))
            if "calibration" in changes:
                self.notices.forget("weights", "input", "attribute", "constant", "fidelity")
            for site in list(self.sites.values()):
                for variant in list(site.variants.values()):
                    variant.compiled = variant.observed = variant.watch = None

    def names(self, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> ModelNames:
        if self.root is None:
            return ModelNames(reachable(self.eager, args, kwargs or {}))
        return ModelNames({"": self.root}, port_names(self.root, args, kwargs or {}))

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments, by what the model calls them."""
        ports, _ = getattr(self.root, "_tpu_ports", ((), ()))
        names = [*(ports or parameter_names(self.eager if self.root is None else self.root.forward))]
        names += [f"input_{number}" for number in range(len(names), len(args))]
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def snapshot(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Snapshot:
        """Of all that a call with these arguments may change."""
        copy = self.copy_for(args, kwargs)
        return Snapshot(copy.module if copy else self.root, self.eager, (args, kwargs))

    def check_weights(self, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> str:
        """Reads every weight in full, and forgets all that was compiled if any has changed. Returns their digest."""
        digest = self.names(args, kwargs).digest(self.states)
        with self.lock:
            self._was_training = False
            if digest != self._digest or not digest:
                self._forget_programs()
                if self.copies:
                    self.copies.forget()
            self._digest = digest
        return digest

    @property
    def is_training(self) -> bool:
        return self._has_modes and self.root is not None and self.root.training

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.perform(Call(self, args, kwargs))

    def perform(self, call: "Call") -> Any:
        if self.is_training:
            self.note_training(call)
            self._was_training = True
            return self.eager(*call.args, **call.kwargs)
        if torch._C._are_functorch_transforms_active():  # Dynamo would give up on the model for good
            self.notices.report([_TRANSFORMED])
            return self.eager(*call.args, **call.kwargs)
        if self._was_training:
            self.check_weights(call.args, call.kwargs)
        if (collector := self.collector) and not _is_empty(call):
            with collector.lock:
                collector.count(tensors_in([call.args, call.kwargs]))
                collector.names = collector.names or self.names(call.args, call.kwargs)
            call.recording = Recording(collector.kept) if self.settings.fidelity else None
        if not self._calls and self.root is None:
            warn_of_unconverted(reachable(self.eager, call.args, call.kwargs))
        self._calls += 1
        self._classes.alert_guards()
        self._follow_table()
        compiled: Any = self.compiled
        if copy := self.copy_for(call.args, call.kwargs):
            compiled, call.model_names = copy, copy.names
        before = None if self._settled or copy else call.names()
        tokens = CURRENT.set(call), CUT.set(None)
        try:
            result, cut = compiled(*call.args, **call.kwargs), CUT.get()
        finally:
            CURRENT.reset(tokens[0])
            CUT.reset(tokens[1])
        if call.recording:
            call.recording.finish({id(y) for _, y in tensors_in(result)})
        if not call.in_training:
            self._audit(call, result, cut, before)
        return result

    def copy_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Copy | None:
        """The plain copy that runs in place of a quantised model."""
        return self.copies.suiting(args, kwargs, self._forget_programs) if self.copies else None

    def _follow_table(self) -> None:
        """A table from before `readers` were kept names the ops after a graph break in its own way."""
        if (by_caller := bool(self.collector) or not self._old_table) != self._by_caller:
            self._by_caller = by_caller
            self.sites.clear()

    def note_training(self, call: "Call") -> None:
        call.in_training = True
        remedy = "Call model.eval() first." if self._has_modes or self.root is None else _EXPORTED_TO_EVAL
        if self.collector:
            raise self.collector.fail(f"Calibration needs eval mode, and the model is in train mode. {remedy}")
        if call.inspecting:
            raise TpuError(f"The model is in train mode, in which it runs on the host. {remedy}")
        self.notices.say_once(
            "training",
            "the model is in train mode, so it runs on the host in eager PyTorch. "
            "Calls in eval mode run on the device.",
        )

    def _audit(self, call: "Call", result: Any, cut: str | None, before: ModelNames | None) -> None:
        """Looks at a call that took a new path: what ran in eager, and which of the model's tensors it changed."""
        key = call.trail, cut
        self._settled = key in self._audits and not call.fresh
        if not self._settled:
            names = call.names()
            after = names if self.copies else self.names(call.args, call.kwargs)
            self.note_states(after.changed_since(before or names))
            self._classes = dynamo.ClassWatch(names.modules.values())
            self._check_overrides(names)
            self._audits[key] = eager_code([call.args, call.kwargs, names.held], call.visits, result, cut)
        call.host_ops += self._audits[key]
        if call.host_ops and not call.inspecting and not self.collector:
            self.notices.report(call.host_ops)

    def note_states(self, names: set[str]) -> None:
        if not names <= self.states:
            self.states |= names
            self._digest = self._digest and self.names().digest(self.states)

    def _check_overrides(self, names: ModelNames) -> None:
        paths = {"", *names.labels(), *self._layers}
        for pattern, _ in self.settings.policy.overrides:
            if not any(matches(pattern, path) for path in paths):
                choices = suggestion(pattern, names.labels() or sorted(self._layers))
                raise TpuError(f"The override {pattern!r} matches no module or layer. {choices}")

    def settings_for(self, call: "Call") -> Settings:
        """The settings, once the table is known to fit the model. Refinements of other weights are dropped."""
        table: Contents | None = self.settings.policy.calibration
        names = self.names(call.args, call.kwargs)
        if self._digest is None or self.root is None:  # a function may be passed another model each time
            self._digest = names.digest(self.states)
        if table is None:
            return self.settings
        if table.model and not {"", table.model} & {*names.structures()}:
            raise TpuError(
                "The calibration table comes from another model: their weights differ in name or shape. "
                "Calibrate this model."
            )
        if table.weights and self._digest not in ("", table.weights):
            dropped = ", and the result of refine is dropped" if table.refinements else ""
            self.notices.say_once(
                "weights",
                "the weights have changed since calibration. They are quantised again with the kept ranges"
                f"{dropped}. Calibrate again for the best accuracy.",
            )
            return replace(
                self.settings, policy=replace(self.settings.policy, calibration=replace(table, refinements={}))
            )
        return self.settings

    def site(self, call: "Call", segment: Segment, args: Sequence[Any]) -> Site:
        site = self.sites.get(call.trail)
        if site is None:
            site = self.sites.setdefault(call.trail, Site(segment, args, self.context(call), self.states, self.cache))
            self._drop_idle_sites()
        site.last_call = self._calls
        return site

    def context(self, call: "Call") -> Context:
        passed = {id(x) for _, x in tensors_in([call.args, call.kwargs])}
        computed = {id(y) for visit in call.visits for y in visit.results}
        return Context(call.names(), call.counts or Counter(), passed, computed, self._by_caller)

    def _drop_idle_sites(self) -> None:
        """Dynamo makes a new graph for each value of a float argument, and each site has a copy of the weights."""
        with self.lock:
            idle = [(site.last_call, key) for key, site in list(self.sites.items()) if 0 < site.last_call < self._calls]
            for _, key in sorted(idle, key=lambda pair: pair[0])[:-MAX_IDLE_SITES]:
                self.sites.pop(key, None)
                self._audits.clear()

    def _forget_programs(self) -> None:
        self.sites.clear()
        self.cache = WeightCache()
        self.weights_changed()

    def weights_changed(self) -> None:
        self._digest = None

    def traced_graphs(self) -> list[fx.Graph]:
        variants = [variant for site in list(self.sites.values()) for variant in list(site.variants.values())]
        return [variant.captured.trace.graph for variant in variants if variant.captured]

    def note_trace(self, site: Site, variant: Variant) -> None:
        self.note_states(site.written(variant))
        parts = with_bodies(variant.captured.trace.graph) if variant.captured else ()
        self._layers.update(path for part in parts for node in part.nodes for path in layer_of(node).paths)

    def float_graph(self, captured: Captured) -> fx.Graph:
        return fold(captured.trace.graph, captured.roles, self.settings.policy)

    @uncollected()
    def compile(
        self, call: "Call", traced: fx.Graph, roles: Roles, cache: WeightCache, ports: Ports | None = None
    ) -> Compiled:
        settings = self.settings_for(call)
        graph = fold(traced, roles, settings.policy)
        if names := [layer_of(node).name for node in graph.nodes if node.meta.get("rangeless")]:
            self.notices.say_once(
                ("rangeless", names[0]),
                f"calibration has no range for {', '.join(names[:5])}, since a hook or a graph break came or went "
                "after it, so they run in f32. Calibrate again to quantise them.",
            )
        compiled = compile_graph(graph, settings, cache, ports)
        if settings.dump_dir and not ports:
            self._dumped += 1
            dump_stages(settings.dump_dir, self._dumped, traced, graph, compiled)
        return compiled


@dataclass(eq=False)
class Call:
    """While `inspecting`, host ops are gathered without a warning or an error. A `tracing` call builds no programs."""

    session: Session
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inspecting: bool = False
    tracing: bool = False
    visits: list[Visit] = field(default_factory=list)
    host_ops: list[HostOp] = field(default_factory=list)
    trail: int = 0  # a hash of the graphs that have run so far, which tells apart two runs of one graph
    counts: Counts | None = None
    fresh: bool = False
    in_training: bool = False
    model_names: ModelNames | None = None
    recording: Recording | None = None

    def names(self) -> ModelNames:
        if self.model_names is None:
            self.model_names = self.session.names(self.args, self.kwargs)
        return self.model_names

    @cached_property
    def guess(self) -> first_sizes.Guess:
        is_large = len(self.names().modules) >= first_sizes.LEAST_MODULES
        return first_sizes.Guess(x for _, x in tensors_in([self.args, self.kwargs]) if is_large)

    def run(self, segment: Segment, args: Sequence[Any]) -> Any:
        session = self.session
        if self.in_training:  # gradients may have to flow through the rest of the call
            return segment.module(*args)
        if session.root is None and not self.visits:
            self.trail = hash(tuple(id(x) for x in self.args if isinstance(x, torch.nn.Module)))
        self.trail = hash((self.trail, segment))
        site = session.site(self, segment, args)
        if session.root is None and torch.is_grad_enabled() and any(module.training for module in site.owners):
            session.note_training(self)
            return segment.module(*args)
        with site.lock:
            if site.refresh(args):
                self.fresh = True
                session.weights_changed()
            is_plain = not (self.inspecting or self.tracing or session.collector)
            runner: Any
            variant, runner = (is_plain and site.borrowed(args)) or self._prepared(site, args)
        before = None
        if variant.captured and self.inspecting:
            before = [widened(args[position]).clone() for position in variant.captured.trace.positions]
        if variant.captured is None or (variant.overlap and variant.overlap.found_in(args)):
            if variant.captured is None and variant.refusal is None:
                session.note_training(self)
            else:
                self._note([variant.refusal or _ALIASED])
            results = segment.module(*args)
        else:
            self._note(runner.host_ops if isinstance(runner, Compiled) else [])
            if isinstance(runner, Compiled) and not self.inspecting:
                runner = partial(runner, in_place=True)
            if is_plain and (watch := variant.watch or self._watch(site, variant, args)):
                runner = partial(watch.run, runner)
            if self.recording:
                results = self.recording.run(variant, runner, args)
            else:
                results = run_captured(variant.captured, runner, args)
        self.counts = variant.captured.counts if variant.captured else self.counts
        self.visits.append(Visit(site, variant, args, results, before))
        return results

    def _watch(self, site: Site, variant: Variant, args: Sequence[Any]) -> InputWatch | None:
        """Starts to watch a graph's inputs, if it runs in integers, and looks once at the numbers that it holds."""
        policy, notices = self.session.settings.policy, self.session.notices
        if not (policy.calibration and policy.may_quantise and variant.captured):
            return None
        for complaint in changed_attributes(site.segment.attributes, policy.calibration):
            notices.say_once("attribute", complaint)
        passed = {id(x): path for path, x in tensors_in(self.session.by_name(self.args, self.kwargs))}
        given = {
            position: passed.get(id(x), "")
            for position, x in enumerate(args)
            if id(x) in passed or not (self.visits or position in site.names)
        }
        variant.watch = InputWatch(variant.captured, given, policy.calibration, partial(notices.say_once, "input"))
        return variant.watch

    def _note(self, host_ops: list[HostOp]) -> None:
        if host_ops and not self.inspecting:
            self.session.notices.refuse_if_strict(host_ops)
        self.host_ops += host_ops

    def _prepared(self, site: Site, args: Sequence[Any]) -> tuple[Variant, Any]:
        variant = site.variant(args, partial(self.session.context, self))
        if not variant.noted:
            variant.noted = self.fresh = True
            self.session.note_trace(site, variant)
        return variant, variant.captured and self._runner(site, variant, variant.captured)

    def _runner(self, site: Site, variant: Variant, captured: Captured) -> Any:
        session = self.session
        if self.tracing:
            return partial(Collector.run, captured.trace.graph)
        if collector := session.collector:
            if variant.observed is None:
                for other in list(site.variants.values())[:-2]:  # each holds a folded copy of the weights
                    other.observed = None
                variant.observed = observed(captured.trace.graph, collector.record)
                with collector.lock:
                    merge_attributes(collector.attributes, site.segment.attributes)
            return partial(Collector.run, variant.observed)
        if variant.compiled is None:
            if captured.growing and not self.inspecting:
                session.notices.say_once("growing", _GROWING.format(captured.growing))
            variant.compiled, self.fresh = session.compile(self, captured.trace.graph, captured.roles, site.cache), True
        return variant.compiled
