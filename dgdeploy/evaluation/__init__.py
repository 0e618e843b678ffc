"""Evaluation of model files: parity with a reference, accuracy and latency."""
