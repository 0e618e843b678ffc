"""Run every benchmark in sequence. Peers that are not installed are skipped.

    python benchmarks [--photos DIRECTORY] [--pacs DIRECTORY] [--work DIRECTORY]
                      [--model INT8] [--default-model INT8] [--rounds 7] [--only SCRIPT ...]

Generated images and trained models stay in --work, so a repeated command resumes. Exits with 1 if
a target is missed. On a CPU with VNNI, inference.py runs a second time, limited to AVX2.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from instruction_set import VNNI_INSTRUCTION_SETS, get_instruction_set

SCRIPT_NAMES = ["commands", "backbones", "inference", "training", "int8"]
INT8_MODEL_NAMES = ["default", "resnet", "mobilenet", "vit"]
# Each model is a recipe and its overrides. MobileNet gets a short run.
CONVNET_ARGUMENTS = [
    "pacs",
    "train.learning_rate=2e-4",
    "train.frozen_stages=1",
    "train.rsc_probability=0",
]
MODELS = {
    "default": ["pacs_default"],
    "resnet": [*CONVNET_ARGUMENTS, "model.backbone=resnet18.tv_in1k"],
    "mobilenet": [
        *CONVNET_ARGUMENTS,
        "model.backbone=mobilenetv3_large_100.ra_in1k",
        "method.name=erm",
        "train.epochs=3",
    ],
    "vit": ["pacs_dinov2", "train.epochs=3", "train.batch_size=48", "train.learning_rate=2e-5"],
}


def run_script(name: str, *arguments: object) -> int:
    print(f"\n## {name}, on a CPU with {get_instruction_set()}\n", flush=True)
    return subprocess.call([sys.executable, Path(__file__).with_name(name), *map(str, arguments)])


def run_dgdeploy(*arguments: object) -> None:
    command = [sys.executable, "-m", "dgdeploy", *map(str, arguments)]
    subprocess.check_call(command, stdout=sys.stderr)


def train_model(pacs_directory: Path, work_directory: Path, name: str, held_out: str) -> Path:
    run = work_directory / f"{name}-{held_out}"
    recipe, *overrides = MODELS[name]
    overrides.append(f"data.held_out={held_out}")
    options = [f"--set={override}" for override in overrides]
    options += [f"--data={pacs_directory}", f"--out={run}"]
    run_dgdeploy("train", f"recipes/{recipe}.toml", *options, "--resume")
    return run


def shrink_run(parent: Path) -> Path:
    run = parent.with_name(f"{parent.name}-shrunk")
    if not run.exists():
        run_dgdeploy("shrink", parent, f"--out={run}")
    return run


def export_int8(run: Path) -> Path:
    model = run / "model.int8.onnx"
    if not model.exists():
        run_dgdeploy("export", run, "--int8")
    return model


def run_inference(options: argparse.Namespace) -> list[int]:
    """Run inference.py on each instruction set, with the given models or ones trained on PACS."""
    resnet = options.model
    default_model = options.default_model
    arguments = [options.photos, f"--rounds={options.rounds}"]
    if options.pacs and not resnet:
        parent = train_model(options.pacs, options.work, "resnet", "sketch")
        resnet = export_int8(parent)
        arguments.append(f"--shrunk={export_int8(shrink_run(parent))}")
    if options.pacs and not default_model:
        default_model = export_int8(train_model(options.pacs, options.work, "default", "sketch"))
    if resnet:
        arguments.append(f"--model={resnet}")
    if default_model:
        arguments.append(f"--default-model={default_model}")
    exit_codes = [run_script("inference.py", *arguments)]
    if get_instruction_set() in VNNI_INSTRUCTION_SETS:
        exit_codes.append(run_script("inference.py", *arguments, "--avx2"))
    return exit_codes


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="large photographs, for inference.py")
    parser.add_argument("--pacs", type=Path, help="PACS, for training, int8 and shrink: 3 hours")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--model", type=Path, help="an int8 ResNet-18 at 224 px")
    parser.add_argument("--default-model", type=Path, help="an int8 file of the default recipe")
    parser.add_argument("--rounds", type=int, default=7, help="for inference.py")
    parser.add_argument("--only", nargs="+", choices=SCRIPT_NAMES, help="run only these scripts")
    options = parser.parse_args()
    for name, required_option in (("inference", "photos"), ("training", "pacs"), ("int8", "pacs")):
        if name in (options.only or []) and not getattr(options, required_option):
            parser.error(f"--only {name} needs --{required_option}")
    return options


def main() -> None:
    options = parse_options()
    script_names = options.only or SCRIPT_NAMES
    exit_codes = []
    if "commands" in script_names:
        exit_codes.append(run_script("commands.py", options.work))
    if "backbones" in script_names:
        exit_codes.append(run_script("backbones.py", f"--results={options.work}/backbones.jsonl"))
    if "inference" in script_names and options.photos:
        exit_codes += run_inference(options)
    if "training" in script_names and options.pacs:
        exit_codes.append(run_script("training.py", options.pacs))
    if "int8" in script_names and options.pacs:
        runs = [
            train_model(options.pacs, options.work, name, held_out)
            for name in INT8_MODEL_NAMES
            for held_out in ("sketch", "art_painting")
        ]
        exit_codes.append(run_script("int8.py", *runs))
    sys.exit(1 if any(exit_codes) else 0)


if __name__ == "__main__":
    main()
