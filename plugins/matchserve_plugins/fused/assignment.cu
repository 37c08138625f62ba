// From the last projections to matches: similarities, Sinkhorn or a dual softmax, and mutual selection.
//
// Both ways end with a logarithm for each row and column, which is added to the similarities. A block reads ROWS whole
// rows, so one pass over the matrix serves its rows and its columns. Blocks pool their columns through integer atomics,
// whose result does not depend on their order: the same pair gives the same bits in any batch. The compiler is told
// BUCKET and ROWS.

constexpr int THREADS = 256, COLUMNS = BUCKET / THREADS;
// A vector with room for the dustbin, which comes straight after the true count.
constexpr int LENGTH = BUCKET + ROWS;
// A column's sum lies between 1 / 8193 and twice 8193.
constexpr float FIXED_ONE = 1ll << 44;

// A block of `similarities` has a square of the matrix, and loads its tokens in parts of this many channels.
constexpr int TILE = 128, PART = 128;

// The grid is (BUCKET / TILE, BUCKET / TILE, pairs). It multiplies the queries of the two images, and pools the largest
// entry of each row and column, without its place.
extern "C" __global__ __launch_bounds__(THREADS, 2) void similarities(const half* projected, float* scores,
                                                                      const int* counts, uint64* row_best,
                                                                      uint64* column_best) {
    constexpr int STRIDE = PART + SKEW;
    wait_for_earlier_kernels();
    int pair = blockIdx.z, top = blockIdx.y * TILE, left = blockIdx.x * TILE, lane = threadIdx.x % 32;
    int height = counts[2 * pair], width = counts[2 * pair + 1];
    if (top >= height || left >= width) return;
    // Each warp has 32 rows and 64 columns.
    int own_top = threadIdx.x / 64 * 32, own_left = threadIdx.x / 32 % 2 * 64;
    half* rows = (half*)dynamic_shared;
    float sums[2][8][4] = {};
    for (int part = 0; part < WIDTH; part += PART) {
        __syncthreads();
        for (int row = threadIdx.x / 16; row < 2 * TILE; row += THREADS / 16) {
            int token = 2 * pair * BUCKET + (row < TILE ? top + row : BUCKET + left + row - TILE);
            start_copy(rows + row * STRIDE + lane % 16 * 8, projected + token * PROJECTED + part + lane % 16 * 8, true);
        }
        finish_copies();
#pragma unroll
        for (int done = 0; done < PART; done += 16) {
            const half* own = rows + own_top * STRIDE + done + left_offset(lane, STRIDE);
            Words upper = load_tiles(own), lower = load_tiles(own + 16 * STRIDE);
#pragma unroll
            for (int n = 0; n < 8; n += 2) {
                Words others =
                    load_tiles(rows + (TILE + own_left + n * 8) * STRIDE + done + right_offset(lane, STRIDE));
                multiply(sums[0][n], sums[0][n + 1], upper, others);
                multiply(sums[1][n], sums[1][n + 1], lower, others);
            }
        }
    }

    top += own_top + lane / 4, left += own_left + lane % 4 * 2;
    scores += ((uint64)pair * BUCKET + top) * BUCKET + left;
    float in_row[4] = {minus_infinity(), minus_infinity(), minus_infinity(), minus_infinity()};
#pragma unroll
    for (int n = 0; n < 8; ++n) {
#pragma unroll
        for (int row = 0; row < 4; ++row) {
            const float* two = sums[row / 2][n] + row % 2 * 2;
            *(float2*)(scores + row * 8 * BUCKET + n * 8) = {two[0], two[1]};
        }
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
            int column = left + n * 8 + odd;
            float in_column = minus_infinity();
#pragma unroll
            for (int row = 0; row < 4; ++row)
                if (top + row * 8 < height && column < width) {
                    float score = sums[row / 2][n][row % 2 * 2 + odd];
                    in_row[row] = max(in_row[row], score), in_column = max(in_column, score);
                }
            sums[0][n][odd] = max_across<32, 4>(in_column);
        }
    }
    // Each lane sends two of the warp's columns, and one of its rows.
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
        float largest = 0;
#pragma unroll
        for (int n = 0; n < 8; ++n) largest = n == lane / 4 ? sums[0][n][odd] : largest;
        atomicMax(column_best + pair * LENGTH + left + lane / 4 * 8 + odd, ranked(largest, 0));
    }
    float largest = 0;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
        float whole = max_across<4>(in_row[row]);
        largest = row == lane % 4 ? whole : largest;
    }
    if (top + lane % 4 * 8 < height) atomicMax(row_best + pair * LENGTH + top + lane % 4 * 8, ranked(largest, 0));
}

// A block's rows. The grids of the kernels that use it are (LENGTH / ROWS, pairs).
struct Band {
    int top, height, width;
    // Where the pair's entries start in a vector of all pairs.
    int base;
    float scores[ROWS][COLUMNS];

