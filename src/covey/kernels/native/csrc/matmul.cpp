// The product of two unpacked matrices, for learning, where each has many rows and either may be transposed.
//
// The second is packed a block at a time. That is also where a float32 weight is rounded to bfloat16, so no rounded
// copy of it is ever stored. Sums and results are float32.
#include "strided.h"
#include "threads.h"

namespace matmul_blocks {

// A panel of kWords stays in the first-level cache, kRows rows in the second, and kColumns of panels in the third.
constexpr Index kWords = 320, kRows = 120, kColumns = 2048;
constexpr Index kPackedTogether = 4;  // panels; their parts of a transposed matrix lie side by side

// A matrix, [rows, inputs]. One of its strides is 1.
struct Strided {
    const void* values;
    Type type;
    Index row_stride, input_stride;

    // Calls body with a typed pointer to one value.
    template <class Body>
    void at(Index row, Index input, Body body) const {
        with_type(type, [&](auto value) {
            body(static_cast<const decltype(value)*>(values) + row * row_stride + input * input_stride);
        });
    }
};

struct Range {
    Index start, count;
};

// Returns one of `parts` nearly equal parts of a length. All but the last are multiples of `step`.
inline Range part_of(Index length, Index part, Index parts, Index step) {
    const Index steps = ceil_div(length, step), start = steps * part / parts * step;
    return {start, min(length, steps * (part + 1) / parts * step) - start};
}

template <class Weight>
void pack_block(const Strided& weight, Range columns, Range inputs, Index threads, Word* panels) {
    const Index words = ceil_div(inputs.count, kPerWord<Weight>), width = kPackedTogether * kPanel;
    parallel_for(ceil_div(columns.count, width), threads, [&](Index task) {
        for (Index first = task * width; first < min(columns.count, (task + 1) * width); first += kPanel) {
            weight.at(columns.start + first, inputs.start, [&](auto* from) {
                const Index count = columns.count - first;
                if (weight.input_stride == 1) {
                    auto row_at = [&](Index i) { return from + i * weight.row_stride; };
                    pack_panel<Weight>(row_at, count, inputs.count, panels + first * words);
                } else {
                    pack_transposed_panel<Weight>(from, weight.input_stride, count, inputs.count, panels + first * words);
                }
            });
        }
    });
}

// Multiplies at most kRows rows of x by the panels of `columns` consecutive columns. `out` points at the first result.
template <class Weight>
void multiply_block(const Strided& x, Range rows, Range inputs, const Word* panels, Index columns, float* out,
                    Index out_stride, bool adds) {
    constexpr Index kStride = (kWords + 16) * kPerWord<Weight>;
    alignas(kCacheLine) Operand<Weight> staged[kRows * kStride];
    x.at(rows.start, inputs.start, [&](auto* from) {
        if (x.input_stride != 1) return copy_transposed(from, x.input_stride, rows.count, inputs.count, staged, kStride);
        for (Index row = 0; row < rows.count; row++) convert(from + row * x.row_stride, staged + row * kStride, inputs.count);
    });
    for (Index row = 0; row < rows.count; row++) staged[row * kStride + inputs.count] = {};

    const Index words = ceil_div(inputs.count, kPerWord<Weight>);
    const Index pace = ceil_div(kPanel * sizeof(Word), ceil_div(rows.count, kTileRows));
    for (Index first = 0; first < columns; first += kPanel) {
        const Word *panel = panels + first * words, *next = first + kPanel < columns ? panel + kPanel * words : panel;
        const PanelProduct<Weight> product{staged, kStride, panel, words, out + first, out_stride, columns - first, adds, next};
        const char* ahead = reinterpret_cast<const char*>(next);
        for (Index row = 0; row < rows.count; row += kTileRows, ahead += pace * words) {
            const Index count = min<Index>(kTileRows, rows.count - row);
            for (Index i = row; i < row + count; i++) {  // the results are far apart, and needed when the sums are done
                __builtin_prefetch(product.out + i * out_stride, 1);
                __builtin_prefetch(product.out + i * out_stride + kPanel - 1, 1);
            }
            multiply_tile_of(count, product, row, ahead, pace);
        }
    }
}

template <class Weight>
void multiply_all(const Strided& x, const Strided& weight, Index rows, Index outputs, Index inputs, Word* panels,
                  float* out, Index out_stride, bool adds) {
    const Index threads = threads_for(rows * outputs * inputs);
    const Index column_blocks = ceil_div(outputs, kColumns), input_blocks = ceil_div(inputs, kWords * kPerWord<Weight>);
    // Threads take blocks of rows. If there are too few to go round, they divide the columns too.
    const Index fewest = ceil_div(rows, kRows), row_blocks = fewest < threads ? fewest : round_up(fewest, threads);
    const Index shares = ceil_div(threads, row_blocks);
    for (Index column_block = 0; column_block < column_blocks; column_block++) {
        const Range columns = part_of(outputs, column_block, column_blocks, kPanel);
        for (Index input_block = 0; input_block < input_blocks; input_block++) {
            const Range depth = part_of(inputs, input_block, input_blocks, 32);
            const Index words = ceil_div(depth.count, kPerWord<Weight>);
            pack_block<Weight>(weight, columns, depth, threads, panels);
            parallel_for(row_blocks * shares, threads, [&](Index task) {
                const Range block = part_of(rows, task / shares, row_blocks, kTileRows);
                const Range share = part_of(columns.count, task % shares, shares, kPanel);
                if (block.count <= 0 || share.count <= 0) return;
                multiply_block<Weight>(x, block, depth, panels + share.start * words, share.count,
                                       out + block.start * out_stride + columns.start + share.start, out_stride,
                                       adds || input_block > 0);
            });
        }
    }
}

// With few rows, packing the weight would cost more than the product. So the roles are swapped: x is packed, and the
// weight is read where it lies. The blocks of inputs are those of `multiply_all`, so the results have the same bits.
constexpr Index kFewRows = 64;

inline bool has_few_rows(const Strided& x, const Strided& weight, Index rows, Index inputs) {
    const bool is_plain = x.type == kFloat32 && weight.type == kFloat32 && x.input_stride == 1 && weight.input_stride == 1;
    return is_plain && rows <= kFewRows && round_up(rows, kPanel) * inputs <= kWords * kColumns;
}

inline void multiply_few(const Strided& x, const Strided& weight, Index rows, Index outputs, Index inputs, Word* panels,
                         float* out, Index out_stride, bool adds) {
    const Index threads = threads_for(kFewRows * outputs * inputs), input_blocks = ceil_div(inputs, kWords);
    const Index stride = weight.row_stride, pace = ceil_div(kTileRows * sizeof(float), ceil_div(rows, kPanel));
    pack_block<float>(x, {0, rows}, {0, inputs}, 1, panels);
    parallel_for(threads, threads, [&](Index part) {
        const Range share = part_of(outputs, part, threads, kTileRows);
        for (Index first = share.start, end = first + share.count; first < end; first += kTileRows) {
            const Index count = min<Index>(kTileRows, end - first);
            const float* tile = static_cast<const float*>(weight.values) + first * stride;
            const char* ahead = reinterpret_cast<const char*>(tile + count * stride);
            alignas(kCacheLine) float sums[kTileRows][kFewRows] = {};
            for (Index row = 0; row < rows && adds; row++) {
                for (Index i = 0; i < count; i++) sums[i][row] = out[row * out_stride + first + i];
            }
            for (Index block = 0; block < input_blocks; block++) {
                const Range depth = part_of(inputs, block, input_blocks, 32);
                for (Index row = 0; row < rows; row += kPanel, ahead += pace * depth.count) {
                    const Word* panel = panels + row * inputs + depth.start * kPanel;
                    const PanelProduct<float> product{tile + depth.start, stride, panel, depth.count, sums[0] + row,
                                                      kFewRows, kPanel, true, nullptr};
                    multiply_tile_of(count, product, 0, ahead, pace);
                }
            }
            for (Index row = 0; row < rows; row++) {
                for (Index i = 0; i < count; i++) out[row * out_stride + first + i] = sums[i][row];
            }
        }
    });
}

}  // namespace matmul_blocks

// Says how many words of scratch memory `matmul` needs.
EXPORT void matmul_scratch(Index* words) { *words = matmul_blocks::kWords * matmul_blocks::kColumns; }

// Computes x·weightᵀ, with the weight rounded to x's type, and adds it to `out`, [rows, outputs], or overwrites that.
EXPORT void matmul(const void* x, Type x_type, Index x_row_stride, Index x_input_stride, const void* weight,
                   Type weight_type, Index weight_row_stride, Index weight_input_stride, Index rows, Index outputs,
                   Index inputs, Word* scratch, float* out, Index out_stride, Index adds) {
    using namespace matmul_blocks;
    const Strided first{x, x_type, x_row_stride, x_input_stride};
    const Strided second{weight, weight_type, weight_row_stride, weight_input_stride};
    if (has_few_rows(first, second, rows, inputs)) {
        return multiply_few(first, second, rows, outputs, inputs, scratch, out, out_stride, adds);
    }
    with_type(x_type, [&](auto value) {
        multiply_all<decltype(value)>(first, second, rows, outputs, inputs, scratch, out, out_stride, adds);
    });
}
