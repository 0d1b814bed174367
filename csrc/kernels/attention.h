// Rotary embedding and causal attention over packed segments, straight from the fused QKV output.
// Scores exist for one block of queries at a time, and only up to the causal edge.
#pragma once

#include "operands.h"
#include "tasks.h"

namespace {

constexpr Index QUERY_BLOCK = 8 * TILE_ROWS;

template <class To, class From>
inline void copy_row(To* to, const From* from, Index width, float scale = 1.0f) {
    sweep(width, LANEWISE(at, n) { store(to + at, load(from + at, n) * scale, n); });
}

inline void add_row(float* to, const float* from, Index width) {
    sweep(width, LANEWISE(at, n) { store(to + at, load(to + at, n) + load(from + at, n), n); });
}

// Rotates a head by the token's angles, or back (direction -1), pairing channel d with d + pairs.
template <class To, class From>
inline void rotate(To* to, const From* from, const AttentionShape& shape, Index token, float direction, float scale) {
    Index half = shape.pairs;
    copy_row(to + 2 * half, from + 2 * half, shape.width - 2 * half, scale);
    sweep(half, LANEWISE(at, n) {
        Vec cos = load(shape.cos + token * half + at, n) * scale;
        Vec sin = load(shape.sin + token * half + at, n) * (direction * scale);
        Vec first = load(from + at, n), second = load(from + half + at, n);
        store(to + at, first * cos - second * sin, n);
        store(to + half + at, second * cos + first * sin, n);
    });
}

// Tokens lie far apart, so the processor does not foresee the next one.
template <class T>
inline void prefetch_row(const T* row, Index width) {
    for (Index at = 0; at < width; at += 64 / sizeof(T)) __builtin_prefetch(row + at);
}

// One thread's view of one KV group in one segment: rotated keys and values, the prefix first.
template <class T>
struct Keys {
    const AttentionShape& shape;
    const T* qkv;
    Index heads, width, padded_width, capacity;
    float softmax_scale;
    Scratch keys, values, key_columns, queries, scores;
    Words<T> key_words, value_words, block_words, score_words;
    const Segment* segment = nullptr;
    Index group = 0, count = 0;
    Panels key_panels{};

    // Room for the longest segment and a last tile, with rows off a power-of-two stride.
    static Index capacity_for(const AttentionShape& shape) {
        Index most = 0;
        for (const Segment* s = shape.segments; s < shape.segments + shape.segment_count; ++s)
            most = std::max(most, s->prefix_length + s->length);
        return round_up(most, std::max<Index>(32, TILE_COLUMNS)) + 16;
    }

    Keys(const AttentionShape& shape, const T* qkv)
        : shape(shape), qkv(qkv), heads(shape.groups * shape.heads_per_group), width(shape.width),
          padded_width(round_up(width, LANES)), capacity(capacity_for(shape)),
          softmax_scale(1.0f / std::sqrt(static_cast<float>(width))), keys(capacity, padded_width),
          values(capacity, padded_width), key_columns(capacity, width), queries(QUERY_BLOCK, padded_width),
          scores(QUERY_BLOCK, capacity), key_words(capacity, padded_width), value_words(capacity, padded_width),
          block_words(QUERY_BLOCK, padded_width), score_words(QUERY_BLOCK, capacity) {}

    // Returns whether these keys were not here already.
    bool select(const Segment* wanted, Index wanted_group) {
        if (segment == wanted && group == wanted_group) return false;
        segment = wanted, group = wanted_group, count = segment->prefix_length + segment->length;
        for (Index key = 0; key < count; ++key) {
            prefetch_row(qkv + offset(token_of(least(key + 4, count - 1)), shape.heads_per_group), 2 * width);
            const T* stored = qkv + offset(token_of(key), shape.heads_per_group);
            rotate(keys.row(key), stored, shape, token_of(key), 1, 1);
            copy_row(values.row(key), stored + width, width);
        }
        key_panels = transposed(keys, key_words, key_columns);
        return true;
    }

    Panels transposed(Matrix rows, Words<T>& words, Matrix to) {
        return transpose_into(to, words.along_rows(rows, count, width), count, width / PER_WORD<T>);
    }

    // to[rows, keys] = block[rows, width] columns[width, keys]
    void spread(Matrix block, Panels columns, Matrix to, Index rows, Index keys) {
        multiply<T, false>(block_words.along_rows(block, rows, width), columns, to, rows, keys, width);
    }

