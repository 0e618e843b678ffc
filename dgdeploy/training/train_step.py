"""One optimizer step, and the state that it changes."""

import copy
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from dgdeploy.config.schema import Recipe
from dgdeploy.errors import DgdeployError
from dgdeploy.training.augment import augment_batch, draw_augmentation
from dgdeploy.training.batch import BatchMetadata, DistillationTargets
from dgdeploy.training.checkpoint import StateDict, add_prefix, extract_prefix
from dgdeploy.training.cuda_graph import TensorFunction, Tensors, capture_graph
from dgdeploy.training.defaults import get_frozen_stage_count
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.distillation.teacher import OnlineTeacher
from dgdeploy.training.distributed import DistributedContext
from dgdeploy.training.image_cache import resize_images
from dgdeploy.training.models.backbones import (
    evaluation_mode,
    freeze_stages,
    make_probe_images,
    report_backbone_errors,
)
from dgdeploy.training.models.bn_folding import (
    find_foldable_pairs,
    fold_batchnorms,
    list_batchnorms,
)
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.models.convolutions import subsample_pointwise_inputs
from dgdeploy.training.schedule import Schedule

logger = logging.getLogger(__name__)

PRETRAINED_WEIGHTS_PREFIX = "pretrained/"
_OPTIMIZER_PREFIX = "optimiser/"  # the spelling in stored training states


class StepPhase(NamedTuple):
    """What determines a step's operations. It changes only a few times in a run."""

    shape: tuple[int, int]
    trains_backbone: bool


