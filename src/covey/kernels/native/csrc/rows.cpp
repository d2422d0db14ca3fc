// The kernels of `rows.h` on whole tensors, for models whose layers are run one operator at a time.
#include "rows.h"

#include "threads.h"

EXPORT void rms_norm(const void* x, Type type, Index rows, Index size, const float* weight, double eps, void* out) {
    with_type(type, [&](auto value) {
        using T = decltype(value);
        for_each_row(rows, size, [&](Index row) {
            normalize_row(static_cast<const T*>(x) + row * size, weight, eps, size, static_cast<T*>(out) + row * size);
        });
    });
}

// Rotates x, [tokens, heads, size], by angles, [tokens, size].
EXPORT void rotary(const void* x, Type type, Index tokens, Index heads, Index size, const void* cos, const void* sin,
                   void* out) {
    with_type(type, [&](auto value) {
        using T = decltype(value);
        for_each_row(tokens * heads, size, [&](Index head) {
            const Index angles = head / heads * size;
            rotate_head(static_cast<const T*>(x) + head * size, static_cast<const T*>(cos) + angles,
                        static_cast<const T*>(sin) + angles, size, static_cast<T*>(out) + head * size);
        });
    });
}

EXPORT void gate(const void* gate_up, Type type, Index rows, Index inner, void* out) {
    with_type(type, [&](auto value) {
        using T = decltype(value);
        for_each_row(rows, 2 * inner, [&](Index row) {
            gate_row(static_cast<const T*>(gate_up) + 2 * row * inner, inner, static_cast<T*>(out) + row * inner);
        });
    });
}
