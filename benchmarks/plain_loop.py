"""The baseline for accuracy: a plain fine-tuning loop, on the split and backbone of a recipe.

    python benchmarks/plain_loop.py RECIPE [--data DIRECTORY] [--set TABLE.KEY=VALUE]

It takes only the data, the backbone, the input size and the seed from the recipe. It trains every
layer with SGD, on random crops and flips, and selects the epoch on source validation.
"""

import argparse
import copy

import timm
import torch
from PIL import Image
from torchvision import transforms

from dgdeploy.data.builder import load_recipe_with_data, read_split
from dgdeploy.runtime.system_info import count_usable_cores

LEARNING_RATE = 0.002
BATCH_SIZE = 32
EPOCH_COUNT = 8
MIN_CROP_AREA = 0.5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class IndexDataset(torch.utils.data.Dataset):
    def __init__(self, index, transform):
        self.index = index
        self.transform = transform

    def __len__(self):
        return len(self.index)

    def __getitem__(self, row):
        with Image.open(self.index.get_path(row)) as image:
            return self.transform(image.convert("RGB")), int(self.index.label[row])


def create_loader(index, model, geometry, is_training=False):
    normalize = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    dataset = IndexDataset(index, transforms.Compose([*geometry, transforms.ToTensor(), normalize]))
    worker_count = min(3, count_usable_cores() // 4)
    return torch.utils.data.DataLoader(
        dataset,
        BATCH_SIZE,
        shuffle=is_training,
        drop_last=is_training,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
    )


def compute_logits(model, images):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        return model(images.to(DEVICE, memory_format=torch.channels_last)).float()


@torch.no_grad()
def compute_accuracy(model, loader):
    model.eval()
    correct_count = sum(
        int((compute_logits(model, images).argmax(1).cpu() == labels).sum())
        for images, labels in loader
    )
    return correct_count / len(loader.dataset)


def train_model(model, train_loader, validation_loader):
    """Train `model` in place, and leave it with the weights of its best epoch."""
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, 0.9, weight_decay=5e-4)
    step_count = EPOCH_COUNT * len(train_loader)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    best_accuracy, best_weights = -1, None
    for _ in range(EPOCH_COUNT):
        model.train()
        for images, labels in train_loader:
            logits = compute_logits(model, images)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels.to(DEVICE)).backward()
            optimizer.step()
            scheduler.step()
        accuracy = compute_accuracy(model, validation_loader)
        if accuracy >= best_accuracy:
            best_accuracy, best_weights = accuracy, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    return best_accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe")
    parser.add_argument("--data")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args()
    recipe = load_recipe_with_data(arguments.recipe, arguments.overrides, arguments.data)
    split = read_split(recipe.data)

    torch.manual_seed(recipe.train.seed)
    model = timm.create_model(recipe.model.backbone, True, num_classes=len(split.index.classes))
    model.to(DEVICE, memory_format=torch.channels_last)
    shape = recipe.model.shape
    augment = [
        transforms.RandomResizedCrop(shape, (MIN_CROP_AREA, 1)),
        transforms.RandomHorizontalFlip(),
    ]
    resize = [transforms.Resize(shape)]
    validation_accuracy = train_model(
        model,
        create_loader(split.train, model, augment, is_training=True),
        create_loader(split.validation, model, resize),
    )
    accuracy = compute_accuracy(model, create_loader(split.held_out, model, resize))
    print(
        f"source validation {validation_accuracy:.1%}, "
        f"{', '.join(recipe.data.held_out)} (held out) {accuracy:.1%}"
    )


if __name__ == "__main__":
    main()
