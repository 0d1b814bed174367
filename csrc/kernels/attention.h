// Rotary embedding and causal attention over packed segments, straight from the fused QKV output.
// Scores exist for one block of queries at a time, and only up to the causal edge.
#pragma once

#include "tiles.h"

namespace {

constexpr Index QUERY_BLOCK = 8 * TILE_ROWS;

// The right operand of a product: element (k, j) of panel p is data[p * panel_stride + k * row_stride + j].
struct Panels {
    float* data;
    Index row_stride, panel_stride;
};

inline Panels panels(Matrix matrix) { return {matrix.data, matrix.row_stride, TILE_COLUMNS}; }

// c[rows, columns] (+)= a[rows, depth] b[depth, columns], in whole tiles.
template <bool accumulate>
void multiply(Matrix a, Panels b, Matrix c, Index rows, Index columns, Index depth) {
    for (Index j = 0; j < columns; j += TILE_COLUMNS) {
        for (Index i = 0; i < rows; i += TILE_ROWS) {
            Vec low[TILE_ROWS], high[TILE_ROWS];
#pragma GCC unroll 6
            for (int r = 0; r < TILE_ROWS; ++r) {
                low[r] = accumulate ? load(c.row(i + r) + j) : Vec{};
                high[r] = accumulate ? load(c.row(i + r) + j + LANES) : Vec{};
            }
            const float *left = a.row(i), *right = b.data + j / TILE_COLUMNS * b.panel_stride;
            for (Index k = 0; k < depth; ++k, left += a.column_stride, right += b.row_stride)
                add_outer(low, high, left, a.row_stride, right);
#pragma GCC unroll 6
            for (int r = 0; r < TILE_ROWS; ++r) {
                store(c.row(i + r) + j, low[r]);
                store(c.row(i + r) + j + LANES, high[r]);
            }
        }
    }
}

// Writes the transpose of rows [count, width] as panels of TILE_COLUMNS keys.
inline Panels transpose_into(Matrix to, Matrix rows, Index count, Index width) {
    Panels result{to.data, TILE_COLUMNS, TILE_COLUMNS * width};
    for (Index key = 0; key < count; ++key) {
        float* column = to.data + key / TILE_COLUMNS * result.panel_stride + key % TILE_COLUMNS;
        for (Index d = 0; d < width; ++d) column[d * TILE_COLUMNS] = rows.row(key)[d];
    }
    return result;
}

template <class To, class From>
inline void copy_row(To* to, const From* from, Index width, float scale = 1.0f) {
    sweep(width, LANEWISE(at, n) { store(to + at, load(from + at, n) * scale, n); });
}

// Rotates a head by the token's angles, or back (direction -1), pairing channel d with d + width / 2.
template <class To, class From>
inline void rotate(To* to, const From* from, const AttentionShape& shape, Index token, float direction, float scale) {
    Index half = shape.width / 2;
    sweep(half, LANEWISE(at, n) {
        Vec cos = load(shape.cos + token * half + at, n) * scale;
        Vec sin = load(shape.sin + token * half + at, n) * (direction * scale);
        Vec first = load(from + at, n), second = load(from + half + at, n);
        store(to + at, first * cos - second * sin, n);
        store(to + half + at, second * cos + first * sin, n);
    });
}

// One query head's view of one segment: its rotated keys and its values, the prefix first.
template <class T>
struct HeadSegment {
    const AttentionShape& shape;
    const T* qkv;
    Segment segment;
    Index head, heads, width, padded_width, key_count, capacity;
    float softmax_scale;
    Scratch keys, values, key_columns, queries, scores;
    Panels key_panels;

    HeadSegment(const AttentionShape& shape, const T* qkv, Segment segment, Index head)
        : shape(shape), qkv(qkv), segment(segment), head(head), heads(shape.groups * shape.heads_per_group),
          width(shape.width), padded_width(round_up(width, TILE_COLUMNS)),
          key_count(segment.prefix_length + segment.length),
          capacity(round_up(key_count, 32) + 16),  // room for a last tile, and rows off a power-of-two stride
          softmax_scale(1.0f / std::sqrt(static_cast<float>(width))), keys(capacity, padded_width),
          values(capacity, padded_width), key_columns(capacity, width), queries(QUERY_BLOCK, padded_width),
          scores(QUERY_BLOCK, capacity) {
        for (Index key = 0; key < key_count; ++key) {
            const T* stored = qkv + offset(key_token(key), shape.heads_per_group);
            rotate(keys.row(key), stored, shape, key_token(key), 1, 1);
            copy_row(values.row(key), stored + width, width);
        }
        key_panels = transpose_into(key_columns, keys, key_count, width);
    }

    Index key_token(Index key) const {
        return key < segment.prefix_length ? segment.prefix_start + key : segment.start + key - segment.prefix_length;
    }

    Index offset(Index token, Index slot) const {
        return ((token * shape.groups + head / shape.heads_per_group) * (shape.heads_per_group + 2) + slot) * width;
    }

