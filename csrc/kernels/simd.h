// Vectors of LANES floats, in the compiler's own vector types. The including file sets LANES.
#pragma once

namespace {

using Vec = float __attribute__((vector_size(4 * LANES)));
using Bits = std::uint32_t __attribute__((vector_size(4 * LANES)));
using HalfBits = std::uint16_t __attribute__((vector_size(2 * LANES)));

constexpr float INF = std::numeric_limits<float>::infinity();

inline Index least(Index a, Index b) { return a < b ? a : b; }

inline Index pieces(Index size, Index piece) { return (size + piece - 1) / piece; }

inline Index round_up(Index value, Index multiple) { return pieces(value, multiple) * multiple; }

inline float widen(float value) { return value; }

inline float widen(BFloat16 value) {
    std::uint32_t bits = std::uint32_t{value.bits} << 16;
    float result;
    std::memcpy(&result, &bits, sizeof result);
    return result;
}

inline Vec splat(float value) { return value - Vec{}; }

#ifdef BF16_INSTRUCTIONS
inline __mmask16 first_lanes(Index count) { return (1u << count) - 1; }

inline Vec load(const float* from, Index count = LANES) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }

inline Vec load(const BFloat16* from, Index count = LANES) {
    __mmask16 lanes = first_lanes(count);
    return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(lanes, _mm256_maskz_loadu_epi16(lanes, from)) << 16);
}

inline void store(float* to, Vec value, Index count = LANES) { _mm512_mask_storeu_ps(to, first_lanes(count), value); }

inline void store(BFloat16* to, Vec value, Index count = LANES) {
    _mm256_mask_storeu_epi16(to, first_lanes(count), (__m256i)_mm512_cvtneps_pbh(value));
}
#else
inline Vec load(const float* from, Index count = LANES) {
    Vec value{};
    std::memcpy(&value, from, sizeof(float) * count);
    return value;
}

inline Vec load(const BFloat16* from, Index count = LANES) {
    HalfBits half{};
    std::memcpy(&half, from, sizeof(BFloat16) * count);
    return (Vec)(__builtin_convertvector(half, Bits) << 16);
}

inline void store(float* to, Vec value, Index count = LANES) { std::memcpy(to, &value, sizeof(float) * count); }

inline Vec to_bfloat16(Vec value) {
    Bits bits = (Bits)value;
    Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return (Vec)((value == value ? nearest_even : Bits{} + 0x7fc0) << 16);
}

inline void store(BFloat16* to, Vec value, Index count = LANES) {
    HalfBits half = __builtin_convertvector((Bits)to_bfloat16(value) >> 16, HalfBits);
    std::memcpy(to, &half, sizeof(BFloat16) * count);
}
#endif

// Calls body(offset, count) over [0, width). Inlined, so that count is a constant in all but the last call.
template <class Body>
__attribute__((always_inline)) inline void sweep(Index width, Body body) {
    Index at = 0;
    for (; at + LANES <= width; at += LANES) body(at, LANES);
    if (at < width) body(at, width - at);
}
#define LANEWISE(at, count) [&](Index at, Index count) __attribute__((always_inline))

// Lanes from `count` on become `filler`.
inline Vec fill_tail(Vec value, Index count, float filler) {
    for (Index lane = count; lane < LANES; ++lane) value[lane] = filler;
    return value;
}

inline Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

inline float sum_lanes(Vec value) {
    float total = 0;
    for (int lane = 0; lane < LANES; ++lane) total += value[lane];
    return total;
}

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, to about 2e-7. NaN stays NaN.
// Results below exp(-60) become 0, because products with them would be slow subnormal numbers.
inline Vec exp(Vec x) {
    constexpr float rounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves n in the low bits
    x = x > 87.0f ? splat(87.0f) : x;
    Vec shifted = x * 1.44269504f + rounder;
    Vec n = shifted - rounder;
    Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vec series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f;
    Vec power = (Vec)(((Bits)shifted + 127) << 23);
    return x < -60.0f ? Vec{} : (series * r + 1.0f) * power;
}

template <class T>
inline float row_maximum(const T* row, Index width) {
    Vec top = splat(-INF);
    sweep(width, LANEWISE(at, n) { top = maximum(top, fill_tail(load(row + at, n), n, -INF)); });
    float result = -INF;
    for (int lane = 0; lane < LANES; ++lane) result = top[lane] > result ? top[lane] : result;
    return result;
}

// Replaces the row by exp(row - shift) and returns the sum, added in blocks to bound rounding on long rows.
template <class T>
inline float exp_in_place(T* row, Index width, float shift) {
    double total = 0;
    for (Index block = 0; block < width; block += 1024) {
        Vec sum{};
        sweep(least(1024, width - block), LANEWISE(at, n) {
            Vec value = exp(fill_tail(load(row + block + at, n), n, -INF) - shift);
            sum += value;
            store(row + block + at, value, n);
        });
        total += sum_lanes(sum);
    }
    return static_cast<float>(total);
}

}  // namespace
