// SuperPoint's last steps: non-maximum suppression, the choice of the best keypoints, and their descriptors.
//
// `mask`, `window`, `placement` and `extent` are as in the ONNX form, families/superpoint/graph.py. The compiler is
// told RADIUS and SLOTS.

constexpr int CELL = 8, BLOCK = 4, THREADS = 256;
constexpr int TILE = 32, SIDE = TILE + 4 * RADIUS;

typedef float Square[SIDE][SIDE + 1];

// Calls `use(x, y, maximum)` at each place at least MARGIN from the edge, which may then change that place in `values`.
template <int MARGIN, typename Use>
__device__ void nearby_max(Square& values, Square& spare, Use use) {
    constexpr int INNER = SIDE - 2 * MARGIN, RUN = 4;
    // Neighbouring windows share most of their values, so a thread does a run of them.
    auto maxima = [](auto read, auto write) {
        float run[RUN + 2 * RADIUS];
#pragma unroll
        for (int at = 0; at < RUN + 2 * RADIUS; ++at) run[at] = read(at - RADIUS);
#pragma unroll
        for (int at = 0; at < RUN; ++at) {
            float largest = run[at];
#pragma unroll
            for (int other = 1; other <= 2 * RADIUS; ++other) largest = max(largest, run[at + other]);
            write(at, largest);
        }
    };
    __syncthreads();
    for (int job = threadIdx.x; job < (INNER + 2 * RADIUS) * INNER / RUN; job += THREADS) {
        int y = MARGIN - RADIUS + job % (INNER + 2 * RADIUS), x = MARGIN + job / (INNER + 2 * RADIUS) * RUN;
        maxima([&](int at) { return values[y][x + at]; }, [&](int at, float largest) { spare[y][x + at] = largest; });
    }
    __syncthreads();
    for (int job = threadIdx.x; job < INNER * INNER / RUN; job += THREADS) {
        int x = MARGIN + job % INNER, y = MARGIN + job / INNER * RUN;
        maxima([&](int at) { return spare[y + at][x]; }, [&](int at, float largest) { use(x, y + at, largest); });
    }
}

// One round: keeps what is a maximum once the surroundings of `kept_before`, which may be null, are cleared.
// The last round has no `kept`, and lists the best survivor of each block instead. The grid is (across, down, images).
extern "C" __global__ __launch_bounds__(THREADS) void suppress(const float* heat, const unsigned char* kept_before,
                                                               unsigned char* kept, const int* extent,
                                                               const unsigned char* mask,
                                                               const int* window, const float* thresholds,
                                                               uint64* candidates, int* totals, int height, int width) {
    __shared__ Square values, spare;
    wait_for_earlier_kernels();
    int image = blockIdx.z, left = blockIdx.x * TILE - 2 * RADIUS, top = blockIdx.y * TILE - 2 * RADIUS;
    unsigned real_width = extent[2 * image] / CELL * CELL, real_height = extent[2 * image + 1] / CELL * CELL;
    auto real = [&](int x, int y) { return (unsigned)(left + x) < real_width && (unsigned)(top + y) < real_height; };
    auto pixel = [&](int x, int y) { return (image * height + top + y) * width + left + x; };
    if (!real(2 * RADIUS, 2 * RADIUS)) return;

    // Scores are never negative, so -1 stands for a cleared one.
    for (int at = threadIdx.x; at < SIDE * SIDE; at += THREADS) {
        int x = at % SIDE, y = at / SIDE;
        values[y][x] = !real(x, y) ? -1 : kept_before ? kept_before[pixel(x, y)] : heat[pixel(x, y)];
    }
    if (kept_before)
        nearby_max<RADIUS>(values, spare, [&](int x, int y, float any_kept) {
            values[y][x] = real(x, y) && any_kept < 1 ? heat[pixel(x, y)] : -1;
        });
    nearby_max<2 * RADIUS>(values, spare, [&](int x, int y, float largest) {
        bool keep =
            real(x, y) && ((values[y][x] >= 0 && values[y][x] == largest) || (kept_before && kept_before[pixel(x, y)]));
        if (!kept)
            values[y][x] = keep && mask[pixel(x, y)] ? heat[pixel(x, y)] : 0;
        else if (real(x, y))
            kept[pixel(x, y)] = keep;
    });
    if (kept) return;

    __syncthreads();
    int x = 2 * RADIUS + threadIdx.x % (TILE / BLOCK) * BLOCK, y = 2 * RADIUS + threadIdx.x / (TILE / BLOCK) * BLOCK;
    window += 4 * image;
    if (y >= 2 * RADIUS + TILE || left + x < window[0] || top + y < window[1] || left + x >= window[2] ||
        top + y >= window[3])
        return;
    uint64 best = 0;
    for (int down = 0; down < BLOCK; ++down)
        for (int along = 0; along < BLOCK; ++along)
            best = max(best, ranked(values[y + down][x + along], (top + y + down) << 16 | (left + x + along)));
    if (score_of(best) > thresholds[image])
        candidates[image * (height * width / (BLOCK * BLOCK)) + atomicAdd(totals + image, 1)] = best;
}

