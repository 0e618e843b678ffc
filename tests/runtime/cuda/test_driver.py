"""Calls to CUDA and TensorRT: their signatures, their failures, and machines without a GPU."""

import inspect
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import pytest

from dgdeploy import Classifier, DgdeployError, workflows
from dgdeploy.runtime import backends
from dgdeploy.runtime.backends import list_installed_backends, open_backend
from dgdeploy.runtime.cuda.driver import find_gpu
from tests.helpers.fake_gpu import (
    CudaUsageError,
    FakeCudaArray,
    fake_cuda_provider,
    fake_gpu,
    has_driver,
    no_gpu,
)
from tests.helpers.graphs import (
    HEIGHT,
    WIDTH,
    evaluate_graph,
    make_frames,
    make_tiny_graph,
    write_frame_model,
    write_model,
)

SOURCE = "".join(path.read_text() for path in Path(backends.__file__).parents[1].rglob("*.py"))
BATCH = make_frames(3)
LOGITS = evaluate_graph(make_tiny_graph(), BATCH)[0]
# The Python type that each type name in a pybind11 signature accepts.
PYTHON_TYPES = {"str": str, "tuple": tuple, "int": int, "SupportsInt": int, "Buffer": bytes}


@pytest.fixture(scope="module")
def engine_paths(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("plans") / "model.onnx")
    with fake_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("DGDEPLOY_CACHE", str(model.parent))
        return {
            name: workflows.build(model, rtx=rtx, out=model.with_name(f"{name}.plan")).path
            for name, rtx in {"tensorrt": False, "tensorrt_rtx": True}.items()
        }


def exercise_backend(engine_path):
    """Exercise two batch sizes, the capture and destruction of a graph, timing and `close`."""
    with closing(open_backend(engine_path, cuda_graphs=True)) as backend:
        for batch_size in (3, 3, 3, 1):
            np.testing.assert_allclose(
                backend.infer(BATCH[:batch_size]).logits, LOGITS[:batch_size], atol=1e-4
            )
        backend.time_stages(BATCH[:1])


def test_driver_calls_match_real_signatures(engine_paths, tmp_path):
    frame_model = write_frame_model(tmp_path / "model.frame.onnx", (WIDTH, HEIGHT))
    with fake_gpu() as gpu:
        exercise_backend(engine_paths["tensorrt"])
        with Classifier(workflows.build(frame_model).path) as classifier:
            classifier.predict(FakeCudaArray(gpu, BATCH[0], version=2))
            classifier.predict(FakeCudaArray(gpu, BATCH[0], padding=4))
    recorded_calls = {
        name: arguments for name, arguments in gpu.arguments.items() if name.startswith("cu")
    }
    assert set(recorded_calls) == set(re.findall(r"driver\.(cu\w+)", SOURCE))
    for name, arguments in recorded_calls.items():
        real = getattr(gpu.driver, name)
        inspect.signature(real).bind(*arguments)
        # Its documentation lists what it returns after the status.
        returns_section = re.search(
            r"Returns\s+-+(.*?)(See Also|Notes|$)", real.__doc__, re.DOTALL
        )[1]
        assert len(re.findall(r"^ *\w+ : ", returns_section, re.MULTILINE)) == gpu.returns[name], (
            name
        )
        if not has_driver():  # it converts the arguments, and only then looks for the driver
            with pytest.raises(RuntimeError):
                real(*arguments)


@pytest.mark.parametrize(
    ("builder", "package"), [("tensorrt", "tensorrt_lean"), ("tensorrt_rtx", "tensorrt_rtx")]
)
def test_tensorrt_calls_match_real_signatures(engine_paths, builder, package):
    pytest.importorskip(package)
    with fake_gpu() as gpu:
        exercise_backend(engine_paths[builder])
    real = import_module(package)

    def accepts_argument(parameter, argument_types):
        type_name = parameter.partition(" = ")[0].partition(": ")[2].rpartition(".")[2]
        return (
            type_name in [base.__name__ for base in argument_types.__mro__]
            or PYTHON_TYPES.get(type_name) is argument_types
        )

    def matches_signature(parameters, argument_types):
        optional = all(" = " in parameter for parameter in parameters[len(argument_types) :])
        return (
            optional
            and len(argument_types) <= len(parameters)
            and all(map(accepts_argument, parameters, argument_types))
        )

    recorded_calls = {name: arguments for name, arguments in gpu.arguments.items() if "." in name}
    assert len(recorded_calls) == {"tensorrt": 7, "tensorrt_rtx": 10}[builder]
    for name, argument_types in recorded_calls.items():
        class_name, method = name.split(".")
        member = getattr(getattr(real, class_name), method)
        if isinstance(member, property):
            assert type(argument_types).__name__ in member.fset.__doc__
            continue
        overloads = re.findall(rf"{method}\((self: .*)\) -> \S*?(\w+)$", member.__doc__, re.M)
        return_types = {
            type_name
            for text, type_name in overloads
            if matches_signature(text.split(", ")[1:], argument_types)
        }
        assert gpu.returns[name] in return_types, name


