"""A strict fake of the CUDA driver API and of the TensorRT runtime.

The real TensorRT-RTX builds each engine, and ONNX Runtime executes the graph that it parsed.
Enqueued work runs only when its stream is synchronized. A wrong order, size, lifetime or thread,
which on a real GPU would cause a crash, a leak or a wrong output, raises `CudaUsageError`.
"""

import ctypes
import hashlib
import sys
import threading
import time
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from importlib.machinery import ModuleSpec
from itertools import count
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from dgdeploy.runtime.backends.onnxruntime_cpu import CPU_PROVIDER, open_session
from dgdeploy.runtime.cuda.driver import find_gpu
from dgdeploy.runtime.trt.library import load_library

_ENGINE_SOURCES = {}  # engine hash -> (ONNX bytes, minimum and maximum input shape)


class CudaUsageError(BaseException):
    """Derives from `BaseException`, so that the package's exception handlers cannot catch it."""


@dataclass
class _Stream:
    queue: list = field(default_factory=list)
    thread: int | None = None
    captured: list | None = None


class FakeCudaArray:
    """An application's array on the GPU. A write takes effect when its stream is synchronized.

    Args:
        gpu: The `FakeGpu`.
        values: The first content.
        stream: The stream that writes it, or None if writes are synchronous.
        padding: The number of unused bytes after each row.
        ordinal: The index of its GPU.
        overrides: Entries that replace those of its `__cuda_array_interface__`.
    """

    def __init__(self, gpu, values, stream=1, padding=0, ordinal=0, **overrides):
        self.gpu, self.stream, self.ordinal = gpu, stream, ordinal
        self.memory = np.zeros((len(values), values[0].nbytes + padding), np.uint8)
        address = self.memory.ctypes.data
        gpu.application_arrays[address] = self
        self.__cuda_array_interface__ = {
            "shape": values.shape,
            "typestr": values.dtype.str,
            "data": (address, False),
            "strides": (self.memory.shape[1], 3, 1) if padding else None,
            "stream": stream,
            "version": 3,
        } | overrides
        if self.__cuda_array_interface__["version"] < 3:
            del self.__cuda_array_interface__["stream"]
        self.write(values)

    def write(self, values):
        rows = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
        copy_rows = partial(np.copyto, self.memory[:, : rows.shape[1]], rows)
        if self.stream is None:
            copy_rows()
        else:
            self.gpu.application_streams.setdefault(self.stream, []).append(copy_rows)


