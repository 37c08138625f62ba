// The attention of attention.cu on Hopper.
//
// A block takes one head, and each of its GROUPS takes 64 queries. While one group's products run, the others take
// their exponentials. A query meets the keys in the same steps whatever GROUPS and CHUNK are, so they change no bit.

constexpr int HEAD = PANEL, KEYS = 64, QUERIES = 64 * GROUPS, THREADS = GROUP_THREADS * GROUPS;
// A stage has a chunk of keys and then their values. With three, groups can drift apart, and need not stop together.
constexpr int STAGE = 2 * CHUNK * HEAD, STAGES = 3;
// A row's reference moves only when a logit exceeds it by this much, so most steps rescale nothing.
constexpr float HEADROOM = 4;

typedef float Product[8][4];

// The right operand has a row for each of its columns, unless it is TRANSPOSED.
template <bool TRANSPOSED>
__device__ void start_product(Product& sums, const Words& left, uint64 right, bool adds) {
    asm volatile("{.reg .pred adds; setp.ne.b32 adds, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"
                 "{" FIRST_THIRTY_TWO "}, {%32, %33, %34, %35}, %36, adds, 1, 1, %38;}"
                 : THIRTY_TWO(sums)
                 : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "l"(right), "r"(int(adds)),
                   "n"(int(TRANSPOSED)));
}

// Rows from `count` on become zeros.
__device__ void start_chunk(half* stage, const half* keys, int first, int count) {
    if (first >= count) return;
    int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
    stage += in_panel(row, column);
    keys += (first + row) * PROJECTED + column;
#pragma unroll
    for (int part = 0; part < 2; ++part)
#pragma unroll
        for (int done = 0; done < CHUNK; done += THREADS / 8)
            start_copy(stage + (part * CHUNK + done) * HEAD, keys + done * PROJECTED + part * WIDTH,
                       first + row + done < count);
}

struct Gathered {
    float reference[2], total[2];
    Product logits, values;
    Words queries[HEAD / 16], weights[KEYS / 16];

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

    // From the logits, of which the first `real` count.
    __device__ void weigh(int real) {
        if (real < KEYS)
#pragma unroll
            for (int at = 0; at < 32; ++at)
                if (at / 4 * 8 + at % 2 >= real - int(threadIdx.x % 4 * 2)) logits[at / 4][at % 4] = minus_infinity();
        raise_references();
#pragma unroll
        for (int n = 0; n < 8; ++n)
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                float even = power_of_two(logits[n][2 * row] - reference[row]);
                float odd = power_of_two(logits[n][2 * row + 1] - reference[row]);
                total[row] += even + odd;
                weights[n / 2].at[n % 2 * 2 + row] = pack(even, odd);
            }
    }

    __device__ void start_logits(const half* keys) {
        uint64 rows = described(keys);
#pragma unroll
        for (int step = 0; step < HEAD / 16; ++step)
            start_product<false>(logits, queries[step], rows + 2 * step, step > 0);
    }

    __device__ void start_adding(const half* keys) {
        uint64 rows = described(keys + CHUNK * HEAD);
#pragma unroll
        for (int step = 0; step < KEYS / 16; ++step)
            start_product<true>(values, weights[step], rows + 2 * step * HEAD, true);
    }

    // One wait serves for both products.
    __device__ void move_on(const half* weighed, const half* next) {
        run_products([&] { start_logits(next), start_adding(weighed); }, logits, values);
    }
};

// The grid is (bucket / QUERIES, heads, images). With `across`, the keys are those of the other image of the pair.
extern "C" __global__ __launch_bounds__(THREADS, 1) void attend(const half* projected, half* messages,
                                                                const int* counts, int bucket, int across) {
    // Each thread has loaded its share of the next chunk, and is done with the one before this.
    __shared__ Gate halfway;
    if (threadIdx.x == 0) halfway.expect(THREADS);
    wait_for_earlier_kernels();
    int image = blockIdx.z, other = image ^ across, count = counts[other], top = blockIdx.x * QUERIES;
    if (top >= counts[image]) return;
    projected += blockIdx.y * HEAD;
    const half* keys = projected + other * bucket * PROJECTED + WIDTH;
    half *now = first_panel(), *next = now + STAGE, *spare = next + STAGE;
    start_chunk(now, keys, 0, count);

    int lane = threadIdx.x % 32, query = top + threadIdx.x / 32 * 16 + lane / 4, token = image * bucket + query;
    Gathered own = {{minus_infinity(), minus_infinity()}};
#pragma unroll
    for (int at = 0; at < HEAD / 4; ++at) {
        const half* two = projected + (token + at % 2 * 8) * PROJECTED + at / 2 * 8 + lane % 4 * 2;
        own.queries[at / 4].at[at % 4] = query + at % 2 * 8 < counts[image] ? *(const unsigned*)two : 0;
    }
    publish_panels();
    __syncthreads();
    start_chunk(next, keys, CHUNK, count);
    run_products([&] { own.start_logits(now); }, own.logits);

    int first = 0;
    for (; first + CHUNK < count; first += CHUNK) {
#pragma unroll
        for (int done = 0; done < CHUNK; done += KEYS) {
            if (done == CHUNK / 2) publish_panels(), halfway.arrive();
            own.weigh(KEYS);
            bool is_last = done + KEYS == CHUNK;
            if (is_last) halfway.wait(first / CHUNK), start_chunk(spare, keys, first + 2 * CHUNK, count);
            own.move_on(now + done * HEAD, is_last ? next : now + (done + KEYS) * HEAD);
        }
        half* used = now;
        now = next, next = spare, spare = used;
    }
#pragma unroll 1
    for (; first + KEYS < count; first += KEYS, now += KEYS * HEAD) {
        own.weigh(KEYS);
        own.move_on(now, now + KEYS * HEAD);
    }
    own.weigh(count - first);
    run_products([&] { own.start_adding(now); }, own.values);

#pragma unroll
    for (int row = 0; row < 2; ++row) {
        float scale = 1 / sum_across<4>(own.total[row]);
#pragma unroll
        for (int n = 0; n < 8; ++n)
            *(unsigned*)(messages + (token + row * 8) * WIDTH + blockIdx.y * HEAD + n * 8 + lane % 4 * 2) =
                pack(own.values[n][2 * row] * scale, own.values[n][2 * row + 1] * scale);
    }
}
