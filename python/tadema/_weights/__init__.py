"""Copies of the average: into a model, an export or a checkpoint, and back."""
