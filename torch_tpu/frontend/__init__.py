"""Turns Dynamo graphs, Brevitas models and ONNX files into one functional ATen graph."""
