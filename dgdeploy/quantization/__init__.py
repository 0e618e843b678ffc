"""fp16 conversion and int8 post-training quantization."""