    // to[rows, width] = weights[rows, keys] by_key[keys, width]
    void mix(Matrix weights, Panels by_key, Matrix to, Index rows, Index keys) {
        multiply<T, false>(score_words.along_rows(weights, rows, keys), by_key, to, rows, padded_width, keys);
    }

    // to[keys, width] += transposed weights[rows, keys] block[rows, width]
    void gather(Matrix weights, Matrix block, Matrix to, Index rows, Index keys) {
        multiply<T, true>(score_words.down_columns(weights, rows, round_up(keys, TILE_ROWS)).transposed(),
                          panels(block_words.down_columns(block, rows, padded_width)), to, keys, padded_width, rows);
    }

    Index token_of(Index key) const {
        return key < segment->prefix_length ? segment->prefix_start + key : segment->start + key - segment->prefix_length;
    }

    Index offset(Index token, Index slot) const {
        return ((token * shape.groups + group) * (shape.heads_per_group + 2) + slot) * width;
    }

    // Fills `scores` for each block of a head's queries, then calls body(first token, rows, keys that the first
    // row sees, keys that the block sees). Scratch rows past `rows` hold stale values, which nothing may keep.
    template <class Body>
    void for_each_block(Index head, Body body) {
        for (Index begin = 0; begin < segment->length; begin += QUERY_BLOCK) {
            Index rows = least(QUERY_BLOCK, segment->length - begin), slot = head % shape.heads_per_group;
            Index token = segment->start + begin, before = segment->prefix_length + begin;
            for (Index i = 0; i < rows; ++i) {
                prefetch_row(qkv + offset(least(token + i + 8, shape.tokens - 1), slot), width);
                rotate(queries.row(i), qkv + offset(token + i, slot), shape, token + i, 1, softmax_scale);
            }
            spread(queries, key_panels, scores, rows, before + rows);
            body(token, rows, before + 1, before + rows);
        }
    }
};

template <class T>
void attend(Keys<T>& k, Panels values, Index head, Matrix mixed, T* out, float* lse) {
    k.for_each_block(head, [&](Index token, Index rows, Index first_visible, Index keys) {
        float sums[QUERY_BLOCK];
        for (Index i = 0; i < rows; ++i) {
            float* row = k.scores.row(i);
            Index visible = first_visible + i, padded = round_up(keys, LANES);
            std::fill(row + visible, row + padded, -INF);
            float top = row_maximum(row, padded);
            sums[i] = exp_in_place(row, padded, top);
            lse[(token + i) * k.heads + head] = top + std::log(sums[i]);
            prefetch_row(out + ((token + i) * k.heads + head) * k.width, k.width);
        }
        k.mix(k.scores, values, mixed, rows, keys);
        for (Index i = 0; i < rows; ++i)
            copy_row(out + ((token + i) * k.heads + head) * k.width, mixed.row(i), k.width, 1.0f / sums[i]);
    });
}

template <class T>
void attention(const AttentionShape& shape, const T* qkv, T* out, float* lse, int threads) {
    Index per_group = shape.heads_per_group, count = shape.segment_count;
    Tasks tasks(threads);
    tasks.deal(shape.groups * count * per_group);  // neighbouring tasks share their keys
#pragma omp parallel for schedule(static, 1) num_threads(threads)
    for (Index thread = 0; thread < threads; ++thread) {
        Keys<T> k(shape, qkv);
        Scratch mixed(QUERY_BLOCK, k.padded_width);
        Panels values{};
        tasks.take(thread, [&](Index task) {
            if (k.select(shape.segments + task / per_group % count, task / per_group / count))
                values = panels(k.value_words.down_columns(k.values, k.count, k.padded_width));
            attend(k, values, k.group * per_group + task % per_group, mixed, out, lse);
        });
    }
}

// One thread's backward pass.
template <class T>
struct Backward : Keys<T> {
    const T *out, *dout;
    const float* lse;
    Scratch value_columns, dscores, dkeys, dvalues, dmixed, dqueries;
    Panels value_panels{}, key_rows{};

    Backward(const AttentionShape& shape, const T* qkv, const T* out, const float* lse, const T* dout)
        : Keys<T>(shape, qkv), out(out), dout(dout), lse(lse), value_columns(this->capacity, this->width),
          dscores(QUERY_BLOCK, this->capacity), dkeys(this->capacity, this->padded_width),
          dvalues(this->capacity, this->padded_width), dmixed(QUERY_BLOCK, this->padded_width),
          dqueries(QUERY_BLOCK, this->padded_width) {}

