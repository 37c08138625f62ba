// A 3x3 convolution from 64 channels to 64, with ReLU: SuperPoint's layers at full and half size, which are 70% of its
// work.
//
// Tensors are (images, height, width, 64). Each image is read as zeros beyond its extent, and written as zeros there.
// FROM_PIXELS first computes the 64 channels from 8-bit pixels, and POOLED adds 2x2 max pooling, so that no tensor of
// the full size is ever stored. A warp keeps the weights of 16 output channels in its registers while it goes from tile
// to tile.

constexpr int CHANNELS = 64, STRIDE = CHANNELS + SKEW, THREADS = 128;
constexpr int TILE = 16, SIDE = TILE + 2;

// A row of the tile lists its even columns first. Rows g and g + 8 of a product are then the two pixels that get
// pooled.
__device__ int slot_of(int x) { return x % 2 * (SIDE / 2) + x / 2; }

__device__ int column_of(int slot) { return slot % (SIDE / 2) * 2 + slot / (SIDE / 2); }

struct Place {
    int left, top, width, height;

    __device__ bool holds(int x, int y) const { return (unsigned)(left + x) < width && (unsigned)(top + y) < height; }
};

__device__ void load_tile(half* tile, const half* image, int width, Place place) {
    for (int piece = threadIdx.x; piece < SIDE * SIDE * 8; piece += THREADS) {
        int x = column_of(piece / 8 % SIDE) - 1, y = piece / 8 / SIDE - 1, channel = piece % 8 * 8;
        bool real = place.holds(x, y);
        start_copy(tile + piece / 8 * STRIDE + channel,
                   real ? image + ((place.top + y) * width + place.left + x) * CHANNELS + channel : image, real);
    }
}

// The first layer is a product of depth 16: nine pixels, a one for the bias, and zeros.
__device__ void compute_tile(half* tile, const unsigned char* image, int width, Place place, const Words* first_layer) {
    constexpr int PATCH = SIDE + 2;
    __shared__ half patch[PATCH * PATCH];
#pragma unroll
    for (int done = 0; done < PATCH * PATCH; done += THREADS) {
        int at = done + threadIdx.x, x = at % PATCH - 2, y = at / PATCH - 2;
        if (at < PATCH * PATCH)
            patch[at] = place.holds(x, y) ? pack(image[(place.top + y) * width + place.left + x] / 256.0f, 0) : 0;
    }
    int lane = threadIdx.x % 32, tap = lane % 4 * 2;
    Words weights[CHANNELS / 16];
#pragma unroll
    for (int n = 0; n < CHANNELS / 16; ++n) weights[n] = first_layer[n * 32 + lane];
    __syncthreads();
    for (int first = threadIdx.x / 32 * 16; first < SIDE * SIDE; first += THREADS / 2) {
        Words taps = {};
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            int slot = first + row * 8 + lane / 4, x = column_of(slot % SIDE), y = slot / SIDE;
            if (slot >= SIDE * SIDE || !place.holds(x - 1, y - 1)) continue;
            auto pixel = [&](int at) -> unsigned { return patch[(y + at / 3) * PATCH + x + at % 3]; };
            taps.at[row] = pixel(tap) | pixel(tap + 1) << 16;
            if (tap == 0) taps.at[2 + row] = pixel(8) | pack(0, 1);
        }
#pragma unroll
        for (int run = 0; run < 2; ++run) {
            float sums[4][4] = {};
            multiply(sums[0], sums[1], taps, weights[2 * run]);
            multiply(sums[2], sums[3], taps, weights[2 * run + 1]);
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                Words result;
#pragma unroll
                for (int n = 0; n < 4; ++n)
                    result.at[n] = pack(max(sums[n][2 * row], 0.0f), max(sums[n][2 * row + 1], 0.0f));
                int slot = first + row * 8 + lane / 4;
                if (slot < SIDE * SIDE) *(Words*)(tile + slot * STRIDE + run * 32 + lane % 4 * 8) = result;
            }
        }
    }
}

