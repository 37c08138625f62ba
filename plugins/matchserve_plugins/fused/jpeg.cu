// Baseline JPEG to the same pixels as libjpeg's, with CHANNELS of 1 for grey or 3 for RGB. Whatever is unusual or
// damaged is only reported, and left to libjpeg. Every grid starts with (blocks, images), of THREADS threads, and each
// image has `capacity` bytes in each tensor.
//
// Huffman codes are serial, but a decoder that starts at a wrong place soon falls into step with the right one. So each
// thread decodes a piece from a guess, then again from wherever its neighbour ended, until no start changes.

constexpr int THREADS = 256, PIECE_BITS = 512;
// A block settles this many pieces. Its other threads take those before them, to fall into step on.
constexpr int OWN_PIECES = THREADS / 2;
constexpr int QUICK_BITS = 10, LONGEST_CODE = 16, NO_CODE = 1 << 15 | LONGEST_CODE << 8;
// libjpeg's SIMD code works in 16 bits, and no photo comes near this.
constexpr int LARGEST_VALUE = 1 << 13;

// Packed by `read_scan` in jpeg.py. The blocks of a unit are `across` x `down` of luma, then one of each other
// component.
struct Jpeg {
    int bytes, components, across, down;
    unsigned char steps[3][64];
    struct {
        unsigned char counts[LONGEST_CODE], symbols[256];
    } codes[6];

    // Those of a unit whose components are wanted.
    __device__ int kept_blocks() const { return across * down + min(components, CHANNELS) - 1; }
};

// It starts as zeros. The pixels can be used if it ends sound, finished, and known not to be all alike.
struct Verdict {
    int faulty, finished, varied, bits;
};

// A place in the stream, and in a unit: 64 * block + coefficient.
struct Position {
    int bit, phase;

    __device__ bool operator!=(Position other) const { return bit != other.bit || phase != other.phase; }
};

struct alignas(16) Piece {
    Position start;
    // The blocks that end in it, and how far it moves each component's first coefficient.
    int blocks, levels[CHANNELS];
};

// For each component, the table of its first coefficient and then that of its others.
struct Tables {
    // The first 16 bits that are no code of this length or less.
    int limit[6][LONGEST_CODE], offset[6][LONGEST_CODE];
    unsigned char symbols[6][256];
    unsigned short quick[6][1 << QUICK_BITS];

    // A code's length, above its symbol.
    template <int SHORTEST, int LONGEST>
    __device__ int search(int table, unsigned bits) const {
        int length = SHORTEST;
#pragma unroll
        for (int at = SHORTEST; at <= LONGEST; ++at) length += bits >> 16 >= limit[table][at - 1];
        if (length > LONGEST) return NO_CODE;
        return length << 8 | symbols[table][((bits >> (32 - length)) + offset[table][length - 1]) & 255];
    }

    __device__ void build(const Jpeg& jpeg, Verdict& verdict) {
        if (threadIdx.x < 6) {
            int code = 0, listed = 0;
            bool overfull = false;
#pragma unroll
            for (int at = 0; at < LONGEST_CODE; ++at, code *= 2) {
                int count = jpeg.codes[threadIdx.x].counts[at];
                offset[threadIdx.x][at] = listed - code;
                code += count, listed += count;
                limit[threadIdx.x][at] = code << (LONGEST_CODE - 1 - at);
                overfull |= code >= 2 << at;
            }
            if (overfull) verdict.faulty = 1;
        }
#pragma unroll
        for (int table = 0; table < 6; ++table) symbols[table][threadIdx.x] = jpeg.codes[table].symbols[threadIdx.x];
        __syncthreads();
        for (int table = 0; table < 6; ++table)
#pragma unroll
            for (int done = 0; done < 1 << QUICK_BITS; done += THREADS)
                quick[table][done + threadIdx.x] =
                    search<1, QUICK_BITS>(table, (done + threadIdx.x) << (32 - QUICK_BITS));
        __syncthreads();
    }
};

// The sum of `own` over the block's earlier threads, plus that of `everyones` over all of them.
__device__ int sum_before(int own, int everyones) {
    __shared__ int warps[2][THREADS / 32];
    int lane = threadIdx.x % 32, sum = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        int earlier = __shfl_up_sync(WHOLE_WARP, sum, step);
        if (lane >= step) sum += earlier;
    }
    everyones = __reduce_add_sync(WHOLE_WARP, everyones);
    __syncthreads();
    if (lane == 31) warps[0][threadIdx.x / 32] = sum, warps[1][threadIdx.x / 32] = everyones;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < THREADS / 32; ++warp)
        sum += (warp < threadIdx.x / 32 ? warps[0][warp] : 0) + warps[1][warp];
    return sum - own;
}

