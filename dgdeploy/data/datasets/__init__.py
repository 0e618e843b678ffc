"""Built-in datasets: downloadable and synthetic."""