class TrainStep:
    """A model, its optimizer and the stochastic weight average (SWA) of its parameters.

    A step is `compute_gradients` and then `update_weights`. On a GPU, neither synchronizes.

    Args:
        model: The model, which is trained in place.
        recipe: The training configuration.
        schedule: The learning rates and image sizes.
        device_context: The device and the precision.
        distributed: The processes that share each batch.
        class_prior: Each class's expected fraction of a batch.
        teachers: The models that run on each augmented batch, by `Distillation.name`.
    """

    def __init__(
        self,
        model: TrainingModel,
        recipe: Recipe,
        schedule: Schedule,
        device_context: DeviceContext,
        distributed: DistributedContext,
        class_prior: Tensor,
        teachers: Mapping[str, OnlineTeacher],
    ) -> None:
        self.recipe = recipe
        self.schedule = schedule
        self.device_context = device_context
        self._distributed = distributed
        self._class_prior = class_prior.to(device_context.device, torch.float32)
        self._teachers = teachers
        self._generator = torch.Generator(device_context.device)
        self._phase: StepPhase | None = None
        self._run_phase: TensorFunction
        self._uses_cuda_graphs = (
            device_context.device.type == "cuda"
            and recipe.train.cuda_graphs
            and not recipe.train.compile
            and distributed.size == 1
        )
        model.locate_rsc_feature_map()
        self.model: TrainingModel = model.to(  # type: ignore[call-overload]
            device_context.device, memory_format=torch.channels_last
        )
        self.swa_model = copy.deepcopy(model).requires_grad_(False)
        device_context.configure_attention(model.backbone, recipe.model.shape)
        if device_context.device.type == "cpu":
            subsample_pointwise_inputs(model.backbone)

        # Freezing preserves pretrained weights, so it does not apply to random ones.
        is_pretrained = recipe.model.pretrained
        freeze_stages(model.backbone, get_frozen_stage_count(recipe) if is_pretrained else 0)
        freezes_batchnorm = is_pretrained and recipe.train.frozen_batchnorm
        self._frozen_norms = list_batchnorms(model) if freezes_batchnorm else []
        self._foldable_pairs = (
            find_foldable_pairs(model.backbone, recipe.model.shape) if self._frozen_norms else []
        )

        names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        self._parameters: list[Tensor] = [model.get_parameter(name) for name in names]
        self._swa_parameters: list[Tensor] = [self.swa_model.get_parameter(name) for name in names]
        self.pretrained_weights: StateDict = {}
        """If `recipe.interpolates_weights`, the backbone's initial trainable parameters."""
        if recipe.interpolates_weights:
            self.pretrained_weights = {
                name: parameter.detach().cpu().clone(memory_format=torch.contiguous_format)
                for name, parameter in model.backbone.named_parameters()
                if parameter.requires_grad
            }
        self._optimizer = build_optimizer(model, recipe.train.weight_decay)
        self._scaler = torch.GradScaler(
            device_context.device.type, enabled=device_context.precision == "fp16"
        )
        self._forward_views: Callable[[Tensor, BatchMetadata], tuple[Tensor, Tensor]]
        self._forward_views = model.forward_views
        if recipe.train.compile:
            self._forward_views = torch.compile(model.forward_views, dynamic=False)

    def run_preflight(self) -> None:
        """Run the model with its methods' hooks at every image size, and change no weight.

        If only a reduced size fails, `schedule` keeps the model's size throughout.

        Raises:
            DgdeployError: If the forward or backward pass fails at the model's size.
        """
        self._probe_model(self.recipe.model.shape, backward=True)
        for shape in self.schedule.list_reduced_shapes():
            try:
                self._probe_model(shape, backward=False)
            except DgdeployError:
                logger.info(
                    f"{self.recipe.model.backbone} fails on {shape[0]}x{shape[1]} images, so "
                    "every step uses model.size."
                )
                self.schedule = replace(self.schedule, resizes=False)
                return

    def _probe_model(self, shape: tuple[int, int], *, backward: bool) -> None:
        images = make_probe_images(self.model, shape).contiguous(memory_format=torch.channels_last)
        zeros = images.new_zeros(len(images), dtype=torch.long)
        method_inputs = self.model.prepare_inputs(len(images), self._generator, progress=1.0)
        batch = BatchMetadata(zeros, zeros, zeros, method_inputs=method_inputs)
        with (
            report_backbone_errors(self.recipe.model.backbone, shape),
            evaluation_mode(self.model),
            torch.set_grad_enabled(backward),
        ):
            with self.device_context.use_precision(), fold_batchnorms(self._foldable_pairs):
                views, _ = self.model.forward_views(images, batch)
            if views.requires_grad:
                torch.autograd.grad(views.sum(), self._parameters, allow_unused=True)

    def compute_gradients(self, step: int, batch: Tensors, seed: int) -> Tensors:
        """Set the parameters' gradients, and return the losses by name.

        Args:
            step: The index of the step in the run.
            batch: On the device: `pixels`, this process's uint8 NHWC images; and for the images of
                all processes, `label`, `domain`, `context` and optionally `soft_labels` and
                `teacher_features`.
            seed: The seed of the step's random numbers, which is the same in every process.
        """
        self._generator.manual_seed(seed)
        batch_size = len(batch["label"])
        inputs = batch | {"augmentation": draw_augmentation(batch_size, self._generator)}
        inputs |= self.model.prepare_inputs(batch_size, self._generator, step / self.schedule.steps)
        phase = StepPhase(self.schedule.get_image_shape(step), not self.schedule.is_head_only(step))
        if phase != self._phase:
            self._phase = phase
            self._run_phase = partial(self.forward_backward, phase=phase)  # frees the last graph
            if self._uses_cuda_graphs:
                self._run_phase = capture_graph(self._run_phase, inputs)
        return self._run_phase(inputs)

    def forward_backward(self, inputs: Tensors, phase: StepPhase) -> Tensors:
        """Augment the images, run the teachers and the model, and replace the gradients.

        On a GPU, no shape or branch depends on a tensor's values, and nothing is drawn at random
        except by a backbone's own dropout layers. That allows capturing it as a CUDA graph.
        """
        self._optimizer.zero_grad()
        pixels = inputs["pixels"]
        # Augmenting at the step's size is cheaper, but a teacher needs the full resolution.
        augment_shape = (pixels.shape[1], pixels.shape[2]) if self._teachers else phase.shape
        images = augment_batch(
            pixels, augment_shape, self.recipe.augment, inputs["augmentation"], self._distributed
        )
        batch = BatchMetadata(
            label=inputs["label"],
            domain=inputs["domain"],
            context=inputs["context"],
            distributed=self._distributed,
            class_prior=self._class_prior,
            soft_labels=inputs.get("soft_labels"),
            distillation_targets=self._compute_distillation_targets(images, inputs),
            method_inputs=inputs,
        )
        self.model.train()
        for norm in self._frozen_norms:
            norm.eval()
        with (
            self.device_context.use_precision(),
            fold_batchnorms(self._foldable_pairs),
            torch.set_grad_enabled(phase.trains_backbone),
        ):
            views, masked_features = self._forward_views(resize_images(images, phase.shape), batch)
        losses = self.model.compute_losses(views, masked_features, batch)
        self._scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        self._distributed.average_gradients(self._parameters)
        return {name: loss.detach() for name, loss in losses.items()}

    def _compute_distillation_targets(
        self, images: Tensor, inputs: Tensors
    ) -> dict[str, DistillationTargets]:
        targets = {}
        if "teacher_features" in inputs:
            targets["teacher"] = DistillationTargets(inputs["teacher_features"])
        for name, teacher in self._teachers.items():
            features, logits = teacher.compute_targets(images)
            assert logits is not None
            gather = self._distributed.all_gather
            targets[name] = DistillationTargets(gather(features), gather(logits))
        return targets

    def update_weights(self, step: int) -> None:
        """Apply the gradients, and update `swa_model`."""
        backbone_rate, head_rate = self.schedule.get_learning_rates(step)
        for group in self._optimizer.param_groups:
            group["lr"] = backbone_rate if group["is_backbone"] else head_rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        averaged_count = self.schedule.count_averaged_steps(step)
        with torch.no_grad():
            torch._foreach_lerp_(self._swa_parameters, self._parameters, 1 / (averaged_count + 1))

    def update_bn_statistics(self, batches: Iterable[Tensor]) -> None:
        """Measure the BatchNorm statistics of `swa_model` on uint8 `batches`, unless frozen.

        The images are augmented, as in training. Unaugmented images have a lower variance, so
        their statistics would shift every threshold that the layers have learned.
        """
        if self._frozen_norms:
            return
        self._generator.manual_seed(self.recipe.train.seed)
        images = (
            augment_batch(
                self.device_context.upload_tensor(batch),
                self.recipe.model.shape,
                self.recipe.augment,
                draw_augmentation(len(batch), self._generator),
            )
            for batch in batches
        )
        update_bn(images, self.swa_model)

    def state_dict(self) -> StateDict:
        """Return every tensor that the remainder of the run depends on."""
        tensors = add_prefix("model/", self.model.state_dict())
        tensors |= add_prefix("average/", self.swa_model.state_dict())
        tensors |= add_prefix(PRETRAINED_WEIGHTS_PREFIX, self.pretrained_weights)
        for index, moments in self._optimizer.state_dict()["state"].items():
            tensors |= add_prefix(f"{_OPTIMIZER_PREFIX}{index}/", moments)
        for name, value in self._scaler.state_dict().items():
            tensors[f"scaler/{name}"] = torch.tensor(value)
        return tensors

    def load_state_dict(self, tensors: StateDict) -> None:
        """Restore the result of `state_dict`."""
        self.model.load_state_dict(extract_prefix("model/", tensors))
        self.swa_model.load_state_dict(extract_prefix("average/", tensors))
        self.pretrained_weights = extract_prefix(PRETRAINED_WEIGHTS_PREFIX, tensors)
        groups = self._optimizer.param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        optimizer_state = {}
        for index, parameter in enumerate(parameters):
            # The fused optimizer reads raw memory, so a moment needs its parameter's strides.
            if moments := extract_prefix(f"{_OPTIMIZER_PREFIX}{index}/", tensors):
                optimizer_state[index] = {
                    name: tensor if name == "step" else torch.empty_like(parameter).copy_(tensor)
                    for name, tensor in moments.items()
                }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": optimizer_state})
        scaler_state = extract_prefix("scaler/", tensors)
        self._scaler.load_state_dict({name: value.item() for name, value in scaler_state.items()})


def build_optimizer(model: TrainingModel, weight_decay: float) -> torch.optim.AdamW:
    """Return fused AdamW for the trainable parameters. One-dimensional ones do not decay.

    Stored training states depend on the order of the parameter groups.
    """
    groups = []
    for is_backbone in (True, False):
        for decays in (False, True):
            parameters = [
                parameter
                for name, parameter in model.named_parameters()
                if parameter.requires_grad
                and name.startswith("backbone.") == is_backbone
                and (parameter.ndim > 1) == decays
            ]
            if parameters:
                decay = weight_decay if decays else 0.0
                groups.append(
                    {"params": parameters, "weight_decay": decay, "is_backbone": is_backbone}
                )
    return torch.optim.AdamW(groups, fused=True)
