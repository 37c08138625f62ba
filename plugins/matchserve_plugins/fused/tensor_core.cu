// The instructions that the fused kernels are written in. They need compute capability 8.0.
// No header is included, so NVRTC needs no CUDA toolkit.

typedef unsigned short half;
typedef unsigned long long uint64;

// Eight halves: 16 bytes of memory, a lane's share of a 16x16 left operand, or its share of two 16x8 right operands.
struct alignas(16) Words {
    unsigned at[4];
};

extern __shared__ Words dynamic_shared[];

__device__ unsigned pack(float low, float high) {
    unsigned both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

__device__ float widen(half bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// Four 8x8 tiles from shared memory. Lane 8 * tile + row names the start of that row.
__device__ Words load_tiles(const half* row) {
    Words w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "r"((unsigned)__cvta_generic_to_shared(row))
                 : "memory");
    return w;
}

__device__ Words load_tiles_transposed(const half* row) {
    Words w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "r"((unsigned)__cvta_generic_to_shared(row))
                 : "memory");
    return w;
}

// A 16x16 by 16x8 product, added in fp32. Lane 4 * g + t holds columns 2t and 2t + 1 of row g, then of row g + 8.
__device__ void multiply(float (&sums)[4], const Words& left, unsigned right0, unsigned right1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right0), "r"(right1));
}

// Volatile, so that the load stays as far ahead of its use as it was written.
__device__ Words load_early(const Words* address) {
    Words w;
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "l"(address));
    return w;
}

// Starts a copy of 16 bytes to shared memory. Unless `real`, it reads nothing and writes zeros.
__device__ void start_copy(half* target, const half* source, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"((unsigned)__cvta_generic_to_shared(target)),
                 "l"(source), "r"(real ? 16 : 0)
                 : "memory");
}

// Waits for the copies of the whole block.
__device__ void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// A kernel may be started while the one before it drains. It calls this before it writes or returns, and before
// it reads what that one wrote.
__device__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start at once. Large blocks would then crowd onto whichever processors happen to be free.
__device__ void allow_later_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
