"""Where torch cannot take an asynchronous exception. This module does not import torch.

The compiler and DTensor's shape inference switch the thread's dispatch state through C++ guards. An
interrupt between them leaves it switched, and then any later operator may fail.
"""

FILES = (
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/torch/distributed/tensor/_sharding_prop.py",
)
