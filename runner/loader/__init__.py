"""Which samples make up a step, and how they reach the device."""
