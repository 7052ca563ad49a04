/* Asks NVIDIA's cuda_occupancy.h. Reads lines of a GPU's properties and a launch; prints blocks and limiting factors. */
#include <cuda_occupancy.h>
#include <stdio.h>

int main(void) {
    cudaOccDeviceProp gpu = {.maxThreadsPerBlock = 1024, .regsPerMultiprocessor = 65536, .warpSize = 32,
                             .sharedMemPerBlock = 49152, .numSms = 1};
    cudaOccFuncAttributes kernel = {.maxThreadsPerBlock = 1024, .shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN};
    cudaOccDeviceState state = {.carveoutConfig = SHAREDMEM_CARVEOUT_DEFAULT};
    int threads;
    while (scanf("%d %d %d %d %zu %zu %zu %d %d %zu %d", &gpu.computeMajor, &gpu.computeMinor,
                 &gpu.maxThreadsPerMultiprocessor, &gpu.regsPerBlock, &gpu.sharedMemPerMultiprocessor,
                 &gpu.sharedMemPerBlockOptin, &gpu.reservedSharedMemPerBlock, &threads, &kernel.numRegs,
                 &kernel.maxDynamicSharedSizeBytes, &kernel.numBlockBarriers) == 11) {
        cudaOccResult result = {0};
        int failed = cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, threads,
                                                             kernel.maxDynamicSharedSizeBytes);
        printf("%d %u\n", failed ? -1 : result.activeBlocksPerMultiprocessor, result.limitingFactors);
    }
    return 0;
}
