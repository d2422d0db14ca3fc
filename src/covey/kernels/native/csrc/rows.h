// Norm, rotary embedding and gate, each on one row. They compute in float32, whatever they read and write.
#pragma once

#include "vectors.h"

// Writes x·weight / √(mean x² + eps). `out` may be x.
template <class In, class Out>
void normalize_row(const In* x, const float* weight, float eps, Index size, Out* out) {
    Floats squares{};
    for (Index i = 0; i < size; i += kLanes) squares += load(x + i, size - i) * load(x + i, size - i);
    const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / size + eps);
    for (Index i = 0; i < size; i += kLanes) {
        store(out + i, load(x + i, size - i) * scale * load(weight + i, size - i), size - i);
    }
}

// Rotates one head. The first half of `sin` comes negated. `out` may be x.
template <class In, class Out>
void rotate_head(const In* x, const In* cos, const In* sin, Index size, Out* out) {
    const Index half = size / 2;
    for (Index i = 0, j = half; i < half; i += kLanes, j += kLanes) {
        const Index left = half - i;
        const Floats first = load(x + i, left), second = load(x + j, left);
        store(out + i, first * load(cos + i, left) + second * load(sin + i, left), left);
        store(out + j, second * load(cos + j, left) + first * load(sin + j, left), left);
    }
}

// Writes silu(gate)·up, from both side by side.
template <class In, class Out>
void gate_row(const In* gate_up, Index inner, Out* out) {
    for (Index i = 0; i < inner; i += kLanes) {
        const Floats gate = load(gate_up + i, inner - i), up = load(gate_up + inner + i, inner - i);
        store(out + i, gate / (1 + exp(-gate)) * up, inner - i);
    }
}