class FakeGpu:
    """Its `cu...` methods replace those of `cuda.bindings.driver`, and return the real types."""

    def __init__(self, driver):
        self.driver = driver
        self.name = "Fake GPU"
        self.capability = (8, 6)
        self.cuda = 13000
        self.live_resources = {}  # handle -> (resource type, state)
        self.calls = {}  # function name -> call count
        self.arguments = {}  # function name -> last arguments, or their types
        self.returns = {}  # function name -> number of output values, or the result's type name
        self.failing_call = None  # (name, n): the function's n-th call reports a failure
        self.transform_logits = lambda logits: logits
        self.application_arrays = {}  # address -> FakeCudaArray
        self.application_streams = {}  # handle -> pending writes
        self.usage_errors = []
        self.clock = 0.0
        self._handles = count(0x10000, 0x10000)
        self._local = threading.local()
        self._ready = False

    def assert_usage(self, condition, message):
        if not condition:
            self.usage_errors.append(message)  # an exception in a destructor would be lost
            raise CudaUsageError(message)

    def record_call(self, name, arguments):
        self.calls[name] = self.calls.get(name, 0) + 1
        self.arguments[name] = arguments
        return self.failing_call == (name, self.calls[name])

    def assert_context(self, name):
        self.assert_usage(getattr(self._local, "depth", 0), f"{name} on a thread with no context")

    def create_resource(self, resource_type, state=None, handle=None):
        handle = handle or next(self._handles)
        self.live_resources[handle] = (resource_type, state)
        return handle

    def get_resource(self, resource_type, handle):
        actual_type, state = self.live_resources.get(int(handle), (None, None))
        self.assert_usage(
            actual_type == resource_type, f"no live {resource_type} at {int(handle):#x}"
        )
        return state

    def free_resource(self, resource_type, handle):
        self.get_resource(resource_type, handle)
        is_busy = any(
            state.queue
            for resource_type, state in self.live_resources.values()
            if resource_type == "stream"
        )
        self.assert_usage(not is_busy, f"a {resource_type} was freed while work was queued")
        del self.live_resources[int(handle)]

    def get_memory(self, resource_type, address, size):
        block = self.get_resource(resource_type, address)
        self.assert_usage(
            0 < size <= len(block), f"{size} bytes in {len(block)} of {resource_type}"
        )
        return block[:size]

    def enqueue_work(self, handle, run_work):
        stream, thread = self.get_resource("stream", handle), threading.get_ident()
        self.assert_usage(stream.thread in (None, thread), "two threads share a stream's buffers")
        stream.thread = thread
        (stream.queue if stream.captured is None else stream.captured).append(run_work)
        if threading.active_count() > 1:
            time.sleep(0)  # force a thread switch, to expose races

    def wrap_driver_function(self, name):
        """Wrap a method to return what the bindings do: a status, then a value or None."""
        method, result = getattr(self, name), self.driver.CUresult

        @wraps(method)
        def call_method(*arguments):
            self.assert_usage(self._ready or name == "cuInit", f"{name} before cuInit")
            if not name.startswith(("cuInit", "cuDevice", "cuDriver", "cuCtxPush")):
                self.assert_context(name)
            failed = self.record_call(name, arguments)
            if failed and not name.startswith(("cuStreamSynchronize", "cuStreamEndCapture")):
                return (result.CUDA_ERROR_OUT_OF_MEMORY, None)
            if name == "cuPointerGetAttribute" and arguments[1] not in self.application_arrays:
                return (result.CUDA_ERROR_INVALID_VALUE, None)
            value = method(*arguments)  # these two take effect even if they fail
            self.returns[name] = int(value is not None)
            if failed:
                self.live_resources.pop(int(value or 0), None)
                return (result.CUDA_ERROR_LAUNCH_FAILED, None)
            return (result.CUDA_SUCCESS,) if value is None else (result.CUDA_SUCCESS, value)

        return call_method

    def cuInit(self, flags):
        self.assert_usage(flags == 0, "cuInit's flags must be 0")
        self._ready = True

    def cuDriverGetVersion(self):
        return self.cuda

    def cuDeviceGet(self, ordinal):
        return self.driver.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return (self.name.encode() + b"\0").ljust(length, b" ")

    def cuDeviceGetAttribute(self, attribute, device):
        prefix = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_"
        return self.capability[("MAJOR", "MINOR").index(attribute.name.removeprefix(prefix))]

    def cuDevicePrimaryCtxRetain(self, device):
        return self.driver.CUcontext(1)

    def cuCtxPushCurrent(self, context):
        self.assert_usage(int(context) == 1, "not the primary context")
        self._local.depth = getattr(self._local, "depth", 0) + 1

    def cuCtxPopCurrent(self):
        self._local.depth -= 1
        return self.driver.CUcontext(1)

    def cuMemAllocHost(self, size):
        block = np.full(size, 0xFF, np.uint8)  # as floats, NaN
        return self.create_resource("pinned memory", block, block.ctypes.data)

    def cuMemFreeHost(self, address):
        self.free_resource("pinned memory", address)

    def cuMemAlloc(self, size):
        return self.driver.CUdeviceptr(
            self.create_resource("GPU memory", np.full(size, 0xFF, np.uint8))
        )

    def cuMemFree(self, address):
        self.free_resource("GPU memory", address)

    def cuMemcpyHtoDAsync(self, device, host, size, stream):
        self._enqueue_copy(("GPU memory", device), ("pinned memory", host), size, stream)

    def cuMemcpyDtoHAsync(self, host, device, size, stream):
        self._enqueue_copy(("pinned memory", host), ("GPU memory", device), size, stream)

    def _enqueue_copy(self, destination, source, size, stream):
        def run_work():
            self.get_memory(*destination, size)[:] = self.get_memory(*source, size)
            self.clock += 1 if destination[0] == "GPU memory" else 0.25

        self.enqueue_work(stream, run_work)

    def cuPointerGetAttribute(self, attribute, address):
        self.assert_usage(attribute.name.endswith("DEVICE_ORDINAL"), f"no fake of {attribute}")
        return self.application_arrays[address].ordinal

    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        self._enqueue_row_copy(destination, source, size, size, 1, stream)

    def cuMemcpy2DAsync(self, copy, stream):
        types = {int(copy.srcMemoryType), int(copy.dstMemoryType)}
        memory_type = self.driver.CUmemorytype
        is_on_device = types <= {
            memory_type.CU_MEMORYTYPE_DEVICE,
            memory_type.CU_MEMORYTYPE_UNIFIED,
        }
        self.assert_usage(is_on_device, "a 2D copy ignores its device pointers")
        self.assert_usage(copy.dstPitch == copy.WidthInBytes <= copy.srcPitch, "a wrong pitch")
        self._enqueue_row_copy(
            copy.dstDevice, copy.srcDevice, copy.srcPitch, copy.WidthInBytes, copy.Height, stream
        )

    def _enqueue_row_copy(self, destination, source, pitch, row_size, row_count, stream):
        array = self.application_arrays[int(source)]
        destination = int(destination)
        self.assert_usage(array.ordinal == 0, "a copy from another GPU")
        self.assert_usage(pitch * row_count <= array.memory.size, "a read beyond the array")

        def run_work():
            rows = array.memory.ravel()[: pitch * row_count].reshape(row_count, pitch)
            block = self.get_memory("GPU memory", destination, row_size * row_count)
            block[:] = rows[:, :row_size].ravel()

        self.enqueue_work(stream, run_work)

    def cuCtxSynchronize(self):
        for handle in self.application_streams:
            self._run_application_stream(handle)

    def _run_application_stream(self, handle):
        while self.application_streams[handle]:
            self.application_streams[handle].pop(0)()

    def cuStreamCreate(self, flags):
        return self.driver.CUstream(self.create_resource("stream", _Stream()))

    def cuStreamSynchronize(self, handle):
        if int(handle) in self.application_streams:
            self._run_application_stream(int(handle))
            return
        stream = self.get_resource("stream", handle)
        self.assert_usage(stream.captured is None, "a stream was synchronized during capture")
        self.assert_usage(
            stream.thread in (None, threading.get_ident()), "two threads share a stream"
        )
        while stream.queue:
            stream.queue.pop(0)()
        stream.thread = None

    def cuStreamDestroy(self, stream):
        self.free_resource("stream", stream)

    def cuEventCreate(self, flags):
        return self.driver.CUevent(self.create_resource("event", SimpleNamespace(time=None)))

    def cuEventRecord(self, handle, stream):
        event = self.get_resource("event", handle)
        self.assert_usage(
            self.get_resource("stream", stream).captured is None, "a captured event has no time"
        )
        event.time = None
        self.enqueue_work(stream, lambda: setattr(event, "time", self.clock))

    def cuEventElapsedTime(self, *events):
        start, end = (self.get_resource("event", event).time for event in events)
        self.assert_usage(None not in (start, end), "an event was read before it happened")
        return end - start

    def cuEventDestroy(self, event):
        self.free_resource("event", event)

    def cuStreamBeginCapture(self, handle, mode):
        stream = self.get_resource("stream", handle)
        self.assert_usage(stream.captured is None, "a capture inside a capture")
        self.assert_usage(
            mode.name.endswith("THREAD_LOCAL"), "this capture breaks other threads' calls"
        )
        stream.captured = []

    def cuStreamEndCapture(self, handle):
        stream = self.get_resource("stream", handle)
        run_work, stream.captured = stream.captured, None
        self.assert_usage(run_work is not None, "no capture to end")
        return self.driver.CUgraph(self.create_resource("graph", run_work))

    def cuGraphInstantiate(self, graph, flags):
        return self.driver.CUgraphExec(
            self.create_resource("executable graph", self.get_resource("graph", graph))
        )

    def cuGraphDestroy(self, graph):
        self.get_resource("graph", graph)
        del self.live_resources[int(graph)]  # enqueued work does not refer to the graph

    def cuGraphLaunch(self, graph, stream):
        for run_work in self.get_resource("executable graph", graph):
            self.enqueue_work(stream, run_work)

    def cuGraphExecDestroy(self, graph):
        self.free_resource("executable graph", graph)


