"""The entry point for `python -m dgdeploy` and for `torchrun`."""

from dgdeploy.cli import main

main()
