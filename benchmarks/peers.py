"""Peer libraries, configured for offline use. `pip install ".[peers]"` installs them."""

import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

BACKBONE = "resnet18.tv_in1k"

# OpenVINO and NNCF send telemetry if they can import this package.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
os.environ |= {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "0",
    "YOLO_VERBOSE": "0",
    "YOLO_CONFIG_DIR": tempfile.gettempdir(),
    "ORT_DISABLE_TELEMETRY": "1",
}


def are_installed(*names: str) -> bool:
    """Return whether all modules in `names` are installed. Print the first that is missing."""
    for name in names:
        if not find_spec(name):
            print(f"{name} is not installed, so its rows are skipped.", file=sys.stderr)
            return False
    return True


def quantize_with_onnxruntime(graph: Any, images: Iterable[np.ndarray]) -> Any:
    """Return `graph` quantized by ONNX Runtime's `quantize_static` with default options."""
    import onnx
    from onnxruntime.quantization import quantize_static

    class CalibrationReader:
        feeds = ({"image": batch} for batch in images)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "fp32.onnx")
        output_path = Path(directory, "int8.onnx")
        onnx.save(graph, input_path)
        quantize_static(input_path, output_path, CalibrationReader())
        return onnx.load(output_path)


def quantize_with_nncf(model: Any, images: list[np.ndarray], **options: Any) -> Any:
    """Return the OpenVINO `model` after NNCF's post-training quantization with `options`."""
    import nncf

    nncf.disable_logging()
    with redirect_stdout(sys.stderr):  # its progress bars would be mixed with the tables
        return nncf.quantize(model, nncf.Dataset(images), subset_size=len(images), **options)


def write_ultralytics_model(directory: Path, class_count: int) -> Path:
    """Write ResNet-18 in Ultralytics' OpenVINO int8 format, which uses NNCF's mixed preset."""
    import nncf
    import openvino
    import timm
    import torch

    network = timm.create_model(BACKBONE, pretrained=True, num_classes=class_count)
    network = torch.nn.Sequential(network, torch.nn.Softmax(1)).eval()
    images = list(np.random.default_rng(0).random((8, 1, 3, 224, 224), np.float32))
    example = torch.from_numpy(images[0])
    # Converting a torch module directly needs torch.jit.trace, which PyTorch 2.16 lacks.
    onnx_path = directory / "peer.onnx"
    torch.onnx.export(network, (example,), onnx_path, external_data=False, verbose=False)
    model = openvino.convert_model(onnx_path)
    model = quantize_with_nncf(model, images, preset=nncf.QuantizationPreset.MIXED)
    model_directory = directory / "peer_openvino_model"
    model_directory.mkdir(exist_ok=True)
    openvino.save_model(model, model_directory / "peer.xml", compress_to_fp16=False)
    names = "".join(f"  {index}: class{index}\n" for index in range(class_count))
    (model_directory / "metadata.yaml").write_text(
        f"task: classify\nbatch: 1\nstride: 1\nimgsz: [224, 224]\nnames:\n{names}"
    )
    return model_directory