@pytest.mark.parametrize("builder", ["tensorrt", "tensorrt_rtx"])
def test_backend_reports_any_failed_call_without_leak(engine_paths, builder):
    with fake_gpu() as gpu:
        exercise_backend(engine_paths[builder])
    excluded_prefixes = ("cuCtx", "IRuntimeConfig", "ICudaEngine.get_tensor_shape")
    for name, calls in gpu.calls.items():
        if name.startswith(excluded_prefixes) or re.search("Free|Destroy", name):
            continue  # without a context, or if freeing fails, nothing can be freed
        for call_number in range(1, calls + 1):
            with fake_gpu() as failing_gpu:
                failing_gpu.failing_call = (name, call_number)
                with pytest.raises(DgdeployError, match=f"{name} failed|injected|could not start"):
                    exercise_backend(engine_paths[builder])


@pytest.mark.parametrize("name", ["cuCtxPushCurrent", "cuMemFree", "cuStreamDestroy"])
def test_backend_reports_failed_free_or_context_push(engine_paths, name):
    with fake_gpu() as gpu:
        gpu.failing_call = (name, 1)
        with pytest.raises(DgdeployError, match=f"{name} failed with CUDA_ERROR_OUT_OF_MEMORY"):
            exercise_backend(engine_paths["tensorrt"])
        assert len(gpu.live_resources) <= 1  # all else was freed
        gpu.live_resources.clear()


@pytest.mark.parametrize(
    "name", ["IExecutionContext.execute_async_v3", "cuMemcpyDtoHAsync", "cuGraphInstantiate"]
)
def test_infer_recovers_after_failed_call(engine_paths, name):
    with (
        fake_gpu() as gpu,
        closing(open_backend(engine_paths["tensorrt"], cuda_graphs=True)) as backend,
    ):
        backend.infer(BATCH)
        gpu.failing_call = (name, gpu.calls.get(name, 0) + 1)
        with pytest.raises(DgdeployError):
            backend.infer(BATCH)
        np.testing.assert_allclose(backend.infer(BATCH[::-1]).logits, LOGITS[::-1], atol=1e-4)


@pytest.mark.parametrize("use_graphs", [False, True])
def test_infer_only_copies_launches_and_synchronizes_when_warm(engine_paths, use_graphs):
    with (
        fake_gpu() as gpu,
        closing(open_backend(engine_paths["tensorrt"], cuda_graphs=use_graphs)) as backend,
    ):
        backend.infer(BATCH)
        backend.infer(BATCH)
        initial_call_counts = Counter(gpu.calls)
        backend.infer(BATCH)
        assert Counter(gpu.calls) - initial_call_counts == {
            "cuCtxPushCurrent": 1,
            "cuMemcpyHtoDAsync": 1,
            "cuGraphLaunch" if use_graphs else "IExecutionContext.execute_async_v3": 1,
            "cuMemcpyDtoHAsync": 2,
            "cuStreamSynchronize": 1,
            "cuCtxPopCurrent": 1,
        }


@pytest.mark.parametrize(("use_graphs", "strategy"), [(False, "DISABLED"), (True, "WHOLE_GRAPH")])
def test_rtx_config_sets_eager_compilation_and_graph_strategy(engine_paths, use_graphs, strategy):
    with (
        fake_gpu() as gpu,
        Classifier(engine_paths["tensorrt_rtx"], cuda_graphs=use_graphs) as model,
    ):
        model.predict(BATCH[0])
        model.predict(BATCH[0])
    config_values = [
        value.name for name, value in gpu.arguments.items() if name.startswith("IRuntimeConfig")
    ]
    assert config_values[0] == "EAGER"
    assert config_values[1].startswith(strategy)
    assert "cuStreamBeginCapture" not in gpu.calls


def test_fake_gpu_detects_wrong_order_size_lifetime_or_thread():

    with fake_gpu() as gpu, ExitStack() as exit_stack, ThreadPoolExecutor(1) as other_thread:
        from dgdeploy.runtime.cuda.stream import Stream

        with pytest.raises(CudaUsageError, match="before cuInit"):
            gpu.driver.cuMemAlloc(1)
        exit_stack.enter_context(find_gpu().activate_context())
        stream = Stream(exit_stack)
        buffer = stream.allocate_buffer((2, 4), np.uint8)
        with pytest.raises(CudaUsageError, match="no context"):
            other_thread.submit(stream.copy_to_device, buffer, 1).result()
        stream.copy_to_device(buffer, 1)
        with pytest.raises(CudaUsageError, match="two threads"):
            other_thread.submit(find_gpu().activate_context()(stream.synchronize)).result()
        with pytest.raises(CudaUsageError, match="while work was queued"):
            gpu.driver.cuMemFree(buffer.device)
        gpu.driver.cuMemcpyHtoDAsync(buffer.device, buffer.host.ctypes.data, 9, stream.handle)
        with pytest.raises(CudaUsageError, match="9 bytes in 8"):
            stream.synchronize()
        gpu.usage_errors.clear()


