"""The parts of the log explainer."""
