// Baseline JPEG to the same pixels as libjpeg's, with CHANNELS of 1 for grey or 3 for RGB. Whatever is unusual or
// damaged is only reported, and left to libjpeg. Every grid starts with (blocks, images), of THREADS threads.
//
// Huffman codes are serial, but a decoder that starts at a wrong place soon falls into step with the right one. So each
// thread decodes a piece from a guess, then again from wherever its neighbour ended, until no start changes.
//
// The compiler is told PIECE_BITS, and SPAN_PIECES: how many pieces a block settles. Its other threads take the pieces
// before those, to fall into step on.

constexpr int CHUNK_BYTES = 16 * THREADS, LEADING_PIECES = THREADS - SPAN_PIECES;
constexpr int QUICK_BITS = 10, LONGEST_CODE = 16;
// A symbol is looked up as what it does: the bits that it takes with its value, above those the coefficients that it
// moves on by, and above those the bits of its value.
constexpr int END_OF_BLOCK = 64, NO_CODE = (END_OF_BLOCK + 1) << 5 | LONGEST_CODE;
constexpr int FIRST_RESTART = 0xd0, END_OF_IMAGE = 0xd9;
// libjpeg's SIMD code works in 16 bits, and no photo comes near this.
constexpr int LARGEST_VALUE = 1 << 13;
// Spans are mended one after another, so libjpeg is sooner done with a file that needs more.
constexpr int MOST_MENDED = 64;

// It starts as zeros. The pixels can be used if it ends finished and not faulty.
struct Verdict {
    // The bytes from the marker that ends the scan to the end of the file, and the scan's bits without markers.
    int faulty, finished, trailing, bits;
};

// A place in the stream, and in a unit: 64 * block + coefficient.
struct Position {
    int bit, phase;

    __device__ bool operator!=(Position other) const { return bit != other.bit || phase != other.phase; }
};

// The blocks that end in a part of the stream, and how far it moves each component's first coefficient.
struct Progress {
    int blocks, levels[CHANNELS];
};

struct Piece {
    Position start;
    Progress progress;
};

struct Span {
    Position end;
    Progress progress;
};

struct Chunk {
    int bytes, restarts;
};

// Packed by jpeg.py. The blocks of a unit are `across` x `down` of luma, then one of each other component.
struct Jpeg {
    const byte* scan;
    Verdict* verdict;
    short* coefficients;
    Chunk* chunks;
    byte* stream;
    // The bit at which each restart interval but the first begins.
    int* restarts;
    Piece* pieces;
    Span* spans;
    byte *planes, *pixels;
    // `interval` is in units. The planes and the pixels are `stride` wide.
    int bytes, width, height, stride, components, across, down, interval;
    byte steps[3][64];
    struct {
        byte counts[LONGEST_CODE], symbols[256];
    } codes[6];

    __device__ int unit_blocks() const { return across * down + components - 1; }
    // Those of a unit whose components are wanted.
    __device__ int kept_blocks() const { return across * down + min(components, CHANNELS) - 1; }
    __device__ int units_across() const { return (width + 8 * across - 1) / (8 * across); }
    __device__ int units() const { return units_across() * ((height + 8 * down - 1) / (8 * down)); }
    __device__ int restart_count() const { return (units() - 1) / interval; }
    __device__ byte* plane(int component) const { return planes + component * stride * ((height + 7) / 8 * 8); }
};

// For each component, the table of its first coefficient and then that of its others.
struct Tables {
    // The first 16 bits that are no code of this length or less.
    int limit[6][LONGEST_CODE], offset[6][LONGEST_CODE];
    byte symbols[6][256];
    unsigned short quick[6][1 << QUICK_BITS];

    template <int SHORTEST, int LONGEST>
    __device__ int search(int table, unsigned bits) const {
        int length = SHORTEST;
#pragma unroll
        for (int at = SHORTEST; at <= LONGEST; ++at) length += bits >> 16 >= limit[table][at - 1];
        if (length > LONGEST) return NO_CODE;
        int symbol = symbols[table][((bits >> (32 - length)) + offset[table][length - 1]) & 255];
        int size = symbol & 15, zeros = symbol >> 4;
        return size << 12 | (table % 2 && size == 0 && zeros < 15 ? END_OF_BLOCK : zeros + 1) << 5 | (length + size);
    }

