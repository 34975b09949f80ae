"""The stages of a pipeline. They run in the Python that trains (3.8 or later), started by launch.py."""
