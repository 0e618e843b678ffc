"""Compare int8 under domain shift with ONNX Runtime's and NNCF's defaults, and test confidence.

    python benchmarks/int8.py RUN...

Each run holds one domain out. All quantizers calibrate on source training images and are scored on
all evaluation images: NNCF's model on OpenVINO, its target runtime, and the others on ONNX Runtime.
Each run's metrics are cached in its directory, so a repeated command resumes. Exits with 1 if a
target is missed.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import peers
from instruction_set import VNNI_INSTRUCTION_SETS, get_instruction_set
from scipy.special import softmax

from dgdeploy.artifacts.run import Run
from dgdeploy.data.loader import iter_image_batches, sample_stratified
from dgdeploy.evaluation.gate import DEFAULT_MAX_ACCURACY_DROP, compare_predictions
from dgdeploy.evaluation.latency import measure_interleaved
from dgdeploy.export.card_builder import build_card
from dgdeploy.quantization.accuracy_control import create_quantizer
from dgdeploy.quantization.qdq import CPU_SCHEME
from dgdeploy.runtime.backends.onnxruntime_cpu import create_inference_function
from dgdeploy.runtime.backends.openvino import OPTIONS
from dgdeploy.runtime.card import ModelCard
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.training.stripping import strip_run

InferenceFunction = Callable[[np.ndarray], Any]

MAX_ACCURACY_DROP = 0.01
MAX_RESNET_FLIP_RATE = 0.03
MIN_RESNET_SPEEDUP = 2.5
MIN_MOBILENET_INT8_MAC_FRACTION = 0.9
MIN_MOBILENET_SPEEDUP = 1.5  # on OpenVINO
CALIBRATION_BIN_COUNT = 10
PEER_IMAGE_COUNT = 256  # as many as dgdeploy uses, counting its corrupted copies


def compile_with_openvino(model: Any) -> InferenceFunction:
    import openvino

    request = openvino.compile_model(model, "CPU", OPTIONS).create_infer_request()
    return lambda batch: request.infer(batch).to_tuple()


def convert_to_openvino(graph: Any, shape: tuple[int, ...]) -> Any:
    import openvino

    model = openvino.Core().read_model(graph.SerializeToString())
    model.reshape(list(shape))
    return model


def measure_run(run: Run) -> dict[str, Any]:
    split = run.load_split()
    preprocess_config = run.metadata.pixels
    graph = strip_run(run).graph
    card = build_card(run, split, graph)
    quantizer = create_quantizer(graph, split, card, DEFAULT_MAX_ACCURACY_DROP)
    int8_graph, report = quantizer.build_quantized_model(CPU_SCHEME)
    images = list(
        iter_image_batches(sample_stratified(split.train, PEER_IMAGE_COUNT), preprocess_config, 1)
    )
    graphs = {
        "fp32": graph,
        "dgdeploy": int8_graph,
        "ONNX Runtime": peers.quantize_with_onnxruntime(graph, images),
    }
    inference_functions: dict[str, InferenceFunction] = {
        name: create_inference_function(model.SerializeToString()) for name, model in graphs.items()
    }
    scored_names = ["dgdeploy", "ONNX Runtime"]
    if peers.are_installed("openvino"):
        for name in ("fp32", "dgdeploy"):
            inference_functions[f"{name} on OpenVINO"] = compile_with_openvino(
                convert_to_openvino(graphs[name], images[0].shape)
            )
    if peers.are_installed("openvino", "nncf"):
        inference_functions["NNCF"] = compile_with_openvino(
            peers.quantize_with_nncf(convert_to_openvino(graph, images[0].shape), images)
        )
        scored_names.append("NNCF")
    latencies = measure_interleaved(
        [partial(infer, images[0]) for infer in inference_functions.values()], seconds=0.5
    )

    index = split.evaluation
    held_out = run.recipe.data.held_out
    reference_predictions = decide_classes(run.load_reference_logits(index.file_hash), card)
    metrics: dict[str, Any] = {
        "ms": {
            name: latency.p50 for name, latency in zip(inference_functions, latencies, strict=True)
        },
        "instruction_set": get_instruction_set(),
        "int8_mac_fraction": 1 - report.float_mac_fraction,
        "size_fraction": int8_graph.ByteSize() / graph.ByteSize(),
        "quantizers": {},
    }
    for name in scored_names:
        outputs = map(inference_functions[name], iter_image_batches(index, preprocess_config, 1))
        logits, embeddings = map(np.concatenate, zip(*outputs, strict=True))
        domain_results = compare_predictions(
            index, reference_predictions, decide_classes(logits, card), held_out
        ).domains
        metrics["quantizers"][name] = {
            "flip_rate": domain_results[held_out[0]].flip_rate,
            "accuracy_drop": max(row.accuracy_drop for row in domain_results.values()),
        }
        if name == "dgdeploy":
            is_held_out = index.domain == index.domains.index(held_out[0])
            metrics["confidence"] = [
                measure_confidence(card, logits[mask], embeddings[mask], index.label[mask])
                for mask in (~is_held_out, is_held_out)
            ]
    return metrics


def measure_confidence(card: ModelCard, logits: Any, embeddings: Any, labels: Any) -> list[float]:
    """Return five fractions.

    They are the expected calibration error without and with the temperature, the fraction of
    out-of-distribution images, and the accuracy in distribution and out of it.
    """
    assert card.ood_detector
    is_correct = decide_classes(logits, card) == labels
    calibration_errors = []
    for temperature in (1, card.temperature):
        confidences = softmax(logits / temperature, axis=1).max(1)
        bins = (CALIBRATION_BIN_COUNT * confidences).astype(int).clip(max=CALIBRATION_BIN_COUNT - 1)
        bin_errors = np.bincount(bins, confidences - is_correct)
        calibration_errors.append(np.abs(bin_errors).sum() / len(labels))
    is_ood = card.ood_detector.compute_distances(embeddings) > card.ood_detector.threshold
    values = (
        *calibration_errors,
        is_ood.mean(),
        is_correct[~is_ood].mean(),
        is_correct[is_ood].mean(),
    )
    return [float(value) for value in values]


def format_speedup(latencies_ms: dict[str, float], baseline_name: str, name: str) -> str:
    if name not in latencies_ms:
        return ""
    return f"{latencies_ms[baseline_name] / latencies_ms[name]:.1f}x"


def print_quantizer_table(results: dict[str, Any]) -> None:
    print(
        "| Model | Held out | Quantizer | Changed held-out predictions | Largest accuracy drop "
        "| Speedup, `cpu` | `openvino` |"
    )
    print("|---|---|---|---:|---:|---:|---:|")
    for name, metrics in results.items():
        for quantizer, row in metrics["quantizers"].items():
            if quantizer == "NNCF":
                cpu_speedup = ""
                openvino_name = quantizer
            else:
                cpu_speedup = format_speedup(metrics["ms"], "fp32", quantizer)
                openvino_name = f"{quantizer} on OpenVINO"
            openvino_speedup = format_speedup(metrics["ms"], "fp32 on OpenVINO", openvino_name)
            print(
                f"| {name} | {quantizer} | {row['flip_rate']:.1%} "
                f"| {100 * row['accuracy_drop']:.1f} | {cpu_speedup} | {openvino_speedup} |"
            )


def print_graph_table(results: dict[str, Any]) -> None:
    print("\n| Model | Held out | MACs in int8 | Size relative to fp32 | Instruction set |")
    print("|---|---|---:|---:|---|")
    for name, metrics in results.items():
        print(
            f"| {name} | {metrics['int8_mac_fraction']:.0%} | {metrics['size_fraction']:.0%} "
            f"| {metrics['instruction_set']} |"
        )


def print_confidence_table(results: dict[str, Any]) -> None:
    print(
        "\n| Model | Held out | Images | Calibration error | With the temperature | Unfamiliar "
        "| Accuracy if familiar | If not |"
    )
    print("|---|---|---|---:|---:|---:|---:|---:|")
    for name, metrics in results.items():
        for subset, fractions in zip(("source", "held out"), metrics["confidence"], strict=True):
            cells = " | ".join(f"{fraction:.1%}" for fraction in fractions)
            print(f"| {name} | {subset} | {cells} |")


def misses_target(name: str, metrics: dict[str, Any]) -> bool:
    row = metrics["quantizers"]["dgdeploy"]
    if row["accuracy_drop"] > MAX_ACCURACY_DROP:
        return True
    latencies_ms = metrics["ms"]
    has_speed_target = metrics["instruction_set"] in VNNI_INSTRUCTION_SETS
    if name.startswith("resnet18"):
        if row["flip_rate"] > MAX_RESNET_FLIP_RATE:
            return True
        speedup = latencies_ms["fp32"] / latencies_ms["dgdeploy"]
        return has_speed_target and speedup < MIN_RESNET_SPEEDUP
    if name.startswith("mobilenetv3"):
        if metrics["int8_mac_fraction"] < MIN_MOBILENET_INT8_MAC_FRACTION:
            return True
        if has_speed_target and "fp32 on OpenVINO" in latencies_ms:
            speedup = latencies_ms["fp32 on OpenVINO"] / latencies_ms["dgdeploy on OpenVINO"]
            return speedup < MIN_MOBILENET_SPEEDUP
    return False


def main(*run_directories: str) -> None:
    if not run_directories:
        sys.exit(__doc__)
    results = {}
    for run in map(Run.open_directory, run_directories):
        cache_path = run.directory / "int8_benchmark.json"
        if not cache_path.exists():
            cache_path.write_text(json.dumps(measure_run(run)))
        name = f"{run.recipe.model.backbone.partition('.')[0]} | {run.recipe.data.held_out[0]}"
        results[name] = json.loads(cache_path.read_text())
    print_quantizer_table(results)
    print_graph_table(results)
    print_confidence_table(results)
    is_target_missed = any(misses_target(name, metrics) for name, metrics in results.items())
    sys.exit(1 if is_target_missed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
