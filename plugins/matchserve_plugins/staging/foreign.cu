// Reads tensors that another library has on the GPU, at any strides: images to 8-bit pixels, and descriptors to floats.

// `TYPES` in foreign.py.
enum Type { UINT8, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };
constexpr float WHITE = 255, SHARE_OF_A_COPY = 0.98f;

union Bits {
    unsigned whole;
    float real;
};

// `STRIDED` in foreign.py. An image's axes are rows, columns and channels. The steps are in bytes.
struct Strided {
    const byte* data;
    long long steps[3];
    int lengths[3], type;

    __device__ float at(long long first, long long second, int third) const {
        const byte* value = data + first * steps[0] + second * steps[1] + third * steps[2];
        if (type == UINT8) return *value;
        if (type == FLOAT16) return from_half(*(const unsigned short*)value);
        if (type == FLOAT32) return *(const float*)value;
        if (type == FLOAT64) return (float)*(const double*)value;
        Bits bits;
        bits.whole = (unsigned)*(const unsigned short*)value << 16;
        return bits.real;
    }
};

// What decides the scale of a float image. It starts as zeros.
struct Census {
    // The ranks of the largest value and of the negated smallest.
    int largest, negated_smallest;
    // Of the finite values other than 0: all, those that are 8-bit levels over 255, and those that are 8-bit levels.
    int counted, fractions, levels;
};

// A positive integer that is ordered as the floats are, to all but their last bit.
__device__ int rank_of(float value) {
    Bits bits;
    bits.real = value;
    return (bits.whole >> 31 ? ~bits.whole : bits.whole | 1u << 31) >> 1;
}

__device__ float value_of(int rank) {
    Bits bits;
    bits.whole = rank >> 30 ? (unsigned)rank << 1 & ~(1u << 31) : ~((unsigned)rank << 1);
    return bits.real;
}

__device__ bool is_level(float value, float precision) {
    return fabsf(value - fminf(fmaxf(rintf(value), 0), WHITE)) <= fabsf(value) * precision;
}

// The grid has `threads` threads in all, which share the pixels.
extern "C" __global__ void take_census(Strided image, Census* census, int threads) {
    float precision = image.type == BFLOAT16 ? 1.f / (1 << 8) : image.type == FLOAT16 ? 1.f / (1 << 11) : 1.f / (1 << 21);
    int width = image.lengths[1], pixels = image.lengths[0] * width;
    Census own = {};
    for (int pixel = blockIdx.x * THREADS + threadIdx.x; pixel < pixels; pixel += threads)
        for (int channel = 0; channel < image.lengths[2]; ++channel) {
            float value = image.at(pixel / width, pixel % width, channel);
            if (!(fabsf(value) < 3e38f)) continue;
            own.largest = max(own.largest, rank_of(value));
            own.negated_smallest = max(own.negated_smallest, rank_of(-value));
            if (value == 0) continue;
            ++own.counted, own.fractions += is_level(value * WHITE, precision), own.levels += is_level(value, 0);
        }
    atomicMax(&census->largest, own.largest), atomicMax(&census->negated_smallest, own.negated_smallest);
    atomicAdd(&census->counted, own.counted);
    atomicAdd(&census->fractions, own.fractions), atomicAdd(&census->levels, own.levels);
}

// A float copy of an 8-bit photo gives that photo back, and any other is stretched over its range. A thread takes a pixel.
extern "C" __global__ void to_pixels(Strided image, const Census* census, byte* pixels, int channels) {
    int width = image.lengths[1], pixel = blockIdx.x * THREADS + threadIdx.x;
    if (pixel >= image.lengths[0] * width) return;
    float black = 0, scale = 1;
    if (image.type != UINT8) {
        float enough = SHARE_OF_A_COPY * census->counted;
        if (census->fractions >= enough && census->fractions >= census->levels) {
            scale = WHITE;
        } else if (census->levels < enough) {
            float white = value_of(census->largest);
            black = -value_of(census->negated_smallest);
            // An image that is blank but for rounding stays blank.
            scale = white - black > 1e-6f * fmaxf(fabsf(white), fabsf(black)) ? WHITE / (white - black) : 0;
        }
    }
    int levels[3];
#pragma unroll
    for (int channel = 0; channel < 3; ++channel) {
        float value = image.at(pixel / width, pixel % width, channel < image.lengths[2] ? channel : 0);
        // fmaxf turns NaN into 0.
        levels[channel] = rintf(fminf(fmaxf((value - black) * scale, 0), WHITE));
        if (channels == 3) pixels[3ll * pixel + channel] = levels[channel];
    }
    // This is libpng's grey, which is what an array on the host gets.
    if (channels == 1) pixels[pixel] = (9797 * levels[0] + 19234 * levels[1] + 3737 * levels[2]) >> 15;
}

// A thread takes a keypoint's column. `lengths` gets its length, negated if it has a negative value.
extern "C" __global__ void to_descriptors(Strided given, float* descriptors, float* lengths) {
    int count = given.lengths[1], column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= count) return;
    float squares = 0, sign = 1;
    for (int row = 0; row < given.lengths[0]; ++row) {
        float value = descriptors[row * count + column] = given.at(row, column, 0);
        squares += value * value, sign = value < 0 ? -1 : sign;
    }
    lengths[column] = sign * sqrtf(squares);
}
