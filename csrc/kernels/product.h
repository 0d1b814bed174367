// A blocked matrix product for processors that torch's libraries serve badly. Operands are packed a block at a
// time, so bfloat16 costs no copy of a whole weight, and sums are added straight into an fp32 gradient.
//
// A thread packs a block of one operand into its L2 and runs a slab of the other past it, a panel at a time. The
// slab stays in L3. It is usually of `a`, which is packed once for all threads unless its rows are runs of words.
#pragma once

#include "packing.h"
#include "tasks.h"
#include "tiles.h"

namespace {

constexpr Index SLAB_LINES = 384 * TILE_ROWS, PACKED_ROWS = 16 * TILE_ROWS;
constexpr Index BLOCK_WORDS = 576 * (LANES == 16 ? 192 : 160), TASK_MULTIPLICATIONS = 1 << 20;
// The words that one pass sums over. Between passes a bfloat16 result waits in fp32, so pairs go further.
template <class T>
constexpr Index PASS_WORDS = PER_WORD<T> == 2 ? 1536 : 576;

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
inline Index even_piece(Index size, Index limit, Index unit) {
    return round_up(pieces(size, pieces(size, limit / unit * unit)), unit);
}

template <class T>
Index pass_words(Index depth) { return even_piece(pieces(depth, PER_WORD<T>), PASS_WORDS<T>, 1); }

inline float* own_block() {
    static thread_local Scratch block(1, BLOCK_WORDS);
    return block.data;
}

template <class T>
float* own_slab() {
    static thread_local Scratch slab(SLAB_LINES, PASS_WORDS<T>);
    return slab.data;
}

// With blocks of `b` and slabs of `a`.
template <class T>
void product_by_columns(Strided<T> a, Strided<T> b, Sums c, Index rows, Index columns, Index depth, bool accumulate,
                        int threads) {
    float* slab = own_slab<T>();
    Index slab_rows = even_piece(rows, SLAB_LINES, TILE_ROWS);
    Index slab_words = pass_words<T>(depth), slab_depth = slab_words * PER_WORD<T>;
    Index block_columns = even_piece(columns, BLOCK_WORDS / slab_words, TILE_COLUMNS);
    Index task_rows = least(round_up(pieces(TASK_MULTIPLICATIONS, slab_words * block_columns), TILE_ROWS), PACKED_ROWS);
    // A bfloat16 result is rounded once, so its sums wait in fp32 between slabs.
    std::unique_ptr<float[]> waiting(c.narrow && slab_depth < depth ? new float[slab_rows * columns] : nullptr);
    Tasks tasks(threads);
#pragma omp parallel num_threads(threads)
    for (Index top = 0; top < rows; top += slab_rows) {
        Sums result = c + top * columns, partial = waiting ? Sums{waiting.get()} : result;
        for (Index k = 0; k < depth; k += slab_depth) {
            Index height = least(slab_rows, rows - top), run = least(slab_depth, depth - k);
            Index per_block = pieces(height, task_rows), words = pieces(run, PER_WORD<T>), packed = -1;
            bool readable = IS_WORDS<T> && a.column_stride == 1 && run % PER_WORD<T> == 0;
            Index in_place = readable ? height / TILE_ROWS * TILE_ROWS : 0;
            Sums from = k > 0 ? partial : accumulate ? result : Sums{}, to = k + run < depth ? partial : result;
#pragma omp single nowait
            tasks.deal(per_block * pieces(columns, block_columns));
#pragma omp for schedule(dynamic)
            for (Index row = in_place; row < height; row += PACKED_ROWS)
                pack<TILE_ROWS>(slab + row * words, a.at(top + row, k), a.row_stride, a.column_stride,
                                least(PACKED_ROWS, height - row), run);

            float* block = own_block();
#pragma omp for schedule(static, 1)
            for (Index thread = 0; thread < threads; ++thread) tasks.take(thread, [&](Index task) {
                Index column = task / per_block * block_columns, width = least(block_columns, columns - column);
                if (std::exchange(packed, column) != column)
                    pack<TILE_COLUMNS>(block, b.at(k, column), b.column_stride, b.row_stride, width, run);
                Index row = task % per_block * task_rows;
                for (Index i = row; i < least(row + task_rows, height); i += TILE_ROWS) {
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

// With blocks of `a`, and all of `b` as each thread's own slab. For the gradient of a tall weight, where `a` is
// large and needs packing: words that one core packs are slow to reach another.
template <class T>
void product_by_rows(Strided<T> a, Strided<T> b, Sums c, Index rows, Index columns, Index depth, bool accumulate,
                     int threads) {
    Index slab_words = pass_words<T>(depth), slab_depth = slab_words * PER_WORD<T>;
    Index block_rows = even_piece(rows, least(BLOCK_WORDS / slab_words, PACKED_ROWS), TILE_ROWS);
    Index per_block = pieces(columns, TILE_COLUMNS);
    Tasks tasks(threads);
    for (Index k = 0; k < depth; k += slab_depth) {
        Index run = least(slab_depth, depth - k), words = pieces(run, PER_WORD<T>);
        Sums from = k > 0 || accumulate ? c : Sums{};
        tasks.deal(pieces(rows, block_rows) * per_block);
#pragma omp parallel for schedule(static, 1) num_threads(threads)
        for (Index thread = 0; thread < threads; ++thread) {
            float *slab = own_slab<T>(), *block = own_block();
            Index packed = -1;
            pack<TILE_COLUMNS>(slab, b.at(k, 0), b.column_stride, b.row_stride, columns, run);
            tasks.take(thread, [&](Index task) {
                Index row = task / per_block * block_rows, height = least(block_rows, rows - row);
                if (std::exchange(packed, row) != row)
                    pack<TILE_ROWS>(block, a.at(row, k), a.row_stride, a.column_stride, height, run);
                Index column = task % per_block * TILE_COLUMNS;
                for (Index i = 0; i < height; i += TILE_ROWS) {
                    Index at = (row + i) * columns + column;
                    product_tile<true, float>(block + i * words, 0, slab + column * words, words, from + at, c + at, columns,
                                              least(TILE_ROWS, height - i), least(TILE_COLUMNS, columns - column));
                }
            });
        }
    }
}

template <class T>
void product(Strided<T> a, Strided<T> b, Sums c, Index rows, Index columns, Index depth, bool accumulate, int threads) {
    if (rows == 0 || columns == 0) return;
    // Both add in the same order, so the choice may depend on the thread count.
    bool tall = columns <= least(rows, SLAB_LINES) && rows >= 2 * PACKED_ROWS * threads;
    auto method = tall && c.wide && a.column_stride != 1 ? product_by_rows<T> : product_by_columns<T>;
    method(a, b, c, rows, columns, depth, accumulate, threads);
}

}  // namespace
