// A task takes some queries of one key head through their keys, a block at a time, with a running softmax. Neighbours
// that have a block in the same pages read it together: the tokens of a prompt, and the responses that share it.
// Blocks start at fixed positions, so a query's result does not depend on its neighbours.
#include "attention.h"

#include "panels.h"
#include "threads.h"

namespace {

constexpr Index kBlock = 32, kBlockVectors = kBlock / kLanes;  // keys
constexpr Index kMostQueries = 64;                             // per task
static_assert(kBlock % kPanel == 0);

struct Query {
    Floats total;  // of the weights so far, lane by lane, relative to `largest`
    float largest;
    Index head, first, last;  // it sees the keys from `first` to `last`, both included
    const Index* pages;
    float* values;

    bool sees(Index block) const { return first < block + kBlock && block <= last; }
};

template <class Cached>
class Task {
public:
    Task(const Attention& layer, const Batch& batch, const Cached* pages, Index key_head)
        : layer_(layer), batch_(batch), keys_(pages + key_head * layer.size), key_head_(key_head), size_(layer.size),
          stride_(round_up(layer.size, kPanel)), to_values_(layer.key_heads * layer.size) {}

    // Runs the key head's queries from `start` up to `stop`, counted token by token in the batch's order.
    void run(float* queries, Index start, Index stop) {
        const Index fold = layer_.heads / layer_.key_heads, count = stop - start;
        Index first = INT64_MAX, last = 0;
        for (Index i = 0; i < count; i++) {
            const Index token = batch_.order[(start + i) / fold], head = key_head_ * fold + (start + i) % fold;
            const Index position = batch_.positions[token];
            const Index oldest = layer_.window ? max<Index>(0, position - layer_.window + 1) : 0;
            const Index* pages = batch_.page_table + batch_.sequences[token] * batch_.table_width;
            queries_[i] = {Floats{}, -__FLT_MAX__, head, oldest, position, pages,
                           queries + (token * layer_.heads + head) * size_};
            std::memset(operands_ + i * stride_, 0, stride_ * sizeof *operands_);
            std::memset(outputs_ + i * stride_, 0, stride_ * sizeof *outputs_);
            convert(queries_[i].values, operands_ + i * stride_, size_);
            first = min(first, oldest), last = max(last, position);
        }
        for (Index block = first / kBlock * kBlock; block <= last; block += kBlock) {
            for (Index i = 0, end; i < count; i = end) {
                end = i + 1;
                if (!queries_[i].sees(block)) continue;
                while (end < count && queries_[end].sees(block) && share(queries_[i], queries_[end], block)) end++;
                attend_to_block(block, i, end);
            }
        }
        for (Index i = 0; i < count; i++) finish(queries_[i], outputs_ + i * stride_);
    }

private:
    bool share(const Query& a, const Query& b, Index block) const {
        if (a.pages == b.pages) return true;
        const Index end = min(ceil_div(block + kBlock, batch_.page_size), batch_.table_width);
        for (Index page = block / batch_.page_size; page < end; page++) {
            if (a.pages[page] != b.pages[page]) return false;
        }
        return true;
    }

    // Finds `count` consecutive keys of a sequence.
    void locate(const Index* pages, Index position, Index count, const Cached** keys) const {
        Index page = position / batch_.page_size, offset = position % batch_.page_size;
        for (Index i = 0; i < count; i++) {
            keys[i] = keys_ + (pages[page] * batch_.page_size + offset) * 2 * to_values_;
            if (++offset == batch_.page_size) page++, offset = 0;
        }
    }

    void attend_to_block(Index block, Index start, Index stop) {
        const Query* longest = queries_ + start;
        for (Index i = start; i < stop; i++) longest = queries_[i].last > longest->last ? queries_ + i : longest;
        const Index rows = stop - start, left = longest->last + 1 - block;  // later slots may hold anything
        const Index count = min(kBlock, left), coming = min(kBlock, left - count), size = size_;
        const Cached* keys[2 * kBlock];
        locate(longest->pages, block, count + coming, keys);

        for (Index key = 0; key < count; key += kPanel) {
            pack_panel<Cached>([&](Index i) { return keys[key + i]; }, count - key, size, panels_);
            multiply_panel<Cached>({operands_ + start * stride_, stride_, panels_, ceil_div(size, kPerWord<Cached>),
                                    scores_ + key, kBlock, kPanel, false, panels_},
                                   rows);
        }
        for (Index i = 0; i < coming; i++) fetch(keys[kBlock + i]);
        for (Index i = start; i < stop; i++) weigh(queries_[i], block, scores_ + (i - start) * kBlock, outputs_ + i * stride_);

        // The values of a block are panels as they lie, with keys in place of inputs.
        for (Index i = 0; i < count; i++) {
            if (i < coming) fetch(keys[kBlock + i] + to_values_);
            const Cached* values = keys[i] + to_values_;
            for (Index at = 0; at < stride_; at += kLanes) {
                Word* to = panels_ + (at / kPanel * kBlock + i) * kPanel + at % kPanel;
                store_bits(to, at < size ? load(values + at, size - at) : Floats{});
            }
        }
        for (Index at = 0; at < size; at += kPanel) {
            const Word* panel = panels_ + at * kBlock;
            multiply_panel<float>({scores_, kBlock, panel, count, outputs_ + start * stride_ + at, stride_, kPanel, true, panel},
                                  rows);
        }
    }

