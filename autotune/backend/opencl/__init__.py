"""The only code that calls pyopencl on behalf of the tuner."""