    __device__ void build(const Jpeg& jpeg) {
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
            if (overfull) jpeg.verdict->faulty = 1;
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
        int earlier = __shfl_up_sync(WHOLE_WARP, sum, step), others = __shfl_up_sync(WHOLE_WARP, everyones, step);
        if (lane >= step) sum += earlier, everyones += others;
    }
    __syncthreads();
    if (lane == 31) warps[0][threadIdx.x / 32] = sum, warps[1][threadIdx.x / 32] = everyones;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < THREADS / 32; ++warp)
        sum += (warp < threadIdx.x / 32 ? warps[0][warp] : 0) + warps[1][warp];
    return sum - own;
}

// A thread's 16 bytes of the scan. Each mask has a bit for each of them.
struct Bytes {
    struct alignas(16) {
        unsigned words[4];
    } own = {};
    int first;
    // Coded data; and the second bytes of restart markers, and of all other markers.
    unsigned data = 0, restarts = 0, endings = 0;

    __device__ int at(int index) const { return own.words[index / 4] >> index % 4 * 8 & 255; }

    __device__ Bytes(const Jpeg& jpeg, int length) : first(blockIdx.x * CHUNK_BYTES + 16 * threadIdx.x) {
        if (first >= length) return;
        own = *(const decltype(own)*)(jpeg.scan + first);
        int before = first > 0 ? jpeg.scan[first - 1] : 0;
#pragma unroll
        for (int index = 0; index < 16; ++index) {
            if (first + index >= length) break;
            int value = at(index);
            int after = first + index + 1 == length ? END_OF_IMAGE : index < 15 ? at(index + 1) : jpeg.scan[first + 16];
            // A data byte of 255 is followed by a zero. Any number of 255s may come before a marker.
            if (value == 255 ? after == 0 : before != 255)
                data |= 1 << index;
            else if (value / 8 == FIRST_RESTART / 8)
                restarts |= 1 << index;
            else if (value != 0 && value != 255)
                endings |= 1 << index;
            before = value;
        }
    }
};

// Finds the end of the scan, and counts what each chunk holds.
extern "C" __global__ void survey(const Jpeg* jpegs) {
    const Jpeg& jpeg = jpegs[blockIdx.y];
    if (blockIdx.x * CHUNK_BYTES >= jpeg.bytes) return;
    Bytes bytes(jpeg, jpeg.bytes);
    if (bytes.endings) atomicMax(&jpeg.verdict->trailing, jpeg.bytes - (bytes.first + __ffs(bytes.endings) - 1));
    int both = sum_before(0, __popc(bytes.data) | __popc(bytes.restarts) << 16);
    if (threadIdx.x == 0) jpeg.chunks[blockIdx.x] = {both & 0xffff, both >> 16};
}

// Copies the coded data to the stream, with the first byte of each word on top, and lists the restarts.
extern "C" __global__ void unstuff(const Jpeg* jpegs) {
    const Jpeg& jpeg = jpegs[blockIdx.y];
    int length = jpeg.bytes - jpeg.verdict->trailing;
    if (blockIdx.x * CHUNK_BYTES >= length) return;
    Chunk earlier = {};
#pragma unroll 4
    for (int chunk = threadIdx.x; chunk < blockIdx.x; chunk += THREADS)
        earlier.bytes += jpeg.chunks[chunk].bytes, earlier.restarts += jpeg.chunks[chunk].restarts;
    Bytes bytes(jpeg, length);
    int target = sum_before(__popc(bytes.data), earlier.bytes);
    int restart = sum_before(__popc(bytes.restarts), earlier.restarts), expected = jpeg.restart_count();
    byte* stream = jpeg.stream;
    bool odd = false;
#pragma unroll
    for (int index = 0; index < 16; ++index) {
        if (bytes.data >> index & 1) stream[target++ ^ 3] = bytes.at(index);
        if (bytes.restarts >> index & 1) {
            odd |= bytes.at(index) != FIRST_RESTART + restart % 8;
            if (restart < expected) jpeg.restarts[restart] = 8 * target;
            ++restart;
        }
    }
    if (bytes.first < length && bytes.first + 16 >= length) {
        // With no bits, nothing more is done, so no later kernel meets a list that has gaps.
        bool whole = restart == expected && (length == jpeg.bytes || jpeg.scan[length] == END_OF_IMAGE);
        jpeg.verdict->bits = whole ? 8 * target : 0;
    }
    if (odd) jpeg.verdict->faulty = 1;
}

