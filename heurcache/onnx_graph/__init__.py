"""Reading, costing, building and running ONNX graphs. This package knows nothing of models.

A graph from a file is not trusted. Before it runs, `reading.vet` parses it (`protobuf`, `parser`),
works out the shape of each value (`shapes`, `shape_rules`) and bounds its cost (`cost`). `session`
then runs it under onnxruntime. `builder` writes new graphs, and `head` extends an existing one.
"""
