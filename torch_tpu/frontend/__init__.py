"""Traces PyTorch code to one functional graph of ATen ops."""
