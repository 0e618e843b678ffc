"""A GPU step never waits for the host, and a CUDA graph computes what the eager step does."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from dgdeploy.training.augment import draw_augmentation
from dgdeploy.training.cuda_graph import capture_graph
from dgdeploy.training.train_step import StepPhase
from tests.helpers.training import create_trainer, run_step

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.add(operator)
        return operator(*args, **(kwargs or {}))


def create_step_inputs(trainer):
    generator = torch.Generator()
    indices = trainer.sample_epoch_indices(0)[0]
    inputs = trainer.load_labels(indices) | {"pixels": trainer.images.train[indices]}
    inputs["augmentation"] = draw_augmentation(len(indices), generator)
    return inputs | trainer.train_step.model.prepare_inputs(len(indices), generator, 1.0)


@pytest.mark.parametrize("method", ["stylize+decaug", "erm"])
def test_forward_backward_runs_on_tensors_without_values(
    recipe, pretrained_override, teacher_overrides, monkeypatch, method
):
    overrides = [f"method.name={method}", "model.size=64", "train.batch_size=6", "train.device=cpu"]
    overrides += ["augment.restyle=0.5", "train.rsc_probability=0.5", "train.precision=bf16"]
    trainer = create_trainer(recipe, pretrained_override, *teacher_overrides, *overrides)
    inputs = create_step_inputs(trainer)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # takes a GPU's branches

    with FakeTensorMode(allow_non_fake_inputs=True) as mode, OperatorRecorder() as recorder:
        fake_inputs = {name: mode.from_tensor(tensor) for name, tensor in inputs.items()}
        trainer.train_step.forward_backward(fake_inputs, StepPhase((64, 64), True))

    forbidden_tags = {
        torch.Tag.nondeterministic_seeded,
        torch.Tag.data_dependent_output,
        torch.Tag.dynamic_output_shape,
    }
    operators = recorder.operators - {torch.ops.aten.index.Tensor}  # fake masks would raise
    assert torch.ops.aten.convolution_backward.default in operators
    assert torch.ops.aten.lift_fresh.default not in operators  # a constant from the host
    assert {operator for operator in operators if forbidden_tags & set(operator.tags)} == set()


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cuda_graphs_give_eager_weights(recipe, pretrained_override, teacher_overrides, precision):
    def train_weights(cuda_graphs):
        overrides = ["method.name=stylize+decaug", "model.size=128", "train.head_only_fraction=0.2"]
        overrides += [f"train.precision={precision}", f"train.cuda_graphs={cuda_graphs}"]
        trainer = create_trainer(recipe, pretrained_override, *teacher_overrides, *overrides)
        with trainer.device_context.apply_settings():
            for step_index in range(trainer.schedule.steps):
                run_step(trainer, step_index)
        return trainer.train_step.swa_model.state_dict()

    torch.testing.assert_close(train_weights("true"), train_weights("false"))


@pytest.mark.gpu
@needs_gpu
def test_step_replays_a_graph_without_synchronizing(recipe, pretrained_override, monkeypatch):
    trainer = create_trainer(
        recipe, pretrained_override, "method.name=stylize+decaug", "train.cuda_graphs=true"
    )
    replays = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph))
    last_step = trainer.schedule.steps - 1
    run_step(trainer, last_step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_step(trainer, last_step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(replays) == 2


@pytest.mark.gpu
@needs_gpu
def test_capture_graph_returns_a_synchronizing_function_unchanged():
    def scale_by_sum(inputs):
        return {"values": inputs["values"] * inputs["values"].sum().item()}

    assert capture_graph(scale_by_sum, {"values": torch.ones(2, device="cuda")}) is scale_by_sum
