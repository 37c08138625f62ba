// Baseline JPEG to the same grey pixels as libjpeg's. Whatever is unusual or damaged is only reported, and left to
// libjpeg.
//
// Huffman codes are serial, but a decoder that starts at a wrong place soon falls into step with the right one. So each
// thread decodes a piece from a guess, then again from wherever its neighbour ended, until no start changes.

constexpr int THREADS = 1024, SHORTEST_PIECE = 256, MOST_ROUNDS = 96;
constexpr int QUICK_BITS = 10, LONGEST_CODE = 16, NO_CODE = 1 << 15 | LONGEST_CODE << 8;
// libjpeg's SIMD code works in 16 bits, and no photo comes near this.
constexpr int LARGEST_VALUE = 1 << 13;

// Packed by `read_scan` in jpeg.py. The blocks of a unit are `across` x `down` of luma, then one of each other
// component.
struct Jpeg {
    int bytes, components, across, down;
    unsigned char steps[64];
    struct {
        unsigned char counts[LONGEST_CODE], symbols[256];
    } codes[6];
};

// The table of a component's first coefficient, then that of its others.
struct Tables {
    int limit[6][LONGEST_CODE], offset[6][LONGEST_CODE];
    unsigned char symbols[6][256];
    unsigned short quick[6][1 << QUICK_BITS];

    // A code's length, above its symbol.
    __device__ int search(int table, unsigned bits, int shortest, int longest) const {
        for (int length = shortest; length <= longest; ++length) {
            int code = bits >> (32 - length);
            if (code < limit[table][length - 1])
                return length << 8 | symbols[table][(code + offset[table][length - 1]) & 255];
        }
        return NO_CODE;
    }
};

// A place in the stream, and in a unit: 64 * block + coefficient.
struct Position {
    int bit, phase;
};

// The sum over all earlier threads, and over all.
__device__ int sum_before(int own, int& total) {
    __shared__ int warps[THREADS / 32];
    int lane = threadIdx.x % 32, sum = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        int earlier = __shfl_up_sync(WHOLE_WARP, sum, step);
        if (lane >= step) sum += earlier;
    }
    __syncthreads();
    if (lane == 31) warps[threadIdx.x / 32] = sum;
    __syncthreads();
    total = __reduce_add_sync(WHOLE_WARP, warps[lane]);
    return __reduce_add_sync(WHOLE_WARP, lane < threadIdx.x / 32 ? warps[lane] : 0) + sum - own;
}

__device__ void build(Tables& tables, const Jpeg& jpeg, bool& odd) {
    if (threadIdx.x < 6)
        for (int length = 0, code = 0, listed = 0; length < LONGEST_CODE; ++length, code *= 2) {
            int count = jpeg.codes[threadIdx.x].counts[length];
            tables.offset[threadIdx.x][length] = listed - code;
            tables.limit[threadIdx.x][length] = code += count;
            listed += count;
            odd |= code >= 2 << length;
        }
    for (int at = threadIdx.x; at < 6 * 256; at += THREADS)
        tables.symbols[at / 256][at % 256] = jpeg.codes[at / 256].symbols[at % 256];
    __syncthreads();
    for (int table = 0; table < 6; ++table)
        tables.quick[table][threadIdx.x] = tables.search(table, threadIdx.x << (32 - QUICK_BITS), 1, QUICK_BITS);
}

// Drops the zero that follows each 0xff, and returns how many bits are left. Each word gets its first byte on top.
__device__ int unstuff(const unsigned char* scan, int bytes, unsigned char* stream, bool& odd) {
    int kept = 0;
    for (int done = 0; done < bytes; done += 16 * THREADS) {
        int first = done + 16 * threadIdx.x, before = first > 0 && first < bytes ? scan[first - 1] : 0, total;
        Words own = first < bytes ? *(const Words*)(scan + first) : Words{};
        unsigned keep = 0;
#pragma unroll
        for (int at = 0; at < 16; ++at) {
            int byte = own.at[at / 4] >> at % 4 * 8 & 255;
            if (first + at < bytes) {
                keep |= (before != 255) << at;
                odd |= before == 255 && byte != 0;
            }
            before = byte;
        }
        int target = kept + sum_before(__popc(keep), total);
#pragma unroll
        for (int at = 0; at < 16; ++at)
            if (keep >> at & 1) stream[target++ ^ 3] = own.at[at / 4] >> at % 4 * 8;
        kept += total;
    }
    __syncthreads();
    return 8 * kept;
}

