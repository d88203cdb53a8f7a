"""The build puts here the kernel's modules for CPUs that have AVX2."""
