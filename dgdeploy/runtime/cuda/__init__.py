"""The CUDA driver API."""
