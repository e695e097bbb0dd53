// An NVIDIA driver for CUDA 12.2 with one GPU, as far as torch asks before it gives up. It is both libcuda and NVML.

int nvmlInit(void) { return 0; }

int nvmlDeviceGetCount_v2(int *count) {
    *count = 1;
    return 0;
}

int cuInit(unsigned flags) { return 0; }

int cuDriverGetVersion(int *version) {
    *version = 12020;
    return 0;
}
