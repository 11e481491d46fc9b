// A stand-in for NVIDIA's driver, for tests only. It runs the real kernel source
// on the CPU, and takes its signatures from NVIDIA's own header.
//
// It is stricter than a GPU where that exposes mistakes: contexts are per
// thread, new memory is poisoned, queued work runs only when someone waits for
// it, GPU threads run out of order on several real ones, and a pointer that the
// device could not use is an error.

#include <cuda.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "device.h"

// KERNELS names kernels.cu, or a translation of its PTX.
#include KERNELS

constexpr int DEVICES = 4, ISOLATED = 3; // the last has no peer access
constexpr size_t MEMORY = 64 << 20;

struct CUctx_st {
    int retained;
    size_t used;
    bool peers[DEVICES];
};

struct CUstream_st {
    CUcontext context;
    std::deque<std::function<void()>> queued;
    size_t done = 0;

    size_t end() const { return done + queued.size(); }
    void run_until(size_t mark) {
        while (done < mark) {
            auto work = std::move(queued.front());
            queued.pop_front();
            done++;
            work();
        }
    }
};

struct CUevent_st {
    CUcontext context;
    CUstream stream = nullptr;
    size_t mark = 0;
};

struct CUmod_st {
    CUcontext context;
    std::string ptx;
};

// A function reads its arguments at launch, and returns one thread's work, or
// nothing if a pointer is unusable.
struct CUfunc_st {
    std::function<std::function<void()>(void**)> bind;
};

namespace {

struct Allocation {
    size_t size;
    CUcontext owner; // null for pinned host memory
    bool pooled = false; // peer access does not extend to it
};

// Every call that touches its caller's memory holds the mutex, since
// ThreadSanitizer cannot see how Go orders its threads.
std::mutex mutex;

CUctx_st contexts[DEVICES];
CUstream_st default_streams[DEVICES] = {{contexts}, {contexts + 1}, {contexts + 2}, {contexts + 3}};
std::map<CUdeviceptr, Allocation> allocations;
int handles;                // streams, events and modules
int launches_until_failure; // 0 for never

thread_local CUcontext stack[8];
thread_local int depth;

CUcontext current() { return stack[depth - 1]; }

#define REQUIRE(condition, error) \
    if (!(condition)) return CUDA_ERROR_##error
#define LOCK() std::lock_guard<std::mutex> lock(mutex)
#define ENTER() \
    LOCK();     \
    REQUIRE(depth > 0 && current()->retained > 0, INVALID_CONTEXT)
#define RESOLVE(stream)                                            \
    if (!stream) stream = &default_streams[current() - contexts]; \
    REQUIRE(stream->context == current(), INVALID_HANDLE)

const Allocation* find_allocation(CUdeviceptr address, size_t size) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    auto& [start, allocation] = *--after;
    return address + size <= start + allocation.size ? &allocation : nullptr;
}

bool usable(CUdeviceptr address, size_t size) {
    auto* found = find_allocation(address, size);
    return found && (!found->owner || found->owner == current() || (!found->pooled && current()->peers[found->owner - contexts]));
}

bool pinned(const void* address, size_t size) {
    auto* found = find_allocation((CUdeviceptr)address, size);
    return found && !found->owner;
}

CUdeviceptr allocate(size_t size, CUcontext owner) {
    auto address = (CUdeviceptr)memset(malloc(size), 0xa5, size);
    allocations[address] = {size, owner};
    return address;
}

CUresult release(CUdeviceptr address, CUcontext owner) {
    auto found = allocations.find(address);
    REQUIRE(found != allocations.end() && found->second.owner == owner, INVALID_VALUE);
    if (owner) owner->used -= found->second.size;
    allocations.erase(found);
    free((void*)address);
    return CUDA_SUCCESS;
}

template <class T> bool usable_argument(T) { return true; }