// Drops each 0xff's zero, 16 bytes to a thread. Each word of the stream gets its first byte on top.
extern "C" __global__ void unstuff(const Jpeg* jpegs, const unsigned char* scan, unsigned char* stream,
                                   Verdict* verdicts, int capacity) {
    int bytes = jpegs[blockIdx.y].bytes, done = blockIdx.x * 16 * THREADS, first = done + 16 * threadIdx.x;
    if (done >= bytes) return;
    scan += blockIdx.y * capacity, stream += blockIdx.y * capacity;
    int marks = 0;
#pragma unroll 8
    for (int earlier = 16 * threadIdx.x; earlier < done; earlier += 16 * THREADS) {
        Words words = *(const Words*)(scan + earlier);
#pragma unroll
        for (int at = 0; at < 4; ++at) marks += __popc(__vcmpeq4(words.at[at], ~0u)) / 8;
    }
    Words own = first < bytes ? *(const Words*)(scan + first) : Words{};
    int before = first > 0 && first < bytes ? scan[first - 1] : 0;
    // That mark's zero is this block's to drop.
    if (threadIdx.x == 0 && before == 255) --marks;
    unsigned keep = 0;
#pragma unroll
    for (int at = 0; at < 16; ++at) {
        int byte = own.at[at / 4] >> at % 4 * 8 & 255;
        if (first + at < bytes) {
            keep |= (before != 255) << at;
            if (before == 255 && byte != 0) verdicts[blockIdx.y].faulty = 1;
        }
        before = byte;
    }
    int target = done + sum_before(__popc(keep), -marks);
#pragma unroll
    for (int at = 0; at < 16; ++at)
        if (keep >> at & 1) stream[target++ ^ 3] = own.at[at / 4] >> at % 4 * 8;
    if (first < bytes && first + 16 >= bytes) verdicts[blockIdx.y].bits = 8 * target;
}

struct Decoder {
    const Tables& tables;
    const unsigned* stream;
    int luma_blocks, unit_blocks, kept_blocks;
    // Counted from the start of the piece, or once that is known from the start of the image.
    int blocks = 0, levels[CHANNELS] = {};
    bool odd = false;

    __device__ Decoder(const Tables& tables, const Jpeg& jpeg, const unsigned char* stream)
        : tables(tables),
          stream((const unsigned*)stream),
          luma_blocks(jpeg.across * jpeg.down),
          unit_blocks(luma_blocks + jpeg.components - 1),
          kept_blocks(jpeg.kept_blocks()) {}

    // Up to the first symbol that starts at `end` or later. With WRITE it stores the kept blocks, in zigzag order.
    template <bool WRITE>
    __device__ Position run(Position from, int end, int all_blocks = 0, short* coefficients = nullptr) {
        int bit = from.bit, block = from.phase / 64, k = from.phase % 64;
        if (bit >= end) return from;
        unsigned high = stream[bit / 32], low = stream[bit / 32 + 1], next = stream[bit / 32 + 2];
        if (WRITE) coefficients += (blocks / unit_blocks * kept_blocks + min(block, kept_blocks)) * 64;
        while (bit < end && !(WRITE && blocks >= all_blocks)) {
            unsigned bits = __funnelshift_l(low, high, bit);
            bool kept = block < kept_blocks;
            int component = max(block - luma_blocks + 1, 0), table = 2 * component + (k > 0);
            int code = tables.quick[table][bits >> (32 - QUICK_BITS)];
            if (code == NO_CODE) code = tables.search<QUICK_BITS + 1, LONGEST_CODE>(table, bits);
            int length = code >> 8 & 31, size = code & 15, zeros = code >> 4 & 15;
            int value = bits << length >> 1 >> (31 - size);
            if (2 * value < 1 << size) value -= (1 << size) - 1;
#pragma unroll
            for (int channel = 0; channel < CHANNELS; ++channel)
                if (k == 0 && component == channel) value = levels[channel] += value;
            if (WRITE) {
                odd |= code == NO_CODE || (k == 0 && zeros > 0) || (size > 0 && k + zeros > 63) ||
                       abs(value) > LARGEST_VALUE;
                if (kept && value != 0) coefficients[(k + zeros) & 63] = value;
            }
            k = k > 0 && size == 0 && zeros < 15 ? 64 : k + zeros + 1;
            if (k >= 64) {
                k = 0, ++blocks;
                if (++block == unit_blocks) block = 0;
                if (WRITE && kept) coefficients += 64;
            }
            int word = bit / 32;
            bit += length + size;
            if (bit / 32 != word) high = low, low = next, next = stream[word + 3];
        }
        return {bit, block * 64 + k};
    }
};