    __device__ Band(const int* counts)
        : top(blockIdx.x * ROWS),
          height(counts[2 * blockIdx.y]),
          width(counts[2 * blockIdx.y + 1]),
          base(blockIdx.y * LENGTH) {}

    __device__ int column(int at) const { return at * THREADS + threadIdx.x; }

    // Row `height` is filled with `dustbin`, and whatever else is padding with minus infinity.
    __device__ void load(const float* all, float dustbin) {
        all += ((uint64)blockIdx.y * BUCKET + top) * BUCKET;
#pragma unroll
        for (int row = 0; row < ROWS; ++row)
#pragma unroll
            for (int at = 0; at < COLUMNS; ++at) {
                bool real = column(at) < width;
                float filler = real && top + row == height ? dustbin : minus_infinity();
                scores[row][at] = real && top + row < height ? all[row * BUCKET + column(at)] : filler;
            }
    }
};

// Every thread gets the sum of each row over the block.
__device__ void sum_rows(float (&sums)[ROWS]) {
    __shared__ float parts[ROWS][THREADS / 32];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
        float sum = sum_across<32>(sums[row]);
        if (threadIdx.x % 32 == 0) parts[row][threadIdx.x / 32] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
        sums[row] = 0;
#pragma unroll
        for (int warp = 0; warp < THREADS / 32; ++warp) sums[row] += parts[row][warp];
    }
}

__device__ void add_fixed(uint64* total, float x) { atomicAdd(total, (uint64)(x * FIXED_ONE)); }

__device__ float log_fixed(uint64 total) { return __logf(total / FIXED_ONE); }

// The best entry of each row and column of `gain * scores + log_rows + log_columns`.
extern "C" __global__ __launch_bounds__(THREADS) void find_best(const float* scores, const int* counts, float gain,
                                                                const float* log_rows, const float* log_columns,
                                                                uint64* row_best, uint64* column_best) {
    wait_for_earlier_kernels();
    Band band(counts);
    if (band.top >= band.height) return;
    band.load(scores, minus_infinity());
    uint64 in_row[ROWS] = {};
#pragma unroll
    for (int at = 0; at < COLUMNS; ++at) {
        int column = band.column(at);
        if (column >= band.width) continue;
        float log_column = log_columns[band.base + column];
        uint64 in_column = 0;
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            if (band.top + row >= band.height) continue;
            float score = gain * band.scores[row][at] + log_rows[band.base + band.top + row] + log_column;
            in_row[row] = max(in_row[row], ranked(score, column));
            in_column = max(in_column, ranked(score, band.top + row));
        }
        atomicMax(column_best + band.base + column, in_column);
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
        uint64 best = max_across<32>(in_row[row]);
        if (threadIdx.x % 32 == 0) atomicMax(row_best + band.base + band.top + row, best);
    }
}

// A column's logarithm, once the sums of an iteration are complete. A dustbin holds as much as the other image.
__device__ float balanced(const float* log_columns, const uint64* column_sums, int at, float mass) {
    return log_columns[at] + __logf(mass) - log_fixed(column_sums[at]);
}

// One iteration. It first finishes the columns of the one before, or starts from the rows' maxima if `old_sums` is
// null.
extern "C" __global__ __launch_bounds__(THREADS) void sinkhorn(const float* scores, const int* counts, float dustbin,
                                                               const uint64* row_best, float* log_rows,
                                                               const float* old_columns, const uint64* old_sums,
                                                               float* log_columns, uint64* column_sums) {
    Band band(counts);
    // The first iteration does not start early, so the similarities are complete.
    band.load(scores, dustbin);
    wait_for_earlier_kernels();
    allow_later_kernels();
    if (band.top > band.height || band.height == 0) return;
    int bin = band.base + band.width;
    float log_bin = old_sums ? balanced(old_columns, old_sums, bin, band.height) : 0;
    float log_row[ROWS], log_column[COLUMNS], sums[ROWS] = {};
#pragma unroll
    for (int at = 0; at < COLUMNS; ++at) {
        // All are read, so that the loads need not wait for each other.
        float value = old_sums ? balanced(old_columns, old_sums, band.base + band.column(at), 1) : 0;
        log_column[at] = band.column(at) < band.width ? value : 0;
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
        int at = band.top + row;
        // The dustbin has no best entry, and its key of 0 reads as NaN, which fmaxf passes over.
        float value = old_sums ? log_rows[band.base + at] : -fmaxf(dustbin, score_of(row_best[band.base + at]));
        log_row[row] = at <= band.height ? value : 0;
    }
#pragma unroll
    for (int at = 0; at < COLUMNS; ++at) {
        int column = band.column(at);
        if (band.top == 0 && column < band.width) log_columns[band.base + column] = log_column[at];
#pragma unroll
        for (int row = 0; row < ROWS; ++row)
            sums[row] += band.scores[row][at] = __expf(band.scores[row][at] + log_row[row] + log_column[at]);
    }
    sum_rows(sums);

    float scale[ROWS], in_bin = 0;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
        int at = band.top + row;
        float binned = __expf(dustbin + log_row[row] + log_bin);
        scale[row] = at > band.height ? 0 : __fdividef(at == band.height ? band.width : 1, sums[row] + binned);
        if (at <= band.height) in_bin += binned * scale[row];
    }
