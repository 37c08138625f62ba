// The kernels of perceptron.cu on Hopper.
//
// A block keeps 64 tokens in shared memory throughout. Every product has WIDTH columns, half for each of two groups,
// and a third group streams the weights through a ring, as `operands.panels` laid them out. Reading them from the L2
// cache takes longer than multiplying by them, so the CLUSTER blocks that run side by side share each read.

constexpr int ROWS = 64, GROUPS = 2, COLUMNS = WIDTH / GROUPS;
constexpr int WORKERS = GROUPS * GROUP_THREADS, THREADS = WORKERS + GROUP_THREADS;
// A stage is one panel of a product's weights.
constexpr int STAGE = WIDTH * PANEL, STAGES = 4;
constexpr int PROJECTION_STAGES = WIDTH * PROJECTED / STAGE, PERCEPTRON_STAGES = HIDDEN * (HIDDEN + WIDTH) / STAGE;

__device__ void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

__device__ void meet_workers() { asm volatile("bar.sync 1, %0;" ::"n"(WORKERS) : "memory"); }

// The shuffle shows the compiler that a warp's lanes agree, which keeps descriptions in uniform registers.
__device__ int own_group() { return __shfl_sync(WHOLE_WARP, threadIdx.x / GROUP_THREADS, 0); }

__device__ half* in_rows(int row, int column) {
    return first_panel() + STAGES * STAGE + column / PANEL * ROWS * PANEL + in_panel(row, column % PANEL);
}

struct Ring {
    Gate filled[STAGES], emptied[STAGES];

    __device__ void open() {
        if (threadIdx.x < STAGES) filled[threadIdx.x].expect(1), emptied[threadIdx.x].expect(GROUPS * CLUSTER);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        meet_cluster();
    }

    // One thread of each block sends its share of every stage to the whole cluster.
    __device__ void feed(const half* weights, int stages) {
        constexpr int SHARE = STAGE / CLUSTER;
        int own = blockIdx.x % CLUSTER * SHARE;
        for (int stage = 0; stage < stages; ++stage) {
            int slot = stage % STAGES;
            if (stage >= STAGES) emptied[slot].wait(stage / STAGES - 1);
            filled[slot].arrive_expecting(STAGE * sizeof(half));
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                         "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(first_panel() + slot * STAGE + own)),
                         "l"(weights + stage * STAGE + own), "n"(SHARE * sizeof(half)),
                         "r"(shared_address(filled + slot)), "h"(half((1 << CLUSTER) - 1))
                         : "memory");
        }
    }
};

__shared__ Ring ring;
// The biases, gains and shifts, which would otherwise each be waited for.
__shared__ alignas(16) float kept_vectors[HIDDEN + WIDTH + PROJECTED + 2 * HIDDEN];

// A group's columns of a product. A lane has RUN neighbouring ones of every 4 * RUN, which are 16 bytes where they go.
template <int RUN>
struct Columns {
    float sums[COLUMNS / 8][4];

    // Calls `change(which, row, column, values)` with each run of this lane's two rows.
    template <typename Change>
    __device__ void each(Change change) {
        int top = threadIdx.x % GROUP_THREADS / 32 * 16 + threadIdx.x % 32 / 4;
        int left = threadIdx.x / GROUP_THREADS * COLUMNS + threadIdx.x % 4 * RUN;
#pragma unroll
        for (int run = 0; run < COLUMNS / (4 * RUN); ++run)
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                float x[RUN];
#pragma unroll
                for (int at = 0; at < RUN; ++at) x[at] = sums[(run * RUN + at) / 2][row * 2 + at % 2];
                change(2 * run + row, top + row * 8, left + run * 4 * RUN, x);
#pragma unroll
                for (int at = 0; at < RUN; ++at) sums[(run * RUN + at) / 2][row * 2 + at % 2] = x[at];
            }
    }

    __device__ void start_product(uint64 left, uint64 right) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_THIRTY_TWO ", %32, %33, %34, %35,"
                     "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54,"
                     "%55, %56, %57, %58, %59, %60, %61, %62, %63}, %64, %65, 1, 1, 1, 0, 0;"
                     : THIRTY_TWO(sums), THIRTY_TWO(sums + 8)
                     : "l"(left), "l"(right));
    }

    // The block's first `depth` columns, times the ring's weights from `stage` on.
    __device__ void add_product(int depth, int& stage) {
        uint64 rows = described(in_rows(0, 0)), own = described(first_panel() + own_group() * COLUMNS * PANEL);
#pragma unroll 1
        for (int done = 0; done < depth; done += PANEL, ++stage) {
            unsigned slot = unsigned(stage) % STAGES;
            ring.filled[slot].wait(unsigned(stage) / STAGES);
            run_products(
                [&] {
#pragma unroll
                    for (int step = 0; step < PANEL; step += 16)
                        start_product(rows + (done * ROWS + step) / 8, own + (slot * STAGE + step) / 8);
                },
                sums);
            if (threadIdx.x % GROUP_THREADS < CLUSTER) ring.emptied[slot].arrive_in(threadIdx.x % GROUP_THREADS);
        }
    }
};

__device__ Columns<8> from_bias(const float* bias) {
    Columns<8> result;
    result.each([&](int, int, int column, float (&x)[8]) { load_eight(x, bias + column); });
    return result;
}

__device__ void put_in_rows(Columns<4>& tokens) {
    tokens.each([](int, int row, int column, float (&x)[4]) {
        *(uint2*)in_rows(row, column) = {pack(x[0], x[1]), pack(x[2], x[3])};
    });
    publish_panels();
    meet_workers();
}

