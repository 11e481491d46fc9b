// What C++ translated from PTX needs. See translatePTX.

#include <cassert>
#include <cstdint>

template <class T> T as(uint64_t bits) {
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> uint64_t bits(T value) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    return bits;
}

inline int64_t widen(int32_t value) { return value; }
inline uint64_t widen(uint32_t value) { return value; }

// A GPU faults on a misaligned access.
template <class T, int COUNT = 1> T* at(uint64_t address) {
    assert(address % (COUNT * sizeof(T)) == 0);
    return (T*)address;
}

template <class T> void store(uint64_t address, uint64_t value) { *at<T>(address) = as<T>(value); }

template <class T> void load_pair(uint64_t& first, uint64_t& second, uint64_t address) {
    T* pair = at<T, 2>(address);
    first = bits(pair[0]), second = bits(pair[1]);
}

#define COMPUTE(Type, result, first, second, third, expression)           \
    {                                                                     \
        using T = Type;                                                   \
        using U = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>; \
        uint64_t A = first;                                               \
        T a = as<T>(A), b = as<T>(second), c = as<T>(third);              \
        result = bits(expression);                                        \
    }
