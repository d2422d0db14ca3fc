// A task takes some queries of one key head through their keys, a block at a time, with a running softmax. Neighbours
// that have a block in the same pages read it together: the tokens of a prompt, and the responses that share it.
// Blocks start at fixed positions, so a query's result does not depend on its neighbours.
#include "attention.h"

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

// Neighbouring queries, from `start` up to `stop`, that read a block of keys together.
struct Visit {
    Index block, start, stop;
    Index keys;  // how many any of them sees; later slots may hold anything
    const Index* pages;
};

template <class Cached>
class Task {
public:
    Task(const Attention& layer, const Batch& batch, Cached* pages, Index key_head)
        : layer_(layer), batch_(batch), cache_{pages, batch.page_size, layer.key_heads, layer.size},
          key_head_(key_head), size_(layer.size), stride_(round_up(layer.size, kPanel)) {}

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
            std::memset(outputs_ + i * stride_, 0, stride_ * sizeof *outputs_);
            convert(queries_[i].values, operands_ + i * stride_, size_);
            first = min(first, oldest), last = max(last, position);
        }
        for (Visit visit = after({first / kBlock * kBlock}, count, last), next; visit.keys; visit = next) {
            next = after(visit, count, last);
            attend_to_block(visit, next);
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

    // Returns the visit after this one. It has no keys if there is none.
    Visit after(const Visit& visit, Index count, Index last) const {
        for (Index block = visit.block, start = visit.stop; block <= last; block += kBlock, start = 0) {
            while (start < count && !queries_[start].sees(block)) start++;
            if (start == count) continue;
            const Query* longest = queries_ + start;
            Index stop = start + 1;
            for (; stop < count && queries_[stop].sees(block) && share(queries_[start], queries_[stop], block); stop++) {
                if (queries_[stop].last > longest->last) longest = queries_ + stop;
            }
            return {block, start, stop, min(kBlock, longest->last + 1 - block), longest->pages};
        }
        return {};
    }

    void attend_to_block(const Visit& visit, const Visit& next) {
        const Index rows = visit.stop - visit.start, words = cache_.words();
        // Each product fetches a part of the next visit's pages, as large as its own panel.
        Index next_page = next.block / cache_.page_size, fetched = 0;
        auto ahead = [&](const Word* panel, Index panel_words) {
            if (fetched >= cache_.head_bytes()) next_page++, fetched = 0;
            if (next_page * cache_.page_size >= next.block + next.keys || !next.keys) return panel;
            const Word* part = cache_.keys(next.pages[next_page], key_head_) + fetched / sizeof(Word);
            fetched += panel_words * kPanel * sizeof(Word);
            return part;
        };
        for (Index key = 0; key < visit.keys; key += kPanel) {
            const Word* panel = key_panel(visit.pages, visit.block + key, min(kPanel, visit.keys - key));
            multiply_panel<Cached>({operands_ + visit.start * stride_, stride_, panel, words, scores_ + key, kBlock, kPanel,
                                    false, ahead(panel, words)},
                                   rows);
        }
        float* outputs = outputs_ + visit.start * stride_;
        for (Index i = 0; i < rows; i++) weigh(queries_[visit.start + i], visit.block, scores_ + i * kBlock, outputs + i * stride_);
        gather_values(visit);
        for (Index at = 0; at < size_; at += kPanel) {
            const Word* panel = panels_ + at * kBlock;
            multiply_panel<float>(
                {scores_, kBlock, panel, visit.keys, outputs + at, stride_, kPanel, true, ahead(panel, visit.keys)}, rows);
        }
    }

    // Calls body(i, page, offset, n) for each run of n keys in one page, among `count` keys from `position` on.
    template <class Body>
    INLINE void for_each_page(const Index* pages, Index position, Index count, Body body) const {
        Index page = position / cache_.page_size, offset = position % cache_.page_size;
        for (Index i = 0, n; i < count; i += n, page++, offset = 0) {
            body(i, pages[page], offset, n = min(count - i, cache_.page_size - offset));
        }
    }

    // Returns `count` keys as a panel. A full page of a panel's size is one as it lies.
    const Word* key_panel(const Index* pages, Index position, Index count) {
        const Index page_size = cache_.page_size, words = cache_.words();
        if (page_size == kPanel && count == kPanel) return cache_.keys(pages[position / kPanel], key_head_);
        if (count < kPanel) std::memset(panels_, 0, words * kPanel * sizeof(Word));
        for_each_page(pages, position, count, [&](Index first, Index page, Index offset, Index n) {
            const Word* from = cache_.keys(page, key_head_) + offset;
            for (Index i = 0; i < n; i += kLanes) {
                // Where the page has a whole vector, its unused slots are read too, and replaced by 0.
                const Index readable = page_size - offset - i, writable = kPanel - first - i;
                const Ints used = lane_numbers() < int32_t(n - i);
                for (Index word = 0; word < words; word++) {
                    const Words keys = load_bits<Words>(from + word * page_size + i, readable) & (Words)used;
                    store_bits(panels_ + word * kPanel + first + i, keys, writable);
                }
            }
        });
        return panels_;
    }

    // Lays out a block's values as panels in float32, with keys in place of inputs.
    void gather_values(const Visit& visit) {
        const Index size = size_;
        for_each_page(visit.pages, visit.block, visit.keys, [&](Index first, Index page, Index offset, Index n) {
            const Cached* from = cache_.values(page, key_head_) + offset * size;
            for (Index key = 0; key < n; key++, from += size) {
                for (Index at = 0; at < size; at += kPanel) {
                    Word* to = panels_ + at * kBlock + (first + key) * kPanel;
                    UNROLL for (Index i = 0; i < kPanel; i += kLanes) {
                        store_bits(to + i, at + i < size ? load(from + at + i, size - at - i) : Floats{});
                    }
                }
            }
        });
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
    const Pages<Cached> cache_;
    const Index key_head_, size_, stride_;
    Query queries_[kMostQueries];
    alignas(kCacheLine) Operand<Cached> operands_[kMostQueries * kLargestHead];
    alignas(kCacheLine) float outputs_[kMostQueries * kLargestHead];
    alignas(kCacheLine) float scores_[kMostQueries * kBlock];
    alignas(kCacheLine) Word panels_[kBlock * kLargestHead];  // a block's keys, and then its values
};

}  // namespace

EXPORT void attend(const Attention* layer, const Batch* batch, void* pages, float* queries) {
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
            Task<Cached> task(*layer, *batch, static_cast<Cached*>(pages), number % layer->key_heads);
            task.run(queries, start, min(start + step, total));
        });
    });
}

// Puts new tokens' keys and values, [tokens, key heads, size], in their slots. Then it makes the copies: see `Pages`.
EXPORT void write_pages(void* pages, Type type, Index page_size, Index key_heads, Index size, const void* keys,
                        const void* values, const Index* slots, Index tokens, const Index* copies, Index copy_count) {
    with_type(type, [&](auto cached) {
        using Cached = decltype(cached);
        const Pages<Cached> cache{static_cast<Cached*>(pages), page_size, key_heads, size};
        for_each_row(tokens * key_heads, 2 * size, [&](Index head) {
            cache.write(slots[head / key_heads], head % key_heads, static_cast<const Cached*>(keys) + head * size,
                        static_cast<const Cached*>(values) + head * size);
        });
        cache.copy(copies, copy_count);
    });
}
