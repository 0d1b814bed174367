// A blocked matrix product for processors that torch's libraries serve badly. Operands are packed a block at a
// time, so bfloat16 costs no copy of a whole weight, and sums are added straight into an fp32 gradient.
//
// A thread packs a block of `b` into its L2 and runs a slab of `a` past it, a panel at a time. The slab stays in
// L3. Unless its rows are runs of words already, it is packed too, once for all threads.
#pragma once

#include "packing.h"
#include "tasks.h"
#include "tiles.h"

namespace {

constexpr Index SLAB_ROWS = 384 * TILE_ROWS, BLOCK_ROWS = 16 * TILE_ROWS, BLOCK_WORDS = 576;
constexpr Index BLOCK_COLUMNS = LANES == 16 ? 192 : 160;

// Calls body with the sums' pointer, if they exist.
template <class Body>
__attribute__((always_inline)) inline void visit(Sums sums, Body body) {
    if (sums.wide) body(sums.wide);
    else if (sums.narrow) body(sums.narrow);
}
#define EITHER_TYPE(c) [&](auto* c) __attribute__((always_inline))

inline Sums operator+(Sums sums, Index offset) {
    return {sums.wide ? sums.wide + offset : nullptr, sums.narrow ? sums.narrow + offset : nullptr};
}

// to = from + a b. Not inlined, or the compiler spills accumulators.
template <bool packed, class T>
__attribute__((noinline)) void product_tile(const T* a, Index a_stride, const float* b, Index words, Sums from, Sums to,
                                            Index stride, Index rows, Index columns) {
    visit(from.wide ? from : to, EITHER_TYPE(c) {
        for (Index r = 0; r < rows; ++r)
            for (Index at = columns - 1; at >= 0; at -= 64 / sizeof *c) __builtin_prefetch(c + r * stride + at, 1);
    });
    with_tile(columns, TILEWISE(tile) {
#pragma GCC unroll 4
        for (Index k = 0; k < words; ++k, a += packed ? TILE_ROWS : PER_WORD<T>, b += TILE_COLUMNS)
            tile.add_outer(a, packed ? 1 : a_stride, b);
        if (rows == TILE_ROWS && columns == tile.COLUMNS) {
            visit(from, EITHER_TYPE(c) { tile.each(CELLWISE(r, at, sum) { sum += load(c + r * stride + at); }); });
            return visit(to, EITHER_TYPE(c) { tile.each(CELLWISE(r, at, sum) { store(c + r * stride + at, sum); }); });
        }
        float sums[TILE_ROWS][TILE_COLUMNS];
        tile.each(CELLWISE(r, at, sum) { store(sums[r] + at, sum); });
        for (Index r = 0; r < rows; ++r) sweep(columns, LANEWISE(at, n) {
            Vec sum = load(sums[r] + at, n);
            visit(from, EITHER_TYPE(c) { sum += load(c + r * stride + at, n); });
            visit(to, EITHER_TYPE(c) { store(c + r * stride + at, sum, n); });
        });
    });
}

// The size of the fewest equal pieces, each a multiple of `unit` and at most `limit`.
inline Index even_piece(Index size, Index limit, Index unit) { return round_up(pieces(size, pieces(size, limit)), unit); }

template <class T>
void product(Strided<T> a, Strided<T> b, Sums c, Index rows, Index columns, Index depth, bool accumulate, int threads) {
    if (rows == 0 || columns == 0) return;
    static thread_local Scratch shared(SLAB_ROWS, BLOCK_WORDS);
    float* slab = shared.data;
    Index slab_rows = even_piece(rows, SLAB_ROWS, TILE_ROWS);
    Index slab_words = even_piece(pieces(depth, PER_WORD<T>), BLOCK_WORDS, 1), slab_depth = slab_words * PER_WORD<T>;
    Index block_columns = even_piece(columns, BLOCK_COLUMNS * (BLOCK_WORDS / slab_words), TILE_COLUMNS);
    // A bfloat16 result is rounded once, so its sums wait in fp32 between slabs.
    std::unique_ptr<float[]> waiting(c.narrow && slab_depth < depth ? new float[slab_rows * columns] : nullptr);
    Tasks tasks(threads);
#pragma omp parallel num_threads(threads)
    for (Index top = 0; top < rows; top += slab_rows) {
        Sums result = c + top * columns, partial = waiting ? Sums{waiting.get()} : result;
        for (Index k = 0; k < depth; k += slab_depth) {
            Index height = least(slab_rows, rows - top), run = least(slab_depth, depth - k);
            Index row_blocks = pieces(height, BLOCK_ROWS), words = pieces(run, PER_WORD<T>), packed = -1;
            bool readable = IS_WORDS<T> && a.column_stride == 1 && run % PER_WORD<T> == 0;
            Index in_place = readable ? height / TILE_ROWS * TILE_ROWS : 0;
            Sums from = k > 0 ? partial : accumulate ? result : Sums{}, to = k + run < depth ? partial : result;
#pragma omp single nowait
            tasks.deal(row_blocks * pieces(columns, block_columns));
#pragma omp for schedule(dynamic)
            for (Index row = in_place; row < height; row += BLOCK_ROWS)
                pack<TILE_ROWS>(slab + row * words, a.at(top + row, k), a.row_stride, a.column_stride,
                                least(BLOCK_ROWS, height - row), run);

            static thread_local Scratch own(BLOCK_WORDS, BLOCK_COLUMNS);
            float* block = own.data;
#pragma omp for schedule(static, 1)
            for (Index thread = 0; thread < threads; ++thread) tasks.take(thread, [&](Index task) {
                Index column = task / row_blocks * block_columns, width = least(block_columns, columns - column);
                if (std::exchange(packed, column) != column)
                    pack<TILE_COLUMNS>(block, b.at(k, column), b.column_stride, b.row_stride, width, run);
                Index row = task % row_blocks * BLOCK_ROWS;
                for (Index i = row; i < least(row + BLOCK_ROWS, height); i += TILE_ROWS) {
                    for (Index j = 0; j < width; j += TILE_COLUMNS) {
                        auto tile = [&](auto kernel, auto* panel) {
                            Index at = i * columns + column + j;
                            kernel(panel, a.row_stride, block + j * words, words, from + at, to + at, columns,
                                   least(TILE_ROWS, height - i), least(TILE_COLUMNS, width - j));
                        };
                        if (i >= in_place) tile(product_tile<true, float>, slab + i * words);
                        else if constexpr (IS_WORDS<T>) tile(product_tile<false, T>, a.at(top + i, k));
                    }
                }
            });
        }
    }
}

}  // namespace
