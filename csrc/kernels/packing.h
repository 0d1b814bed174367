// Lays an operand out as the panels of words that a register tile reads.
#pragma once

#include "words.h"

namespace {

#ifdef __clang__
#define SHUFFLE(Order, ...) __builtin_shufflevector(__VA_ARGS__)
#else
#define SHUFFLE(Order, a, b, ...) __builtin_shuffle(a, b, Order{__VA_ARGS__})
#endif

using Quad = float __attribute__((vector_size(16)));
using QuadBits = std::uint32_t __attribute__((vector_size(16)));

template <class T>
inline Quad load_quad(const T* from) {
    Quad words;
    if constexpr (IS_WORDS<T>) std::memcpy(&words, from, sizeof words);
    else words = Quad{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
    return words;
}

// to[k * to_stride + r] is word k of the line at from[r * from_stride], for k and r below 4.
template <class T>
__attribute__((always_inline)) inline void transpose_quad(float* to, Index to_stride, const T* from, Index from_stride) {
    Quad a = load_quad(from), b = load_quad(from + from_stride);
    Quad c = load_quad(from + 2 * from_stride), d = load_quad(from + 3 * from_stride);
    Quad ab_low = SHUFFLE(QuadBits, a, b, 0, 4, 1, 5), ab_high = SHUFFLE(QuadBits, a, b, 2, 6, 3, 7);
    Quad cd_low = SHUFFLE(QuadBits, c, d, 0, 4, 1, 5), cd_high = SHUFFLE(QuadBits, c, d, 2, 6, 3, 7);
    auto write = [&](Index k, Quad row) { std::memcpy(to + k * to_stride, &row, sizeof row); };
    write(0, SHUFFLE(QuadBits, ab_low, cd_low, 0, 1, 4, 5));
    write(1, SHUFFLE(QuadBits, ab_low, cd_low, 2, 3, 6, 7));
    write(2, SHUFFLE(QuadBits, ab_high, cd_high, 0, 1, 4, 5));
    write(3, SHUFFLE(QuadBits, ab_high, cd_high, 2, 3, 6, 7));
}

// Alternate lanes of `a` and `b`, from lane FIRST on.
template <int FIRST, int... LANE>
__attribute__((always_inline)) inline Vec interleave(Vec a, Vec b, std::integer_sequence<int, LANE...>) {
    return SHUFFLE(Bits, a, b, (FIRST + LANE / 2 + LANE % 2 * LANES)...);
}

// The same for k and r below LANES, which writes whole cache lines.
template <class T>
__attribute__((always_inline)) inline void transpose_square(float* to, Index to_stride, const T* from, Index from_stride) {
    constexpr std::make_integer_sequence<int, LANES> lanes;
    Vec rows[LANES], mixed[LANES];
#pragma GCC unroll 16
    for (int r = 0; r < LANES; ++r) rows[r] = load_words(from + r * from_stride);
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
#pragma GCC unroll 8
        for (int r = 0; r < LANES / 2; ++r) {
            mixed[2 * r] = interleave<0>(rows[r], rows[r + LANES / 2], lanes);
            mixed[2 * r + 1] = interleave<LANES / 2>(rows[r], rows[r + LANES / 2], lanes);
        }
#pragma GCC unroll 16
        for (int r = 0; r < LANES; ++r) rows[r] = mixed[r];
    }
#pragma GCC unroll 16
    for (int k = 0; k < LANES; ++k) store(to + k * to_stride, rows[k]);
}

// Copies `count` lines of `depth` elements into panels [words, WIDTH], in the order in which the source lies.
// The last panel is padded with zeros as far as a tile reads it.
template <Index WIDTH, class T>
__attribute__((noinline)) void pack(float* __restrict to, const T* from, Index line_stride, Index depth_stride, Index count, Index depth) {
    Index words = pieces(depth, PER_WORD<T>), word_stride = PER_WORD<T> * depth_stride;
    Index quick_lines = 0, quick_words = 0;  // the part that vector instructions pack
    auto place = [&](Index line, Index k) { return to + line / WIDTH * WIDTH * words + k * WIDTH + line % WIDTH; };
    constexpr Index STEP = WIDTH % LANES ? WIDTH : LANES;
    if (line_stride == 1) {
        quick_lines = count / STEP * STEP, quick_words = depth / PER_WORD<T>;
        for (Index k = 0; k < quick_words; ++k) {
            const T* source = from + k * word_stride;
            for (Index row = 8; row < 8 + PER_WORD<T>; ++row)
                for (Index line = 0; line < quick_lines; line += 64 / sizeof(T))
                    __builtin_prefetch(source + row * depth_stride + line);
            for (Index line = 0; line < quick_lines; line += WIDTH) {
                float* panel = to + line * words + k * WIDTH;
                for (Index r = 0; r < WIDTH && line + r < quick_lines; r += STEP)
                    copy_words<STEP>(panel + r, source + line + r, depth_stride);
            }
        }
    } else if (depth_stride == 1 && WIDTH % LANES == 0) {
        quick_lines = count / LANES * LANES, quick_words = depth / PER_WORD<T> / LANES * LANES;
        for (Index line = 0; line < quick_lines; line += LANES) {
            for (Index k = 0; k < quick_words; k += LANES) {
                const T* source = from + line * line_stride + k * PER_WORD<T>;
                transpose_square(place(line, k), WIDTH, source, line_stride);
            }
        }
    } else if (depth_stride == 1) {
        quick_lines = WIDTH % 4 ? count / WIDTH * WIDTH : count / 4 * 4, quick_words = depth / PER_WORD<T> / 4 * 4;
        for (Index line = 0; line < quick_lines; line += WIDTH) {
            for (Index quad = 0; quad < least(WIDTH, quick_lines - line); quad += 4) {
                Index first = line + least(quad, WIDTH - 4);
                float* panel = place(first, 0);
                for (Index k = 0; k < quick_words; k += 4) {
                    const T* source = from + first * line_stride + k * PER_WORD<T>;
                    __builtin_prefetch(source + (4 + k / 4 % 4) * line_stride);
                    transpose_quad(panel + k * WIDTH, WIDTH, source, line_stride);
                }
            }
        }
    }
    for (Index line = 0; line < round_up(count, STEP); ++line) {
        float* panel = place(line, 0);
        for (Index k = line < quick_lines ? quick_words : 0; k < words; ++k) {
            bool last = k * PER_WORD<T> == depth - 1;
            panel[k * WIDTH] = line < count ? word_at(from + line * line_stride + k * word_stride, depth_stride, last) : 0;
        }
    }
}

}  // namespace
