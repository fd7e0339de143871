"""The few operations that a step is made of, once for each kind of device."""
