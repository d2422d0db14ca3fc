// Attention over a prefix tree and its gradient, in float32, without storing the scores (FlashAttention's method).
//
// Tokens lie in one row, depth first. Query i sees key j if j ≤ i < ends[j], and j is within the window. A block of
// queries visits only the panels of keys that some query of it sees.
#include "strided.h"
#include "threads.h"

namespace tree_blocks {

constexpr Index kQueries = 48, kKeys = 256, kLargestHead = 256;
constexpr Index kScoreStride = kKeys + 16;
constexpr float kHidden = -1e30f;  // finite, so that a query that sees no key of a span needs no special case

// `structures.py` mirrors it. Queries and outputs are [tokens, heads, size], and keys and values have `key_heads`.
struct Tree {
    const float *query, *key, *value;
    const int32_t *ends, *positions;  // both are padded with zeros to a multiple of 32
    float *output, *lse;              // lse, [tokens, heads], is the log-sum-exp of a query's scores
    Word* scratch;                    // room for 3·key_heads + 2·heads tables, or the first 2·key_heads in a forward pass
    Index tokens, heads, key_heads, size, window;
    double scale;

    Index padded() const { return round_up(tokens, kPanel); }
    Index work() const { return tokens * kKeys * heads * size; }
    Index offset(Index token, Index head) const { return (token * heads + head) * size; }
    Index key_head(Index head) const { return head / (heads / key_heads); }
    Word* table(Index index) const { return scratch + index * padded() * round_up(size, kPanel); }
};

// Packs one head of keys or values with a token per column, to be multiplied with rows of `size` values.
inline void pack_by_token(const Tree& t, const float* head, Word* table) {
    for (Index first = 0; first < t.tokens; first += kPanel) {
        auto row_at = [&](Index i) { return head + (first + i) * t.key_heads * t.size; };
        pack_panel<float>(row_at, t.tokens - first, t.size, table + first * t.size);
    }
}

// Packs one head of keys or values with a channel per column, to be multiplied with rows of weights over tokens.
inline void pack_by_channel(const Tree& t, const float* head, Word* table) {
    for (Index first = 0; first < t.size; first += kPanel) {
        pack_transposed_panel<float>(head + first, t.key_heads * t.size, t.size - first, t.tokens, table + first * t.padded());
    }
}

// Up to kQueries consecutive queries of one head.
struct Block {
    const Tree& t;
    Index first, count;

    // Calls body(start, stop) for each run of at most kKeys keys that the block sees. A run starts at a panel.
    template <class Body>
    void for_each_span(Body body) const {
        int32_t shallowest = t.positions[first];
        for (Index i = 1; i < count; i++) shallowest = min(shallowest, t.positions[first + i]);
        auto is_seen = [&](Index panel) {
            bool seen = false;
            for (Index j = panel; j < panel + kPanel; j++) seen |= (t.ends[j] > first) & (shallowest - t.positions[j] < t.window);
            return seen;
        };
        for (Index start = 0, stop; start < first + count; start = max(stop, start + kPanel)) {
            for (stop = start; stop < min(first + count, start + kKeys) && is_seen(stop);) stop += kPanel;
            if (stop > start) body(start, min(stop, first + count));
        }
    }

    // Returns which of the keys from `key` on a query of the block sees.
    INLINE Ints sees(Index row, Index key) const {
        const int32_t query = first + row;
        return (lane_numbers() + int32_t(key) <= query) & (load_bits<Ints>(t.ends + key) > query) &
               (t.positions[query] - load_bits<Ints>(t.positions + key) < int32_t(t.window));
    }

    // Writes the dot products of the block's rows with a span of a table that was packed by token.
    void score(const float* rows, const Word* table, Index start, Index stop, float* scores) const {
        for (Index key = start; key < stop; key += kPanel) {
            const Word* panel = table + key * t.size;
            multiply_panel<float>({rows, t.heads * t.size, panel, t.size, scores + key - start, kScoreStride, kPanel, false, panel}, count);
        }
    }

