// The order of the values in a page of the KV cache.
//
// A page holds one key head after another, so that attention reads long runs of memory. A head has its keys first,
// transposed like a panel to [words, page size], and then its values, [page size, head size]. The head size is even.
#pragma once

#include "panels.h"

constexpr Index kLargestHead = 512;

template <class Cached>
struct Pages {
    Cached* data;
    Index page_size, key_heads, size;

    Index words() const { return size / kPerWord<Cached>; }
    Index head_bytes() const { return 2 * page_size * size * sizeof(Cached); }
    Cached* head(Index page, Index key_head) const { return data + (page * key_heads + key_head) * 2 * page_size * size; }
    Word* keys(Index page, Index key_head) const { return reinterpret_cast<Word*>(head(page, key_head)); }
    Cached* values(Index page, Index key_head) const { return head(page, key_head) + page_size * size; }

    // Stores one head of a token.
    template <class In>
    void write(Index slot, Index key_head, const In* key, const In* value) const {
        const Index page = slot / page_size, offset = slot % page_size;
        Cached rounded[kLargestHead];
        convert(key, rounded, size);
        copy_words(reinterpret_cast<const Word*>(rounded), 1, keys(page, key_head) + offset);
        convert(value, values(page, key_head) + offset * size, size);
    }

    // Fills slots from others. `copies` is [2, count]: the slots, and then their sources.
    void copy(const Index* copies, Index count) const {
        for (Index i = 0; i < count; i++) {
            const Index page = copies[i] / page_size, offset = copies[i] % page_size;
            const Index source = copies[count + i] / page_size, source_offset = copies[count + i] % page_size;
            for (Index h = 0; h < key_heads; h++) {
                copy_words(keys(source, h) + source_offset, page_size, keys(page, h) + offset);
                convert(values(source, h) + source_offset * size, values(page, h) + offset * size, size);
            }
        }
    }

private:
    void copy_words(const Word* from, Index stride, Word* to) const {
        const Index count = words(), step = page_size;
        for (Index i = 0; i < count; i++) std::memcpy(to + i * step, from + i * stride, sizeof(Word));
    }
};
