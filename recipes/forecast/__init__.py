"""What a pipeline will take, worked out before it runs, and without torch."""