@cache
def _open_cached_session(graph):
    return open_session(graph, 1, [CPU_PROVIDER], disable_qdq_fusion=True)


def _create_runtime_class(gpu, real_trt):
    """Return a fake `Runtime` class. No object keeps its parent alive, to test release order."""

    def inject_failure(failure):
        def wrap_method(method):
            @wraps(method)
            def call_method(self, *arguments):
                name = f"{type(self).__name__}.{method.__name__}"
                gpu.assert_context(name)
                if gpu.record_call(name, tuple(map(type, arguments))):
                    self._logger().log(real_trt.ILogger.Severity.ERROR, "Error Code 1: injected")
                    return failure
                result = method(self, *arguments)
                gpu.returns[name] = type(result).__name__
                return result

            return call_method

        return wrap_method

    class TrackedObject:
        def _register_object(self, logger, *parents):
            self._logger, self._parent_handles = logger, [parent._handle for parent in parents]
            self._handle = gpu.create_resource(type(self).__name__)

        def __del__(self):
            if not hasattr(self, "_handle"):
                return
            resource_type = type(self).__name__
            gpu.assert_context(f"releasing a {resource_type}")
            gpu.free_resource(resource_type, self._handle)
            alive = self._logger() and all(
                parent in gpu.live_resources for parent in self._parent_handles
            )
            gpu.assert_usage(alive, f"a {resource_type} outlived its parent")

    class Runtime(TrackedObject):
        def __init__(self, logger):
            gpu.assert_context("Runtime")
            if gpu.record_call("Runtime.__init__", (type(logger),)):
                raise TypeError("pybind11::init(): factory function returned nullptr")
            self._register_object(weakref.ref(logger))
            gpu.returns["Runtime.__init__"] = "None"

        @inject_failure(None)
        def deserialize_cuda_engine(self, plan):
            engine_source = _ENGINE_SOURCES.get(hashlib.sha256(plan).digest())
            gpu.assert_usage(engine_source, "a damaged or foreign engine was deserialized")
            return ICudaEngine(self, *engine_source)

    class ICudaEngine(TrackedObject):
        def __init__(self, runtime, graph, profile):
            self._register_object(runtime._logger, runtime)
            self._session, self._profile = _open_cached_session(graph), profile
            tensors = (*self._session.get_inputs(), *self._session.get_outputs())
            self._shapes = {tensor.name: tuple(tensor.shape[1:]) for tensor in tensors}

        @inject_failure(None)
        def get_tensor_shape(self, name):
            return real_trt.Dims((-1, *self._shapes[name]))

        @inject_failure(None)
        def create_runtime_config(self):
            return IRuntimeConfig(self)

        @inject_failure(None)
        def create_execution_context(self, *config):
            return IExecutionContext(self, *config)

    class IRuntimeConfig(TrackedObject):
        def __init__(self, engine):
            self._register_object(engine._logger, engine)

        def __setattr__(self, name, value):
            if not name.startswith("_"):
                gpu.record_call(f"IRuntimeConfig.{name}", value)
            super().__setattr__(name, value)

    class IExecutionContext(TrackedObject):
        def __init__(self, engine, *config):
            self._register_object(engine._logger, engine, *config)
            self._session, self._shapes = engine._session, engine._shapes
            self._profile = engine._profile
            self._state = SimpleNamespace(
                input_shape=None, addresses={}, version=0, executed_version=None
            )

        @inject_failure(False)
        def set_input_shape(self, name, shape):
            gpu.assert_usage(name == self._session.get_inputs()[0].name, f"no input {name}")
            min_shape, max_shape = self._profile
            is_in_profile = np.array_equal(np.clip(shape, min_shape, max_shape), shape)
            gpu.assert_usage(is_in_profile, f"the shape {shape} is outside the profile")
            self._state.input_shape = shape
            self._state.version += 1
            return True

        @inject_failure(False)
        def set_tensor_address(self, name, address):
            gpu.assert_usage(name in self._shapes, f"there is no tensor {name}")
            gpu.get_resource("GPU memory", address)
            self._state.addresses[name] = address
            self._state.version += 1
            return True

        @inject_failure(False)
        def execute_async_v3(self, stream):
            # The closures below must not refer to `self`, which would extend its lifetime.
            state = self._state
            shapes = self._shapes
            session = self._session
            handle = self._handle
            gpu.assert_usage(state.input_shape, "the input's shape was never set")
            gpu.assert_usage(state.addresses.keys() == shapes.keys(), "a tensor has no address")
            if gpu.get_resource("stream", stream).captured is not None:
                gpu.assert_usage(
                    state.executed_version == state.version, "a shape's first run was captured"
                )
            version = state.executed_version = state.version

            def get_tensor_view(name, shape, dtype):
                size = int(np.prod(shape)) * np.dtype(dtype).itemsize
                block = gpu.get_memory("GPU memory", state.addresses[name], size)
                return block.view(dtype).reshape(shape)

            def run_work():
                gpu.get_resource("IExecutionContext", handle)
                gpu.assert_usage(version == state.version, "the context changed under queued work")
                input_name, *output_names = shapes
                batch = get_tensor_view(input_name, state.input_shape, np.uint8)
                outputs = session.run(output_names, {input_name: batch})
                for name, values in zip(output_names, outputs, strict=True):
                    view = get_tensor_view(name, values.shape, np.float32)
                    view[:] = gpu.transform_logits(values) if name == "logits" else values
                gpu.clock += 4

            gpu.enqueue_work(stream, run_work)
            return True

    return Runtime


