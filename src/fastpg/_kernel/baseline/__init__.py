"""The build puts here the kernel's modules for any CPU."""
