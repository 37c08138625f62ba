// All that lies between one attention and the next: the perceptron, the residual sum, and the next projections.
//
// A block keeps 16 * ROW_TILES tokens in shared memory throughout. Each of its warps owns some columns of every
// product, and streams those weights straight into registers, in the order that `operands.fragments` laid them out.
// That order leaves a lane with eight neighbouring columns of every 32.

constexpr int STRIDE = HIDDEN + SKEW;
constexpr int ROWS = 16 * ROW_TILES, WARPS = 8, THREADS = 32 * WARPS;
// Loads in flight for each lane. They run on from one product into the next.
constexpr int AHEAD = 16;
// The loads of one warp, for the projections and for the perceptron.
constexpr int PROJECTION_LOADS = WIDTH * PROJECTED / 256 / WARPS,
              PERCEPTRON_LOADS = HIDDEN * (HIDDEN + WIDTH) / 256 / WARPS;

struct WeightStream {
    const Words* next;
    Words ahead[AHEAD];

    __device__ WeightStream(const Words* weights, int loads)
        : next(weights + threadIdx.x / 32 * loads * 32 + threadIdx.x % 32) {
#pragma unroll
        for (int slot = 0; slot < AHEAD; ++slot) refill(slot);
    }

    __device__ void refill(int slot) {
        ahead[slot] = load_early(next);
        next += 32;
    }
};

// A warp's 32 * RUNS columns of a product.
template <int RUNS>
struct Columns {
    float sums[ROW_TILES][4 * RUNS][4];

    __device__ Columns(const float* bias) {
        each([&](int, int column, float (&x)[8]) { load_eight(x, bias + column); });
    }

    // Calls `change(row, column, values)` with each of this lane's runs of eight.
    template <typename Change>
    __device__ void each(Change change) {
#pragma unroll
        for (int row = 0; row < 2 * ROW_TILES; ++row)
#pragma unroll
            for (int run = 0; run < RUNS; ++run) {
                float x[8];
#pragma unroll
                for (int at = 0; at < 8; ++at) x[at] = sums[row / 2][4 * run + at / 2][row % 2 * 2 + at % 2];
                change(row * 8 + threadIdx.x % 32 / 4, (threadIdx.x / 32 * RUNS + run) * 32 + threadIdx.x % 4 * 8, x);
#pragma unroll
                for (int at = 0; at < 8; ++at) sums[row / 2][4 * run + at / 2][row % 2 * 2 + at % 2] = x[at];
            }
    }

    __device__ void add_product(const half* rows, int depth, WeightStream& weights) {
        constexpr int LOADS = 2 * RUNS, STEPS = AHEAD / LOADS;
        rows += left_offset(threadIdx.x % 32, STRIDE);
#pragma unroll 1
        for (int done = 0; done < depth; done += 16 * STEPS)
#pragma unroll
            for (int step = 0; step < STEPS; ++step) {
                Words left[ROW_TILES];
#pragma unroll
                for (int m = 0; m < ROW_TILES; ++m) left[m] = load_tiles(rows + m * 16 * STRIDE + done + step * 16);
#pragma unroll
                for (int n = 0; n < LOADS; ++n) {
#pragma unroll
                    for (int m = 0; m < ROW_TILES; ++m)
                        multiply(sums[m][2 * n], sums[m][2 * n + 1], left[m], weights.ahead[step * LOADS + n]);
                    weights.refill(step * LOADS + n);
                }
            }
    }
};

__device__ void load_tokens(half* rows, const float* tokens) {
#pragma unroll
    for (int done = 0; done < ROWS; done += WARPS) {
        int row = done + threadIdx.x / 32, column = threadIdx.x % 32 * 8;
        float x[8];
        load_eight(x, tokens + row * WIDTH + column);
        *(Words*)(rows + row * STRIDE + column) = pack(x);
    }
}

// `turns` holds a cosine and a sine for each two channels of a head, or is null.
__device__ void project(const half* rows, WeightStream& weights, const float* bias, const float* turns,
                        half* projected) {
#pragma unroll 1
    for (int part = 0; part < 3; ++part) {
        Columns<1> result(bias + part * WIDTH);
        result.add_product(rows, WIDTH, weights);
        result.each([&](int row, int column, float (&x)[8]) {
            if (turns && part < 2) {
                float turn[8];
                load_eight(turn, turns + row * 64 + column % 64);
                rotate(x, turn);
            }
            *(Words*)(projected + row * PROJECTED + part * WIDTH + column) = pack(x);
        });
    }
}