    // A head's keys lie too far apart for the processor to fetch them ahead by itself.
    INLINE void fetch(const Cached* head) const {
        for (Index at = 0; at < size_; at += kCacheLine / sizeof(Cached)) __builtin_prefetch(head + at, 0, 2);
    }

    // Turns a block's scores into weights, and rescales what the query has summed so far to match.
    INLINE void weigh(Query& query, Index block, float* scores, float* output) const {
        const float scale = layer_.scale, cap = layer_.softcap;
        const int32_t first = query.first - block, last = query.last - block;
        Floats logits[kBlockVectors], largest = broadcast(query.largest);
        UNROLL for (int v = 0; v < kBlockVectors; v++) {
            Floats logit = load(scores + v * kLanes) * scale;
            if (cap) logit = tanh(logit / cap) * cap;
            const Ints key = lane_numbers() + int32_t(v * kLanes);
            logit = key < first ? broadcast(-kInfinity) : logit;
            logits[v] = key > last ? broadcast(-kInfinity) : logit;
            largest = max(largest, logits[v]);
        }
        if (const float now = max_lanes(largest); now > query.largest) {
            const Floats shrink = exp(broadcast(query.largest - now));
            for (Index at = 0; at < size_; at += kLanes) store(output + at, load(output + at) * shrink);
            query.total *= shrink, query.largest = now;
        }
        UNROLL for (int v = 0; v < kBlockVectors; v++) {
            const Floats weights = exp(logits[v] - query.largest);
            query.total += weights;
            store(scores + v * kLanes, weights);
        }
    }

    void finish(const Query& query, const float* output) const {
        float total = sum_lanes(query.total);
        if (layer_.sinks) total += exp(broadcast(layer_.sinks[query.head] - query.largest))[0];
        for (Index at = 0; at < size_; at += kLanes) store(query.values + at, load(output + at) / total, size_ - at);
    }

    const Attention& layer_;
    const Batch& batch_;
    const Cached* keys_;
    const Index key_head_, size_, stride_, to_values_;
    Query queries_[kMostQueries];
    alignas(kCacheLine) Operand<Cached> operands_[kMostQueries * kLargestHead];
    alignas(kCacheLine) float outputs_[kMostQueries * kLargestHead];
    alignas(kCacheLine) float scores_[kMostQueries * kBlock];
    alignas(kCacheLine) Word panels_[kBlock * kLargestHead];  // a block's keys, and then its values
};

}  // namespace

EXPORT void attend(const Attention* layer, const Batch* batch, const void* pages, float* queries) {
    constexpr Index kWorkPerValue = 8, kTasksPerThread = 3;
    Index keys = 0;
    for (Index token = 0; token < batch->tokens; token++) keys += batch->positions[token] + 1;
    const Index threads = threads_for(kWorkPerValue * keys * layer->heads * layer->size);
    // A task takes a power of two of tokens, as groups mostly have, and fewer if threads would be left idle.
    const Index fold = layer->heads / layer->key_heads, total = batch->tokens * fold;
    Index step = min(fold, kMostQueries);
    while (2 * step <= kMostQueries && ceil_div(total, 2 * step) * layer->key_heads >= kTasksPerThread * threads) step *= 2;
    with_type(layer->type, [&](auto cached) {
        using Cached = decltype(cached);
        parallel_for(ceil_div(total, step) * layer->key_heads, threads, [&](Index number) {
            const Index start = number / layer->key_heads * step;
            Task<Cached> task(*layer, *batch, static_cast<const Cached*>(pages), number % layer->key_heads);
            task.run(queries, start, min(start + step, total));
        });
    });
}
