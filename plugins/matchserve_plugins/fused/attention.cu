// Attention over an image's true count of keypoints, so padding needs no mask and costs no time.
//
// A block takes one head of 64 queries. The logits never leave the registers, and are in units of log 2.
// Two warps share each query, one taking the even runs of 64 keys and one the odd, so that a lone pair fills the GPU.

constexpr int HEAD = 64, STRIDE = HEAD + SKEW;
constexpr int KEYS = 64, CHUNK = 2 * KEYS;
constexpr int ROWS = 16, ROW_WARPS = 4, THREADS = 64 * ROW_WARPS;

// A block takes 72 kB of shared memory. Where an SM has 100 kB, asking for two would only cost registers.
#if __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 890 || __CUDA_ARCH__ / 100 == 12
constexpr int PER_SM = 1;
#else
constexpr int PER_SM = 2;
#endif

// What a warp has gathered for its queries. A lane holds rows g and g + 8, as in `multiply`.
struct Gathered {
    float largest[2], total[2], values[HEAD / 8][4];
};

__device__ void start_chunk(half* stage, const half* source, int first, int count) {
#pragma unroll
    for (int done = 0; done < CHUNK; done += THREADS / 8) {
        int row = done + threadIdx.x / 8, column = threadIdx.x % 8 * 8;
        const half* key = source + (first + row) * PROJECTED + WIDTH + column;
        start_copy(stage + row * STRIDE + column, key, first + row < count);
        start_copy(stage + (CHUNK + row) * STRIDE + column, key + WIDTH, first + row < count);
    }
}

__device__ void gather(Gathered& sofar, const Words (&queries)[HEAD / 16], const half* keys, int real, int lane) {
    float logits[KEYS / 8][4] = {};
#pragma unroll
    for (int step = 0; step < HEAD / 16; ++step)
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
            Words right = load_tiles(keys + n * 8 * STRIDE + step * 16 + right_offset(lane, STRIDE));
            multiply(logits[n], logits[n + 1], queries[step], right);
        }
    if (real < KEYS)
#pragma unroll
        for (int n = 0; n < KEYS / 8; ++n)
#pragma unroll
            for (int at = 0; at < 4; ++at)
                if (n * 8 + lane % 4 * 2 + at % 2 >= real) logits[n][at] = minus_infinity();

    Words weights[KEYS / 16];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        float largest = sofar.largest[row];
#pragma unroll
        for (int n = 0; n < KEYS / 8; ++n) largest = max(largest, max(logits[n][2 * row], logits[n][2 * row + 1]));
        largest = max_across<4>(largest);
        float shrink = power_of_two(sofar.largest[row] - largest), total = sofar.total[row] * shrink;
#pragma unroll
        for (int n = 0; n < KEYS / 8; ++n) {
            float even = power_of_two(logits[n][2 * row] - largest);
            float odd = power_of_two(logits[n][2 * row + 1] - largest);
            total += even + odd;
            weights[n / 2].at[n % 2 * 2 + row] = pack(even, odd);
            sofar.values[n][2 * row] *= shrink;
            sofar.values[n][2 * row + 1] *= shrink;
        }
        sofar.largest[row] = largest;
        sofar.total[row] = total;
    }

    const half* values = keys + CHUNK * STRIDE;
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
#pragma unroll
        for (int n = 0; n < HEAD / 8; n += 2) {
            Words right = load_tiles_transposed(values + step * 16 * STRIDE + n * 8 + left_offset(lane, STRIDE));
            multiply(sofar.values[n], sofar.values[n + 1], weights[step], right);
        }
}

// The grid is (bucket / queries, heads, images). With `across`, the keys are those of the other image of the pair.
extern "C" __global__ __launch_bounds__(THREADS, PER_SM) void attend(const half* projected, half* messages,
                                                                     const int* counts, int bucket, int across) {
    wait_for_earlier_kernels();
    int image = blockIdx.z, other = image ^ across, count = counts[other];
    if (blockIdx.x * ROWS * ROW_WARPS >= counts[image]) return;
    int lane = threadIdx.x % 32, row_warp = threadIdx.x / 32 % ROW_WARPS, turn = threadIdx.x / 32 / ROW_WARPS;
    int token = image * bucket + (blockIdx.x * ROW_WARPS + row_warp) * ROWS + lane / 4;
    int column = blockIdx.y * HEAD + lane % 4 * 2;

    half* stages = (half*)dynamic_shared;
    const half* source = projected + other * bucket * PROJECTED + blockIdx.y * HEAD;
    start_chunk(stages, source, 0, count);
    Words queries[HEAD / 16];
#pragma unroll
    for (int step = 0; step < HEAD / 16; ++step)
#pragma unroll
        for (int at = 0; at < 4; ++at)
            queries[step].at[at] =
                *(const unsigned*)(projected + (token + at % 2 * 8) * PROJECTED + column + step * 16 + at / 2 * 8);

    Gathered own = {};
    own.largest[0] = own.largest[1] = minus_infinity();
    for (int first = 0, stage = 0; first < count; first += CHUNK, stage ^= 1) {
        finish_copies();
        if (first + CHUNK < count) start_chunk(stages + (stage ^ 1) * 2 * CHUNK * STRIDE, source, first + CHUNK, count);
        int real = count - first - turn * KEYS;
        if (real > 0) gather(own, queries, stages + (stage * 2 * CHUNK + turn * KEYS) * STRIDE, real, lane);
    }

    // The extra float keeps the lanes' copies in different banks.
    struct Handed {
        Gathered gathered;
        float skew;
    };
    Gathered& theirs = ((Handed*)dynamic_shared)[row_warp * 32 + lane].gathered;
    __syncthreads();
    if (turn == 1) theirs = own;
    __syncthreads();
    if (turn == 1) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        float largest = max(own.largest[row], theirs.largest[row]);
        float mine = power_of_two(own.largest[row] - largest), rest = power_of_two(theirs.largest[row] - largest);
        float scale = 1 / sum_across<4>(own.total[row] * mine + theirs.total[row] * rest);
        mine *= scale, rest *= scale;
#pragma unroll
        for (int n = 0; n < HEAD / 8; ++n)
            *(unsigned*)(messages + (token + row * 8) * WIDTH + column + n * 8) =
                pack(own.values[n][2 * row] * mine + theirs.values[n][2 * row] * rest,
                     own.values[n][2 * row + 1] * mine + theirs.values[n][2 * row + 1] * rest);
    }
}
