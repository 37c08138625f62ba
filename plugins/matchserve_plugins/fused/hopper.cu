// The instructions of compute capability 9.0 alone. Its tensor cores reach their full rate only when a group of four
// warps multiplies straight from shared memory.

// They read panels, whose rows have 64 halves, and expect the pieces of each eight rows to be shuffled alike.
constexpr int GROUP_THREADS = 128, PANEL = 64, SWIZZLE_BYTES = 1024;

__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ half* first_panel() { return (half*)dynamic_shared + -shared_address(dynamic_shared) % SWIZZLE_BYTES / 2; }

__device__ int in_panel(int row, int column) { return row * PANEL + (column ^ row % 8 * 8); }

// The tensor cores' name for a panel: its swizzling, both strides, and the address. It grows by one for eight halves.
__device__ uint64 described(const half* panel) {
    constexpr uint64 STRIDE = SWIZZLE_BYTES / 16;
    return 1ull << 62 | STRIDE << 32 | STRIDE << 16 | (shared_address(panel) & 0x3ffff) / 16;
}

// The tensor cores read by another path than this thread's stores and copies wrote.
__device__ void publish_panels() { asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory"); }

// A group's product has 64 rows. Each warp has 16 of them, and a lane holds the same entries as in `multiply`.
#define FOUR(x) "+f"((x)[0]), "+f"((x)[1]), "+f"((x)[2]), "+f"((x)[3])
#define SIXTEEN(x) FOUR((x)[0]), FOUR((x)[1]), FOUR((x)[2]), FOUR((x)[3])
#define THIRTY_TWO(x) SIXTEEN(x), SIXTEEN(x + 4)
#define FIRST_THIRTY_TWO                                                                                              \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23," \
    "%24, %25, %26, %27, %28, %29, %30, %31"

// Names the registers, so that the compiler moves no other use of them across this point.
template <int TILES>
__device__ void pin(float (&sums)[TILES][4]) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) asm volatile("" : FOUR(sums[tile])::"memory");
}

// `start` starts products into the `sums`. They are complete when this returns.
template <typename Start, typename... Sums>
__device__ void run_products(Start start, Sums&... sums) {
    (pin(sums), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    start();
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    (pin(sums), ...);
}

// A barrier in shared memory at which arriving and waiting are separate steps. It serves for round after round.
struct Gate {
    uint64 state;

    __device__ void expect(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // The round then also lasts until bulk copies have brought so many bytes.
    __device__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // At this gate's twin in a block of the cluster.
    __device__ void arrive_in(int block) {
        asm volatile("{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [twin];}" ::"r"(shared_address(this)), "r"(block)
                     : "memory");
    }

    __device__ void wait(int round) {
        asm volatile("{.reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
                     "@!over bra again;}" ::"r"(shared_address(this)), "r"(round & 1)
                     : "memory");
    }
};