extern "C" __global__ void settle(const Jpeg* jpegs, const unsigned char* streams, Piece* pieces, Verdict* verdicts,
                                  int capacity) {
    __shared__ Tables tables;
    __shared__ Position ends[THREADS];
    wait_for_earlier_kernels();
    int image = blockIdx.y, bits = verdicts[image].bits, piece = (blockIdx.x + 1) * OWN_PIECES - THREADS + threadIdx.x;
    if (blockIdx.x * OWN_PIECES * PIECE_BITS >= bits) return;
    tables.build(jpegs[image], verdicts[image]);
    Decoder decoder(tables, jpegs[image], streams + image * capacity);
    Position start = {piece * PIECE_BITS, 0};
    bool used = piece >= 0 && start.bit < bits, moved = used;
    for (int round = 0; __syncthreads_or(moved) && round < OWN_PIECES; ++round) {
        if (moved) {
            decoder.blocks = 0;
            for (int& level : decoder.levels) level = 0;
            ends[threadIdx.x] = decoder.run<false>(start, min((piece + 1) * PIECE_BITS, bits));
        }
        __syncthreads();
        Position handed = used && piece > 0 && threadIdx.x > 0 ? ends[threadIdx.x - 1] : start;
        moved = handed != start;
        start = handed;
    }
    if (!used || threadIdx.x < THREADS - OWN_PIECES) return;
    if (moved) verdicts[image].faulty = 1;
    Piece settled = {start, decoder.blocks};
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) settled.levels[channel] = decoder.levels[channel];
    pieces[image * (capacity / sizeof(Piece)) + piece] = settled;
}

// A thread takes a piece. `coefficients` starts as zeros, and gives each image `room` values.
extern "C" __global__ void read_coefficients(const Jpeg* jpegs, const int* extents, const unsigned char* streams,
                                             const Piece* pieces, short* coefficients, Verdict* verdicts, int capacity,
                                             int room) {
    __shared__ Tables tables;
    wait_for_earlier_kernels();
    int image = blockIdx.y, bits = verdicts[image].bits, first = blockIdx.x * THREADS, piece = first + threadIdx.x;
    if (first * PIECE_BITS >= bits) return;
    const Jpeg& jpeg = jpegs[image];
    tables.build(jpeg, verdicts[image]);
    Decoder decoder(tables, jpeg, streams + image * capacity);
    pieces += image * (capacity / sizeof(Piece));
    int blocks = 0, levels[CHANNELS] = {};
#pragma unroll 8
    for (int earlier = threadIdx.x; earlier < first; earlier += THREADS) {
        blocks += pieces[earlier].blocks;
#pragma unroll
        for (int channel = 0; channel < CHANNELS; ++channel) levels[channel] += pieces[earlier].levels[channel];
    }
    bool used = piece * PIECE_BITS < bits;
    Piece own = used ? pieces[piece] : Piece{};
    decoder.blocks = sum_before(own.blocks, blocks);
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel)
        decoder.levels[channel] = sum_before(own.levels[channel], levels[channel]);

    int wide = 8 * jpeg.across, tall = 8 * jpeg.down, end = min((piece + 1) * PIECE_BITS, bits);
    int all_blocks =
        (extents[2 * image] + wide - 1) / wide * ((extents[2 * image + 1] + tall - 1) / tall) * decoder.unit_blocks;
    if (!used || decoder.blocks >= all_blocks) return;
    // Out of step with the count of blocks, it could write into the next image. An earlier thread reports that fault.
    if (decoder.blocks % decoder.unit_blocks != own.start.phase / 64) return;
    Position last = decoder.run<true>(own.start, end, all_blocks, coefficients + image * room);
    if (decoder.blocks == all_blocks) verdicts[image].finished = last.bit <= bits && last.bit > bits - 8;
    // This is what shows that every block did fall into step.
    else if (end < bits && last != pieces[piece + 1].start)
        verdicts[image].faulty = 1;
    if (decoder.odd) verdicts[image].faulty = 1;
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

