"""The kernels on each kind of device, and the choice between them."""
