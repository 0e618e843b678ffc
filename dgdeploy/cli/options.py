"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RecipeFile = Annotated[Path, Argument(metavar="RECIPE", help="A TOML recipe.")]
RunDirectory = Annotated[Path | None, Argument(help="A run directory. By default, the latest run.")]
ModelFile = Annotated[
    Path | None,
    Argument(help="A model file, or its name in the latest run. By default, model.onnx."),
]
Data = Annotated[Path | None, Option(help="A local copy of the dataset. Overrides data.root.")]
MovedData = Annotated[
    Path | None, Option(help="The directory of the run's images, if they have moved.")
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="TABLE.KEY=VALUE", help="Override one key of the recipe. Repeatable."),
]
BackendName = Annotated[
    str | None, Option(help="The backend. By default, the fastest on which the file passed.")
]
Threads = Annotated[int | None, Option(min=1, help="The number of CPU threads for inference.")]
Tolerance = Annotated[
    float,
    Option(min=0, max=99, help="The maximum accuracy drop in any domain, in percentage points."),
]
MinRecall = Annotated[
    float, Option(min=0, max=100, help="The minimum recall of every class, in percent.")
]
Strict = Annotated[bool, Option("--strict", help="Also exit 1 if the verdict is unproven.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
StoreDirectory = Annotated[
    Path | None, Option(help="The model's run or bundle, if the file is not in it.")
]
CudaGraphs = Annotated[
    bool, Option("--cuda-graphs", help="Launch a TensorRT engine's kernels as one CUDA graph.")
]
Layout = Annotated[str | None, Option(help="The directory levels, as in domain/class.")]
RunOutputDirectory = Annotated[
    Path | None, Option(help="The run directory. By default, under runs/.")
]