    // Adds weighted sums over a span of a table that was packed by channel to the block's rows.
    void add_weighted(const float* weights, const Word* table, Index start, Index stop, float* rows) const {
        for (Index channel = 0; channel < t.size; channel += kPanel) {
            const Word* panel = table + channel * t.padded() + start * kPanel;
            multiply_panel<float>({weights, kScoreStride, panel, stop - start, rows + channel, t.heads * t.size, t.size - channel, true, panel}, count);
        }
    }
};

inline void scale_row(float* row, Index size, float factor) {
    for (Index i = 0; i < size; i += kLanes) store(row + i, load(row + i, size - i) * factor, size - i);
}

inline void attend(const Block& block, Index head) {
    const Tree& t = block.t;
    const float scale = t.scale;
    const Index stride = t.heads * t.size;
    float *output = t.output + t.offset(block.first, head), tops[kQueries], sums[kQueries] = {};
    alignas(kCacheLine) float scores[kQueries * kScoreStride];
    for (Index row = 0; row < block.count; row++) {
        tops[row] = kHidden / 2;
        std::memset(output + row * stride, 0, t.size * sizeof(float));
    }
    block.for_each_span([&](Index start, Index stop) {
        block.score(t.query + t.offset(block.first, head), t.table(2 * t.key_head(head)), start, stop, scores);
        for (Index row = 0; row < block.count; row++) {
            float* own = scores + row * kScoreStride;
            Floats largest = broadcast(tops[row]), sum{};
            for (Index i = 0; i < stop - start; i += kLanes) {
                const Floats score = block.sees(row, start + i) ? load(own + i) * scale : broadcast(kHidden);
                store(own + i, score);
                largest = max(largest, score);
            }
            const float top = max_lanes(largest), decay = exp(broadcast(tops[row] - top))[0];
            for (Index i = 0; i < stop - start; i += kLanes) {
                const Floats weight = exp(load(own + i) - top);
                store(own + i, weight);
                sum += weight;
            }
            tops[row] = top;
            sums[row] = sums[row] * decay + sum_lanes(sum);
            scale_row(output + row * stride, t.size, decay);
        }
        block.add_weighted(scores, t.table(2 * t.key_head(head) + 1), start, stop, output);
    });
    for (Index row = 0; row < block.count; row++) {
        scale_row(output + row * stride, t.size, 1 / sums[row]);
        t.lse[(block.first + row) * t.heads + head] = tops[row] + __builtin_logf(sums[row]);
    }
}

// Writes the block's rows of `grad_query`, and adds to its head's gradients of keys and values, [panels, size, kPanel].
inline void attend_backward(const Block& block, Index head, const float* grad_output, float* grad_query, float* grad_keys,
                            float* grad_values) {
    const Tree& t = block.t;
    const float scale = t.scale;
    const Index stride = t.heads * t.size, offset = t.offset(block.first, head), tables = 3 * t.key_head(head);
    const float *query = t.query + offset, *grad = grad_output + offset;
    alignas(kCacheLine) float scores[kQueries * kScoreStride], grad_scores[kQueries * kScoreStride];
    alignas(kCacheLine) float query_columns[kLargestHead * kQueries], grad_columns[kLargestHead * kQueries];
    alignas(kCacheLine) Word weights_panel[kQueries * kPanel], grad_panel[kQueries * kPanel];
    float along[kQueries];  // grad·output, which the softmax's derivative subtracts
    copy_transposed(query, stride, t.size, block.count, query_columns, kQueries);
    copy_transposed(grad, stride, t.size, block.count, grad_columns, kQueries);
    for (Index row = 0; row < block.count; row++) {
        Floats sum{};
        for (Index i = 0; i < t.size; i += kLanes) {
            sum += load(grad + row * stride + i, t.size - i) * load(t.output + offset + row * stride + i, t.size - i);
        }
        along[row] = sum_lanes(sum);
        std::memset(grad_query + offset + row * stride, 0, t.size * sizeof(float));
    }
    block.for_each_span([&](Index start, Index stop) {
        block.score(query, t.table(tables), start, stop, scores);
        block.score(grad, t.table(tables + 1), start, stop, grad_scores);
        for (Index key = start; key < stop; key += kPanel) {
            for (Index row = 0; row < block.count; row++) {
                const float lse = t.lse[(block.first + row) * t.heads + head];
                UNROLL for (Index i = 0; i < kPanel; i += kLanes) {
                    const Index at = row * kScoreStride + key - start + i;
                    const Floats weight = block.sees(row, key + i) ? exp(load(scores + at) * scale - lse) : Floats{};
                    const Floats grad_score = weight * (load(grad_scores + at) - along[row]) * scale;
                    store(grad_scores + at, grad_score);
                    store_bits(weights_panel + row * kPanel + i, weight);
                    store_bits(grad_panel + row * kPanel + i, grad_score);
                }
            }
            multiply_panel<float>({grad_columns, kQueries, weights_panel, block.count, grad_values + key * t.size, kPanel, kPanel, true, weights_panel}, t.size);
            multiply_panel<float>({query_columns, kQueries, grad_panel, block.count, grad_keys + key * t.size, kPanel, kPanel, true, grad_panel}, t.size);
        }
        block.add_weighted(grad_scores, t.table(tables + 2), start, stop, grad_query + offset);
    });
}

inline Block block_at(const Tree& t, Index first) { return {t, first, min(kQueries, t.tokens - first)}; }

}  // namespace tree_blocks