struct Decoder {
    const Tables& tables;
    const unsigned* stream;
    const int* restarts;
    int stream_bits, restart_count, luma_blocks, unit_blocks, kept_blocks, interval_blocks;
    // Counted from the start of the piece, or once that is known from the start of the image. Restarts do not reset
    // the levels: `write_planes` subtracts what they were then.
    Progress progress = {};
    bool odd = false;

    __device__ Decoder(const Tables& tables, const Jpeg& jpeg)
        : tables(tables),
          stream((const unsigned*)jpeg.stream),
          restarts(jpeg.restarts),
          stream_bits(jpeg.verdict->bits),
          restart_count(jpeg.restart_count()),
          luma_blocks(jpeg.across * jpeg.down),
          unit_blocks(jpeg.unit_blocks()),
          kept_blocks(jpeg.kept_blocks()),
          interval_blocks(jpeg.interval * unit_blocks) {}

    __device__ int interval_of(int bit) const {
        int low = 0, high = restart_count;
        while (low < high) {
            int middle = (low + high) / 2;
            if (restarts[middle] <= bit)
                low = middle + 1;
            else
                high = middle;
        }
        return low;
    }

    // Up to the first symbol that starts at `end` or later. With WRITE it stores the kept blocks, in zigzag order.
    template <bool WRITE>
    __device__ Position run(Position from, int end, int all_blocks = 0, short* coefficients = nullptr) {
        int bit = from.bit, block = from.phase / 64, k = from.phase % 64, interval = interval_of(bit);
        int& blocks = progress.blocks;
        if (WRITE) coefficients += (blocks / unit_blocks * kept_blocks + min(block, kept_blocks)) * 64;
        if (WRITE) odd |= blocks < interval * interval_blocks;
        for (; bit < end; ++interval) {
            int boundary = interval < restart_count ? restarts[interval] : stream_bits, stop = min(end, boundary);
            const unsigned* word = stream + bit / 32;
            unsigned high = word[0], low = word[1], next = word[2];
            int component = max(block - luma_blocks + 1, 0), table = 2 * component + (k > 0);
            // An image takes as long as its longest run out of step, which one thread at a time goes through here.
            while (bit < stop) {
                unsigned bits = __funnelshift_l(low, high, bit);
                int code = tables.quick[table][bits >> (32 - QUICK_BITS)];
                if (code == NO_CODE) code = tables.search<QUICK_BITS + 1, LONGEST_CODE>(table, bits);
                int after = bit + (code & 31);
                // An interval is filled to a whole byte with ones, and no code is all ones.
                if (after > boundary) break;
                if ((after ^ bit) & 32) high = low, low = next, next = word[3], ++word;
                bit = after;
                int place = k + (code >> 5 & 127) - 1, size = code >> 12;
                if (WRITE) odd |= code == NO_CODE || (size > 0 && place > 63);
                if ((WRITE || k == 0) && block < kept_blocks) {
                    int value = bits << ((code & 31) - size) >> 1 >> (31 - size);
                    if (2 * value < 1 << size) value -= (1 << size) - 1;
#pragma unroll
                    for (int channel = 0; channel < CHANNELS; ++channel)
                        if (k == 0 && component == channel) value = progress.levels[channel] += value;
                    if (WRITE && value != 0) coefficients[place & 63] = value;
                }
                k = place + 1, table |= 1;
                if (k >= 64) {
                    if (WRITE && block < kept_blocks) coefficients += 64;
                    k = 0, block = block + 1 == unit_blocks ? 0 : block + 1;
                    component = max(block - luma_blocks + 1, 0), table = 2 * component;
                    if (++blocks == all_blocks && WRITE) return {};
                }
            }
            if (bit >= end && bit < boundary) break;
            if (WRITE) odd |= k > 0 || boundary - bit >= 8 || blocks != (interval + 1) * interval_blocks;
            if (WRITE && odd) return {};
            bit = boundary, block = k = 0;
        }
        return {bit, block * 64 + k};
    }
};

