"""Loading TensorRT and executing an engine."""