// It also brings the vectors, and completes any other copies.
__device__ Columns<4> load_tokens(const float* tokens, const float* vectors, int vector_length) {
    for (int at = threadIdx.x * 4; at < vector_length; at += WORKERS * 4)
        start_copy((half*)(kept_vectors + at), (const half*)(vectors + at), true);
    Columns<4> result;
    result.each([&](int, int row, int column, float (&x)[4]) {
        float4 four = *(const float4*)(tokens + row * WIDTH + column);
        x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
    });
    put_in_rows(result);
    return result;
}

// `turns` holds a cosine and a sine for each two channels of a head, or is null.
__device__ void project(int& stage, const float* bias, const float* turns, half* projected) {
    // A lane's runs repeat with each head.
    float turn[4][8];
    if (turns)
        Columns<8>().each([&](int which, int row, int column, float (&)[8]) {
            if (which < 4) load_eight(turn[which], turns + row * 64 + column % 64);
        });
#pragma unroll 1
    for (int part = 0; part < 3; ++part) {
        Columns<8> result = from_bias(bias + part * WIDTH);
        result.add_product(WIDTH, stage);
        result.each([&](int which, int row, int column, float (&x)[8]) {
            if (turns && part < 2) rotate(x, turn[which % 4]);
            *(Words*)(projected + row * PROJECTED + part * WIDTH + column) = pack(x);
        });
    }
}

// Ends with the result in the rows, where the first product's operand was.
__device__ void activate(Columns<8> (&hidden)[2], const float* gain_and_shift) {
    __shared__ float2 parts[ROWS][GROUPS];
    int top = threadIdx.x % GROUP_THREADS / 32 * 16 + threadIdx.x % 32 / 4;
    float2 moments[2] = {};
    if (NORMALISED) {
#pragma unroll
        for (auto& part : hidden)
            part.each([&](int which, int, int, float (&x)[8]) {
#pragma unroll
                for (float one : x) moments[which % 2].x += one, moments[which % 2].y += one * one;
            });
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float2 whole = {sum_across<4>(moments[row].x), sum_across<4>(moments[row].y)};
            if (threadIdx.x % 4 == 0) parts[top + row * 8][threadIdx.x / GROUP_THREADS] = whole;
        }
    }
    meet_workers();
    if (NORMALISED)
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const float2* both = parts[top + row * 8];
            moments[row] = mean_and_scale(both[0].x + both[1].x, both[0].y + both[1].y);
        }
#pragma unroll
    for (int part = 0; part < 2; ++part)
        hidden[part].each([&](int which, int row, int column, float (&x)[8]) {
            column += part * WIDTH;
            activate_eight(x, moments[which % 2], gain_and_shift + column);
            *(Words*)in_rows(row, column) = pack(x);
        });
    publish_panels();
    meet_workers();
}

// Both grids are (bucket / ROWS, images). `work` is given the block's first token.
template <typename Work>
__device__ void run_block(const half* matrices, int stages, const int* counts, int bucket, Work work) {
    ring.open();
    wait_for_earlier_kernels();
    // A block of padding still has its share of the weights to send.
    if (blockIdx.x / CLUSTER * CLUSTER * ROWS >= counts[blockIdx.y]) return;
    if (own_group() == GROUPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == WORKERS) ring.feed(matrices, stages);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        work(blockIdx.y * bucket + blockIdx.x * ROWS);
        // The other blocks still arrive at this one's gates.
        asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    }
}

#define CLUSTERED extern "C" __global__ __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1)

CLUSTERED void begin(const float* tokens, const half* matrices, const float* bias, const float* turns, half* projected,
                     const int* counts, int bucket) {
    run_block(matrices, PROJECTION_STAGES, counts, bucket, [&](int first) {
        int stage = 0;
        load_tokens(tokens + first * WIDTH, bias, PROJECTED);
        project(stage, kept_vectors, turns ? turns + first * 64 : nullptr, projected + first * PROJECTED);
    });
}

// `vectors` holds the biases of the three products, then LayerNorm's gain and shift.
CLUSTERED void update(float* tokens, const half* messages, const half* matrices, const float* vectors,
                      const float* turns, half* projected, const int* counts, int bucket) {
    run_block(matrices, PERCEPTRON_STAGES + PROJECTION_STAGES, counts, bucket, [&](int first) {
        constexpr int BIASES = HIDDEN + WIDTH + PROJECTED;
        int stage = 0;
        tokens += first * WIDTH;
#pragma unroll
        for (int done = 0; done < ROWS; done += WORKERS / 32) {
            int row = done + threadIdx.x / 32, column = threadIdx.x % 32 * 8;
            start_copy(in_rows(row, WIDTH + column), messages + (first + row) * WIDTH + column, true);
        }
        Columns<4> updated = load_tokens(tokens, vectors, BIASES + NORMALISED * 2 * HIDDEN);
        Columns<8> hidden[2];
#pragma unroll
        for (int part = 0; part < 2; ++part) {
            hidden[part] = from_bias(kept_vectors + part * WIDTH);
            hidden[part].add_product(HIDDEN, stage);
        }
        activate(hidden, kept_vectors + BIASES);

        updated.each([](int, int, int column, float (&x)[4]) {
#pragma unroll
            for (int at = 0; at < 4; ++at) x[at] += kept_vectors[HIDDEN + column + at];
        });
        updated.add_product(HIDDEN, stage);
        meet_workers();
        put_in_rows(updated);
        updated.each([&](int, int row, int column, float (&x)[4]) {
            *(float4*)(tokens + row * WIDTH + column) = {x[0], x[1], x[2], x[3]};
        });
        project(stage, kept_vectors + HIDDEN + WIDTH, turns ? turns + first * 64 : nullptr,
                projected + first * PROJECTED);
    });
}
