"""The compiler: it traces array code into a program, derives gradients, and plans kernels."""
