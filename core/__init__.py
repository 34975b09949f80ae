"""Facts about a machine, runs and their supervisor, logs and metrics. Nothing here judges or draws."""
