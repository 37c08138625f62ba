// The attention of attention.cu on Hopper, whose tensor cores reach their full rate only when a group of four warps
// multiplies straight from shared memory.
//
// A block takes one head, and each of its GROUPS takes 64 queries. While one group's products run, the others take
// their exponentials. A query meets the keys in the same steps whatever GROUPS and CHUNK are, so they change no bit.

constexpr int HEAD = 64, KEYS = 64, QUERIES = 64 * GROUPS, THREADS = 128 * GROUPS;
// A row of a head is 128 bytes, and the tensor cores expect the pieces of each eight rows to be shuffled alike.
constexpr int SWIZZLE_BYTES = 1024;
// A row's reference moves only when a logit exceeds it by this much, so most steps rescale nothing.
constexpr float HEADROOM = 4;

// A group's 64x64 product. Each warp has 16 of its rows, and a lane holds the same entries as in `multiply`.
typedef float Product[8][4];

#define FOUR(x) "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3])
#define OPERANDS(x) FOUR(x[0]), FOUR(x[1]), FOUR(x[2]), FOUR(x[3]), FOUR(x[4]), FOUR(x[5]), FOUR(x[6]), FOUR(x[7])
#define MULTIPLY_INTO_OPERANDS                                                                                        \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13," \
    "%14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "

// The tensor cores' name for rows that `start_rows` laid out: 128-byte swizzling, both strides, and the address.
__device__ uint64 described(const half* rows) {
    constexpr uint64 STRIDE = SWIZZLE_BYTES / 16;
    return 1ull << 62 | STRIDE << 32 | STRIDE << 16 | ((unsigned)__cvta_generic_to_shared(rows) & 0x3ffff) / 16;
}

// A description moves on by one for each eight halves.
template <int STEP>
__device__ void start_logits(Product& logits, uint64 queries, uint64 keys) {
    asm volatile(MULTIPLY_INTO_OPERANDS "%32, %33, %34, 1, 1, 0, 0;"
                 : OPERANDS(logits)
                 : "l"(queries + 2 * STEP), "l"(keys + 2 * STEP), "n"(int(STEP > 0)));
}

__device__ void start_adding(Product& sums, const Words& weights, uint64 values) {
    asm volatile(MULTIPLY_INTO_OPERANDS "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : OPERANDS(sums)
                 : "r"(weights.at[0]), "r"(weights.at[1]), "r"(weights.at[2]), "r"(weights.at[3]), "l"(values));
}

// These two name the registers, so that the compiler moves no other use of them in between.
__device__ void begin_product(Product& sums) {
    asm volatile("wgmma.fence.sync.aligned;" : OPERANDS(sums)::"memory");
}

__device__ void finish_product(Product& sums) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : OPERANDS(sums)::"memory");
}

// Rows from `count` on become zeros.
template <int ROWS>
__device__ void start_rows(half* target, const half* source, int first, int count) {
    int row = threadIdx.x / 8, piece = threadIdx.x % 8;
    target += row * HEAD + (piece ^ row % 8) * 8;
    source += (first + row) * PROJECTED + piece * 8;
#pragma unroll
    for (int done = 0; done < ROWS; done += THREADS / 8)
        start_copy(target + done * HEAD, source + done * PROJECTED, first + row + done < count);
}

struct Gathered {
    float reference[2], total[2];
    Product logits, values;