// An empty array may lie just past the end of an allocation.
template <class T> bool usable_argument(T* pointer) {
    return !pointer || usable((CUdeviceptr)pointer, 1) || usable((CUdeviceptr)pointer - 1, 1);
}

template <class... Args, size_t... I> std::tuple<Args...> read_cells(void** cells, std::index_sequence<I...>) {
    return {*(Args*)cells[I]...};
}

template <class... Args> CUfunc_st function_for(void (*kernel)(Args...)) {
    return {[kernel](void** cells) -> std::function<void()> {
        auto args = read_cells<Args...>(cells, std::index_sequence_for<Args...>());
        if (!std::apply([](auto... arg) { return (usable_argument(arg) && ...); }, args)) return nullptr;
        return [kernel, args] { std::apply(kernel, args); };
    }};
}

#define KERNEL(name) {#name, function_for(name)}
std::map<std::string, CUfunc_st> functions = {
    KERNEL(build_index), KERNEL(look_up), KERNEL(gather), KERNEL(merge), KERNEL(merge_sums), KERNEL(apply),
};

void run_grid(Dim grid, Dim block, const std::function<void()>& thread) {
    constexpr size_t WORKERS = 3, LARGE_PRIME = 2147483647;
    const size_t total = (size_t)grid.x * grid.y * block.x;
    std::vector<std::thread> workers;
    for (size_t first = 0; first < WORKERS; first++) {
        workers.emplace_back([&, first] {
            gridDim = grid, blockDim = block;
            for (size_t turn = first; turn < total; turn += WORKERS) {
                size_t id = (turn * LARGE_PRIME + total / 2) % total;
                threadIdx.x = id % block.x;
                blockIdx = {unsigned(id / block.x % grid.x), unsigned(id / block.x / grid.x)};
                thread();
            }
        });
    }
    for (auto& worker : workers) worker.join();
}

template <class Handle> CUresult create(Handle** handle) {
    *handle = new Handle{current()};
    handles++;
    return CUDA_SUCCESS;
}

template <class Handle> CUresult destroy(Handle* handle) {
    ENTER();
    REQUIRE(handle->context == current(), INVALID_HANDLE);
    delete handle;
    handles--;
    return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
    RESOLVE(stream);
    stream->queued.push_back(std::move(work));
    return CUDA_SUCCESS;
}

} // namespace

// standin_resources counts everything that has not been given back.
extern "C" int standin_resources() {
    LOCK();
    int count = handles + allocations.size();
    for (auto& context : contexts) count += context.retained;
    return count;
}

// standin_pool makes an allocation behave as if it came from a memory pool.
extern "C" void standin_pool(CUdeviceptr address) {
    LOCK();
    allocations.at(address).pooled = true;
}

// standin_fail_launch makes the nth launch from now fail.
extern "C" void standin_fail_launch(int nth) {
    LOCK();
    launches_until_failure = nth;
}

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult, const char** text) {
    LOCK();
    *text = "refused by the stand-in";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    LOCK();
    *count = DEVICES;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    LOCK();
    REQUIRE(0 <= ordinal && ordinal < DEVICES, INVALID_DEVICE);
    *device = ordinal;
    return CUDA_SUCCESS;
}

