import numpy as np
import pytest

from dgdeploy.adaptation.pseudo_labels import (
    ProbeImages,
    TeacherOutputs,
    compute_pseudo_labels,
    find_objection,
    fit_teacher,
)

CLASS_COUNT = 4
BALANCED = np.arange(200) % CLASS_COUNT
SKEWED = np.where(np.arange(200) < 180, 0, BALANCED)


def make_images(site_label, labelled_count=0, class_count=CLASS_COUNT):
    """200 source images, 200 validation images and 200 frames."""
    source_label = np.arange(400) % class_count
    indices = np.arange(600)
    return ProbeImages(
        label=np.concatenate([source_label, site_label]),
        group=indices.astype(np.uint64),
        class_count=class_count,
        source=indices[:200],
        validation=indices[200:400],
        labelled=indices[400 : 400 + labelled_count],
        unlabelled=indices[400 + labelled_count :],
    )


def make_embeddings(images, noise=0.1):
    rng = np.random.default_rng(0)
    return (np.eye(16)[images.label] + rng.normal(0, noise, (600, 16))).astype(np.float32)


def make_outputs(predictions, site_margin=5, label_accuracy=None):
    logits = 5 * np.eye(predictions.max() + 1, dtype=np.float32)[predictions]
    logits[400:] *= site_margin / 5
    return TeacherOutputs(logits, label_accuracy)


@pytest.mark.parametrize("site_label", [BALANCED, SKEWED, BALANCED % 2])
def test_pseudo_labels_are_right_for_any_class_distribution(site_label):
    images = make_images(site_label)
    teacher = fit_teacher(make_embeddings(images), images)
    assert (compute_pseudo_labels(teacher, images).argmax(1) == site_label).all()


def test_teacher_learns_new_class_from_labelled_frames():
    images = make_images(np.arange(200) % 5, labelled_count=20)._replace(class_count=5)
    teacher = fit_teacher(make_embeddings(images), images)
    pseudo_labels = compute_pseudo_labels(teacher, images).argmax(1)
    assert (pseudo_labels == images.label[images.unlabelled]).all()


def test_teacher_label_accuracy_is_at_chance_for_random_embeddings():
    images = make_images(BALANCED, labelled_count=100)
    embeddings = np.random.default_rng(0).normal(size=(600, 400)).astype(np.float32)
    assert fit_teacher(embeddings, images).label_accuracy < 0.4


def test_no_objection_if_parent_is_unconfident_at_site():
    images = make_images(BALANCED)
    parent = make_outputs(images.label, site_margin=1)
    assert find_objection(make_outputs(images.label, site_margin=1), parent, images) is None


def test_objection_if_teacher_cannot_see_classes():
    images = make_images(BALANCED)
    teacher = fit_teacher(make_embeddings(images, noise=10), images)
    assert "source validation is" in find_objection(teacher, make_outputs(images.label), images)


def test_objection_if_teacher_misses_one_of_many_classes():
    images = make_images(BALANCED, class_count=50)
    teacher = make_outputs(np.where(images.label == 7, 8, images.label))
    assert "misses a class" in find_objection(teacher, make_outputs(images.label), images)


def test_objection_if_shift_affects_only_teacher():
    images = make_images(BALANCED)
    teacher = make_outputs(images.label, site_margin=1)
    assert "confident on 0%" in find_objection(teacher, make_outputs(images.label), images)


def test_no_objection_if_teacher_is_slightly_less_confident():
    images = make_images(BALANCED)
    teacher = make_outputs(images.label)
    teacher.logits[400:442] /= 5  # confident on 79% of the frames
    assert find_objection(teacher, make_outputs(images.label), images) is None


@pytest.mark.parametrize(("parent_class", "is_objection_expected"), [(1, True), (2, False)])
def test_objection_if_dominant_class_is_disputed(parent_class, is_objection_expected):
    images = make_images(SKEWED)
    teacher = make_outputs(images.label)
    teacher.logits[:, 1] += 1  # its second choice
    parent_predictions = images.label.copy()
    parent_predictions[400:460] = parent_class
    objection = find_objection(teacher, make_outputs(parent_predictions), images)
    assert (objection is not None) == is_objection_expected


@pytest.mark.parametrize(("teacher_accuracy", "is_objection_expected"), [(0.8, False), (0.2, True)])
def test_labels_decide_before_other_evidence(teacher_accuracy, is_objection_expected):
    images = make_images(BALANCED, labelled_count=20)
    site_margin = 5 if is_objection_expected else 1  # the other checks would decide the opposite
    teacher = make_outputs(images.label, site_margin, teacher_accuracy)
    objection = find_objection(teacher, make_outputs(images.label, label_accuracy=0.5), images)
    assert (objection is not None) == is_objection_expected