    // Each row decides for itself. The vote only skips products with 1, so no row depends on its neighbours.
    __device__ void raise_references() {
        float largest[2] = {minus_infinity(), minus_infinity()};
#pragma unroll
        for (int at = 0; at < 32; ++at) largest[at % 4 / 2] = max(largest[at % 4 / 2], logits[at / 4][at % 4]);
        if (!__any_sync(WHOLE_WARP, largest[0] > reference[0] + HEADROOM || largest[1] > reference[1] + HEADROOM))
            return;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float raised = max_across<4>(largest[row]);
            raised = raised > reference[row] + HEADROOM ? raised : reference[row];
            float shrink = power_of_two(reference[row] - raised);
            reference[row] = raised;
            total[row] = __fmul_rn(total[row], shrink);
#pragma unroll
            for (int n = 0; n < 8; ++n) values[n][2 * row] *= shrink, values[n][2 * row + 1] *= shrink;
        }
    }

    // The values lie a chunk after their keys.
    __device__ void gather(uint64 queries, const half* rows, int real) {
        uint64 keys = described(rows);
        begin_product(logits);
        start_logits<0>(logits, queries, keys), start_logits<1>(logits, queries, keys);
        start_logits<2>(logits, queries, keys), start_logits<3>(logits, queries, keys);
        finish_product(logits);
        if (real < KEYS)
#pragma unroll
            for (int at = 0; at < 32; ++at)
                if (at / 4 * 8 + at % 2 >= real - int(threadIdx.x % 4 * 2)) logits[at / 4][at % 4] = minus_infinity();
        raise_references();

        Words weights[KEYS / 16];
#pragma unroll
        for (int n = 0; n < 8; ++n)
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                float even = power_of_two(logits[n][2 * row] - reference[row]);
                float odd = power_of_two(logits[n][2 * row + 1] - reference[row]);
                total[row] += even + odd;
                weights[n / 2].at[n % 2 * 2 + row] = pack(even, odd);
            }
        begin_product(values);
#pragma unroll
        for (int step = 0; step < KEYS / 16; ++step)
            start_adding(values, weights[step], keys + (CHUNK + 16 * step) * HEAD / 8);
        finish_product(values);
    }
};

// The grid is (bucket / QUERIES, heads, images). With `across`, the keys are those of the other image of the pair.
extern "C" __global__ __launch_bounds__(THREADS, 1) void attend(const half* projected, half* messages,
                                                                const int* counts, int bucket, int across) {
    wait_for_earlier_kernels();
    int image = blockIdx.z, other = image ^ across, count = counts[other], top = blockIdx.x * QUERIES;
    if (top >= counts[image]) return;
    half* queries = (half*)dynamic_shared + -(unsigned)__cvta_generic_to_shared(dynamic_shared) % SWIZZLE_BYTES / 2;
    auto stage = [&](int first) { return queries + (QUERIES + first / CHUNK % 2 * 2 * CHUNK) * HEAD; };
    auto start_chunk = [&](int first) {
        const half* keys = projected + other * bucket * PROJECTED + WIDTH + blockIdx.y * HEAD;
        start_rows<CHUNK>(stage(first), keys, first, count);
        start_rows<CHUNK>(stage(first) + CHUNK * HEAD, keys + WIDTH, first, count);
    };
    start_rows<QUERIES>(queries, projected + image * bucket * PROJECTED + blockIdx.y * HEAD, top, counts[image]);
    start_chunk(0);

    // The shuffle shows the compiler that a warp's lanes agree, which keeps the description in a uniform register.
    uint64 own_queries = described(queries + __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0) * 64 * HEAD);
    Gathered own = {{minus_infinity(), minus_infinity()}};
    for (int first = 0; first < count; first += CHUNK) {
        // The tensor cores read by another path than the copies wrote.
        asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
        if (first + CHUNK < count) start_chunk(first + CHUNK);
        if (first + CHUNK <= count)
#pragma unroll
            for (int done = 0; done < CHUNK; done += KEYS) own.gather(own_queries, stage(first) + done * HEAD, KEYS);
        else
#pragma unroll 1
            for (int done = 0; first + done < count; done += KEYS)
                own.gather(own_queries, stage(first) + done * HEAD, count - first - done);
    }

    int lane = threadIdx.x % 32, token = image * bucket + top + threadIdx.x / 32 * 16 + lane / 4;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        float scale = 1 / sum_across<4>(own.total[row]);
#pragma unroll
        for (int n = 0; n < 8; ++n)
            *(unsigned*)(messages + (token + row * 8) * WIDTH + blockIdx.y * HEAD + n * 8 + lane % 4 * 2) =
                pack(own.values[n][2 * row] * scale, own.values[n][2 * row + 1] * scale);
    }
}
