// Small things that several kernels share.

constexpr unsigned WHOLE_WARP = 0xffffffff;
// The transformers' tokens, and each one's query, key and value laid end to end.
constexpr int WIDTH = 256, PROJECTED = 3 * WIDTH;
// Added to a row in shared memory, so that eight rows start in different banks.
constexpr int SKEW = 8;

__device__ float minus_infinity() { return __uint_as_float(0xff800000); }

// Not fmaxf, which would hide an overflow by turning NaN into 0.
__device__ float relu(float x) { return x < 0 ? 0 : x; }

// Over each run of LANES neighbouring lanes.
template <int LANES>
__device__ float sum_across(float x) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
    return x;
}

// The same, over every APART-th lane of the run.
template <int LANES, int APART = 1, typename Number>
__device__ Number max_across(Number x) {
#pragma unroll
    for (int step = APART; step < LANES; step *= 2) x = max(x, __shfl_xor_sync(WHOLE_WARP, x, step));
    return x;
}

__device__ Words pack(const float (&x)[8]) {
    return {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
}

// One product for each of the two right operands in `right`.
__device__ void multiply(float (&first)[4], float (&second)[4], const Words& left, const Words& right) {
    multiply(first, left, right.at[0], right.at[1]);
    multiply(second, left, right.at[2], right.at[3]);
}

// Where a lane points `load_tiles` in a 16x16 block of a left operand, or `load_tiles_transposed` in a right one.
__device__ int left_offset(int lane, int stride) { return lane % 16 * stride + lane / 16 * 8; }

// The same for `load_tiles` in a right operand that is stored with a row for each of its columns.
__device__ int right_offset(int lane, int stride) { return (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2 * 8; }

// A score and its place as one integer, which is greater for a higher score and then for an earlier place.
__device__ uint64 ranked(float score, unsigned place) {
    unsigned bits = __float_as_uint(score);
    return (uint64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~place;
}

__device__ float score_of(uint64 key) {
    unsigned bits = key >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

__device__ int place_of(uint64 key) { return ~(unsigned)key; }
