// What the matrix products share: the register tile, packing for it, and fp32 scratch matrices.
#pragma once

#include "simd.h"

namespace {

// Three quarters of the registers hold sums: AVX-512 has 32 of them, the others 16.
constexpr Index TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2, TILE_COLUMNS = TILE_VECTORS * LANES;

#define CELLWISE(row, at, sum) [&](Index row, Index at, Vec& sum) __attribute__((always_inline))

template <int VECTORS>
struct Tile {
    static constexpr Index COLUMNS = VECTORS * LANES;
    Vec sums[TILE_ROWS][VECTORS];

    // Calls body(row, first column, sums), unrolled so that the sums stay in registers.
    template <class Body>
    __attribute__((always_inline)) void each(Body body) {
#pragma GCC unroll 6
        for (int r = 0; r < TILE_ROWS; ++r) {
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; ++v) body(r, v * LANES, sums[r][v]);
        }
    }

    // Adds a column of TILE_ROWS values times a row of COLUMNS.
    __attribute__((always_inline)) void add_outer(const float* column, Index stride, const float* row) {
        each(CELLWISE(r, at, sum) { sum += splat(column[r * stride]) * load(row + at); });
    }
};

// Calls body with the narrowest tile, zeroed, that holds `columns`; or with the widest.
template <int VECTORS = TILE_VECTORS, class Body>
__attribute__((always_inline)) inline void with_tile(Index columns, Body body) {
    if constexpr (VECTORS > 1)
        if (columns <= (VECTORS - 1) * LANES) return with_tile<VECTORS - 1>(columns, body);
    body(Tile<VECTORS>{});
}
#define TILEWISE(tile) [&](auto tile) __attribute__((always_inline))

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
using QuadIndex = int __attribute__((vector_size(16)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, QuadIndex{__VA_ARGS__})
#endif

using Quad = float __attribute__((vector_size(16)));

template <class T>
inline Quad load_quad(const T* from) {
    return Quad{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
}

// to[k * to_stride + r] = from[r * from_stride + k], for k and r below 4.
template <class T>
__attribute__((always_inline)) inline void transpose_quad(float* to, Index to_stride, const T* from, Index from_stride) {
    Quad a = load_quad(from), b = load_quad(from + from_stride);
    Quad c = load_quad(from + 2 * from_stride), d = load_quad(from + 3 * from_stride);
    Quad ab_low = SHUFFLE(a, b, 0, 4, 1, 5), ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
    Quad cd_low = SHUFFLE(c, d, 0, 4, 1, 5), cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
    auto write = [&](Index k, Quad row) { std::memcpy(to + k * to_stride, &row, sizeof row); };
    write(0, SHUFFLE(ab_low, cd_low, 0, 1, 4, 5));
    write(1, SHUFFLE(ab_low, cd_low, 2, 3, 6, 7));
    write(2, SHUFFLE(ab_high, cd_high, 0, 1, 4, 5));
    write(3, SHUFFLE(ab_high, cd_high, 2, 3, 6, 7));
}

// Copies `count` lines of `depth` elements into panels [depth, WIDTH], padding the last with zeros.
// The source is read in the order in which it lies.
template <Index WIDTH, class T>
void pack(float* __restrict to, const T* from, Index line_stride, Index depth_stride, Index count, Index depth) {
    Index whole = count / WIDTH * WIDTH, done = 0;  // the whole panels are packed up to depth `done`
    if (line_stride == 1) {
        for (; done < depth; ++done) {
            const T* source = from + done * depth_stride;
            for (Index line = 0; line < whole; line += 16) __builtin_prefetch(source + 8 * depth_stride + line);
            for (Index line = 0; line < whole; line += WIDTH)
                for (Index r = 0; r < WIDTH; ++r) to[line * depth + done * WIDTH + r] = widen(source[line + r]);
        }
    } else if (depth_stride == 1) {
        done = depth / 4 * 4;
        for (Index line = 0; line < whole; line += WIDTH) {
            for (Index quad = 0; quad < WIDTH; quad += 4) {
                Index r = least(quad, WIDTH - 4);
                for (Index k = 0; k < done; k += 4) {
                    __builtin_prefetch(from + (line + r + 4 + k / 4 % 4) * line_stride + k);
                    transpose_quad(to + line * depth + k * WIDTH + r, WIDTH, from + (line + r) * line_stride + k, line_stride);
                }
            }
        }
    }
    for (Index line = 0; line < count; line += WIDTH)
        for (Index k = line < whole ? done : 0; k < depth; ++k)
            for (Index r = 0; r < WIDTH; ++r)
                to[line * depth + k * WIDTH + r] = line + r < count ? widen(from[(line + r) * line_stride + k * depth_stride]) : 0;
}

struct Matrix {
    float* data;
    Index row_stride, column_stride;

    float* row(Index i) const { return data + i * row_stride; }
    Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Zeroed storage for a matrix, aligned to a cache line.
struct Scratch : Matrix {
    std::vector<float> storage;

    Scratch(Index rows, Index columns) : Matrix{nullptr, columns, 1}, storage(rows * columns + 16) {
        data = storage.data() + (-reinterpret_cast<std::uintptr_t>(storage.data()) % 64) / sizeof(float);
    }
};

}  // namespace