// A candidate's slot is the number of better ones, which a warp counts. The grid is (any, images).
extern "C" __global__ void rank_candidates(const uint64* candidates, int capacity, const int* totals, const int* limits,
                                           const int* placement, float2* keypoints, float* scores, int* counts) {
    constexpr int WARPS = THREADS / 32, BETWEEN_LOOKS = 1024;
    wait_for_earlier_kernels();
    int image = blockIdx.y, total = totals[image], limit = limits[image], lane = threadIdx.x % 32;
    candidates += image * capacity;
    if (blockIdx.x == 0 && threadIdx.x == 0) counts[image] = min(total, limit);
    for (int own = blockIdx.x * WARPS + threadIdx.x / 32; own < total; own += gridDim.x * WARPS) {
        uint64 key = candidates[own];
        int slot = 0;
        for (int first = 0; first < total && slot < limit; first += BETWEEN_LOOKS) {
            int better = 0;
#pragma unroll 8
            for (int other = first + lane; other < min(total, first + BETWEEN_LOOKS); other += 32)
                better += candidates[other] > key;
            slot += __reduce_add_sync(WHOLE_WARP, better);
        }
        if (lane > 0 || slot >= limit) continue;
        int place = place_of(key);
        keypoints[image * SLOTS + slot] = {float((place & 0xffff) + placement[4 * image]),
                                           float((place >> 16) + placement[4 * image + 1])};
        scores[image * SLOTS + slot] = score_of(key);
    }
}

// What scales a descriptor, of which each lane holds eight channels, to length 1.
__device__ float inverse_length(const float (&x)[8]) {
    float squares = 0;
#pragma unroll
    for (int at = 0; at < 8; ++at) squares += x[at] * x[at];
    return 1 / max(sqrtf(sum_across<32>(squares)), 1e-12f);
}

// Bilinear interpolation of unit descriptors from a (images, rows, columns, WIDTH) map. The grid is (SLOTS / 8,
// images).
extern "C" __global__ void sample(const half* map, const float2* keypoints, const int* counts, const int* placement,
                                  half* descriptors, int rows, int columns) {
    __shared__ float found[8][WIDTH + 4];
    wait_for_earlier_kernels();
    int image = blockIdx.y, first = blockIdx.x * 8, count = counts[image], lane = threadIdx.x % 32,
        warp = threadIdx.x / 32;
    if (first >= count) return;
    float2 keypoint = keypoints[image * SLOTS + min(first + warp, count - 1)];
    int cell[2];
    float fraction[2];
#pragma unroll
    for (int axis = 0; axis < 2; ++axis) {
        float cells = placement[4 * image + 2 + axis] / CELL;
        float position =
            ((axis ? keypoint.y : keypoint.x) - (CELL - 1) / 2.0f) / (cells * CELL - (CELL + 1) / 2.0f) * (cells - 1);
        cell[axis] =
            min(max((int)floorf(position) - placement[4 * image + axis] / CELL, 0), (axis ? rows : columns) - 2);
        fraction[axis] = position - floorf(position);
    }
    float blend[8] = {};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
        int right = corner % 2, below = corner / 2;
        Words stored =
            *(const Words*)(map + ((image * rows + cell[1] + below) * columns + cell[0] + right) * WIDTH + lane * 8);
        float x[8];
#pragma unroll
        for (int at = 0; at < 8; ++at) x[at] = widen(stored.at[at / 2] >> at % 2 * 16);
        float share =
            (right ? fraction[0] : 1 - fraction[0]) * (below ? fraction[1] : 1 - fraction[1]) * inverse_length(x);
#pragma unroll
        for (int at = 0; at < 8; ++at) blend[at] += x[at] * share;
    }
    float scale = inverse_length(blend);
#pragma unroll
    for (int at = 0; at < 8; ++at) found[warp][lane * 8 + at] = blend[at] * scale;
    __syncthreads();
    for (int channel = threadIdx.x / 8; channel < WIDTH; channel += THREADS / 8)
        if (first + lane % 8 < count)
            descriptors[(image * WIDTH + channel) * SLOTS + first + lane % 8] = pack(found[lane % 8][channel], 0);
}
