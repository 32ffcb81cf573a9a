"""The `dafrcnn` command.

It stands beside `dafrcnn_ext`, not inside it, because importing that package loads PyTorch. Each command imports
what it needs once its arguments are known to be good, so that help and usage errors come at once.
"""