def test_cuda_backend_rejects_cpu_fallback(dgdeploy, tmp_path):
    model = write_model(tmp_path / "model.onnx", backends=("cuda", "cpu"))
    with fake_gpu(), fake_cuda_provider(is_functional=False):
        code, out, err = dgdeploy("bench", model, "--backend", "cuda")
    assert (code, out) == (2, "")
    assert "would run on the CPU" in err


def test_cuda_backend_disables_tf32_and_rejects_int8(tmp_path):
    with fake_gpu(), fake_cuda_provider():
        backend = open_backend(write_model(tmp_path / "model.onnx"), "cuda")
        assert backend._session.requested_providers["CUDAExecutionProvider"]["use_tf32"] == "0"
        assert "cuda" in list_installed_backends(".onnx", "fp16")
        assert "cuda" not in list_installed_backends(".onnx", "int8")
        with pytest.raises(DgdeployError, match="runs fp32 and fp16 files"):
            open_backend(write_model(tmp_path / "model.onnx", precision="int8"), "cuda")


def test_default_backend_is_fastest_verified(tmp_path):
    gpu_verified_path = write_model(tmp_path / "both.onnx", backends=("cpu", "cuda"))
    cpu_verified_path = write_model(tmp_path / "one.onnx", backends=("cpu",))
    with fake_gpu(), fake_cuda_provider():
        assert (Classifier(gpu_verified_path).backend, Classifier(cpu_verified_path).backend) == (
            "cuda",
            "cpu",
        )
    with no_gpu():
        assert Classifier(gpu_verified_path).backend == "cpu"


def test_classifier_rejects_cuda_graphs_for_onnx(tmp_path):
    with pytest.raises(DgdeployError, match="CUDA graphs are for TensorRT engines"):
        Classifier(write_model(tmp_path / "model.onnx"), cuda_graphs=True)


@pytest.mark.parametrize("location", ["initializer", "attribute", "subgraph"])
def test_commands_reject_model_with_external_data(dgdeploy, tmp_path, location):
    Path("secret").write_bytes(bytes(4))
    tensor = onnx.TensorProto(name="external", data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="secret")
    graph = make_tiny_graph()
    if location == "initializer":
        graph.graph.initializer.append(tensor)
    else:
        value = (
            tensor
            if location == "attribute"
            else onnx.helper.make_graph([], "inner", [], [], [tensor])
        )
        graph.graph.node.append(
            onnx.helper.make_node("Constant", [], ["c"], alpha=0.5, value=value)
        )
    model = write_model(tmp_path / "model.onnx", graph)
    with fake_gpu(), fake_cuda_provider():
        benches = [("bench", model, "--backend", name) for name in list_installed_backends(".onnx")]
        for command in (*benches, ("build", model)):
            assert "takes weights from other files" in dgdeploy(*command).err


@pytest.mark.parametrize(
    "missing_modules", [(), ("cuda", "tensorrt_rtx")], ids=["no GPU", "no packages"]
)
def test_commands_print_one_error_without_gpu(engine_paths, missing_modules):
    """Use a subprocess with the real packages, because the failure mode is a crash."""
    engine_path, model = (
        engine_paths["tensorrt_rtx"],
        engine_paths["tensorrt"].with_name("model.onnx"),
    )
    commands = [
        ["build", model],
        ["bench", "--engine", engine_path],
        ["bench", model, "--backend", "cuda"],
        ["predict", engine_path, Path(__file__)],
        ["predict", model, Path(__file__), "--backend", "cuda"],
    ]
    script = f"""if True:
        import sys
        sys.modules.update(dict.fromkeys({missing_modules!r}))
        from dgdeploy.cli import main
        for command in {[[*map(str, command)] for command in commands]!r}:
            try:
                main(command)
            except SystemExit as exit:
                print(exit.code)
    """
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )
    assert (process.returncode, process.stdout.split()) == (0, ["2"] * len(commands))
    messages = [line for line in process.stderr.splitlines() if not line.startswith("Model: ")]
    assert len(messages) == len(commands)
    for message in messages:
        assert message.startswith("Error: ")
        assert ("pip install" if missing_modules else "No NVIDIA GPU was found") in message


def test_export_build_and_verify_explain_missing_gpu(dgdeploy, run, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    graph = onnx.load(run.model())
    monkeypatch.setattr("dgdeploy.training.stripping.export_to_onnx", lambda *_: graph)
    with no_gpu():
        code, out, _ = dgdeploy("export", "--fp16")
        assert (code, out.endswith("dgdeploy build model.fp16.onnx\n")) == (0, True)
        assert "It is unverified. No NVIDIA GPU" in dgdeploy("build", "--rtx").out
        code, out, err = dgdeploy("verify", "model.plan")
    assert (code, out, "No NVIDIA GPU" in err) == (2, "", True)
