"""One model of a Triton Inference Server repository."""

import shutil
from pathlib import Path

from dgdeploy.artifacts.card_files import write_card_files
from dgdeploy.runtime.card import EMBEDDING_NAME, LOGITS_NAME, PROBABILITIES_NAME, ModelCard

_MODEL_VERSION = "1"
# The configuration contains no user-supplied text. Class names are only in labels.txt.
_CONFIG_TEMPLATE = """\
platform: "{platform}"
max_batch_size: {max_batch_size}
dynamic_batching {{ }}
instance_group [{{ kind: {instance_kind} }}]
input [{{ name: "{input}" data_type: TYPE_UINT8 dims: [{height}, {width}, 3] }}]
output [
{class_outputs}  {{ name: "{embedding}" data_type: TYPE_FP32 dims: [{embedding_size}] }}
]
"""
_CLASS_OUTPUT_TEMPLATE = """\
  {{ name: "{name}" data_type: TYPE_FP32 dims: [{class_count}] label_filename: "labels.txt" }},
"""
# ONNX Runtime's CUDA provider computes fp32 operations in TF32 by default.
_DISABLE_TF32 = """\
optimization { execution_accelerators { gpu_execution_accelerator [
  { name: "cuda" parameters { key: "use_tf32" value: "0" } }
] } }
"""


def write_triton_model(
    directory: Path, model_path: Path, card: ModelCard, *, max_batch_size: int, embedding_size: int
) -> None:
    """Write a model file with its Triton configuration, labels and model card.

    Args:
        directory: The directory to create. Triton uses its name as the model's name.
        model_path: An ONNX file or a TensorRT engine.
        card: The file's model card.
        max_batch_size: The largest batch that Triton's dynamic batcher may form.
        embedding_size: The length of the model's `embedding` output.
    """
    if model_path.suffix == ".plan":
        platform = "tensorrt_plan"
        instance_kind = "KIND_GPU"
    else:
        platform = "onnxruntime_onnx"
        instance_kind = "KIND_CPU" if card.precision == "int8" else "KIND_AUTO"
    height, width, _ = card.input_shape or (-1, -1, 3)
    output_names = [PROBABILITIES_NAME, LOGITS_NAME] if card.frame else [LOGITS_NAME]
    class_outputs = [
        _CLASS_OUTPUT_TEMPLATE.format(name=name, class_count=len(card.classes))
        for name in output_names
    ]
    config = _CONFIG_TEMPLATE.format(
        platform=platform,
        max_batch_size=max_batch_size,
        instance_kind=instance_kind,
        input=card.input_name,
        class_outputs="".join(class_outputs),
        embedding=EMBEDDING_NAME,
        height=height,
        width=width,
        embedding_size=embedding_size,
    )
    if instance_kind == "KIND_AUTO":  # an ONNX file that may run on the CUDA provider
        config += _DISABLE_TF32

    version_directory = directory / _MODEL_VERSION
    version_directory.mkdir(parents=True)
    shutil.copyfile(model_path, version_directory / f"model{model_path.suffix}")
    (directory / "config.pbtxt").write_bytes(config.encode())
    write_card_files(directory, card)
