"""Runs an ONNX graph as a pure JAX function.

`reader` parses a file into a `graph.Graph`, `interpreter` evaluates that with the table in
`operators`, and `network` makes it a classifier of any batch size. `importer` is the entry point.
"""
