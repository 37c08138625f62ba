// What the staging kernels share. The compiler is told THREADS and MOST_JOBS.

typedef unsigned char byte;
typedef unsigned long long uint64;

constexpr unsigned WHOLE_WARP = 0xffffffff;

template <typename Job>
struct Table {
    Job jobs[MOST_JOBS];
};

// No header is included, so that NVRTC needs no CUDA toolkit.
#ifdef __CUDA_ARCH__
__device__ unsigned short to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#endif
