"""A torch.compile backend for an integer tensor processor and its simulator."""
