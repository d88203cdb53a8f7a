"""The build puts here the vector-width modules for CPUs that have AVX-512."""
