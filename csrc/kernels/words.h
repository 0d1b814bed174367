// Products read their operands as 32-bit words, kept in floats. A word is one fp32 value, or, where the processor
// multiplies bfloat16 in pairs, two neighbours along the summed axis.
#pragma once

#include "simd.h"

namespace {

// Both hold values that bfloat16 represents exactly.
inline Vec pair_up(Vec first, Vec second) { return (Vec)((Bits)first >> 16 | (Bits)second); }

#ifdef BF16_INSTRUCTIONS
template <class T>
constexpr Index PER_WORD = sizeof(float) / sizeof(T);

inline Vec multiply_add(Vec sum, float left, Vec right) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(left), (__m512bh)right);
}

inline Vec round_to_pairs(Vec first, Vec second) {
    constexpr Bits lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    __m512i interleave = (__m512i)(lane | (lane + LANES) << 16);
    return (Vec)_mm512_permutexvar_epi16(interleave, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}
#else
template <class T>
constexpr Index PER_WORD = 1;

inline Vec multiply_add(Vec sum, float left, Vec right) { return sum + splat(left) * right; }

inline Vec round_to_pairs(Vec first, Vec second) { return pair_up(to_bfloat16(first), to_bfloat16(second)); }
#endif

// Whether a dense run of T already is a run of words.
template <class T>
constexpr bool IS_WORDS = PER_WORD<T> * sizeof(T) == sizeof(float);

inline float stored_word(const void* from) {
    float word;
    std::memcpy(&word, from, sizeof word);
    return word;
}

// The LANES words of a dense run.
template <class T>
inline Vec load_words(const T* from) {
    if constexpr (IS_WORDS<T>) return load(reinterpret_cast<const float*>(from));
    else return load(from);
}

// The word that starts at `from`. At the `last` element of the summed axis, a pair ends in zero.
template <class T>
inline float word_at(const T* from, Index depth_stride, bool last = false) {
    if constexpr (PER_WORD<T> == 1) return widen(*from);
    else {
        std::uint32_t bits = from->bits | (last ? 0 : std::uint32_t{from[depth_stride].bits} << 16);
        return stored_word(&bits);
    }
}

// Copies the words that start at COUNT adjacent elements. Single values skip the Vec: without masked loads, a
// partial one is built on the stack, which stalls the store that follows.
template <Index COUNT, class T>
inline void copy_words(float* __restrict to, const T* from, Index depth_stride) {
    if constexpr (PER_WORD<T> == 1) {
        for (Index i = 0; i < COUNT; ++i) to[i] = widen(from[i]);
    } else {
        static_assert(COUNT <= LANES);
        store(to, pair_up(load(from, COUNT), load(from + depth_stride, COUNT)), COUNT);
    }
}

}  // namespace
