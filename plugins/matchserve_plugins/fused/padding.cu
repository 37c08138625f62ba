// Collects each image's descriptors, from wherever they lie on the GPU, into one padded fp16 tensor.

// The grid is (bucket / 256, width / 8, images).
extern "C" __global__ void pad_descriptors(const Matrix* sources, const int* counts, half* padded, int bucket) {
    wait_for_earlier_kernels();
    Matrix source = sources[blockIdx.z];
    int keypoint = blockIdx.x * blockDim.x + threadIdx.x;
    bool real = keypoint < counts[blockIdx.z];
    half values[8] = {};
#pragma unroll
    for (int row = 0; row < 8; ++row) {
        int at = (blockIdx.y * 8 + row) * source.stride + keypoint;
        if (real)
            values[row] =
                source.value_bytes == 2 ? ((const half*)source.values)[at] : pack(((const float*)source.values)[at], 0);
    }
#pragma unroll
    for (int row = 0; row < 8; ++row)
        padded[((blockIdx.z * gridDim.y + blockIdx.y) * 8 + row) * bucket + keypoint] = values[row];
}
