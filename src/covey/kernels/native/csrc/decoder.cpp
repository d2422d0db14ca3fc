// All the layers of a model shaped like Llama, in one call. `structures.py` mirrors the structures.
// Activations stay in float32. In bfloat16, only the weights, the cache and the inputs of products are rounded.
#include "attention.h"
#include "products.h"
#include "rows.h"

struct Norm {
    const float* weight;  // null if the layer has no such norm
    double eps;
};

struct Layer {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Matrix qkv, output, gate_up, down;
    Attention attention;
};

struct Pass {
    float* x;                 // [tokens, width]: the residual stream
    const float *cos, *sin;   // [tokens, head size]
    const Index* slots;       // [tokens]: where each token's key and value go
    const Index* copies;      // [2, copy_count]: slots to fill after that, and their sources
    Index copy_count;
    Index chunk;              // how many tokens go through the products at a time
    float* queries;           // room for [tokens, heads, head size]
    float* products;          // room for the widest outputs of a chunk
    void* staged;             // room for its widest inputs
};

namespace {

void stage_normalized(const Matrix& matrix, const Norm& norm, const float* x, Index rows, void* staged) {
    stage(matrix, rows, staged, [&](Index row, auto* to) {
        normalize_row(x + row * matrix.inputs, norm.weight, norm.eps, matrix.inputs, to);
    });
}

// Computes a chunk's queries, and puts its keys and values in the cache.
template <class Cached>
void project(const Layer& layer, const Pass& pass, Index start, Index rows, const Pages<Cached>& cache) {
    const Index heads = layer.attention.heads, key_heads = layer.attention.key_heads, size = layer.attention.size;
    stage_normalized(layer.qkv, layer.attention_norm, pass.x + start * layer.qkv.inputs, rows, pass.staged);
    multiply(layer.qkv, pass.staged, rows, pass.products, false);
    for_each_row(rows, layer.qkv.outputs, [&](Index row) {
        const Index token = start + row;
        float* head = pass.products + row * layer.qkv.outputs;
        auto rotate = [&](const Norm& norm, float* to) {
            if (norm.weight) normalize_row(head, norm.weight, norm.eps, size, head);
            rotate_head(head, pass.cos + token * size, pass.sin + token * size, size, to);
        };
        for (Index i = 0; i < heads; i++, head += size) rotate(layer.query_norm, pass.queries + (token * heads + i) * size);
        for (Index i = 0; i < key_heads; i++, head += size) {
            rotate(layer.key_norm, head);
            cache.write(pass.slots[token], i, head, head + key_heads * size);
        }
    });
}

// Adds a chunk's attention, and then its MLP, to the residual stream.
void feed_forward(const Layer& layer, const Pass& pass, Index start, Index rows) {
    const Index attended = layer.output.inputs, inner = layer.down.inputs;
    float* x = pass.x + start * layer.output.outputs;
    stage(layer.output, rows, pass.staged, [&](Index row, auto* to) {
        convert(pass.queries + (start + row) * attended, to, attended);
    });
    multiply(layer.output, pass.staged, rows, x, true);
    stage_normalized(layer.gate_up, layer.mlp_norm, x, rows, pass.staged);
    multiply(layer.gate_up, pass.staged, rows, pass.products, false);
    stage(layer.down, rows, pass.staged, [&](Index row, auto* to) { gate_row(pass.products + 2 * row * inner, inner, to); });
    multiply(layer.down, pass.staged, rows, x, true);
}

}  // namespace

// Takes the residual stream through the layers, each of which has its own pages.
EXPORT void run_layers(const Layer* layers, void* const* pages, Index count, const Batch* batch, const Pass* pass) {
    auto for_each_chunk = [&](auto body) {
        for (Index start = 0; start < batch->tokens; start += pass->chunk) body(start, min(pass->chunk, batch->tokens - start));
    };
    for (Index index = 0; index < count; index++) {
        const Layer& layer = layers[index];
        with_type(layer.attention.type, [&](auto cached) {
            using Cached = decltype(cached);
            const Attention& shape = layer.attention;
            const Pages<Cached> cache{static_cast<Cached*>(pages[index]), batch->page_size, shape.key_heads, shape.size};
            for_each_chunk([&](Index start, Index rows) { project(layer, *pass, start, rows, cache); });
            cache.copy(pass->copies, pass->copy_count);
        });
        attend(&layer.attention, batch, pages[index], pass->queries);
        for_each_chunk([&](Index start, Index rows) { feed_forward(layer, *pass, start, rows); });
    }
}