// The whole block settles one span. With `known`, that is where it starts. Otherwise the leading pieces find out.
__device__ void settle_span(const Jpeg& jpeg, const Tables& tables, int span, const Position* known) {
    __shared__ Position ends[THREADS];
    Decoder decoder(tables, jpeg);
    int bits = decoder.stream_bits, piece = span * SPAN_PIECES - LEADING_PIECES + threadIdx.x;
    int first = known ? span * SPAN_PIECES : max(span * SPAN_PIECES - LEADING_PIECES, 0);
    Position start = known && piece == first ? *known : Position{piece * PIECE_BITS, 0};
    bool used = piece >= first && piece * PIECE_BITS < bits, moved = used;
    while (__syncthreads_or(moved)) {
        if (moved) {
            decoder.progress = {};
            ends[threadIdx.x] = decoder.run<false>(start, min((piece + 1) * PIECE_BITS, bits));
        }
        __syncthreads();
        Position handed = used && piece > first ? ends[threadIdx.x - 1] : start;
        moved = handed != start;
        start = handed;
    }
    bool own = used && threadIdx.x >= LEADING_PIECES;
    if (own) jpeg.pieces[piece] = {start, decoder.progress};
    Progress total = {sum_before(0, own ? decoder.progress.blocks : 0)};
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel)
        total.levels[channel] = sum_before(0, own ? decoder.progress.levels[channel] : 0);
    if (threadIdx.x == THREADS - 1) jpeg.spans[span] = {used ? ends[threadIdx.x] : start, total};
}

extern "C" __global__ void settle(const Jpeg* jpegs) {
    __shared__ Tables tables;
    const Jpeg& jpeg = jpegs[blockIdx.y];
    if (blockIdx.x * SPAN_PIECES * PIECE_BITS >= jpeg.verdict->bits) return;
    tables.build(jpeg);
    settle_span(jpeg, tables, blockIdx.x, nullptr);
}

// Where an image is flat its codes repeat, and a decoder can stay out of step for good. One block takes each image, and
// settles again, in order, the spans that do not start where the one before them ended.
extern "C" __global__ void mend(const Jpeg* jpegs) {
    __shared__ Tables tables;
    __shared__ int first_broken;
    const Jpeg& jpeg = jpegs[blockIdx.y];
    int spans = (jpeg.verdict->bits + SPAN_PIECES * PIECE_BITS - 1) / (SPAN_PIECES * PIECE_BITS);
    for (int mended = 0, sound = 1; mended < MOST_MENDED; ++mended) {
        __syncthreads();
        if (threadIdx.x == 0) first_broken = spans;
        __syncthreads();
        for (int span = sound + threadIdx.x; span < spans; span += THREADS)
            if (jpeg.spans[span - 1].end != jpeg.pieces[span * SPAN_PIECES].start) atomicMin(&first_broken, span);
        __syncthreads();
        sound = first_broken;
        if (sound >= spans) return;
        if (mended == 0) tables.build(jpeg);
        settle_span(jpeg, tables, sound, &jpeg.spans[sound - 1].end);
    }
}