def _create_tensorrt_module(name, version, gpu, real_trt, patch):
    """Return a module with the real builder, which records each engine's ONNX graph."""
    recorded, create_timing_cache = SimpleNamespace(), real_trt.IBuilderConfig.create_timing_cache

    def load_timings(config, stored):
        recorded.timings = stored
        return create_timing_cache(config, stored)

    if name == "tensorrt":
        patch.setattr(real_trt.IBuilderConfig, "create_timing_cache", load_timings)

    class OnnxParser(real_trt.OnnxParser):
        def parse(self, graph):
            recorded.graph = graph
            return super().parse(graph)

    class Builder(real_trt.Builder):
        def create_optimization_profile(self):
            recorded.profile = super().create_optimization_profile()
            return recorded.profile

        def build_serialized_network(self, network, config):
            shapes = [
                tuple(shape) for shape in recorded.profile.get_shape(network.get_input(0).name)
            ]
            gpu.build = SimpleNamespace(
                timings=vars(recorded).get("timings"),
                strongly_typed=network.get_flag(
                    real_trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
                ),
                tf32=config.get_flag(real_trt.BuilderFlag.TF32),
                workspace=config.get_memory_pool_limit(real_trt.MemoryPoolType.WORKSPACE),
                batches=[shape[0] for shape in shapes],
                targets=[
                    *map(config.get_compute_capability, range(config.num_compute_capabilities))
                ],
            )
            if gpu.record_call("Builder.build_serialized_network", None):
                return None
            gpu.build.plan = plan = super().build_serialized_network(network, config)
            if plan:
                _ENGINE_SOURCES[hashlib.sha256(plan).digest()] = (
                    recorded.graph,
                    (shapes[0], shapes[-1]),
                )
            return plan

    module = ModuleType(name)
    vars(module).update(
        {key: value for key, value in vars(real_trt).items() if not key.startswith("_")}
    )
    module.__spec__, module.__version__ = ModuleSpec(name, None), version
    module.OnnxParser, module.Builder = OnnxParser, Builder
    module.Runtime = _create_runtime_class(gpu, real_trt)
    return module


