"""What makes layers fast on a CPU: the choice of matrix library, and kernels in C++."""
