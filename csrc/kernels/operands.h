// Attention's small products, on fp32 scratch matrices that are rounded to words where the processor takes pairs.
#pragma once

#include "packing.h"
#include "tiles.h"

namespace {

// The right operand of a product: word (k, j) of panel p is data[p * panel_stride + k * row_stride + j].
struct Panels {
    float* data;
    Index row_stride, panel_stride;
};

inline Panels panels(Matrix matrix) { return {matrix.data, matrix.row_stride, TILE_COLUMNS}; }

// Room for one operand's words. Where a word is an fp32 value, the matrix itself serves and this is empty.
template <class T>
struct Words : Scratch {
    static constexpr bool PAIRS = PER_WORD<T> == 2;

    Words(Index rows, Index columns) : Scratch(PAIRS ? pieces(rows, 2) : 0, columns) {}

    // For a product that sums over the columns of `from`. Returns [rows, words].
    Matrix along_rows(Matrix from, Index rows, Index columns) {
        if constexpr (!PAIRS) return from;
        Matrix to{data, row_stride / 2, 1};
        for (Index i = 0; i < rows; ++i)
            sweep(columns, LANEWISE(at, n) { store(reinterpret_cast<T*>(to.row(i)) + at, load(from.row(i) + at, n)); });
        return to;
    }

    // For a product that sums over the rows of `from`. Returns [words, columns].
    Matrix down_columns(Matrix from, Index rows, Index columns) {
        if constexpr (!PAIRS) return from;
        for (Index i = 0; i < rows; i += 2)
            for (Index at = 0; at < columns; at += LANES) {
                Vec second = i + 1 < rows ? load(from.row(i + 1) + at) : Vec{};
                store(row(i / 2) + at, round_to_pairs(load(from.row(i) + at), second));
            }
        return *this;
    }
};

// c[rows, columns] (+)= a[rows, depth] b[depth, columns], in whole vectors and whole tiles of rows.
template <class T, bool accumulate>
__attribute__((noinline)) void multiply(Matrix a, Panels b, Matrix c, Index rows, Index columns, Index depth) {
    for (Index j = 0; j < columns; j += TILE_COLUMNS) {
        for (Index i = 0; i < rows; i += TILE_ROWS) with_tile(columns - j, TILEWISE(tile) {
            if (accumulate) tile.each(CELLWISE(r, at, sum) { sum = load(c.row(i + r) + j + at); });
            const float *left = a.row(i), *right = b.data + j / TILE_COLUMNS * b.panel_stride;
            for (Index k = 0; k < depth; k += PER_WORD<T>, left += a.column_stride, right += b.row_stride)
                tile.add_outer(left, a.row_stride, right);
            tile.each(CELLWISE(r, at, sum) { store(c.row(i + r) + j + at, sum); });
        });
    }
}

// Writes the transpose of rows [count, words] as panels of TILE_COLUMNS keys.
inline Panels transpose_into(Matrix to, Matrix rows, Index count, Index words) {
    pack<TILE_COLUMNS>(to.data, rows.data, rows.row_stride, 1, count, words);
    return {to.data, TILE_COLUMNS, TILE_COLUMNS * words};
}

}  // namespace