// Eight threads take a block of 8x8 samples. The grid's third axis is the component, and each has a plane to itself.
extern "C" __global__ void write_planes(const Jpeg* jpegs, const int* extents, const short* coefficients,
                                        unsigned char* planes, Verdict* verdicts, int height, int width, int room) {
    __shared__ int halfway[32][8][9];
    wait_for_earlier_kernels();
    int image = blockIdx.y, component = blockIdx.z, own = threadIdx.x / 8, line = threadIdx.x % 8;
    const Jpeg& jpeg = jpegs[image];
    if (component >= jpeg.components) return;
    int block = blockIdx.x * 32 + own, column = block % (width / 8), row = block / (width / 8), x[8];
    // Where the component's block lies in the image, in blocks of luma.
    int left = component ? column * jpeg.across : column, top = component ? row * jpeg.down : row;
    int columns_left = extents[2 * image] - 8 * left, rows_left = extents[2 * image + 1] - 8 * top;
    bool real = columns_left > 0 && rows_left > 0, odd = false, varied = false;
    if (real) {
        int units_across = (extents[2 * image] + 8 * jpeg.across - 1) / (8 * jpeg.across);
        int unit = top / jpeg.down * units_across + left / jpeg.across;
        int in_unit =
            component ? jpeg.across * jpeg.down + component - 1 : top % jpeg.down * jpeg.across + left % jpeg.across;
        coefficients += image * room + (unit * jpeg.kept_blocks() + in_unit) * 64;
#pragma unroll
        for (int at = 0; at < 8; ++at) {
            int place = zigzag_place(at, line);
            x[at] = coefficients[place] * jpeg.steps[component][place];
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
        *(uint64*)(planes + ((image * CHANNELS + component) * height + 8 * row + line) * width + 8 * column) = bytes;
    }
    if (odd) verdicts[image].faulty = 1;
    if (CHANNELS == 1 && __syncthreads_or(varied) && threadIdx.x == 0) verdicts[image].varied = 1;
}

// Chroma at a pixel, about 0. libjpeg weighs the nearer sample of a halved axis 3 to 1, and rounds up and down in turn.
__device__ int chroma_at(const Jpeg& jpeg, const unsigned char* plane, int stride, const int* extent, int x, int y) {
    bool wide = jpeg.across == 2, tall = jpeg.down == 2;
    int column = x >> wide, other_column = min(max(column + (x % 2 ? 1 : -1) * wide, 0), (extent[0] - 1) >> wide);
    int row = y >> tall, other_row = min(max(row + (y % 2 ? 1 : -1) * tall, 0), (extent[1] - 1) >> tall);
    int nearer = 3 * plane[row * stride + column] + plane[other_row * stride + column];
    int further = 3 * plane[row * stride + other_column] + plane[other_row * stride + other_column];
    int rounding = wide && tall ? 8 - x % 2 : 4 + 4 * ((wide ? x : y) % 2);
    return ((3 * nearer + further + rounding) >> 4) - 128;
}

// A thread takes four pixels of a row, to RGB, and to zeros beyond the image.
extern "C" __global__ void write_colours(const Jpeg* jpegs, const int* extents, const unsigned char* planes,
                                         unsigned* pixels, Verdict* verdicts, int height, int width) {
    wait_for_earlier_kernels();
    int image = blockIdx.y, area = height * width, first = 4 * (blockIdx.x * THREADS + threadIdx.x), y = first / width;
    const Jpeg& jpeg = jpegs[image];
    if (jpeg.components == 0) return;
    const int* extent = extents + 2 * image;
    planes += image * 3 * area;
    unsigned colours[4] = {};
    bool varied = false;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
        int x = first % width + at, blue = 0, red = 0;
        if (x >= extent[0] || y >= extent[1]) continue;
        if (jpeg.components > 1) {
            blue = chroma_at(jpeg, planes + area, width, extent, x, y);
            red = chroma_at(jpeg, planes + 2 * area, width, extent, x, y);
        }
        int added[3] = {91881 * red, -22554 * blue - 46802 * red, 116130 * blue};
#pragma unroll
        for (int channel = 0; channel < 3; ++channel)
            colours[at] |= min(max(planes[first + at] + ((added[channel] + 32768) >> 16), 0), 255) << 8 * channel;
        varied |= colours[at] != colours[0];
    }
    if (first < area)
#pragma unroll
        for (int word = 0; word < 3; ++word)
            pixels[(image * area + first) / 4 * 3 + word] =
                colours[word] >> 8 * word | colours[word + 1] << (24 - 8 * word);
    if (__syncthreads_or(varied) && threadIdx.x == 0) verdicts[image].varied = 1;
}
