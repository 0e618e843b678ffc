"""ONNX export and import, model cards, TensorRT engines and Triton model repositories."""
