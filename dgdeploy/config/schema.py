"""A recipe's tables as frozen, typed classes. docs/recipes.md explains each key."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from dgdeploy.runtime.pixels import BitDepth, Region, Side, check_region

RECIPE_FORMAT_VERSION = 4
DEFAULT_BACKBONE = "tf_efficientnet_b0.ns_jft_in1k"
PRETRAINED_INPUT_SIZE = 224  # the input size of most pretrained backbones
BUILTIN_DATASET_NAMES = ("pacs", "colored_mnist")
_DEFAULT_BACKBONE_SIZE = 160  # see "The default backbone" in docs/results.md
_MIN_INPUT_SIZE = 8
_MAX_INPUT_SIZE = 4096

Fraction = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]
Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Method = Literal["erm", "stylize", "decaug", "stylize+decaug"]


def get_default_size(backbone: str) -> int:
    """Return the side of the input of `backbone` in a recipe that has no `model.size`."""
    return _DEFAULT_BACKBONE_SIZE if backbone == DEFAULT_BACKBONE else PRETRAINED_INPUT_SIZE


class ConfigTable(Struct, frozen=True, forbid_unknown_fields=True):
    """One table of a recipe."""


class RootConfig(ConfigTable, frozen=True, omit_defaults=True):
    """A further root, `[data.roots.NAME]`. Each key means what it does in `DataConfig`."""

    root: str
    layout: str | None = None
    class_map: dict[str, str] | None = None
    group_pattern: str | None = None
    predefined_split: bool | None = None
    images: str | None = None
    encoding: str | None = None
    path_column: str | int | None = None
    label_column: str | int | None = None
    domain_column: str | int | None = None
    context_column: str | int | None = None
    group_column: str | int | None = None
    split_column: str | int | None = None


class DataConfig(ConfigTable, frozen=True):
    """The dataset's location and split. docs/data.md explains each key."""

    root: str
    layout: str | None = None
    held_out: tuple[str, ...] = ()
    validation: Annotated[float, Meta(gt=0, le=0.5)] = 0.2
    group_pattern: str | None = None
    near_duplicates: Literal["group", "ignore"] = "group"
    predefined_split: bool | None = None
    region: Region | None = None
    bit_depth: BitDepth | None = None
    # For a manifest only.
    images: str | None = None
    encoding: str | None = None
    path_column: str | int | None = None
    label_column: str | int | None = None
    domain_column: str | int | None = None
    context_column: str | int | None = None
    group_column: str | int | None = None
    split_column: str | int | None = None
    # Last, so that the positional arguments above keep their indices.
    domain: Annotated[str, Meta(min_length=1)] | None = None
    class_map: dict[str, str] | None = None
    roots: dict[str, RootConfig] | None = None

    def __post_init__(self) -> None:
        check_region(self.region)

    def get_root_name(self, domain: str) -> str:
        """Return the key in `roots` that `domain` belongs to, or "" for a domain of `root`."""
        name = domain.partition("/")[0]
        return name if name in (self.roots or {}) else ""

    def select_held_out(self, domains: Iterable[str]) -> list[str]:
        """Return those of `domains` that `held_out` names, directly or by their root's name."""
        names = set(self.held_out) - {""}
        return [domain for domain in domains if {domain, self.get_root_name(domain)} & names]