struct Decoder {
    const Tables& tables;
    const unsigned* stream;
    int luma_blocks, unit_blocks;
    // Counted from the start of the piece, or once that is known from the start of the image.
    int blocks, brightness;
    bool odd;

    // Up to the first symbol that starts at `end` or later. With WRITE it stores luma's coefficients, in zigzag order.
    template <bool WRITE>
    __device__ Position run(Position from, int end, int all_blocks = 0, short* coefficients = nullptr) {
        int bit = from.bit, block = from.phase / 64, k = from.phase % 64;
        if (bit >= end) return from;
        unsigned high = stream[bit / 32], low = stream[bit / 32 + 1], next = stream[bit / 32 + 2];
        if (WRITE) coefficients += (blocks / unit_blocks * luma_blocks + min(block, luma_blocks)) * 64;
        while (bit < end && !(WRITE && blocks >= all_blocks)) {
            unsigned bits = __funnelshift_l(low, high, bit);
            bool luma = block < luma_blocks;
            int table = 2 * max(block - luma_blocks + 1, 0) + (k > 0),
                code = tables.quick[table][bits >> (32 - QUICK_BITS)];
            if (code == NO_CODE) code = tables.search(table, bits, QUICK_BITS + 1, LONGEST_CODE);
            int length = code >> 8 & 31, size = code & 15, zeros = code >> 4 & 15;
            int value = bits << length >> 1 >> (31 - size);
            if (2 * value < 1 << size) value -= (1 << size) - 1;
            if (k == 0 && luma) value = brightness += value;
            if (WRITE) {
                odd |= code == NO_CODE || (k == 0 && zeros > 0) || (size > 0 && k + zeros > 63) ||
                       abs(value) > LARGEST_VALUE;
                if (luma && value != 0) coefficients[(k + zeros) & 63] = value;
            }
            k = k > 0 && size == 0 && zeros < 15 ? 64 : k + zeros + 1;
            if (k >= 64) {
                k = 0, ++blocks;
                if (++block == unit_blocks) block = 0;
                if (WRITE && luma) coefficients += 64;
            }
            int word = bit / 32;
            bit += length + size;
            if (bit / 32 != word) high = low, low = next, next = stream[word + 3];
        }
        return {bit, block * 64 + k};
    }
};

// A block for each image. `scans` and `streams` give each `capacity` bytes, and `coefficients`, cleared, `room` values.
extern "C" __global__ __launch_bounds__(THREADS) void read_coefficients(const Jpeg* jpegs, const int* extents,
                                                                        const unsigned char* scans,
                                                                        unsigned char* streams, short* coefficients,
                                                                        int2* verdicts, int capacity, int room) {
    __shared__ Tables tables;
    __shared__ Position ends[THREADS];
    int image = blockIdx.x;
    const Jpeg& jpeg = jpegs[image];
    if (jpeg.bytes == 0) return;
    bool odd = false;
    build(tables, jpeg, odd);
    streams += image * capacity;
    int bits = unstuff(scans + image * capacity, jpeg.bytes, streams, odd);

    int piece = max((bits + THREADS - 1) / THREADS, SHORTEST_PIECE), end = min((int)(threadIdx.x + 1) * piece, bits);
    int luma_blocks = jpeg.across * jpeg.down;
    Decoder decoder = {tables, (const unsigned*)streams, luma_blocks, luma_blocks + jpeg.components - 1};
    Position start = {(int)threadIdx.x * piece, 0};
    bool used = start.bit < bits, moved = used;
    for (int round = 0; __syncthreads_or(moved) && round < MOST_ROUNDS; ++round) {
        if (moved) {
            decoder.blocks = decoder.brightness = 0;
            ends[threadIdx.x] = decoder.run<false>(start, end);
        }
        __syncthreads();
        Position handed = used && threadIdx.x > 0 ? ends[threadIdx.x - 1] : start;
        moved = handed.bit != start.bit || handed.phase != start.phase;
        start = handed;
    }
    bool unsettled = __syncthreads_or(moved), finished = false;

    int wide = 8 * jpeg.across, tall = 8 * jpeg.down, ignored;
    int all_blocks =
        (extents[2 * image] + wide - 1) / wide * ((extents[2 * image + 1] + tall - 1) / tall) * decoder.unit_blocks;
    decoder.blocks = sum_before(decoder.blocks, ignored), decoder.brightness = sum_before(decoder.brightness, ignored);
    if (used && !unsettled && decoder.blocks < all_blocks) {
        int spare = bits - decoder.run<true>(start, end, all_blocks, coefficients + image * room).bit;
        finished = decoder.blocks == all_blocks && spare >= 0 && spare < 8;
    }
    finished = __syncthreads_or(finished), odd = __syncthreads_or(odd || decoder.odd);
    if (threadIdx.x == 0) verdicts[image] = {finished && !odd, 0};
}

