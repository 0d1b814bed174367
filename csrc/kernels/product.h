// A blocked matrix product for processors that torch's libraries serve badly. Operands are packed into fp32
// panels, so bfloat16 costs no copy of a whole weight.
//
// A thread packs a block of `b` into its L2 and runs a slab of `a` past it, a panel at a time. The slab stays in
// L3. Unless its rows are fp32 and dense already, it is packed too, once for all threads.
#pragma once

#include "tasks.h"
#include "tiles.h"

namespace {

constexpr Index SLAB_ROWS = 384 * TILE_ROWS, BLOCK_ROWS = 16 * TILE_ROWS, BLOCK_DEPTH = 576;
constexpr Index BLOCK_COLUMNS = LANES == 16 ? 192 : 160;

// Not inlined, or the compiler spills accumulators.
template <bool packed>
__attribute__((noinline)) void product_tile(const float* a, Index a_stride, const float* b, Index depth, float* c,
                                            Index stride, Index rows, Index columns, bool accumulate) {
    for (Index r = 0; r < rows; ++r)
        for (Index at = columns - 1; at >= 0; at -= 16) __builtin_prefetch(c + r * stride + at, 1);
    auto write = [&](float* to, Vec sum, Index count) __attribute__((always_inline)) {
        store(to, accumulate ? load(to, count) + sum : sum, count);
    };
    with_tile(columns, TILEWISE(tile) {
#pragma GCC unroll 4
        for (Index k = 0; k < depth; ++k, a += packed ? TILE_ROWS : 1, b += TILE_COLUMNS)
            tile.add_outer(a, packed ? 1 : a_stride, b);
        if (rows == TILE_ROWS && columns == tile.COLUMNS)
            return tile.each(CELLWISE(r, at, sum) { write(c + r * stride + at, sum, LANES); });
        float sums[TILE_ROWS][TILE_COLUMNS];
        tile.each(CELLWISE(r, at, sum) { store(sums[r] + at, sum); });
        for (Index r = 0; r < rows; ++r, c += stride)
            sweep(columns, LANEWISE(at, n) { write(c + at, load(sums[r] + at, n), n); });
    });
}

// The size of the fewest equal pieces, each a multiple of `unit` and at most `limit`.
inline Index even_piece(Index size, Index limit, Index unit) { return round_up(pieces(size, pieces(size, limit)), unit); }

template <class T>
void product(Strided<T> a, Strided<T> b, float* c, Index rows, Index columns, Index depth, bool accumulate,
             int threads) {
    if (rows == 0 || columns == 0) return;
    static thread_local Scratch shared(SLAB_ROWS, BLOCK_DEPTH);
    float* slab = shared.data;
    Index slab_rows = even_piece(rows, SLAB_ROWS, TILE_ROWS), slab_depth = even_piece(depth, BLOCK_DEPTH, 1);
    Index block_columns = even_piece(columns, BLOCK_COLUMNS * (BLOCK_DEPTH / slab_depth), TILE_COLUMNS);
    Tasks tasks(threads);
#pragma omp parallel num_threads(threads)
    for (Index top = 0; top < rows; top += slab_rows) {
        for (Index k = 0; k < depth; k += slab_depth) {
            Index height = least(slab_rows, rows - top), run = least(slab_depth, depth - k);
            Index row_blocks = pieces(height, BLOCK_ROWS), packed = -1;
            Index in_place = std::is_same_v<T, float> && a.column_stride == 1 ? height / TILE_ROWS * TILE_ROWS : 0;
#pragma omp single nowait
            tasks.deal(row_blocks * pieces(columns, block_columns));
#pragma omp for schedule(dynamic)
            for (Index row = in_place; row < height; row += BLOCK_ROWS)
                pack<TILE_ROWS>(slab + row * run, a.at(top + row, k), a.row_stride, a.column_stride,
                                least(BLOCK_ROWS, height - row), run);

            static thread_local Scratch own(BLOCK_DEPTH, BLOCK_COLUMNS);
            float* block = own.data;
#pragma omp for schedule(static, 1)
            for (Index thread = 0; thread < threads; ++thread) tasks.take(thread, [&](Index task) {
                Index column = task / row_blocks * block_columns, width = least(block_columns, columns - column);
                if (std::exchange(packed, column) != column)
                    pack<TILE_COLUMNS>(block, b.at(k, column), b.column_stride, b.row_stride, width, run);
                Index row = task % row_blocks * BLOCK_ROWS;
                for (Index i = row; i < least(row + BLOCK_ROWS, height); i += TILE_ROWS) {
                    auto tile = i < in_place ? product_tile<false> : product_tile<true>;
                    const float* panel = i < in_place ? (const float*)a.at(top + i, k) : slab + i * run;
                    for (Index j = 0; j < width; j += TILE_COLUMNS)
                        tile(panel, a.row_stride, block + j * run, run, c + (top + i) * columns + column + j, columns,
                             least(TILE_ROWS, height - i), least(TILE_COLUMNS, width - j), accumulate || k > 0);
                }
            });
        }
    }
}

}  // namespace
