"""Match the outputs of an imported model to the classes of the data."""

from collections import Counter
from collections.abc import Sequence

from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_truncated_list, normalize_name


def resolve_output_indices(
    classes: tuple[str, ...], requested_names: Sequence[str], metadata_names: Sequence[str]
) -> list[int]:
    """Return the model's output index for each of `classes`.

    Args:
        classes: The classes of the data.
        requested_names: The class name of each output, from `--classes`. It may be empty.
        metadata_names: The names in the model's metadata, used if `requested_names` is empty.
            If both are empty, the outputs are assumed to be in sorted order.

    Raises:
        DgdeployError: The names are not a permutation of `classes`, or there are no names and the
            sorted order is ambiguous.
    """
    names = [_match_class_name(name, classes) for name in requested_names or metadata_names]
    if not names:
        _check_unambiguous_order(classes)
        names = list(classes)
    names_binary_output = len(classes) == 2 and len(names) == 1 and names[0] in classes
    if names_binary_output and not requested_names:
        negative_class = classes[1 - classes.index(names[0])]
        names.insert(0, negative_class)

    subject = "The names in --classes" if requested_names else "The model's metadata class names"
    differences = sorted(set(names) ^ set(classes))
    if differences:
        raise DgdeployError(
            f"{subject} and the data's classes differ in: {format_truncated_list(differences)}. "
            "Pass the data's class for each output with --classes."
        )
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    if duplicates:
        raise DgdeployError(
            f"{subject} contain duplicates: {format_truncated_list(duplicates)}. "
            "Pass each class once with --classes."
        )
    indices = {name: index for index, name in enumerate(names)}
    return [indices[name] for name in classes]


def _check_unambiguous_order(classes: tuple[str, ...]) -> None:
    # torchvision sorts directories as text; timm sorts numbers by value, and ignores case.
    if list(classes) != sorted(classes) or list(classes) != sorted(classes, key=str.lower):
        raise DgdeployError(
            "Training tools sort these classes in different orders: "
            f"{format_truncated_list(classes, 12)}. Pass the order of the model's outputs with "
            "--classes."
        )


def _match_class_name(name: str, classes: tuple[str, ...]) -> str:
    """Return the one of `classes` that equals `name` apart from case and "_", or else `name`."""
    name = normalize_name(name)
    if name in classes:
        return name
    matches = [class_name for class_name in classes if _fold_name(class_name) == _fold_name(name)]
    return matches[0] if len(matches) == 1 else name


def _fold_name(name: str) -> str:
    return name.casefold().replace("_", " ")
