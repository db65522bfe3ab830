"""Every private torch name that this package uses. tests/package/test_torch.py has each."""
