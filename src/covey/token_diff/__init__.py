"""`covey diff`, `covey replace` and `covey extrapolate`: two models compared token by token."""
