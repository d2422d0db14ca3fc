// Copies a matrix that is stored by columns into the layouts that `panels.h` multiplies.
#pragma once

#include "panels.h"

// Fills a panel from `count` rows of `inputs` values, where input i of all the rows lies at from + i·stride.
template <class Weight, class Source>
void pack_transposed_panel(const Source* from, Index stride, Index count, Index inputs, Word* panel) {
    for (Index input = 0; input < inputs; input += kPerWord<Weight>, panel += kPanel) {
        UNROLL for (Index first = 0; first < kPanel; first += kLanes) {
            Words words{};
            for (Index half = 0; first < count && half < min(kPerWord<Weight>, inputs - input); half++) {
                const Floats values = load(from + (input + half) * stride + first, count - first);
                if constexpr (std::is_same_v<Weight, float>) {
                    words = (Words)values;
                } else {
                    BFloat16 rounded[kLanes];
                    store(rounded, values);
                    words |= __builtin_convertvector(load_bits<Halves>(rounded), Words) << (16 * int(half));
                }
            }
            store_bits(panel + first, words);
        }
    }
}

// Writes to[row·to_stride + column] = from[column·stride + row].
template <class From, class To>
void copy_transposed(const From* from, Index stride, Index rows, Index columns, To* to, Index to_stride) {
    for (Index column = 0; column < columns; column += kLanes) {
        for (Index row = 0; row < rows; row += kLanes) {
            Words square[kLanes];
            UNROLL for (int i = 0; i < kLanes; i++) {
                square[i] = column + i < columns ? (Words)load(from + (column + i) * stride + row, rows - row) : Words{};
            }
            transpose(square);
            UNROLL for (int i = 0; i < kLanes; i++) {
                if (row + i < rows) store(to + (row + i) * to_stride + column, (Floats)square[i], columns - column);
            }
        }
    }
}
