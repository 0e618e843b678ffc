"""`predict_many` on sources that block, fail or reuse storage, and the runtime's error types."""

import io
import sqlite3
import threading
from itertools import count, tee
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dgdeploy import Classifier, DgdeployError, ImageError, ModelError
from tests.helpers.graphs import make_frames, write_model

FRAMES = make_frames(130)
TIMEOUT_SECONDS = 20


def encode_image(pixels, image_format="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format)
    return buffer.getvalue()


def assert_predictions_match(classifier, predictions, expected_frames):
    expected = [classifier.predict(frame).probabilities for frame in expected_frames]
    np.testing.assert_allclose(
        [prediction.probabilities for prediction in predictions], expected, atol=1e-5
    )


@pytest.fixture
def classifier():
    with Classifier(write_model(Path("model.onnx")), threads=2) as opened_classifier:
        yield opened_classifier


@pytest.mark.parametrize("storage", ["path", "file", "bytearray"])
def test_predict_many_allows_source_to_reuse_storage(classifier, storage):
    def generate_images():
        path, file, buffer = Path("frame.png"), io.BytesIO(), bytearray()
        for frame in FRAMES:
            buffer[:] = encode_image(frame)
            path.write_bytes(buffer)
            file.seek(0)
            file.write(buffer)
            yield {"path": path, "file": file, "bytearray": buffer}[storage]

    assert_predictions_match(classifier, list(classifier.predict_many(generate_images())), FRAMES)


@pytest.mark.parametrize("seed", range(3))
def test_predict_many_yields_every_result_while_the_source_blocks(classifier, seed):
    blocking_indices = set(np.random.default_rng(seed).integers(1, len(FRAMES), 6).tolist())
    predictions, condition = [], threading.Condition()

    def generate_frames():
        for index, frame in enumerate(FRAMES):
            if index in blocking_indices:
                with condition:
                    assert condition.wait_for(
                        lambda n=index: len(predictions) == n, TIMEOUT_SECONDS
                    )
            yield frame

    for prediction in classifier.predict_many(generate_frames()):
        with condition:
            predictions.append(prediction)
            condition.notify()
    assert_predictions_match(classifier, predictions, FRAMES)


@pytest.mark.parametrize("frame_count", [1, 7, 111])
def test_predict_many_yields_results_before_the_source_error(classifier, frame_count):
    def generate_frames():
        yield from FRAMES[:frame_count]
        raise ConnectionError("camera disconnected")

    predictions = []
    with pytest.raises(ConnectionError):
        predictions.extend(classifier.predict_many(generate_frames(), errors="yield"))
    assert_predictions_match(classifier, predictions, FRAMES[:frame_count])


def test_predict_many_stops_its_threads_when_abandoned(classifier):
    initial_threads, counter = set(threading.enumerate()), count()
    predictions = classifier.predict_many(FRAMES[0] for _ in counter)
    for _ in range(200):
        next(predictions)
    new_threads = set(threading.enumerate()) - initial_threads
    assert any(thread.daemon for thread in new_threads)
    del predictions
    for thread in new_threads:
        thread.join(TIMEOUT_SECONDS)
        assert not thread.is_alive()
    assert next(counter) < 270


def test_predict_many_reads_sqlite_and_tee_on_the_calling_thread(classifier):
    connection = sqlite3.connect(":memory:")

    def generate_frames():
        for (index,) in connection.execute("VALUES (0), (1), (2), (3)"):
            yield FRAMES[index]

    for source in (generate_frames(), tee(generate_frames())[0]):
        assert_predictions_match(classifier, list(classifier.predict_many(source)), FRAMES[:4])
    connection.close()


def test_predict_many_without_prefetch_reads_nothing_ahead(classifier):
    thread_ids = []
    source = (thread_ids.append(threading.get_ident()) or frame for frame in FRAMES[:5])
    for index, _ in enumerate(classifier.predict_many(source, prefetch=False)):
        assert thread_ids == [threading.get_ident()] * (index + 1)


@pytest.mark.parametrize(
    "image", [FRAMES[0], FRAMES[0, ..., 0], FRAMES[0].transpose(2, 0, 1), io.BytesIO(b"a\nb")]
)
def test_predict_many_rejects_one_image(classifier, image):
    with pytest.raises(DgdeployError, match="call predict"):
        next(classifier.predict_many(image, errors="yield"))


@pytest.mark.parametrize("stack", [FRAMES[:5], FRAMES[:5, ..., 0]])
def test_predict_many_accepts_a_stack_of_images(classifier, stack):
    assert_predictions_match(classifier, list(classifier.predict_many(stack)), stack)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (1, -1), (-1, 1, 1)])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "BMP", "TIFF"])
def test_predict_rejects_an_encoded_file_in_an_array(classifier, shape, image_format):
    array = np.frombuffer(encode_image(FRAMES[0], image_format), np.uint8).reshape(shape)
    with pytest.raises(ImageError, match="tobytes"):
        classifier.predict(array)


def test_classifier_accepts_file_objects_and_a_directory(classifier):
    content = encode_image(FRAMES[0])
    Path("frame.png").write_bytes(content)
    with Classifier(".") as from_directory, Path("frame.png").open("rb") as file:
        images = [file, file, io.BytesIO(content), memoryview(content)]
        predictions = [from_directory.predict(image) for image in images]
    assert_predictions_match(classifier, predictions, [FRAMES[0]] * 4)


def test_classifier_distinguishes_image_errors_from_model_errors(classifier, monkeypatch):
    with pytest.raises(ImageError):
        classifier.predict(b"corrupt")
    Path("corrupt.onnx").write_bytes(b"corrupt")
    with pytest.raises(ModelError):
        Classifier("corrupt.onnx")
    monkeypatch.setattr(classifier.backend_instance, "infer", lambda batch: 1 / 0)
    with pytest.raises(ModelError):
        list(classifier.predict_many(FRAMES[:2], errors="yield"))