    // Fills `scores` for each block of queries, then calls body(first token, rows, keys that the first row
    // sees, keys that the block sees). Scratch rows past `rows` hold stale values, which nothing may keep.
    template <class Body>
    void for_each_block(Body body) {
        for (Index begin = 0; begin < segment.length; begin += QUERY_BLOCK) {
            Index rows = least(QUERY_BLOCK, segment.length - begin);
            Index token = segment.start + begin, before = segment.prefix_length + begin;
            for (Index i = 0; i < rows; ++i) {
                const T* query = qkv + offset(token + i, head % shape.heads_per_group);
                rotate(queries.row(i), query, shape, token + i, 1, softmax_scale);
            }
            multiply<false>(queries, key_panels, scores, rows, before + rows, width);
            body(token, rows, before + 1, before + rows);
        }
    }
};

template <class T>
void attend(HeadSegment<T>& h, T* out, float* lse) {
    Scratch mixed(QUERY_BLOCK, h.padded_width);
    h.for_each_block([&](Index token, Index rows, Index first_visible, Index keys) {
        float sums[QUERY_BLOCK];
        for (Index i = 0; i < rows; ++i) {
            float* row = h.scores.row(i);
            Index visible = first_visible + i;
            float top = row_maximum(row, visible);
            sums[i] = exp_in_place(row, visible, top);
            std::memset(row + visible, 0, sizeof(float) * (keys - visible));
            lse[(token + i) * h.heads + h.head] = top + std::log(sums[i]);
        }
        multiply<false>(h.scores, panels(h.values), mixed, rows, h.padded_width, keys);
        for (Index i = 0; i < rows; ++i)
            copy_row(out + ((token + i) * h.heads + h.head) * h.width, mixed.row(i), h.width, 1.0f / sums[i]);
    });
}

template <class T>
void attention(const AttentionShape& shape, const T* qkv, T* out, float* lse, int threads) {
    Index heads = shape.groups * shape.heads_per_group;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Index task = 0; task < shape.segment_count * heads; ++task) {
        HeadSegment<T> h(shape, qkv, shape.segments[task / heads], task % heads);
        attend(h, out, lse);
    }
}

// Writes this head's query gradient, and adds its key and value gradients to dkv[token, head, 2, width].
template <class T>
void attend_backward(HeadSegment<T>& h, const T* out, const float* lse, const T* dout, T* dqkv, float* dkv) {
    Scratch value_columns(h.capacity, h.width), dscores(QUERY_BLOCK, h.capacity);
    Scratch dkeys(h.capacity, h.padded_width), dvalues(h.capacity, h.padded_width);
    Scratch dmixed(QUERY_BLOCK, h.padded_width), dqueries(QUERY_BLOCK, h.padded_width);
    Panels value_panels = transpose_into(value_columns, h.values, h.key_count, h.width);
    h.for_each_block([&](Index token, Index rows, Index first_visible, Index keys) {
        auto slot = [&](Index i) { return (token + i) * h.heads + h.head; };
        for (Index i = 0; i < rows; ++i) copy_row(dmixed.row(i), dout + slot(i) * h.width, h.width);
        multiply<false>(dmixed, value_panels, dscores, rows, keys, h.width);
        for (Index i = 0; i < rows; ++i) {
            float *row = h.scores.row(i), *drow = dscores.row(i), shift = lse[slot(i)];
            Index visible = first_visible + i;
            Vec dot{};
            sweep(h.width, LANEWISE(at, n) { dot += load(dmixed.row(i) + at, n) * load(out + slot(i) * h.width + at, n); });
            float mean = sum_lanes(dot);
            for (Index at = 0; at < visible; at += LANES) {
                Vec probability = exp(load(row + at) - shift);
                store(row + at, probability);
                store(drow + at, probability * (load(drow + at) - mean));
            }
            std::memset(row + visible, 0, sizeof(float) * (round_up(keys, TILE_ROWS) - visible));
            std::memset(drow + visible, 0, sizeof(float) * (round_up(keys, TILE_ROWS) - visible));
        }
        multiply<true>(h.scores.transposed(), panels(dmixed), dvalues, keys, h.padded_width, rows);
        multiply<true>(dscores.transposed(), panels(h.queries), dkeys, keys, h.padded_width, rows);
        multiply<false>(dscores, panels(h.keys), dqueries, rows, h.padded_width, keys);
        for (Index i = 0; i < rows; ++i) {
            T* dquery = dqkv + h.offset(token + i, h.head % h.shape.heads_per_group);
            rotate(dquery, dqueries.row(i), h.shape, token + i, -1, h.softmax_scale);
        }
    });
    for (Index key = 0; key < h.key_count; ++key) {
        float* sum = dkv + (h.key_token(key) * h.heads + h.head) * 2 * h.width;
        sweep(h.width, LANEWISE(at, n) {
            store(sum + at, load(sum + at, n) + load(dkeys.row(key) + at, n), n);
            store(sum + h.width + at, load(sum + h.width + at, n) + load(dvalues.row(key) + at, n), n);
        });
    }
}

template <class T>
void attention_backward(const AttentionShape& shape, const T* qkv, const T* out, const float* lse, const T* dout,
                        T* dqkv, int threads) {
    Index per_group = shape.heads_per_group, heads = shape.groups * per_group, width = shape.width;
    Scratch dkv(shape.tokens * heads, 2 * width);
    // One task takes a segment and those that borrow its keys, so no two tasks add to the same gradient.
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Index task = 0; task < shape.segment_count * heads; ++task) {
        Index index = task / heads;
        if (shape.segments[index].prefix_length) continue;
        do {
            HeadSegment<T> h(shape, qkv, shape.segments[index], task % heads);
            attend_backward(h, out, lse, dout, dqkv, dkv.data);
        } while (++index < shape.segment_count && shape.segments[index].prefix_length);
    }
#pragma omp parallel for num_threads(threads)
    for (Index group = 0; group < shape.tokens * shape.groups; ++group) {
        float* sum = dkv.row(group * per_group);
        for (Index head = 1; head < per_group; ++head)
            sweep(2 * width, LANEWISE(at, n) { store(sum + at, load(sum + at, n) + load(sum + head * 2 * width + at, n), n); });
        T* dkey = dqkv + (group * (per_group + 2) + per_group) * width;
        rotate(dkey, sum, shape, group / shape.groups, -1, 1);
        copy_row(dkey + width, sum + width, width);
    }
}

}  // namespace
