// The inner loop of every product, and the layout that it reads.
//
// A panel holds kPanel rows of a weight, transposed: [words, kPanel]. A word is one float32, or the bfloat16 values of
// two consecutive inputs. Each output is summed in its own lane, in a fixed order, so it is rounded alike whichever
// rows are multiplied with it.
#pragma once

#include "vectors.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
constexpr bool kHasBFloat16Dot = true;
INLINE Floats dot_pairs(Floats sum, Words a, Words b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#elif defined(EMULATE_BFLOAT16_DOT)
constexpr bool kHasBFloat16Dot = true;
INLINE Floats dot_pairs(Floats sum, Words a, Words b) {
    sum += (Floats)(a & 0xffff0000) * (Floats)(b & 0xffff0000);
    return sum + (Floats)(a << 16) * (Floats)(b << 16);
}
#else
constexpr bool kHasBFloat16Dot = false;
Floats dot_pairs(Floats sum, Words a, Words b);
#endif

// A tile's sums, kTileRows by kTileVectors, stay in registers.
constexpr int kTileVectors = kLanes == 4 ? 4 : 2;
constexpr int kTileRows = kLanes == 16 ? 8 : kLanes == 8 ? 6 : 5;
constexpr Index kPanel = kTileVectors * kLanes;

using Word = uint32_t;

template <class Weight>
constexpr Index kPerWord = sizeof(Word) / sizeof(Weight);

// The type in which rows are multiplied by weights of this type.
template <class Weight>
using Operand = std::conditional_t<kHasBFloat16Dot, Weight, float>;

// Fills a panel from `count` rows of `inputs` values, which start at row_at(i). The rest of the panel is 0.
template <class Weight, class RowAt>
void pack_panel(RowAt row_at, Index count, Index inputs, Word* panel) {
    constexpr Index kStep = kLanes * kPerWord<Weight>;
    for (Index first = 0; first < kPanel; first += kLanes) {
        for (Index input = 0; input < inputs; input += kStep) {
            Words square[kLanes];
            Word* to = panel + input / kPerWord<Weight> * kPanel + first;
            if (first + kLanes <= count && input + kStep <= inputs) {
                Weight values[kLanes][kStep];
                UNROLL for (int i = 0; i < kLanes; i++) {
                    auto* row = row_at(first + i) + input;
                    if constexpr (sizeof *row == sizeof(Weight)) {
                        std::memcpy(values[i], row, sizeof values[i]);
                    } else {
                        convert(row, values[i], kStep);
                    }
                }
                UNROLL for (int i = 0; i < kLanes; i++) square[i] = load_bits<Words>(values[i]);
                transpose(square);
                UNROLL for (int i = 0; i < kLanes; i++) store_bits(to + i * kPanel, square[i]);
            } else {
                Weight values[kLanes][kStep] = {};
                Index left = min(kStep, inputs - input);
                for (Index i = 0; i < min(kLanes, count - first); i++) convert(row_at(first + i) + input, values[i], left);
                UNROLL for (int i = 0; i < kLanes; i++) square[i] = load_bits<Words>(values[i]);
                transpose(square);
                for (Index i = 0; i < ceil_div(left, kPerWord<Weight>); i++) store_bits(to + i * kPanel, square[i]);
            }
        }
    }
}

// Some rows times one panel. A row with an odd number of bfloat16 inputs must be followed by a 0.
template <class Weight>
struct PanelProduct {
    const Operand<Weight>* x;
    Index x_stride;
    const Word* panel;
    Index words;
    float* out;
    Index out_stride, columns;
    bool adds;          // whether to add to `out`, or overwrite it
    const Word* ahead;  // as many words to fetch into the cache meanwhile
};

// Multiplies Rows rows, and moves `ahead` on by `pace` bytes per word.
template <class Weight, int Rows>
void multiply_tile(const PanelProduct<Weight>& p, Index first_row, const char* ahead, Index pace) {
    // Pairs that have to be widened take two sweeps, one per half. In one loop they would run out of registers.
    constexpr int kSweeps = sizeof(Operand<Weight>) / sizeof(Weight);
    const Index stride = p.x_stride, step = ceil_div(pace, kSweeps);
    Floats sums[Rows][kTileVectors] = {};
    UNROLL for (int sweep = 0; sweep < kSweeps; sweep++) {
        const Operand<Weight>* x = p.x + first_row * stride + sweep;
        const Word *panel = p.panel, *end = panel + p.words * kPanel;
        for (; panel < end; panel += kPanel, x += kPerWord<Weight>, ahead += step) {
            __builtin_prefetch(ahead, 0, 2);
            if constexpr (kPanel * sizeof(Word) > kSweeps * kCacheLine) __builtin_prefetch(ahead + kCacheLine, 0, 2);
            Words weights[kTileVectors];
            UNROLL for (int v = 0; v < kTileVectors; v++) {
                const Words words = load_bits<Words>(panel + v * kLanes);
                weights[v] = kSweeps == 1 ? words : sweep ? words & 0xffff0000 : words << 16;
            }
            UNROLL for (int row = 0; row < Rows; row++) {
                if constexpr (std::is_same_v<Operand<Weight>, BFloat16>) {
                    Word pair;
                    std::memcpy(&pair, x + row * stride, sizeof pair);
                    UNROLL for (int v = 0; v < kTileVectors; v++) {
                        sums[row][v] = dot_pairs(sums[row][v], weights[v], Words{} + pair);
                    }
                } else {
                    const Floats value = broadcast(x[row * stride]);
                    UNROLL for (int v = 0; v < kTileVectors; v++) sums[row][v] += (Floats)weights[v] * value;
                }
            }
        }
    }
    const Index out_stride = p.out_stride;
    const bool adds = p.adds, is_whole = p.columns >= kPanel;
    float* out = p.out + first_row * out_stride;
    float edge[Rows][kPanel];
    UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int v = 0; v < kTileVectors; v++) {
            float* to = is_whole ? out + row * out_stride + v * kLanes : edge[row] + v * kLanes;
            store(to, adds && is_whole ? load(to) + sums[row][v] : sums[row][v]);
        }
    }
    for (Index row = 0; row < Rows && !is_whole; row++, out += out_stride) {
        for (Index i = 0; i < p.columns; i++) out[i] = adds ? out[i] + edge[row][i] : edge[row][i];
    }
}

template <class Weight, int Rows = kTileRows>
INLINE void multiply_tile_of(Index rows, const PanelProduct<Weight>& p, Index first_row, const char* ahead, Index pace) {
    if (rows == Rows) return multiply_tile<Weight, Rows>(p, first_row, ahead, pace);
    if constexpr (Rows > 1) multiply_tile_of<Weight, Rows - 1>(rows, p, first_row, ahead, pace);
}

// Multiplies any number of rows in even tiles. Each fetches its share of `ahead`, so memory is busy all the while.
template <class Weight>
void multiply_panel(const PanelProduct<Weight>& p, Index rows) {
    if (rows <= 0) return;
    const int tiles = ceil_div(rows, kTileRows), pace = (int(kPanel * sizeof(Word)) + tiles - 1) / tiles;
    const int fewest = int(rows) / tiles, with_more = int(rows) % tiles;
    const char* ahead = reinterpret_cast<const char*>(p.ahead);
    for (Index tile = 0, first = 0; tile < tiles; tile++, ahead += pace * p.words) {
        Index count = fewest + (tile < with_more);
        multiply_tile_of(count, p, first, ahead, pace);
        first += count;
    }
}
