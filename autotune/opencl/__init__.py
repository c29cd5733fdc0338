"""Everything that knows OpenCL. It needs only numpy and pyopencl, so it can run on a board."""
