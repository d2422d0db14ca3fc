// Runs every native kernel on fixed inputs of odd shapes, and prints the results, a name and a number per line.
// It lets `scripts/check_kernels.py` compare a build for another processor, where there is no torch, with this one's.
// The kernels' sources come before this file in the same translation unit.
#include <cstdio>
#include <thread>
#include <vector>

namespace results {

using Values = std::vector<float>;

// The numbers are multiples of 1/64 within ±1, and so exact in bfloat16.
Values random(Index count) {
    static uint32_t state = 1;
    Values values(count);
    for (float& value : values) value = (int((state = state * 1664525 + 1013904223) >> 25) - 64) / 64.f;
    return values;
}

template <class T>
std::vector<T> as(const Values& values) {
    std::vector<T> result(values.size());
    convert(values.data(), result.data(), values.size());
    return result;
}

template <class T>
void print(const char* name, const std::vector<T>& values) {
    for (const T& value : values) {
        std::printf("%s/%s %.9g\n", name, sizeof(T) == 4 ? "float32" : "bfloat16", load(&value, 1)[0]);
    }
}

struct Packed {
    Matrix matrix;
    Values bias;
    std::vector<Word> panels;

    Packed(Index outputs, Index inputs, Type type, Index count = 1) : bias(random(outputs)) {
        matrix = {nullptr, count == 1 ? bias.data() : nullptr, outputs, inputs, type};
        panels.resize(count * matrix.panel_count() * matrix.words() * kPanel);
        matrix.panels = panels.data();
        Values weights = random(count * outputs * inputs);
        for (float& weight : weights) weight /= 4;
        pack(&matrix, count, weights.data(), kFloat32);
    }
};

template <class T>
void products(Type type) {
    const Index outputs = 37, inputs = 1571;
    const Packed dense(outputs, inputs, type), experts(outputs, inputs, type, 3);
    const Values weight = random(outputs * inputs);
    for (Index rows : {1, 2, 3, 4, 5, 17, 131}) {
        const auto x = as<T>(random(rows * inputs));
        Values staged(rows * (inputs + 64)), out = random(rows * outputs);
        linear(&dense.matrix, x.data(), type, rows, staged.data(), out.data(), true);
        print("linear", out);
        const int32_t ends[] = {int32_t(rows / 3), int32_t(rows / 3), int32_t(rows)};
        grouped_linear(&experts.matrix, 3, ends, x.data(), type, rows, staged.data(), out.data());
        print("grouped_linear", out);
        Index words;
        matmul_scratch(&words);
        std::vector<Word> scratch(words);
        for (bool transposed : {false, true}) {
            matmul(x.data(), type, transposed ? 1 : inputs, transposed ? rows : 1, weight.data(), kFloat32,
                   transposed ? 1 : inputs, transposed ? outputs : 1, rows, outputs, inputs, scratch.data(), out.data(),
                   outputs, false);
            print("matmul", out);
        }
    }
}

template <class T>
void rows(Type type) {
    const auto x = as<T>(random(6 * 22)), angles = as<T>(random(4 * 22));
    std::vector<T> out(6 * 22);
    rms_norm(x.data(), type, 6, 22, random(22).data(), 0.1, out.data());
    print("rms_norm", out);
    rotary(x.data(), type, 2, 3, 22, angles.data(), angles.data() + 2 * 22, out.data());
    print("rotary", out);
    out.resize(6 * 11);
    gate(x.data(), type, 6, 11, out.data());
    print("gate", out);
}

// Two sequences of 75 and 50 tokens share two pages, and the last 9 tokens of each are new.
template <class T>
void layers(Type type) {
    const Index table[] = {1, 2, 3, 4, 5, 1, 2, 6, 7, 0}, heads = 6, key_heads = 2, size = 22, width = 38, tokens = 18;
    const Index all = 8 * 16, copies[] = {17, 100};
    std::vector<Index> order, sequences, positions, slots, every;
    for (Index token = 0; token < tokens; token++) {
        const Index sequence = token / 9, position = (sequence ? 41 : 66) + token % 9;
        order.push_back(token), sequences.push_back(sequence), positions.push_back(position);
        slots.push_back(table[5 * sequence + position / 16] * 16 + position % 16);
    }
    for (Index slot = 0; slot < all; slot++) every.push_back(slot);
    std::vector<T> pages(2 * all * key_heads * size);
    const auto keys = as<T>(random(pages.size()));
    write_pages(pages.data(), type, 16, key_heads, size, keys.data(), keys.data() + keys.size() / 2, every.data(), all,
                copies, 1);

    const Batch batch{tokens, order.data(), sequences.data(), positions.data(), table, 5, 16};
    const Values sinks = random(heads), norm = random(width), angles = random(2 * tokens * size);
    const Attention capped{heads, key_heads, size, type, 0.9, 2.0, 40, sinks.data()};
    Values queries = random(tokens * heads * size), x = random(tokens * width);
    attend(&capped, &batch, pages.data(), queries.data());
    print("attend", queries);

    const Packed qkv(10 * size, width, type), output(width, heads * size, type), up(106, width, type), down(width, 53, type);
    const Norm each{norm.data(), 0.1};
    const Layer layer{each, each, each, each, qkv.matrix, output.matrix, up.matrix, down.matrix,
                      {heads, key_heads, size, type, 0.3, 0, 0, nullptr}};
    Values room(tokens * 10 * size), staged(tokens * (heads * size + 64));
    const Pass pass{x.data(), angles.data(), angles.data() + tokens * size, slots.data(), copies, 1, 7,
                    queries.data(), room.data(), staged.data()};
    void* const cache = pages.data();
    run_layers(&layer, &cache, 1, &batch, &pass);
    print(type == kFloat32 ? "run_layers" : "run_layers/bfloat16", x);
}

void draws() {
    const Values logits = random(3 * 1003), uniforms = {0.1f, 0.5f, 0.9f};
    for (double temperature : {0.0, 0.3}) {
        Index tokens[3];
        Values logprobs(3), entropies(3);
        sample(logits.data(), 3, 1003, uniforms.data(), temperature, tokens, logprobs.data(), entropies.data());
        for (const Values& values : {Values(tokens, tokens + 3), logprobs, entropies}) print("sample", values);
    }
}

// A prompt of 40 tokens has two responses, of 20 and 11.
void tree() {
    const Index tokens = 71, heads = 4, key_heads = 2, size = 22;
    int32_t ends[96] = {}, positions[96] = {};
    for (int i = 0; i < tokens; i++) ends[i] = 40 <= i && i < 60 ? 60 : tokens, positions[i] = i < 60 ? i : i - 20;
    const Values query = random(tokens * heads * size), pull = random(query.size());
    const Values key = random(tokens * key_heads * size), value = random(key.size());
    Values output(query.size()), lse(tokens * heads), grads[] = {query, key, value};
    std::vector<Word> scratch((3 * key_heads + 2 * heads) * 96 * 32);
    const tree_blocks::Tree tree{query.data(), key.data(), value.data(), ends, positions, output.data(), lse.data(),
                                 scratch.data(), tokens, heads, key_heads, size, 45, 0.5};
    tree_attention(&tree);
    tree_attention_backward(&tree, pull.data(), grads[0].data(), grads[1].data(), grads[2].data());
    for (const Values& values : {output, grads[0], grads[1], grads[2]}) print("tree_attention", values);
}

}  // namespace results

int main() {
    auto on_two_threads = [](void (*body)(void*), void* data, unsigned, unsigned) {
        std::thread other(body, data);
        body(data);
        other.join();
    };
    use_openmp(on_two_threads, [] { return 2; });
    for (Type type : {kFloat32, kBFloat16}) {
        with_type(type, [&](auto value) {
            results::products<decltype(value)>(type);
            results::rows<decltype(value)>(type);
            results::layers<decltype(value)>(type);
        });
    }
    results::draws();
    results::tree();
}
