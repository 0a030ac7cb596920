"""A program that prints CUDA's status and its count of GPUs. The driver reads its variables once in a process."""

import ctypes

if __name__ == "__main__":
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    print(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)), count.value)