@contextmanager
def _reset_gpu_caches():
    """Yield a `MonkeyPatch`, and clear the cached GPU and libraries before and after it."""
    with pytest.MonkeyPatch.context() as patch:
        find_gpu.cache_clear()
        load_library.cache_clear()
        try:
            yield patch
        finally:
            find_gpu.cache_clear()
            load_library.cache_clear()


@contextmanager
def fake_gpu():
    """Simulate a GPU with TensorRT and TensorRT-RTX, and assert that no resource leaks."""
    driver = pytest.importorskip("cuda.bindings.driver")
    real_trt = pytest.importorskip("tensorrt_rtx")
    pytest.importorskip("onnxruntime")
    gpu = FakeGpu(driver)
    with _reset_gpu_caches() as patch:
        for name in filter(lambda name: name.startswith("cu"), vars(FakeGpu)):
            patch.setattr(driver, name, gpu.wrap_driver_function(name))
        for name, version in {"tensorrt": "10.3.0", "tensorrt_rtx": real_trt.__version__}.items():
            patch.setitem(
                sys.modules, name, _create_tensorrt_module(name, version, gpu, real_trt, patch)
            )
        yield gpu
        assert gpu.usage_errors == []
        assert [resource_type for resource_type, _ in gpu.live_resources.values()] == []


@contextmanager
def no_gpu():
    """Simulate a machine without a GPU."""
    driver = pytest.importorskip("cuda.bindings.driver")

    def cuInit(flags):
        return (driver.CUresult.CUDA_ERROR_NO_DEVICE,)

    with _reset_gpu_caches() as patch:
        patch.setattr(driver, "cuInit", cuInit)
        yield


@contextmanager
def fake_cuda_provider(is_functional=True):
    """Simulate onnxruntime-gpu. Unless `is_functional`, its sessions fall back to the CPU."""
    import onnxruntime

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **keywords):
            super().__init__(model, options, [CPU_PROVIDER], **keywords)
            self.requested_providers = dict(
                provider for provider in providers if is_functional and provider != CPU_PROVIDER
            )

        def get_providers(self):
            return [*getattr(self, "requested_providers", ()), CPU_PROVIDER]

    with pytest.MonkeyPatch.context() as patch:
        providers = ["CUDAExecutionProvider", CPU_PROVIDER]
        patch.setattr(onnxruntime, "get_available_providers", lambda: providers)
        patch.setattr(onnxruntime, "InferenceSession", Session)
        patch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)  # from 1.21 on
        yield


def has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
