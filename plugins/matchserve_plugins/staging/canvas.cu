// Turns and resizes photos into a network's canvas of CHANNELS channels, and tells the network where each lies.

constexpr int BLOCK_WIDTH = 32, BLOCK_HEIGHT = THREADS / BLOCK_WIDTH;
// OpenCV's bilinear weights have this many steps.
constexpr float WEIGHT_ONE = 2048;

// `Placing` in canvas.py.
struct Placing {
    const byte* pixels;
    int width, height, stride, channels;
    // Set if the view has two colours.
    int* varied;
    // A byte for each pixel of the view. Null allows keypoints everywhere.
    const byte* mask;
    int mirrors_x, mirrors_y, swaps_axes, by_area, view_width, view_height;
    // The part of the view that is placed, and the part of that whose keypoints count.
    int left, top, tile_width, tile_height, window[4];
    int max_keypoints;
    float keypoint_threshold;
};

// The stored pixels as an upright picture.
struct Upright {
    const byte* origin;
    long long step_x, step_y;
    int width, height, step_channel;

    __device__ Upright(const Placing& job) : width(job.width), height(job.height), step_channel(job.channels > 1) {
        long long along = job.channels, down = (long long)job.stride * job.channels;
        origin = job.pixels + job.mirrors_x * (job.width - 1) * along + job.mirrors_y * (job.height - 1) * down;
        step_x = job.mirrors_x ? -along : along, step_y = job.mirrors_y ? -down : down;
        if (job.swaps_axes) along = step_x, step_x = step_y, step_y = along, width = job.height, height = job.width;
    }

    __device__ int at(int x, int y, int channel) const {
        return origin[x * step_x + y * step_y + channel * step_channel];
    }
};

// The mean over the view's pixel. Lengths are in units that make both kinds of pixel whole, and sides are under 2^16.
__device__ unsigned by_area(const Upright& photo, const Placing& job, unsigned x, unsigned y) {
    unsigned wide = job.view_width, tall = job.view_height;
    unsigned left = x * photo.width, right = left + photo.width, top = y * photo.height, bottom = top + photo.height;
    float sums[CHANNELS] = {};
    for (unsigned row = top / tall, first = left / wide; row * tall < bottom; ++row) {
        float share = min((row + 1) * tall, bottom) - max(row * tall, top);
        for (unsigned column = first; column * wide < right; ++column) {
            float weight = share * (min((column + 1) * wide, right) - max(column * wide, left));
#pragma unroll
            for (int channel = 0; channel < CHANNELS; ++channel)
                sums[channel] += weight * photo.at(column, row, channel);
        }
    }
    unsigned colour = 0;
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel)
        colour |= min((int)(sums[channel] / ((float)photo.width * photo.height) + 0.5f), 255) << 8 * channel;
    return colour;
}

struct Taps {
    int at[2], weights[2];

    __device__ Taps(int place, int length, int view_length, bool horizontal) {
        float position = __dmul_rn(place + 0.5, 1 / ((double)view_length / length)) - 0.5;
        int first = floorf(position);
        float fraction = horizontal && (first < 0 || first >= length - 1) ? 0 : position - first;
        for (int tap = 0; tap < 2; ++tap) {
            at[tap] = min(max(first + tap, 0), length - 1);
            weights[tap] = rintf((tap ? fraction : 1 - fraction) * WEIGHT_ONE);
        }
    }
};

// With OpenCV's fixed-point arithmetic, so that the pixels are its own.
__device__ unsigned bilinear(const Upright& photo, const Placing& job, int x, int y) {
    Taps columns(x, photo.width, job.view_width, true), rows(y, photo.height, job.view_height, false);
    unsigned colour = 0;
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) {
        int sum = 2;
#pragma unroll
        for (int tap = 0; tap < 2; ++tap) {
            int along = columns.weights[0] * photo.at(columns.at[0], rows.at[tap], channel) +
                        columns.weights[1] * photo.at(columns.at[1], rows.at[tap], channel);
            sum += rows.weights[tap] * (along >> 4) >> 16;
        }
        colour |= sum >> 2 << 8 * channel;
    }
    return colour;
}

__device__ unsigned colour_at(const Placing& job, int x, int y) {
    Upright photo(job);
    if (photo.width != job.view_width || photo.height != job.view_height)
        return job.by_area ? by_area(photo, job, x, y) : bilinear(photo, job, x, y);
    unsigned colour = 0;
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) colour |= photo.at(x, y, channel) << 8 * channel;
    return colour;
}

// The grid is (across, down, the batch). The canvas is cleared beyond each tile, and where a job is zeros.
extern "C" __global__ void place(const __grid_constant__ Table<Placing> table, byte* canvas, int height, int width,
                                 byte* masks, int* extents, int* windows, int* placements, int* limits,
                                 float* thresholds) {
    __shared__ unsigned corner;
    int row = blockIdx.z;
    const Placing& job = table.jobs[row];
    int x = blockIdx.x * BLOCK_WIDTH + threadIdx.x % BLOCK_WIDTH;
    int y = blockIdx.y * BLOCK_HEIGHT + threadIdx.x / BLOCK_WIDTH;
    if (x == 0 && y == 0) {
        int placement[4] = {job.left, job.top, job.view_width, job.view_height};
        for (int at = 0; at < 4; ++at) windows[4 * row + at] = job.window[at], placements[4 * row + at] = placement[at];
        extents[2 * row] = job.tile_width, extents[2 * row + 1] = job.tile_height;
        limits[row] = job.max_keypoints, thresholds[row] = job.keypoint_threshold;
    }
    bool real = x < job.tile_width && y < job.tile_height;
    unsigned colour = real ? colour_at(job, job.left + x, job.top + y) : 0;
    if (x < width && y < height) {
        long long in_view = (long long)(job.top + y) * job.view_width + job.left + x;
        masks[(row * height + y) * width + x] = real && (!job.mask || job.mask[in_view]);
#pragma unroll
        for (int channel = 0; channel < CHANNELS; ++channel)
            canvas[((row * height + y) * width + x) * CHANNELS + channel] = colour >> 8 * channel;
    }

    if (threadIdx.x == 0) corner = colour;
    __syncthreads();
    bool varied = __syncthreads_or(real && colour != corner);
    if (threadIdx.x == 0 && real && (varied || colour != colour_at(job, 0, 0))) *job.varied = 1;
}
