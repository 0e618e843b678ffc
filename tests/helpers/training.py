"""Trainers for tests that run single steps."""

from dgdeploy.config.loader import load_recipe
from dgdeploy.data.builder import read_split
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.training.builder import TrainingSetup, build_trainer
from dgdeploy.training.device import select_device


def create_trainer(recipe, *overrides, **options):
    recipe = load_recipe(recipe, overrides)
    preprocess_config = PreprocessConfig(*recipe.model.shape)
    device_context = select_device(recipe.train)
    setup = TrainingSetup(recipe, read_split(recipe.data), preprocess_config, device_context)
    return build_trainer(setup, **options)


def run_step(trainer, step_index):
    indices = trainer.sample_epoch_indices(0)[0]
    return trainer.step(step_index, indices, trainer.images.train[indices])


def raise_interrupt(*_):
    raise KeyboardInterrupt
