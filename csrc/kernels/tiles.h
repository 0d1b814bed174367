// What the matrix products share: the register tile and scratch matrices.
#pragma once

#include "words.h"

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

    // Adds a column of TILE_ROWS words times a row of COLUMNS.
    template <class T>
    __attribute__((always_inline)) void add_outer(const T* column, Index stride, const float* row) {
        each(CELLWISE(r, at, sum) { sum = multiply_add(sum, stored_word(column + r * stride), load(row + at)); });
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
