"""Classify a camera's frames, and print each change of label or of the need for review.

pip install opencv-python-headless
python camera.py model.onnx             # the first camera
python camera.py model.plan clip.mp4    # a video file or a stream's URL
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import cv2

from dgdeploy import Classifier, DgdeployError, drop_stale_frames


def read_frames(source: str) -> Iterator[cv2.typing.MatLike]:
    """Yield frames in OpenCV's BGR order until `source` ends."""
    capture = cv2.VideoCapture(int(source) if source.isdigit() else source)
    try:
        if not capture.isOpened():
            sys.exit(f"Cannot open {source}. Give a camera's number, or a video.")
        while True:
            has_frame, frame = capture.read()
            if not has_frame:
                return
            yield frame
    finally:
        capture.release()


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify a camera's frames.")
    parser.add_argument("model", help="an ONNX file or a TensorRT engine")
    parser.add_argument("source", nargs="?", default="0", help="a camera's number, or a video")
    arguments = parser.parse_args()

    frames: Iterator[tuple[int, cv2.typing.MatLike]] = enumerate(read_frames(arguments.source))
    if not Path(arguments.source).is_file():
        frames = drop_stale_frames(frames)  # a slow model then skips frames instead of lagging

    decision = None
    with Classifier(arguments.model) as model:  # open it once: loading is slow
        for frame_index, frame in frames:
            prediction = model.predict(frame, channels="bgr")
            if (prediction.label, prediction.needs_review) != decision:
                decision = (prediction.label, prediction.needs_review)
                line = f"frame {frame_index}: {prediction.label} ({prediction.confidence:.0%})"
                print(f"{line}, needs review" if prediction.needs_review else line, flush=True)


if __name__ == "__main__":
    try:
        with suppress(KeyboardInterrupt):
            main()
    except DgdeployError as error:
        sys.exit(str(error))