// Ends with a barrier, after which the rows of the first product may be overwritten.
__device__ void activate(Columns<2>& hidden, const float* gain_and_shift) {
    if (!NORMALISED) {
        hidden.each([](int, int, float (&x)[8]) { activate_eight(x, {}, nullptr); });
        __syncthreads();
        return;
    }
    __shared__ float2 parts[ROWS][HIDDEN / 32 + 1], moments[ROWS];
    hidden.each([&](int row, int column, float (&x)[8]) {
        float sum = 0, squares = 0;
#pragma unroll
        for (int at = 0; at < 8; ++at) sum += x[at], squares += x[at] * x[at];
        sum = sum_across<4>(sum), squares = sum_across<4>(squares);
        if (column % 32 == 0) parts[row][column / 32] = {sum, squares};
    });
    __syncthreads();
    if (threadIdx.x < ROWS) {
        float sum = 0, squares = 0;
        for (int run = 0; run < HIDDEN / 32; ++run)
            sum += parts[threadIdx.x][run].x, squares += parts[threadIdx.x][run].y;
        moments[threadIdx.x] = mean_and_scale(sum, squares);
    }
    __syncthreads();
    hidden.each([&](int row, int column, float (&x)[8]) { activate_eight(x, moments[row], gain_and_shift + column); });
}

// Both grids are (bucket / ROWS, images).
extern "C" __global__ __launch_bounds__(THREADS) void begin(const float* tokens, const Words* matrices,
                                                            const float* bias, const float* turns, half* projected,
                                                            const int* counts, int bucket) {
    WeightStream weights(matrices, PROJECTION_LOADS);
    wait_for_earlier_kernels();
    if (blockIdx.x * ROWS >= counts[blockIdx.y]) return;
    int first = blockIdx.y * bucket + blockIdx.x * ROWS;
    half* rows = (half*)dynamic_shared;
    load_tokens(rows, tokens + first * WIDTH);
    __syncthreads();
    project(rows, weights, bias, turns ? turns + first * 64 : nullptr, projected + first * PROJECTED);
}

// `vectors` holds the biases of the three products, then LayerNorm's gain and shift.
extern "C" __global__ __launch_bounds__(THREADS) void update(float* tokens, const half* messages, const Words* matrices,
                                                             const float* vectors, const float* turns, half* projected,
                                                             const int* counts, int bucket) {
    WeightStream weights(matrices, PERCEPTRON_LOADS + PROJECTION_LOADS);
    wait_for_earlier_kernels();
    if (blockIdx.x * ROWS >= counts[blockIdx.y]) return;
    int first = blockIdx.y * bucket + blockIdx.x * ROWS;
    tokens += first * WIDTH;
    half* rows = (half*)dynamic_shared;
#pragma unroll
    for (int done = 0; done < ROWS; done += WARPS) {
        int row = done + threadIdx.x / 32, column = threadIdx.x % 32 * 8;
        start_copy(rows + row * STRIDE + WIDTH + column, messages + (first + row) * WIDTH + column, true);
    }
    load_tokens(rows, tokens);
    Columns<2> hidden(vectors);
    finish_copies();
    hidden.add_product(rows, HIDDEN, weights);
    activate(hidden, vectors + HIDDEN + WIDTH + PROJECTED);
    hidden.each([&](int row, int column, float (&x)[8]) { *(Words*)(rows + row * STRIDE + column) = pack(x); });

    Columns<1> updated(vectors + HIDDEN);
    updated.each([&](int row, int column, float (&x)[8]) {
        float before[8];
        load_eight(before, tokens + row * WIDTH + column);
#pragma unroll
        for (int at = 0; at < 8; ++at) x[at] += before[at];
    });
    __syncthreads();
    updated.add_product(rows, HIDDEN, weights);
    __syncthreads();
    updated.each([&](int row, int column, float (&x)[8]) {
        float4* target = (float4*)(tokens + row * WIDTH + column);
        target[0] = {x[0], x[1], x[2], x[3]}, target[1] = {x[4], x[5], x[6], x[7]};
        *(Words*)(rows + row * STRIDE + column) = pack(x);
    });
    __syncthreads();
    project(rows, weights, vectors + HIDDEN + WIDTH, turns ? turns + first * 64 : nullptr,
            projected + first * PROJECTED);
}