// A block takes a span, and a thread a piece. The coefficients start as zeros.
extern "C" __global__ void read_coefficients(const Jpeg* jpegs) {
    __shared__ Tables tables;
    const Jpeg& jpeg = jpegs[blockIdx.y];
    int bits = jpeg.verdict->bits, piece = blockIdx.x * SPAN_PIECES + threadIdx.x;
    if (blockIdx.x * SPAN_PIECES * PIECE_BITS >= bits) return;
    tables.build(jpeg);
    Progress earlier = {};
    for (int span = threadIdx.x; span < blockIdx.x; span += THREADS) {
        earlier.blocks += jpeg.spans[span].progress.blocks;
#pragma unroll
        for (int channel = 0; channel < CHANNELS; ++channel)
            earlier.levels[channel] += jpeg.spans[span].progress.levels[channel];
    }
    bool used = threadIdx.x < SPAN_PIECES && piece * PIECE_BITS < bits;
    Piece own = used ? jpeg.pieces[piece] : Piece{};
    Decoder decoder(tables, jpeg);
    int& blocks = decoder.progress.blocks;
    blocks = sum_before(own.progress.blocks, earlier.blocks);
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel)
        decoder.progress.levels[channel] = sum_before(own.progress.levels[channel], earlier.levels[channel]);

    int all_blocks = jpeg.units() * decoder.unit_blocks, end = min((piece + 1) * PIECE_BITS, bits);
    // Out of step with the count of blocks, it could write beyond the image. An earlier thread reports that fault.
    if (!used || blocks >= all_blocks || blocks % decoder.unit_blocks != own.start.phase / 64) return;
    Position last = decoder.run<true>(own.start, end, all_blocks, jpeg.coefficients);
    if (blocks == all_blocks) jpeg.verdict->finished = 1;
    // This is what shows that every piece did fall into step.
    else if (end < bits && last != jpeg.pieces[piece + 1].start)
        jpeg.verdict->faulty = 1;
    if (decoder.odd) jpeg.verdict->faulty = 1;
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
extern "C" __global__ void write_planes(const Jpeg* jpegs) {
    __shared__ int halfway[THREADS / 8][8][9];
    const Jpeg& jpeg = jpegs[blockIdx.y];
    int component = blockIdx.z, own = threadIdx.x / 8, line = threadIdx.x % 8;
    if (component >= jpeg.components) return;
    int across = jpeg.across, down = jpeg.down, units_across = jpeg.units_across();
    int columns = component ? units_across : jpeg.stride / 8, block = blockIdx.x * (THREADS / 8) + own;
    int column = block % columns, row = block / columns, x[8];
    // Where the component's block lies in the image, in blocks of luma. A unit is one or two of those a side.
    int left = component ? column * across : column, top = component ? row * down : row;
    bool real = 8 * left < jpeg.width && 8 * top < jpeg.height, odd = false;
    if (!__syncthreads_or(real)) return;
    if (real) {
        int unit = (top >> (down - 1)) * units_across + (left >> (across - 1)), kept = jpeg.kept_blocks();
        int last = across * down - 1 + component;
        int in_unit = component ? last : (top & (down - 1)) * across + (left & (across - 1));
        const short* coefficients = jpeg.coefficients + (unit * kept + in_unit) * 64;
#pragma unroll
        for (int at = 0; at < 8; ++at) {
            int place = zigzag_place(at, line);
            short coefficient = coefficients[place];
            if (at == 0 && line == 0 && unit >= jpeg.interval)
                coefficient -= jpeg.coefficients[((unit - unit % jpeg.interval - 1) * kept + last) * 64];
            x[at] = coefficient * jpeg.steps[component][place];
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
        for (int at = 0; at < 8; ++at) bytes |= (uint64)min(max(x[at] + 128, 0), 255) << 8 * at;
        *(uint64*)(jpeg.plane(component) + (8 * row + line) * jpeg.stride + 8 * column) = bytes;
    }
    if (odd) jpeg.verdict->faulty = 1;
}

// Chroma at a pixel, about 0. libjpeg weighs the nearer sample of a halved axis 3 to 1, and rounds up and down in turn.
__device__ int chroma_at(const Jpeg& jpeg, const byte* plane, int x, int y) {
    bool wide = jpeg.across == 2, tall = jpeg.down == 2;
    int column = x >> wide, other_column = min(max(column + (x % 2 ? 1 : -1) * wide, 0), (jpeg.width - 1) >> wide);
    int row = y >> tall, other_row = min(max(row + (y % 2 ? 1 : -1) * tall, 0), (jpeg.height - 1) >> tall);
    const byte *near_row = plane + row * jpeg.stride, *far_row = plane + other_row * jpeg.stride;
    int nearer = 3 * near_row[column] + far_row[column], further = 3 * near_row[other_column] + far_row[other_column];
    int rounding = wide && tall ? 8 - x % 2 : 4 + 4 * ((wide ? x : y) % 2);
    return ((3 * nearer + further + rounding) >> 4) - 128;
}

// A thread takes four pixels of a row to RGB.
extern "C" __global__ void write_colours(const Jpeg* jpegs) {
    const Jpeg& jpeg = jpegs[blockIdx.y];
    int first = 4 * (blockIdx.x * THREADS + threadIdx.x), y = first / jpeg.stride;
    if (jpeg.components == 1 || y >= jpeg.height) return;
    unsigned colours[4] = {};
#pragma unroll
    for (int at = 0; at < 4; ++at) {
        int x = first - y * jpeg.stride + at;
        if (x >= jpeg.width) continue;
        int blue = chroma_at(jpeg, jpeg.plane(1), x, y), red = chroma_at(jpeg, jpeg.plane(2), x, y);
        int added[3] = {91881 * red, -22554 * blue - 46802 * red, 116130 * blue}, luma = jpeg.planes[first + at];
#pragma unroll
        for (int channel = 0; channel < 3; ++channel)
            colours[at] |= min(max(luma + ((added[channel] + 32768) >> 16), 0), 255) << 8 * channel;
    }
    unsigned* pixels = (unsigned*)jpeg.pixels + first / 4 * 3;
#pragma unroll
    for (int word = 0; word < 3; ++word) pixels[word] = colours[word] >> 8 * word | colours[word + 1] << (24 - 8 * word);
}
