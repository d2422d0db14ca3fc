"""The commands as Python functions. Each reads its arguments, calls one job and returns the result."""
