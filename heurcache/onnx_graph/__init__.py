"""Reading, costing, building and running an ONNX graph. It knows nothing of models."""
