"""The torch.compile entry point and the state of each compiled model."""
