"""Replays a function of tensors as a CUDA graph, which costs the host one launch."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
TensorFunction = Callable[[Tensors], Tensors]


def capture_graph(function: TensorFunction, example_inputs: Tensors) -> TensorFunction:
    """Return a function that replays `function`, or `function` itself if that synchronizes.

    `function` runs twice first. Afterwards, each replay overwrites the tensors that it allocated
    during capture, such as gradients.

    Args:
        function: Its operations must depend only on its inputs' names, shapes and types.
        example_inputs: Tensors on the current GPU.
    """
    static_inputs = {name: tensor.clone() for name, tensor in example_inputs.items()}
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.random.fork_rng([torch.cuda.current_device()]):
        with torch.cuda.stream(stream):
            function(static_inputs)  # loads kernels and fills caches
            synchronizes = _detect_synchronization(function, static_inputs)
        torch.cuda.synchronize()
        if synchronizes:
            return function
        graph = torch.cuda.CUDAGraph()
        # The threads that prefetch batches allocate pinned memory meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            static_outputs = function(static_inputs)

    def replay_graph(inputs: Tensors) -> Tensors:
        for name, tensor in inputs.items():
            static_inputs[name].copy_(tensor)
        graph.replay()
        return {name: tensor.clone() for name, tensor in static_outputs.items()}

    return replay_graph


def _detect_synchronization(function: TensorFunction, inputs: Tensors) -> bool:
    original_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function(inputs)
        finally:
            torch.cuda.set_sync_debug_mode(original_mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