// Fills the tree's `output` and `lse`.
EXPORT void tree_attention(const tree_blocks::Tree* tree) {
    using namespace tree_blocks;
    const auto& t = *tree;
    const Index threads = threads_for(t.work()), blocks = ceil_div(t.tokens, tree_blocks::kQueries);
    parallel_for(2 * t.key_heads, threads, [&](Index table) {
        const Index offset = table / 2 * t.size;
        table % 2 ? pack_by_channel(t, t.value + offset, t.table(table)) : pack_by_token(t, t.key + offset, t.table(table));
    });
    parallel_for(t.heads * blocks, threads, [&](Index task) {
        tree_blocks::attend(block_at(t, task % blocks * tree_blocks::kQueries), task / blocks);
    });
}

// Writes the gradients of the queries, keys and values, given the `output` and `lse` of the forward pass.
EXPORT void tree_attention_backward(const tree_blocks::Tree* tree, const float* grad_output, float* grad_query,
                                    float* grad_key, float* grad_value) {
    using namespace tree_blocks;
    const auto& t = *tree;
    const Index threads = threads_for(t.work()), group = t.heads / t.key_heads, length = t.padded() * t.size;
    parallel_for(3 * t.key_heads, threads, [&](Index table) {
        const float* head = (table % 3 == 1 ? t.value : t.key) + table / 3 * t.size;
        table % 3 == 2 ? pack_by_channel(t, head, t.table(table)) : pack_by_token(t, head, t.table(table));
    });
    // Each query head sums gradients of its own, so the result does not depend on the threads.
    auto own = [&](Index head, Index kind) { return reinterpret_cast<float*>(t.table(3 * t.key_heads + 2 * head + kind)); };
    parallel_for(t.heads, threads, [&](Index head) {
        for (Index kind = 0; kind < 2; kind++) std::memset(own(head, kind), 0, length * sizeof(float));
        for (Index first = 0; first < t.tokens; first += tree_blocks::kQueries) {
            attend_backward(block_at(t, first), head, grad_output, grad_query, own(head, 0), own(head, 1));
        }
    });
    parallel_for(2 * t.key_heads, threads, [&](Index task) {
        const Index key_head = task / 2, kind = task % 2, stride = t.key_heads * t.size;
        float *total = own(key_head * group, kind), *out = (kind ? grad_value : grad_key) + key_head * t.size;
        for (Index other = 1; other < group; other++) {
            const float* part = own(key_head * group + other, kind);
            for (Index i = 0; i < length; i += kLanes) store(total + i, load(total + i) + load(part + i));
        }
        for (Index first = 0; first < t.tokens; first += kPanel) {
            copy_transposed(total + first * t.size, kPanel, min(kPanel, t.tokens - first), t.size, out + first * stride, stride);
        }
    });
}
