// What the matrix products share: the register tile, and fp32 scratch matrices.
#pragma once

#include "simd.h"

namespace {

constexpr Index TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES;  // twelve accumulators fit every register file

// Adds a column of TILE_ROWS values times a row of TILE_COLUMNS to the tile, whose halves are low and high.
__attribute__((always_inline)) inline void add_outer(Vec* low, Vec* high, const float* column, Index stride,
                                                     const float* row) {
    Vec row_low = load(row), row_high = load(row + LANES);
#pragma GCC unroll 6
    for (int r = 0; r < TILE_ROWS; ++r) {
        Vec factor = splat(column[r * stride]);
        low[r] += factor * row_low;
        high[r] += factor * row_high;
    }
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
