"""`graphed`: CUDA graphs of eager modules. Unlike the rest of `_fixes`, these files import torch.

A graph repeats the kernels of one call, and runs no Python. So a call is first watched while it really runs
(`watching.py`), all the Python values that it may read are held to what they were (`guard.py`), and only then is it
captured (`capture.py`). `module.py` decides which of those each call gets.
"""
