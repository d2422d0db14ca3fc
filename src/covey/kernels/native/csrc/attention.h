// Causal attention over the paged cache. `structures.py` mirrors these structures.
#pragma once

#include "pages.h"

// Where the tokens of one pass have their keys.
struct Batch {
    Index tokens;
    const Index* order;      // [tokens]: the tokens, with those that read the same pages side by side
    const Index* sequences;  // [tokens]: each token's row of the page table
    const Index* positions;  // [tokens]: each token's index in its sequence
    const Index* page_table;
    Index table_width, page_size;
};

// One attention layer.
struct Attention {
    Index heads, key_heads, size;
    Type type;  // of the cache
    double scale, softcap;  // a cap of 0 is none
    Index window;           // 0 is none
    const float* sinks;     // [heads], or null
};

// Replaces each query, [tokens, heads, size], by its output.
EXPORT void attend(const Attention* layer, const Batch* batch, void* pages, float* queries);
