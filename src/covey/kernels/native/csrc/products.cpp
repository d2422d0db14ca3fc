#include "products.h"

namespace {

// A block of rows, cut to a block of words, stays in the second-level cache while a strip of panels passes by.
constexpr Index kBlockRows = 128, kBlockWords = 768, kStripPanels = 512 / kPanel;

// A product of few rows takes as long as reading its weights, which is about as long as this many rows take.
constexpr Index kRowsPerRead = 16;

// Multiplies at most a block of rows by the panels from `first` up to `last`.
template <class Weight>
void multiply_panels(const Matrix& m, const Operand<Weight>* x, Index rows, Index first, Index last, float* out, bool adds) {
    const Index words = m.words(), block = ceil_div(words, ceil_div(words, kBlockWords));
    auto at = [&](Index panel, Index word) { return m.panels + (panel * words + word) * kPanel; };
    for (Index strip = first; strip < last; strip += kStripPanels) {
        const Index end = min(last, strip + kStripPanels);
        for (Index row = 0; row < rows && m.bias; row++) {
            float* to = out + row * m.outputs;
            for (Index i = strip * kPanel; i < min(end * kPanel, m.outputs); i++) to[i] = m.bias[i] + (adds ? to[i] : 0);
        }
        for (Index word = 0; word < words; word += block) {
            for (Index panel = strip; panel < end; panel++) {
                const Word* next = panel + 1 < end        ? at(panel + 1, word)
                                   : word + block < words ? at(strip, word + block)
                                   : end < last           ? at(end, 0)
                                                          : at(panel, word);
                multiply_panel<Weight>({x + word * kPerWord<Weight>, m.staged_stride(), at(panel, word),
                                        min(block, words - word), out + panel * kPanel, m.outputs,
                                        m.outputs - panel * kPanel, adds || m.bias || word > 0, next},
                                       rows);
            }
        }
    }
}

// Multiplies the staged rows from `start` up to `stop` by one of `parts` equal shares of the panels.
void multiply_part(const Matrix& m, const void* staged, Index start, Index stop, Index part, Index parts, float* out, bool adds) {
    const Index first = m.panel_count() * part / parts, last = m.panel_count() * (part + 1) / parts;
    with_type(m.type, [&](auto weight) {
        using Weight = decltype(weight);
        for (Index row = start; row < stop; row += kBlockRows) {
            auto* x = static_cast<const Operand<Weight>*>(staged) + row * m.staged_stride();
            multiply_panels<Weight>(m, x, min(kBlockRows, stop - row), first, last, out + row * m.outputs, adds);
        }
    });
}

Index threads_for_product(const Matrix& m, Index rows) { return threads_for(max(rows, kRowsPerRead) * m.outputs * m.inputs); }

void stage_rows(const Matrix& m, const void* x, Type type, Index rows, void* staged) {
    with_type(type, [&](auto value) {
        auto* values = static_cast<const decltype(value)*>(x);
        stage(m, rows, staged, [&](Index row, auto* to) { convert(values + row * m.inputs, to, m.inputs); });
    });
}

Matrix expert_of(Matrix m, Index expert) {
    m.panels += expert * m.panel_count() * m.words() * kPanel;
    return m;
}

}  // namespace

void multiply(const Matrix& m, const void* staged, Index rows, float* out, bool adds) {
    const Index threads = threads_for_product(m, rows), blocks = ceil_div(rows, kBlockRows);
    // A thread's first panel is not fetched ahead, so shares are only made smaller where they stay long.
    const Index parts = threads * max<Index>(1, min<Index>(8, m.panel_count() / (4 * kStripPanels * threads)));
    parallel_for(blocks * parts, threads, [&](Index task) {
        const Index block = task / parts;
        multiply_part(m, staged, rows * block / blocks, rows * (block + 1) / blocks, task % parts, parts, out, adds);
    });
}

// Says how many words the panels of a weight take.
EXPORT void count_words(const Matrix* m, Index* words) { *words = m->panel_count() * m->words() * kPanel; }

// Fills the panels of `count` consecutive matrices from weights, [count, outputs, inputs].
EXPORT void pack(const Matrix* m, Index count, const void* weights, Type type) {
    const Index panels = m->panel_count();
    with_type(type, [&](auto source) {
        with_type(m->type, [&](auto weight) {
            for_each_row(count * panels, kPanel * m->inputs, [&](Index panel) {
                const Index inputs = m->inputs, first = panel % panels * kPanel;
                auto* rows = static_cast<const decltype(source)*>(weights) + (panel / panels * m->outputs + first) * inputs;
                auto row_at = [=](Index i) { return rows + i * inputs; };
                pack_panel<decltype(weight)>(row_at, m->outputs - first, inputs, m->panels + panel * m->words() * kPanel);
            });
        });
    });
}

// Multiplies x, [rows, inputs]. See `stage` and `multiply`.
EXPORT void linear(const Matrix* m, const void* x, Type type, Index rows, void* staged, float* out, Index adds) {
    stage_rows(*m, x, type, rows, staged);
    multiply(*m, staged, rows, out, adds);
}

// Multiplies rows that are sorted by expert, each by its expert's matrix. `ends` says where each expert's rows end.
EXPORT void grouped_linear(const Matrix* m, Index experts, const int32_t* ends, const void* x, Type type, Index rows,
                           void* staged, float* out) {
    stage_rows(*m, x, type, rows, staged);
    const Index threads = threads_for_product(*m, rows);
    parallel_for(experts * threads, threads, [&](Index task) {
        const Index expert = task / threads, start = expert ? ends[expert - 1] : 0;
        multiply_part(expert_of(*m, expert), staged, start, ends[expert], task % threads, threads, out, false);
    });
}
