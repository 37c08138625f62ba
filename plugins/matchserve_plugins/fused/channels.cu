// What both forms of the perceptron do to eight neighbouring channels of a token. NORMALISED picks LayerNorm and GELU
// in place of ReLU.

constexpr int HIDDEN = 2 * WIDTH;
constexpr float LAYER_NORM_EPSILON = 1e-5f;

__device__ void load_eight(float (&x)[8], const float* source) {
    float4 low = *(const float4*)source, high = *(const float4*)(source + 4);
    x[0] = low.x, x[1] = low.y, x[2] = low.z, x[3] = low.w, x[4] = high.x, x[5] = high.y, x[6] = high.z, x[7] = high.w;
}

// `turn` holds a cosine and a sine for each two channels.
__device__ void rotate(float (&x)[8], const float (&turn)[8]) {
#pragma unroll
    for (int at = 0; at < 8; at += 2) {
        float even = x[at], odd = x[at + 1];
        x[at] = even * turn[at] - odd * turn[at + 1];
        x[at + 1] = odd * turn[at] + even * turn[at + 1];
    }
}

// From the sums over all of a token's hidden channels.
__device__ float2 mean_and_scale(float sum, float squares) {
    float mean = sum / HIDDEN;
    return {mean, rsqrtf(relu(squares / HIDDEN - mean * mean) + LAYER_NORM_EPSILON)};
}

// Within 1e-6, in a third of the instructions that erff takes. The polynomial is log2 of the normal distribution's
// tail, fitted for the smallest greatest error of the result.
__device__ float gelu(float x) {
    float size = fabsf(x), log_tail = -0.00047330921f;
    log_tail = log_tail * size + 0.0070845561f;
    log_tail = log_tail * size - 0.051827379f;
    log_tail = log_tail * size - 0.45999245f;
    log_tail = log_tail * size - 1.1507878f;
    log_tail = log_tail * size - 1.0000376f;
    return fmaxf(x, 0) - size * power_of_two(log_tail);
}

// `gains` points at these channels' gains, and their shifts lie HIDDEN further on.
__device__ void activate_eight(float (&x)[8], float2 moments, const float* gains) {
    float gain[8], shift[8];
    if (NORMALISED) load_eight(gain, gains), load_eight(shift, gains + HIDDEN);
#pragma unroll
    for (int at = 0; at < 8; ++at)
        x[at] = NORMALISED ? gelu((x[at] - moments.x) * moments.y * gain[at] + shift[at]) : relu(x[at]);
}
