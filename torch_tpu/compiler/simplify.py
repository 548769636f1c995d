"""The FX passes, in their order."""

from torch import fx

from torch_tpu.fx_ir.fake_quant import is_trained
from torch_tpu.fx_ir.graph import duplicate, remove_dead, with_bodies
from torch_tpu.fx_passes.centre_scores import centre_scores
from torch_tpu.fx_passes.clamp_tables import clamp_tables
from torch_tpu.fx_passes.find_linears import find_linears
from torch_tpu.fx_passes.fold_batch_norm import fold_batch_norm
from torch_tpu.fx_passes.fold_constants import fold_constants
from torch_tpu.fx_passes.fuse_activations import fuse_activations
from torch_tpu.fx_passes.fuse_masks import fuse_masks
from torch_tpu.fx_passes.fuse_norms import fuse_norms
from torch_tpu.fx_passes.fuse_pointwise import fuse_pointwise
from torch_tpu.fx_passes.fuse_softmax import fuse_softmax
from torch_tpu.fx_passes.keep_angles import keep_angles
from torch_tpu.fx_passes.promote_integers import promote_integers
from torch_tpu.fx_passes.resolve_writes import resolve_writes
from torch_tpu.fx_passes.split_complex import split_complex
from torch_tpu.fx_passes.split_long_norms import split_long_norms


def simplify(traced: fx.Graph, for_integers: bool) -> fx.Graph:
    """A copy of the traced graph, folded and fused. Float programs take masks as they are."""
    graph, for_integers = duplicate(traced), for_integers or is_trained(traced)
    for part in with_bodies(graph):
        fold_constants(part)
        split_complex(part)
        promote_integers(part)
        resolve_writes(part)
        fold_constants(part)  # a read may have become the constant that was written
        find_linears(part)
        fuse_norms(part, for_integers)
        split_long_norms(part)
        fuse_softmax(part)
        if for_integers:
            fuse_masks(part)
        fold_batch_norm(part)
        fuse_activations(part)
        fuse_pointwise(part, for_integers)
        if for_integers:
            clamp_tables(part)
            centre_scores(part)
            keep_angles(part)
        remove_dead(part)
    return graph
