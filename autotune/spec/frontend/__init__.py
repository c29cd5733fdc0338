"""The one reader of OpenCL C, on libclang.

`facts` has the answers as plain data. `ask` gets them from a child process and keeps them, and is
the only way for the runtime. `parse` loads libclang into the calling process.
"""
