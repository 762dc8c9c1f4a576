"""Reads an ONNX model into a graph of plain nodes."""
