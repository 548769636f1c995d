"""Turn other tools' models into an `nn.Module` whose trained quantisers are `fake_quant` calls."""
