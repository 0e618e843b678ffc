"""One function for each command.

Each function is imported on first use, so that a device never imports the training dependencies.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from dgdeploy.errors import require_extra

if TYPE_CHECKING:
    from dgdeploy.workflows._adapt import adapt as adapt
    from dgdeploy.workflows._bench import bench as bench
    from dgdeploy.workflows._build import build as build
    from dgdeploy.workflows._calibrate import calibrate as calibrate
    from dgdeploy.workflows._check import check as check
    from dgdeploy.workflows._compare import compare as compare
    from dgdeploy.workflows._demo import demo as demo
    from dgdeploy.workflows._doctor import doctor as doctor
    from dgdeploy.workflows._evaluate import evaluate as evaluate
    from dgdeploy.workflows._export import export as export
    from dgdeploy.workflows._import import import_model as import_model
    from dgdeploy.workflows._init import init as init
    from dgdeploy.workflows._pack import pack as pack
    from dgdeploy.workflows._predict import predict as predict
    from dgdeploy.workflows._preview import preview as preview
    from dgdeploy.workflows._report import report as report
    from dgdeploy.workflows._select import select as select
    from dgdeploy.workflows._shrink import shrink as shrink
    from dgdeploy.workflows._sweep import sweep as sweep
    from dgdeploy.workflows._train import train as train
    from dgdeploy.workflows._verify import verify as verify
else:
    # For each function: its module, and the extras that install the module's dependencies.
    _LAZY_IMPORTS = {
        "adapt": ("_adapt", "train,cpu"),
        "bench": ("_bench", "cpu"),
        "build": ("_build", "cpu"),
        "calibrate": ("_calibrate", "cpu"),
        "check": ("_check", "cpu"),
        "compare": ("_compare", "cpu"),
        "demo": ("_demo", "train,cpu"),
        "doctor": ("_doctor", "cpu"),
        "evaluate": ("_evaluate", "cpu"),
        "export": ("_export", "train,cpu"),
        "import_model": ("_import", "train,cpu"),
        "init": ("_init", "cpu"),
        "pack": ("_pack", "cpu"),
        "predict": ("_predict", "cpu"),
        "preview": ("_preview", "train,cpu"),
        "report": ("_report", "train,cpu"),
        "select": ("_select", "train,cpu"),
        "shrink": ("_shrink", "train,cpu"),
        "sweep": ("_sweep", "train,cpu"),
        "train": ("_train", "train,cpu"),
        "verify": ("_verify", "cpu"),
    }
    __all__ = sorted(_LAZY_IMPORTS)

    def __getattr__(name):
        if name not in _LAZY_IMPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, extra = _LAZY_IMPORTS[name]
        with require_extra(extra):
            return getattr(import_module(f"{__name__}.{module}"), name)
