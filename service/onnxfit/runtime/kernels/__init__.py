"""What makes layers fast on a CPU: the choice of matrix library, kernels in C++, their compiler and their cache."""
