// What the CUDA compiler provides to a kernel, for a CPU. Atomics are relaxed,
// as they are on a GPU, so that ThreadSanitizer sees no order in them.

#define __global__
#define __device__

struct Dim {
    unsigned x, y;
};
static thread_local Dim gridDim, blockDim, blockIdx, threadIdx;

template <class T> T atomicAdd(T* address, T value) { return __atomic_fetch_add(address, value, __ATOMIC_RELAXED); }

template <class T> T atomicCAS(T* address, T expected, T value) {
    __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

template <class T, class Better> T atomic_improve(T* address, T value, Better better) {
    T old = __atomic_load_n(address, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(address, &old, better(value, old) ? value : old, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
    return old;
}

template <class T> T atomicMin(T* address, T value) { return atomic_improve(address, value, std::less<T>()); }
template <class T> T atomicMax(T* address, T value) { return atomic_improve(address, value, std::greater<T>()); }
