"""Run and bundle directories, and the files in them."""