// `extents` are in pixels of the full size, of which this layer's are 2^level wide. Any number of blocks will do.
extern "C" __global__ __launch_bounds__(THREADS, 2) void convolve(const void* input, half* output, const int* extents,
                                                                  const Words* first_layer, const Words* matrix,
                                                                  const float* bias, int images, int height, int width,
                                                                  int level) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, channel = warp * 16 + lane % 4 * 4;
    Words weights[3][3][CHANNELS / 16];
#pragma unroll
    for (int step = 0; step < 36; ++step)
        weights[step / 12][step / 4 % 3][step % 4] = matrix[(step * 4 + warp) * 32 + lane];
    float4 shift = *(const float4*)(bias + channel);
    wait_for_earlier_kernels();

    half* tile = (half*)dynamic_shared;
    int across = (width + TILE - 1) / TILE, down = (height + TILE - 1) / TILE;
    for (int job = blockIdx.x; job < images * down * across; job += gridDim.x) {
        int image = job / (down * across);
        Place place = {job % across * TILE, job / across % down * TILE, extents[2 * image] >> level,
                       extents[2 * image + 1] >> level};
        // Takes four channels of the pixel at (x, y) in the tile, or of the four pixels whose last one lies there.
        auto store = [&](int x, int y, float c0, float c1, float c2, float c3) {
            if (place.left + x >= width || place.top + y >= height) return;
            uint2 result = {pack(max(c0 + shift.x, 0.0f), max(c1 + shift.y, 0.0f)),
                            pack(max(c2 + shift.z, 0.0f), max(c3 + shift.w, 0.0f))};
            int pixel = ((image * height + place.top + y) >> POOLED) * (width >> POOLED) + ((place.left + x) >> POOLED);
            *(uint2*)(output + pixel * CHANNELS + channel) = place.holds(x, y) ? result : uint2{0, 0};
        };
        if (!place.holds(0, 0)) {
            for (int y = POOLED; y < TILE; y += 1 + POOLED)
                for (int x = POOLED; x < 2; ++x) store(lane / 4 * 2 + x, y, 0, 0, 0, 0);
            continue;
        }
        __syncthreads();
        if (FROM_PIXELS)
            compute_tile(tile, (const unsigned char*)input + image * height * width, width, place, first_layer);
        else
            load_tile(tile, (const half*)input + image * height * width * CHANNELS, width, place);
        finish_copies();

        // Each row of the input is loaded once for the three rows of the output that it adds to.
        float sums[TILE][2][4] = {};
#pragma unroll
        for (int row = 0; row < SIDE; ++row) {
#pragma unroll
            for (int dx = 0; dx < 3; ++dx) {
                const half* pixels =
                    tile + (row * SIDE + slot_of(lane % 8 * 2 + lane / 8 % 2 + dx)) * STRIDE + lane / 16 * 8;
#pragma unroll
                for (int step = 0; step < CHANNELS / 16; ++step) {
                    Words left = load_tiles(pixels + step * 16);
#pragma unroll
                    for (int dy = 0; dy < 3; ++dy)
                        if (row - dy >= 0 && row - dy < TILE)
                            multiply(sums[row - dy][0], sums[row - dy][1], left, weights[dy][dx][step]);
                }
            }
            int y = row - 2, x = lane / 4 * 2;
            if (POOLED && y > 0 && y % 2 == 1) {
                auto pooled = [&](int n, int at) {
                    return max(max(sums[y - 1][n][at], sums[y - 1][n][at + 2]),
                               max(sums[y][n][at], sums[y][n][at + 2]));
                };
                store(x + 1, y, pooled(0, 0), pooled(0, 1), pooled(1, 0), pooled(1, 1));
            } else if (!POOLED && y >= 0) {
                store(x, y, sums[y][0][0], sums[y][0][1], sums[y][1][0], sums[y][1][1]);
                store(x + 1, y, sums[y][0][2], sums[y][0][3], sums[y][1][2], sums[y][1][3]);
            }
        }
    }
}
