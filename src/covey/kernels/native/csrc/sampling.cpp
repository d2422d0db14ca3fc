// Drawing a token from each row of logits.
#include "threads.h"

namespace {

constexpr Index kMostRuns = 1024;  // a draw finds a run of tokens first, and then a token within it

struct Row {
    const float* logits;
    Index vocabulary;
    float largest = 0, coldness = 1;  // the latter is 1 / temperature

    // Returns a vector of log-weights, relative to the likeliest token's. Past the vocabulary they are -∞.
    INLINE Floats scaled(Index first) const {
        const Index left = vocabulary - first;
        const Floats values = (load(logits + first, left) - largest) * coldness;
        if (left >= kLanes) return values;
        return lane_numbers() < int32_t(left) ? values : broadcast(-kInfinity);
    }
};

// Finds the first index at which the running sum reaches `goal`, which is left as a remainder within that weight.
// The index never has a weight of 0, even where rounding leaves the sum short of the goal.
template <class WeightOf>
Index invert(Index count, double& goal, WeightOf weight_of) {
    Index found = 0;
    double before = 0, sum = 0;
    for (Index i = 0; i < count && sum < goal; i++) {
        if (const double weight = weight_of(i); weight > 0) found = i, before = sum, sum += weight;
    }
    goal -= before;
    return found;
}

void draw(Row row, float temperature, float uniform, Index& token, float& logprob, float& entropy) {
    Floats largest = broadcast(-kInfinity);
    for (Index i = 0; i < row.vocabulary; i += kLanes) largest = max(largest, row.scaled(i));
    row.largest = max_lanes(largest);
    row.coldness = temperature ? min(1 / temperature, __FLT_MAX__) : 1;

    const Index length = round_up(ceil_div(row.vocabulary, kMostRuns), 8 * kLanes), runs = ceil_div(row.vocabulary, length);
    float run_totals[kMostRuns];
    double total = 0, weighted = 0;
    for (Index run = 0; run < runs; run++) {
        Floats sums{}, products{};
        for (Index i = run * length; i < min((run + 1) * length, row.vocabulary); i += kLanes) {
            const Floats scaled = row.scaled(i), weights = exp(scaled);
            sums += weights;
            products += weights * max(scaled, broadcast(-__FLT_MAX__));  // 0·(-∞) is 0 here
        }
        total += run_totals[run] = sum_lanes(sums);
        weighted += sum_lanes(products);
    }

    if (temperature) {
        double goal = max(1.0 - uniform, 0x1p-25) * total;
        const Index first = invert(runs, goal, [&](Index run) { return run_totals[run]; }) * length;
        Floats weights{};
        token = first + invert(min(length, row.vocabulary - first), goal, [&](Index i) {
            if (i % kLanes == 0) weights = exp(row.scaled(first + i));
            return weights[i % kLanes];
        });
    } else {
        for (token = 0; token < row.vocabulary - 1 && row.logits[token] != row.largest;) token++;
    }
    logprob = (row.logits[token] - row.largest) * row.coldness - __builtin_log(total);
    entropy = __builtin_log(total) - weighted / total;
}

}  // namespace

// Draws from logits, [rows, vocabulary], by inverting a uniform number per row. Temperature 0 is greedy.
EXPORT void sample(const float* logits, Index rows, Index vocabulary, const float* uniforms, double temperature,
                   Index* tokens, float* logprobs, float* entropies) {
    for_each_row(rows, vocabulary, [&](Index row) {
        draw({logits + row * vocabulary, vocabulary}, temperature, uniforms[row], tokens[row], logprobs[row], entropies[row]);
    });
}
