"""The device's kernels. Each module emits a family of them, and builds the records that launch it."""
