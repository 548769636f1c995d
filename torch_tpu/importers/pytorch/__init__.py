"""Reads what PyTorch's own quantisers make: `torch.ao`, torchao and `torch.fake_quantize_*`.

Quantisers that are ops are restated while the model is traced (`ops`). A model whose quantisers are modules or special
tensors, which Dynamo or the tracer cannot follow, is first copied with plain ones in their place (`copying`).
"""