    // Writes the head's query gradient, and adds its key and value gradients to dkv[token, 2, width].
    void run(const Segment* segment, Index head, T* dqkv, float* dkv) {
        Keys<T>& k = *this;
        Index width = k.width, per_group = k.shape.heads_per_group;
        if (k.select(segment, head / per_group)) {
            value_panels = k.transposed(k.values, k.value_words, value_columns);
            key_rows = panels(k.key_words.down_columns(k.keys, k.count, k.padded_width));
        }
        for (Matrix sums : {Matrix(dkeys), Matrix(dvalues)}) std::fill(sums.data, sums.row(k.count), 0.0f);
        k.for_each_block(head, [&](Index token, Index rows, Index first_visible, Index keys) {
            auto slot = [&](Index i) { return (token + i) * k.heads + head; };
            for (Index i = 0; i < rows; ++i) prefetch_row(dout + slot(i) * width, width);
            for (Index i = 0; i < rows; ++i) copy_row(dmixed.row(i), dout + slot(i) * width, width);
            for (Index i = 0; i < rows; ++i) prefetch_row(out + slot(i) * width, width);
            k.spread(dmixed, value_panels, dscores, rows, keys);
            for (Index i = 0; i < rows; ++i) {
                float *row = k.scores.row(i), *drow = dscores.row(i), shift = lse[slot(i)];
                Index visible = first_visible + i;
                Vec dot{};
                sweep(width, LANEWISE(at, n) { dot += load(dmixed.row(i) + at, n) * load(out + slot(i) * width + at, n); });
                float mean = sum_lanes(dot);
                for (Index at = 0; at < visible; at += LANES) {
                    Vec probability = exp(load(row + at) - shift);
                    store(row + at, probability);
                    store(drow + at, probability * (load(drow + at) - mean));
                }
                for (float* hidden : {row, drow}) std::fill(hidden + visible, hidden + round_up(keys, TILE_ROWS), 0.0f);
                prefetch_row(dqkv + k.offset(token + i, head % per_group), width);
            }
            k.gather(k.scores, dmixed, dvalues, rows, keys);
            k.gather(dscores, k.queries, dkeys, rows, keys);
            k.mix(dscores, key_rows, dqueries, rows, keys);
            for (Index i = 0; i < rows; ++i)
                rotate(dqkv + k.offset(token + i, head % per_group), dqueries.row(i), k.shape, token + i, -1, k.softmax_scale);
        });
        for (Index key = 0; key < k.count; ++key) {
            add_row(dkv + k.token_of(key) * 2 * width, dkeys.row(key), width);
            add_row(dkv + k.token_of(key) * 2 * width + width, dvalues.row(key), width);
        }
    }
};

template <class T>
void attention_backward(const AttentionShape& shape, const T* qkv, const T* out, const float* lse, const T* dout,
                        T* dqkv, int threads) {
    Index per_group = shape.heads_per_group, heads = shape.groups * per_group, width = shape.width;
    Index count = shape.segment_count;
    std::unique_ptr<float[]> storage(new float[heads * shape.tokens * 2 * width]);
    auto dkv = [&](Index head, Index token) { return storage.get() + (head * shape.tokens + token) * 2 * width; };
    Tasks tasks(threads);
    tasks.deal(shape.groups * count * per_group);
#pragma omp parallel for schedule(static, 1) num_threads(threads)
    for (Index thread = 0; thread < threads; ++thread) {
        Backward<T> backward(shape, qkv, out, lse, dout);
        // One task takes a segment and those that borrow its keys, so no two tasks add to the same gradient.
        tasks.take(thread, [&](Index task) {
            const Segment* segment = shape.segments + task / per_group % count;
            Index head = task / per_group / count * per_group + task % per_group;
            if (segment->prefix_length) return;
            do {
                std::fill(dkv(head, segment->start), dkv(head, segment->start + segment->length), 0.0f);
                backward.run(segment, head, dqkv, dkv(head, 0));
            } while (++segment < shape.segments + count && segment->prefix_length);
        });
    }
#pragma omp parallel for num_threads(threads)
    for (Index token = 0; token < shape.tokens; ++token) {
        for (Index group = 0; group < shape.groups; ++group) {
            float* sum = dkv(group * per_group, token);
            for (Index head = 1; head < per_group; ++head) add_row(sum, dkv(group * per_group + head, token), 2 * width);
            T* dkey = dqkv + ((token * shape.groups + group) * (per_group + 2) + per_group) * width;
            rotate(dkey, sum, shape, token, -1, 1);
            copy_row(dkey + width, sum + width, width);
        }
    }
}

}  // namespace
