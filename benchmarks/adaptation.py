"""Accuracy at a new site before and after `adapt`, on the half of it that adaptation never sees.

    python benchmarks/adaptation.py RUN OUTPUT_DIRECTORY [--labels COUNT] [--set TABLE.KEY=VALUE]

RUN holds the site out. The dataset's own labels stand in for the person who labels what `select`
chooses. Repeat the command to resume.
"""

import argparse
import csv
import logging
import shutil
import time
from pathlib import Path

from dgdeploy import workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.training.device import configure_process


def write_frames(run, directory):
    """Copy half of the held-out groups under neutral names, and return each name's class."""
    held_out = run.load_split().held_out
    frames = held_out.select_images(held_out.group % 2 == 0)
    directory.mkdir(parents=True, exist_ok=True)
    class_by_name = {}
    for index, file_hash in enumerate(frames.file_hash):
        path = frames.get_path(index)
        name = f"{file_hash:016x}{path.suffix}"
        shutil.copyfile(path, directory / name)
        class_by_name[name] = frames.classes[frames.label[index]]
    return class_by_name


def write_labels(run, frame_directory, class_by_name, count):
    """Fill in the file that `select` writes, and return its path."""
    path = frame_directory.with_name(f"labels-{count}.csv")
    if not path.exists():
        selection_path = frame_directory.with_name(f"selection-{count}.csv")
        workflows.select(run, data=frame_directory, count=count, out=selection_path)
        with selection_path.open(encoding="utf-8-sig", newline="") as file:
            names = [row["path"] for row in csv.DictReader(file)]
        rows = [f"{name},{class_by_name[name]}\n" for name in names]
        path.write_text("".join(["path,label\n", *rows]), encoding="utf-8")
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--labels", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dgdeploy").setLevel(logging.INFO)
    configure_process()

    run = Run.open_directory(arguments.run)
    frame_directory = arguments.output_directory / "frames"
    class_by_name = write_frames(run, frame_directory)
    labels = None
    if arguments.labels:
        labels = write_labels(run, frame_directory, class_by_name, arguments.labels)
    start_time = time.monotonic()
    result = workflows.adapt(
        run,
        data=frame_directory,
        labels=labels,
        out=arguments.output_directory / f"adapted-{arguments.labels}",
        overrides=arguments.overrides,
        resume=True,
    )
    minutes = (time.monotonic() - start_time) / 60
    print(
        f"{len(class_by_name)} frames, {arguments.labels} labels, {minutes:.1f} minutes, teacher "
        f"{result.teacher}, objection {result.objection}, accepted {result.accepted}"
    )
    for name, domain in result.domains.items():
        print(f"{name} ({domain.role}, {domain.images}): {domain.before:.1%} -> {domain.after:.1%}")


if __name__ == "__main__":
    main()
