"""A model as tensors by name: which they are, which are tracked, and how names pair up."""
