// The compiler's vector types, at the width of the instruction set that the library is built for.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// Marks a function that Python calls. Its arguments are pointers, Index and double: see `Library.call`.
#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Index = int64_t;

// EMULATE_AVX512 lets any processor test the logic of the widest kernels, slowly.
#if defined(__AVX512F__) || defined(EMULATE_AVX512)
constexpr Index kLanes = 16;
#elif defined(__AVX2__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class BFloat16 : uint16_t {};
enum Type : Index { kFloat32, kBFloat16 };

// Calls body with a value of the C++ type that `type` names.
template <class Body>
INLINE void with_type(Type type, Body body) {
    type == kFloat32 ? body(float{}) : body(BFloat16{});
}

constexpr float kInfinity = __builtin_inff();
constexpr Index kCacheLine = 64;

template <class T>
INLINE constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T>
INLINE constexpr T max(T a, T b) { return b > a ? b : a; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

INLINE Floats broadcast(float value) { return value - Floats{}; }

template <int... I>
INLINE Ints lane_numbers(std::integer_sequence<int, I...>) { return Ints{I...}; }
INLINE Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>()); }

template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
    Vector values;
};

// Loads and stores take the count of values that are left, so the end of a row needs no scalar copy of a loop.
template <class Vector, class T>
INLINE Vector load_bits(const T* from, Index left = kLanes) {
    if (__builtin_expect(left >= kLanes, 1)) return reinterpret_cast<const Unaligned<Vector>*>(from)->values;
    Unaligned<Vector> part{};
    std::memcpy(&part, from, left * sizeof(T));
    return part.values;
}

template <class Vector, class T>
INLINE void store_bits(T* to, Vector values, Index left = kLanes) {
    if (__builtin_expect(left >= kLanes, 1)) {
        reinterpret_cast<Unaligned<Vector>*>(to)->values = values;
    } else {
        const Unaligned<Vector> part{values};
        std::memcpy(to, &part, left * sizeof(T));
    }
}

// Lanes past the end are 0.
INLINE Floats load(const float* from, Index left = kLanes) { return load_bits<Floats>(from, left); }
INLINE Floats load(const BFloat16* from, Index left = kLanes) {
    return (Floats)(__builtin_convertvector(load_bits<Halves>(from, left), Words) << 16);
}

INLINE void store(float* to, Floats values, Index left = kLanes) { store_bits(to, values, left); }
// Rounds to the nearest value, and ties to the even one, as torch does.
INLINE void store(BFloat16* to, Floats values, Index left = kLanes) {
    Words bits = (Words)values, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    store_bits(to, __builtin_convertvector(values == values ? rounded : Words{} + 0x7fc0, Halves), left);
}

template <class From, class To>
INLINE void convert(const From* from, To* to, Index count) {
    for (Index i = 0; i < count; i += kLanes) {
        if constexpr (std::is_same_v<From, BFloat16> && std::is_same_v<To, BFloat16>) {
            store_bits(to + i, load_bits<Halves>(from + i, count - i), count - i);
        } else {
            store(to + i, load(from + i, count - i), count - i);
        }
    }
}

// Interleaves the first halves of two vectors, or their second halves.
template <int Half, class Vector, int... I>
INLINE Vector zip(Vector a, Vector b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (Half * kLanes / 2 + I / 2 + I % 2 * kLanes)...);
#else
    return __builtin_shuffle(a, b, Ints{(Half * kLanes / 2 + I / 2 + I % 2 * kLanes)...});
#endif
}
template <int Half, class Vector>
INLINE Vector zip(Vector a, Vector b) { return zip<Half>(a, b, std::make_integer_sequence<int, kLanes>()); }

INLINE void transpose(Words (&rows)[kLanes]) {
    UNROLL for (int round = 0; round < __builtin_ctz(kLanes); round++) {
        Words zipped[kLanes];
        UNROLL for (int i = 0; i < kLanes / 2; i++) {
            zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
            zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2]);
        }
        UNROLL for (int i = 0; i < kLanes; i++) rows[i] = zipped[i];
    }
}

INLINE float sum_lanes(Floats x) {
    UNROLL for (int round = 0; round < __builtin_ctz(kLanes); round++) x = zip<0>(x, x) + zip<1>(x, x);
    return x[0];
}

INLINE float max_lanes(Floats x) {
    UNROLL for (int round = 0; round < __builtin_ctz(kLanes); round++) x = max(zip<0>(x, x), zip<1>(x, x));
    return x[0];
}

// Returns e^x within about 2 units in the last place. It is 0 below -87, stops growing at 88, and keeps NaN.
INLINE Floats exp(Floats x) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
    constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
    Floats clamped = min(max(x, broadcast(-87)), broadcast(88));
    Floats shifted = clamped * kLog2E + kRounder, n = shifted - kRounder;
    Floats r = clamped - n * kLn2High - n * kLn2Low, series = broadcast(1.f / 5040);
    constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    UNROLL for (int i = 0; i < 7; i++) series = series * r + kTaylor[i];
    Floats power = (Floats)(((Words)shifted + 127) << 23);
    return x < -87 ? Floats{} : series * power;
}

INLINE Floats tanh(Floats x) {
    Floats square = x * x;  // near 0 the formula with e^2x would lose digits
    Floats series = x + x * square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
    return square < 0.0625f ? series : 1 - 2 / (exp(2 * x) + 1);
}