#pragma unroll
    for (int at = 0; at < COLUMNS; ++at) {
        float sum = 0;
#pragma unroll
        for (int row = 0; row < ROWS; ++row) sum += band.scores[row][at] * scale[row];
        if (band.column(at) < band.width) add_fixed(column_sums + band.base + band.column(at), sum);
    }
    if (threadIdx.x > 0) return;
    add_fixed(column_sums + bin, in_bin);
    if (band.top == 0) log_columns[bin] = log_bin;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) log_rows[band.base + band.top + row] = log_row[row] + __logf(scale[row]);
}

// This grid and those of `finish_softmax` and `keep_mutual` are (BUCKET / THREADS, pairs).
extern "C" __global__ void finish_sinkhorn(const int* counts, float* log_columns, const uint64* column_sums) {
    wait_for_earlier_kernels();
    int column = blockIdx.x * THREADS + threadIdx.x, at = blockIdx.y * LENGTH + column;
    if (column < counts[2 * blockIdx.y + 1]) log_columns[at] = balanced(log_columns, column_sums, at, 1);
}

// The log-sum-exp of each row, and the sum of each column's exponentials relative to its maximum.
extern "C" __global__ __launch_bounds__(THREADS) void softmax_sums(const float* scores, const int* counts,
                                                                   const uint64* row_best, const uint64* column_best,
                                                                   float* log_rows, uint64* column_sums) {
    wait_for_earlier_kernels();
    Band band(counts);
    if (band.top >= band.height) return;
    band.load(scores, minus_infinity());
    float largest[ROWS], sums[ROWS] = {};
#pragma unroll
    for (int row = 0; row < ROWS; ++row) largest[row] = score_of(row_best[band.base + band.top + row]);
#pragma unroll
    for (int at = 0; at < COLUMNS; ++at) {
        if (band.column(at) >= band.width) continue;
        float sum = 0, in_column = score_of(column_best[band.base + band.column(at)]);
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            sums[row] += __expf(band.scores[row][at] - largest[row]);
            sum += __expf(band.scores[row][at] - in_column);
        }
        add_fixed(column_sums + band.base + band.column(at), sum);
    }
    sum_rows(sums);
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
        if (threadIdx.x == 0) log_rows[band.base + band.top + row] = largest[row] + __logf(sums[row]);
}

// A keypoint's logit of being matchable is the first channel of its key.
__device__ float log_matchable(const half* projected, int image, int keypoint) {
    float logit = widen(projected[(image * BUCKET + keypoint) * PROJECTED + WIDTH]);
    return min(logit, 0.0f) - log1pf(__expf(-fabsf(logit)));
}

extern "C" __global__ void finish_softmax(const half* projected, const int* counts, const uint64* column_best,
                                          const uint64* column_sums, float* log_rows, float* log_columns) {
    wait_for_earlier_kernels();
    int pair = blockIdx.y, keypoint = blockIdx.x * THREADS + threadIdx.x, at = pair * LENGTH + keypoint;
    if (keypoint < counts[2 * pair]) log_rows[at] = log_matchable(projected, 2 * pair, keypoint) - log_rows[at];
    if (keypoint < counts[2 * pair + 1])
        log_columns[at] =
            log_matchable(projected, 2 * pair + 1, keypoint) - score_of(column_best[at]) - log_fixed(column_sums[at]);
}

// The outputs are (pairs, 2, BUCKET). Those at or under the threshold keep their score, but no match.
extern "C" __global__ void keep_mutual(const int* counts, const float* thresholds, const uint64* row_best,
                                       const uint64* column_best, int* matches, float* matching_scores) {
    wait_for_earlier_kernels();
    int pair = blockIdx.y, keypoint = blockIdx.x * THREADS + threadIdx.x;
    for (int side = 0; side < 2; ++side) {
        const uint64 *own = (side ? column_best : row_best) + pair * LENGTH,
                     *other = (side ? row_best : column_best) + pair * LENGTH;
        int partner = -1, at = (2 * pair + side) * BUCKET + keypoint;
        float score = 0;
        if (keypoint < counts[2 * pair + side]) {
            partner = place_of(own[keypoint]);
            // A product, not a choice, so that an overflow reaches the caller as NaN instead of as no matches.
            score = __expf(score_of(own[keypoint])) * (place_of(other[partner]) == keypoint);
        }
        matches[at] = score > thresholds[pair] ? partner : -1;
        matching_scores[at] = score;
    }
}
