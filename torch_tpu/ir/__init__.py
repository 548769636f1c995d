"""Data shared by every stage: ops, tensor types, commands, targets and their verifiers."""
