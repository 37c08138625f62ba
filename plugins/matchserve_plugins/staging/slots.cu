// Moves features from an extractor's outputs into slots, and from slots into a matcher's padded inputs.
// In both grids a thread takes one keypoint, and the second axis goes through its descriptor, ROWS values at a time.

// `Stored` in slots.py. The descriptors have a column for each keypoint, and `stride` columns.
struct Stored {
    int* count;
    float2* keypoints;
    float* scores;
    void* descriptors;
    int stride, value_bytes;

    __device__ float read(int row, int column) const {
        int at = row * stride + column;
        return value_bytes == 2 ? from_half(((unsigned short*)descriptors)[at]) : ((float*)descriptors)[at];
    }

    __device__ void write(int row, int column, float value) const {
        if (value_bytes == 2)
            ((unsigned short*)descriptors)[row * stride + column] = to_half(value);
        else
            ((float*)descriptors)[row * stride + column] = value;
    }

    // Of the first `length` scores, which fall.
    __device__ int count_above(float score, int length, bool or_equal) const {
        int low = 0;
        while (low < length) {
            int middle = (low + length) / 2;
            if (scores[middle] > score || (or_equal && scores[middle] == score))
                low = middle + 1;
            else
                length = middle;
        }
        return low;
    }
};

// With no `source`, zeros.
__device__ void copy_keypoint(const Stored* source, int from, const Stored& target, int to, int width) {
    if (blockIdx.y == 0) {
        target.keypoints[to] = source ? source->keypoints[from] : float2{0, 0};
        target.scores[to] = source ? source->scores[from] : 0;
    }
    float values[ROWS];
    int first = blockIdx.y * ROWS;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) values[row] = source && first + row < width ? source->read(first + row, from) : 0;
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
        if (first + row < width) target.write(first + row, to, values[row]);
}

struct Keeping {
    // `earlier` holds the best of the photo's earlier tiles, or is zeros. `found` has no count.
    Stored found, earlier, target;
    // Null until the photo's last tile. A blank photo keeps nothing.
    const int* varied;
    int max_keypoints;
    float keypoint_threshold;
};

// Merges two lists by falling score. The grid is (enough for `max_keypoints`, rows, jobs).
extern "C" __global__ void keep_best(const __grid_constant__ Table<Keeping> table, int width) {
    const Keeping& job = table.jobs[blockIdx.z];
    int limit = job.max_keypoints, own = blockIdx.x * THREADS + threadIdx.x;
    int found = job.found.count_above(job.keypoint_threshold, min(limit, job.found.stride), false);
    int earlier = job.earlier.count ? *job.earlier.count : 0;
    if (own == 0 && blockIdx.y == 0) *job.target.count = job.varied && !*job.varied ? 0 : min(limit, found + earlier);
    if (own < found) {
        int rank = own + job.earlier.count_above(job.found.scores[own], earlier, true);
        if (rank < limit) copy_keypoint(&job.found, own, job.target, rank, width);
    }
    if (own < earlier) {
        int rank = own + job.found.count_above(job.earlier.scores[own], found, false);
        if (rank < limit) copy_keypoint(&job.earlier, own, job.target, rank, width);
    }
}

struct Side {
    Stored features;
    float view_width, view_height, match_threshold, unused;
};

// The grid is (bucket / THREADS, rows, sides), and `padded` is the whole batch. `lengths` gets the true counts. So does
// `padded.count`, except that a pair with an empty side has two.
extern "C" __global__ void gather(const __grid_constant__ Table<Side> table, Stored padded, int width, int* lengths,
                                  float2* image_sizes, float* match_thresholds) {
    int index = blockIdx.z, own = blockIdx.x * THREADS + threadIdx.x, bucket = padded.stride;
    const Side &side = table.jobs[index], &other = table.jobs[index ^ 1];
    int count = side.features.count ? *side.features.count : 0;
    if (own == 0 && blockIdx.y == 0) {
        lengths[index] = count;
        padded.count[index] = count > 0 && *other.features.count > 0 ? count : 0;
        image_sizes[index] = {side.view_width, side.view_height};
        if (index % 2 == 0) match_thresholds[index / 2] = side.match_threshold;
    }
    padded.keypoints += index * bucket, padded.scores += index * bucket;
    padded.descriptors = (byte*)padded.descriptors + (long long)index * width * bucket * padded.value_bytes;
    if (own < bucket) copy_keypoint(own < count ? &side.features : nullptr, own, padded, own, width);
}
