"""Triton kernels. Import a module of this package only where `devices.has_triton` holds."""
