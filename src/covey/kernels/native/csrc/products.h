// Products of rows with packed weights.
#pragma once

#include "panels.h"
#include "threads.h"

// A packed weight: its panels, one after the other. `structures.py` mirrors it.
struct Matrix {
    Word* panels;
    const float* bias;  // or null
    Index outputs, inputs;
    Type type;

    Index words() const { return type == kFloat32 ? inputs : ceil_div(inputs, 2); }
    Index panel_count() const { return ceil_div(outputs, kPanel); }
    // The stride of staged rows. The extra values keep rows of 2^n inputs out of one another's cache sets.
    Index staged_stride() const { return round_up(inputs, 32) + 32; }
};

// Has write(row, to) put each row in `staged`, in the type and at the stride that `multiply` reads.
// `staged` has room for rows × (inputs + 64) floats.
template <class Write>
void stage(const Matrix& matrix, Index rows, void* staged, Write write) {
    with_type(matrix.type, [&](auto weight) {
        for_each_row(rows, matrix.inputs, [&](Index row) {
            auto* to = static_cast<Operand<decltype(weight)>*>(staged) + row * matrix.staged_stride();
            write(row, to);
            to[matrix.inputs] = {};
        });
    });
}

// Computes staged·weightᵀ + bias, and adds it to `out`, [rows, outputs], or overwrites that.
void multiply(const Matrix& matrix, const void* staged, Index rows, float* out, bool adds);
