// A blocked matrix product for processors that torch's libraries serve badly. Operands are packed into fp32
// panels, so bfloat16 costs no copy of a whole weight.
#pragma once

#include "tiles.h"

namespace {

constexpr Index BLOCK_ROWS = 16 * TILE_ROWS, BLOCK_DEPTH = 576, BLOCK_COLUMNS = 1024;

inline float widen(float value) { return value; }

inline float widen(BFloat16 value) {
    std::uint32_t bits = std::uint32_t{value.bits} << 16;
    float result;
    std::memcpy(&result, &bits, sizeof result);
    return result;
}

// Copies `count` lines of `depth` elements into panels [depth, WIDTH], padding the last with zeros.
template <Index WIDTH, class T>
void pack(float* to, const T* from, Index line_stride, Index depth_stride, Index count, Index depth) {
    for (Index line = 0; line < count; line += WIDTH, from += WIDTH * line_stride) {
        for (Index k = 0; k < depth; ++k, to += WIDTH) {
            const T* source = from + k * depth_stride;
            if (count - line < WIDTH) {
                for (Index r = 0; r < WIDTH; ++r) to[r] = r < count - line ? widen(source[r * line_stride]) : 0;
            } else if (line_stride == 1) {
                sweep(WIDTH, LANEWISE(at, n) { store(to + at, load(source + at, n), n); });
            } else {
#pragma GCC unroll 32
                for (Index r = 0; r < WIDTH; ++r) to[r] = widen(source[r * line_stride]);
            }
        }
    }
}

inline void product_tile(const float* a, const float* b, Index depth, float* c, Index stride, Index rows,
                         Index columns, bool accumulate) {
    Vec low[TILE_ROWS] = {}, high[TILE_ROWS] = {};
    for (Index r = 0; r < rows; ++r) {
        __builtin_prefetch(c + r * stride, 1);
        __builtin_prefetch(c + r * stride + columns - 1, 1);
    }
#pragma GCC unroll 4
    for (Index k = 0; k < depth; ++k, a += TILE_ROWS, b += TILE_COLUMNS) add_outer(low, high, a, 1, b);
    float sums[TILE_ROWS][TILE_COLUMNS];
#pragma GCC unroll 6
    for (int r = 0; r < TILE_ROWS; ++r) store(sums[r], low[r]), store(sums[r] + LANES, high[r]);
    for (Index r = 0; r < rows; ++r, c += stride)
        sweep(columns, LANEWISE(at, n) { store(c + at, load(sums[r] + at, n) + (accumulate ? load(c + at, n) : Vec{}), n); });
}

// Threads take their own rows or columns, whichever are more, and never wait for each other.
template <class T>
void product(Strided<T> a, Strided<T> b, float* c, Index rows, Index columns, Index depth, bool accumulate,
             int threads) {
    Index passes = (depth + BLOCK_DEPTH - 1) / BLOCK_DEPTH, step = (depth + passes - 1) / passes;
#pragma omp parallel for num_threads(threads)
    for (Index share = 0; share < threads; ++share) {
        auto edge = [&](Index size, Index tile, Index at) { return least(size, round_up(size * at / threads, tile)); };
        bool by_column = columns > rows;
        Index row_begin = by_column ? 0 : edge(rows, TILE_ROWS, share);
        Index row_end = by_column ? rows : edge(rows, TILE_ROWS, share + 1);
        Index column_begin = by_column ? edge(columns, TILE_COLUMNS, share) : 0;
        Index column_end = by_column ? edge(columns, TILE_COLUMNS, share + 1) : columns;
        static thread_local Scratch left(BLOCK_ROWS, BLOCK_DEPTH), right(BLOCK_DEPTH, BLOCK_COLUMNS);
        for (Index column = column_begin; column < column_end; column += BLOCK_COLUMNS) {
            Index width = least(BLOCK_COLUMNS, column_end - column);
            for (Index k = 0; k < depth; k += step) {
                Index run = least(step, depth - k);
                pack<TILE_COLUMNS>(right.data, b.at(k, column), b.column_stride, b.row_stride, width, run);
                for (Index row = row_begin; row < row_end; row += BLOCK_ROWS) {
                    Index height = least(BLOCK_ROWS, row_end - row);
                    pack<TILE_ROWS>(left.data, a.at(row, k), a.row_stride, a.column_stride, height, run);
                    for (Index j = 0; j < width; j += TILE_COLUMNS)
                        for (Index i = 0; i < height; i += TILE_ROWS)
                            product_tile(left.data + i * run, right.data + j * run, run,
                                         c + (row + i) * columns + column + j, columns, least(TILE_ROWS, height - i),
                                         least(TILE_COLUMNS, width - j), accumulate || k > 0);
                }
            }
        }
    }
}

}  // namespace
