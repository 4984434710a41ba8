"""The engine: ticks, rings, the age gate, conflation and policy. It does no I/O, and time is a parameter."""