// The 8-point inverse DCT of Loeffler, Ligtenberg and Moschytz, with the 13-bit constants and the rounding that libjpeg
// uses.
__device__ void inverse_transform(int (&x)[8], int shift) {
    int turned = (x[2] + x[6]) * 4433, lesser = turned - x[6] * 15137, greater = turned + x[2] * 6270;
    int sum = (x[0] + x[4]) * 8192 + (1 << (shift - 1)), difference = (x[0] - x[4]) * 8192 + (1 << (shift - 1));
    int even[4] = {sum + greater, difference + lesser, difference - lesser, sum - greater};
    int all = (x[1] + x[3] + x[5] + x[7]) * 9633, outer = (x[1] + x[7]) * -7373, inner = (x[3] + x[5]) * -20995;
    int upper = all - (x[3] + x[7]) * 16069, lower = all - (x[1] + x[5]) * 3196;
    int odd[4] = {x[1] * 12299 + outer + lower, x[3] * 25172 + inner + upper, x[5] * 16819 + inner + lower,
                  x[7] * 2446 + outer + upper};
#pragma unroll
    for (int at = 0; at < 4; ++at) x[at] = (even[at] + odd[at]) >> shift, x[7 - at] = (even[at] - odd[at]) >> shift;
}

__device__ int zigzag_place(int row, int column) {
    bool mirrored = row + column > 7;
    if (mirrored) row = 7 - row, column = 7 - column;
    int diagonal = row + column, place = diagonal * (diagonal + 1) / 2 + (diagonal % 2 ? row : column);
    return mirrored ? 63 - place : place;
}

// Eight threads take a block of 8x8 pixels. The grid is (height * width / 2048, images), of 256 threads.
// A verdict is whether the pixels can be trusted, and whether they are known not to be all alike.
extern "C" __global__ void write_pixels(const Jpeg* jpegs, const int* extents, const short* coefficients,
                                        unsigned char* pixels, int2* verdicts, int height, int width, int room) {
    __shared__ int halfway[32][8][9];
    wait_for_earlier_kernels();
    int image = blockIdx.y, own = threadIdx.x / 8, line = threadIdx.x % 8, block = blockIdx.x * 32 + own;
    const Jpeg& jpeg = jpegs[image];
    if (jpeg.bytes == 0) return;
    int column = block % (width / 8), row = block / (width / 8), x[8];
    int columns_left = extents[2 * image] - 8 * column, rows_left = extents[2 * image + 1] - 8 * row;
    bool real = columns_left > 0 && rows_left > 0, odd = false, varied = false;
    if (real) {
        int units_across = (extents[2 * image] + 8 * jpeg.across - 1) / (8 * jpeg.across);
        int unit = row / jpeg.down * units_across + column / jpeg.across;
        coefficients += image * room + ((unit * jpeg.down + row % jpeg.down) * jpeg.across + column % jpeg.across) * 64;
#pragma unroll
        for (int at = 0; at < 8; ++at) {
            int place = zigzag_place(at, line);
            x[at] = coefficients[place] * jpeg.steps[place];
            odd |= abs(x[at]) > LARGEST_VALUE / 2;
        }
        inverse_transform(x, 11);
#pragma unroll
        for (int at = 0; at < 8; ++at) odd |= abs(halfway[own][at][line] = x[at]) > LARGEST_VALUE;
    }
    __syncthreads();
    if (real) {
#pragma unroll
        for (int at = 0; at < 8; ++at) x[at] = halfway[own][line][at];
        inverse_transform(x, 18);
        uint64 bytes = 0;
#pragma unroll
        for (int at = 0; at < 8; ++at) {
            x[at] = min(max(x[at] + 128, 0), 255);
            bytes |= (uint64)x[at] << 8 * at;
            varied |= at < columns_left && line < rows_left && x[at] != x[0];
        }
        *(uint64*)(pixels + (image * height + 8 * row + line) * width + 8 * column) = bytes;
    }
    if (odd) verdicts[image].x = 0;
    if (__syncthreads_or(varied) && threadIdx.x == 0) verdicts[image].y = 1;
}