class ModelConfig(ConfigTable, frozen=True):
    """The backbone and its input."""

    backbone: str = DEFAULT_BACKBONE
    # Not `Side | tuple`: msgspec 0.23 crashes the interpreter on a bounded type beside a tuple.
    size: int | tuple[int, int] | None = None
    """None is replaced with `get_default_size(backbone)`."""
    pretrained: bool = True
    mean: tuple[Fraction, Fraction, Fraction] | None = None
    std: tuple[Positive, Positive, Positive] | None = None
    widths: dict[str, Count] | None = None

    def __post_init__(self) -> None:
        if self.size is None:
            structs.force_setattr(self, "size", get_default_size(self.backbone))
        if min(self.shape) < _MIN_INPUT_SIZE or max(self.shape) > _MAX_INPUT_SIZE:
            raise ValueError(
                f"each side of size must be from {_MIN_INPUT_SIZE} to {_MAX_INPUT_SIZE}, got "
                f"{self.size}"
            )

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width."""
        assert self.size is not None
        return (self.size, self.size) if isinstance(self.size, int) else self.size


class MethodConfig(ConfigTable, frozen=True):
    """The domain-generalisation method."""

    name: Method = "erm"


class StylizeConfig(ConfigTable, frozen=True):
    """Hyperparameters of feature stylization."""

    statistics: Literal["image", "channel"] = "image"
    scale: Weight = 3.0
    consistency: Weight = 1.0
    temperature: Positive = 0.5
    contrastive: Weight = 0.1
    tau: Positive = 0.15


class DecAugConfig(ConfigTable, frozen=True):
    """Hyperparameters of DecAug."""

    category: Weight = 0.1
    context: Weight = 0.1
    orthogonality: Weight = 0.5
    epsilon: Weight = 1.0
    detach: bool = True


class TeacherConfig(ConfigTable, frozen=True):
    """A larger model to distil from."""

    backbone: str = "vit_small_patch14_dinov2.lvd142m"
    size: Side = 224
    weight: Weight = 4.0
    kl_weight: Weight = 1.0


class ParentConfig(ConfigTable, frozen=True):
    """A run that provides initial weights and distillation targets. Written by `shrink`."""

    run: str
    kl_weight: Weight = 0.5
    feature_weight: Weight = 4.0


class AdaptConfig(ConfigTable, frozen=True):
    """Adaptation of a run to a new site. Written by `adapt`, with `[teacher]` as its teacher."""

    run: str
    steps: Count = 320
    site_fraction: Annotated[float, Meta(gt=0, lt=1)] = 0.7
    max_frames: Count = 5000
    teacher: Literal["auto", "foundation", "parent"] = "auto"


class AugmentConfig(ConfigTable, frozen=True):
    """Training-time data augmentation."""

    flip: bool = True
    crop: Annotated[float, Meta(gt=0, le=1)] = 0.5
    rotate: Annotated[float, Meta(ge=0, le=180)] = 20.0
    colour: Fraction = 0.5
    grey: Fraction = 0.15
    restyle: Fraction = 0.5
    fourier_mix_probability: Fraction = 0.4

    def halve_strength(self) -> "AugmentConfig":
        """Return a copy with each augmentation's magnitude or probability halved."""
        halved = {name: value / 2 for name, value in structs.asdict(self).items() if name != "flip"}
        halved["crop"] = (1 + self.crop) / 2  # a crop of 1 is no augmentation
        return structs.replace(self, **halved)


class TrainConfig(ConfigTable, frozen=True):
    """The optimizer, schedule and device."""

    epochs: Count | None = None
    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0
    batch_size: Annotated[int, Meta(ge=2, le=65_536)] = 32
    learning_rate: Positive | None = None
    weight_decay: Weight = 0.05
    label_smoothing: Annotated[float, Meta(ge=0, lt=1)] = 0.1
    rsc_probability: Fraction = 0.0
    head_only_fraction: Fraction = 0.05
    swa_start_fraction: Fraction = 0.3
    initial_size_fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0
    frozen_stages: Annotated[int, Meta(ge=0)] | None = None
    frozen_batchnorm: bool = True
    balance_contexts: bool = True
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool = False
    cache_gb: Weight = 4.0
    oracle: bool = False
    cuda_graphs: bool = False
    early_stopping: bool = True
    pretrained_fraction: Annotated[float, Meta(ge=0, lt=1)] = 0.3


class Recipe(ConfigTable, frozen=True):
    """The complete configuration of a run."""

    data: DataConfig
    model: ModelConfig = ModelConfig()
    method: MethodConfig = MethodConfig()
    stylize: StylizeConfig = StylizeConfig()
    decaug: DecAugConfig = DecAugConfig()
    teacher: TeacherConfig | None = None
    parent: ParentConfig | None = None
    adapt: AdaptConfig | None = None
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    format: int = RECIPE_FORMAT_VERSION

    @property
    def method_names(self) -> list[str]:
        """The names of the training methods, including distillation. Empty for plain ERM."""
        names = [] if self.method.name == "erm" else self.method.name.split("+")
        return names + self._distillation_names

    @property
    def interpolates_weights(self) -> bool:
        """Whether `train.pretrained_fraction` applies.

        It needs timm's weights as the start, and BatchNorm statistics that suit both end points.
        """
        starts_from_timm = self.model.pretrained and not self.parent and not self.adapt
        train = self.train
        return starts_from_timm and train.frozen_batchnorm and train.pretrained_fraction > 0

    def without_teacher(self) -> "Recipe":
        """Return a copy without the `[teacher]` table."""
        return structs.replace(self, teacher=None)

    @property
    def display_name(self) -> str:
        """The method's name in result tables, with any distillation appended."""
        if self.adapt:
            return "adaptation"
        return "+".join([self.method.name, *self._distillation_names])

    @property
    def _distillation_names(self) -> list[str]:
        return [name for name in ("teacher", "parent") if getattr(self, name)]
