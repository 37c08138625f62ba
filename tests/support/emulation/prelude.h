// Enough of CUDA to run the staging kernels on a CPU. A block's threads are coroutines, which take turns at barriers.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <utility>

#define __device__
#define __global__
#define __shared__ static
#define __grid_constant__

using std::max;
using std::min;

struct Index {
    unsigned x, y, z;
};
struct float2 {
    float x, y;
};
static Index threadIdx, blockIdx;

constexpr int STACK_BYTES = 1 << 15;
static char stacks[THREADS][STACK_BYTES];
static ucontext_t fresh;
static void *scheduler[5], *paused[THREADS][5];
static void (*body)();
static bool ended[THREADS];
static int votes, outcome, lanes[THREADS];

// The compiler's own jumps, since swapcontext makes a system call.
__attribute__((noipa)) static void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) static void __syncthreads() {
    if (!__builtin_setjmp(paused[threadIdx.x])) jump(scheduler);
}

static int __syncthreads_or(int vote) {
    votes |= vote != 0;
    __syncthreads();
    return outcome;
}

// The kernels shuffle only where the whole block does.
static int __shfl_up_sync(unsigned, int value, int step) {
    lanes[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x % 32 >= step) value = lanes[threadIdx.x - step];
    __syncthreads();
    return value;
}

static void atomicAdd(int* at, int value) { *at += value; }
static void atomicMax(int* at, int value) { *at = max(*at, value); }
static void atomicMin(int* at, int value) { *at = min(*at, value); }
static int __popc(unsigned x) { return __builtin_popcount(x); }
static int __ffs(unsigned x) { return __builtin_ffs(x); }
static double __dmul_rn(double a, double b) { return a * b; }
static unsigned __funnelshift_l(unsigned low, unsigned high, int shift) {
    return ((unsigned long long)high << 32 | low) << (shift & 31) >> 32;
}
static unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }
static float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

static void thread_main() {
    for (;;) {
        __syncthreads();
        body();
        ended[threadIdx.x] = true;
    }
}

__attribute__((noipa)) static void resume(int thread, bool is_new) {
    threadIdx.x = thread;
    if (__builtin_setjmp(scheduler)) return;
    if (!is_new) jump(paused[thread]);
    getcontext(&fresh);
    fresh.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&fresh, thread_main, 0);
    setcontext(&fresh);
}

static void run_grid(const unsigned* grid) {
    for (int thread = 0; thread < THREADS; ++thread) resume(thread, true);
    for (unsigned block = 0; block < grid[0] * grid[1] * grid[2]; ++block) {
        blockIdx = {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]};
        memset(ended, 0, sizeof ended);
        while (std::count(ended, ended + THREADS, false)) {
            outcome = std::exchange(votes, 0);
            for (int thread = 0; thread < THREADS; ++thread)
                if (!ended[thread]) resume(thread, false);
        }
    }
}

template <typename... Parameters, size_t... AT>
static void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<AT...>) {
    kernel(*(Parameters*)arguments[AT]...);
}

template <typename... Parameters>
static void emulate(void (*kernel)(Parameters...), const unsigned* grid, void** arguments) {
    static void (*chosen)(Parameters...);
    static void** given;
    chosen = kernel, given = arguments;
    body = [] { call(chosen, given, std::index_sequence_for<Parameters...>()); };
    run_grid(grid);
}

#define EXPORT(name) \
    extern "C" void emulate_##name(const unsigned* grid, void** arguments) { emulate(name, grid, arguments); }