// Devices differ in size, so that results are seen not to depend on the grid.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    LOCK();
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, INVALID_VALUE);
    *value = 1 + device;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
    LOCK();
    *possible = device != peer && device != ISOLATED && peer != ISOLATED;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    LOCK();
    *context = &contexts[device];
    contexts[device].retained++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    LOCK();
    REQUIRE(contexts[device].retained > 0, INVALID_CONTEXT);
    if (--contexts[device].retained == 0) memset(contexts[device].peers, 0, sizeof contexts[device].peers);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE(context && depth < 8, INVALID_CONTEXT);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    LOCK();
    REQUIRE(depth > 0, INVALID_CONTEXT);
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER();
    REQUIRE(flags == 0 && peer != current(), INVALID_VALUE);
    REQUIRE(peer != &contexts[ISOLATED] && current() != &contexts[ISOLATED], PEER_ACCESS_UNSUPPORTED);
    REQUIRE(!current()->peers[peer - contexts], PEER_ACCESS_ALREADY_ENABLED);
    current()->peers[peer - contexts] = true;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    ENTER();
    create(module);
    (*module)->ptx = (const char*)image;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return destroy(module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    ENTER();
    REQUIRE(module->context == current(), INVALID_HANDLE);
    REQUIRE(module->ptx.find(".entry " + std::string(name) + "(") != std::string::npos, NOT_FOUND);
    *function = &functions.at(name);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z,
                        unsigned shared_bytes, CUstream stream, void** cells, void** extra) {
    ENTER();
    REQUIRE(grid_x >= 1 && grid_y >= 1 && grid_y <= 65535 && grid_z == 1, INVALID_VALUE);
    REQUIRE(block_x >= 1 && block_x <= 1024 && block_y == 1 && block_z == 1 && !shared_bytes && !extra, INVALID_VALUE);
    REQUIRE(launches_until_failure == 0 || --launches_until_failure > 0, LAUNCH_OUT_OF_RESOURCES);
    auto thread = function->bind(cells);
    REQUIRE(thread, ILLEGAL_ADDRESS);
    return enqueue(stream, [=] { run_grid({grid_x, grid_y}, {block_x, 1}, thread); });
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
    ENTER();
    *available = MEMORY - current()->used, *total = MEMORY;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
    ENTER();
    REQUIRE(size > 0, INVALID_VALUE);
    REQUIRE(size <= MEMORY - current()->used, OUT_OF_MEMORY);
    current()->used += size;
    *address = allocate(size, current());
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER();
    return release(address, current());
}

CUresult cuMemHostAlloc(void** address, size_t size, unsigned flags) {
    ENTER();
    REQUIRE(size > 0 && flags == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP), INVALID_VALUE);
    *address = (void*)allocate(size, nullptr);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
    ENTER();
    return release((CUdeviceptr)address, nullptr);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER();
    auto* found = find_allocation(address, 1);
    REQUIRE(found && (found->pooled || usable(address, 1)), INVALID_VALUE);
    if (attribute == CU_POINTER_ATTRIBUTE_ACCESS_FLAGS) {
        *(unsigned*)value = usable(address, 1) ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE : CU_POINTER_ATTRIBUTE_ACCESS_FLAG_NONE;
        return CUDA_SUCCESS;
    }
    REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER, INVALID_VALUE);
    *(CUdeviceptr*)value = address;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
    ENTER();
    REQUIRE(usable(to, size) && pinned(from, size), INVALID_VALUE);
    return enqueue(stream, [=] { memcpy((void*)to, from, size); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
    ENTER();
    REQUIRE(pinned(to, size) && usable(from, size), INVALID_VALUE);
    return enqueue(stream, [=] { memcpy(to, (void*)from, size); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    ENTER();
    REQUIRE(usable(to, size), INVALID_VALUE);
    return enqueue(stream, [=] { memset((void*)to, value, size); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    ENTER();
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    return create(stream);
}

CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER();
    RESOLVE(stream);
    stream->run_until(stream->end());
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER();
    REQUIRE(flags == 0 && event->stream, INVALID_VALUE);
    return enqueue(stream, [recorded = *event] { recorded.stream->run_until(recorded.mark); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    ENTER();
    REQUIRE(flags == CU_EVENT_DISABLE_TIMING, INVALID_VALUE);
    return create(event);
}

CUresult cuEventDestroy(CUevent event) { return destroy(event); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER();
    RESOLVE(stream);
    REQUIRE(event->context == current(), INVALID_HANDLE);
    event->stream = stream, event->mark = stream->end();
    return CUDA_SUCCESS;
}

// Runs after the other initialisers, and orders them before every locked call.
static const bool initialised = [] {
    LOCK();
    return true;
}();
