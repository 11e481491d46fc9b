// The device side of the embedding cache. Run `go generate` after any change.
//
// The arithmetic repeats packages internal/rowrule and gpu/internal/engine
// operation for operation. It is compiled without fused multiply-add, so it
// gives their bits.
//
// Kernels use grid-stride loops and global atomics, and no thread waits for
// another. Results therefore depend on neither the grid nor the schedule, and
// the tests can run this file on a CPU. In kernels that take slots, blockIdx.y
// picks the slot.

typedef unsigned int u32;
typedef unsigned long long u64;

// Columns of a stored row. The embedding is followed by two sums of squared
// gradients: the weight's, then the embedding's.
enum { ROW_SLOT, ROW_UNSEEN_DAYS, ROW_DELTA_SCORE, ROW_DIM, ROW_SHOW, ROW_CLICK, ROW_WEIGHT, ROW_EMBEDDING };

// Columns of a pulled or pushed row.
enum { SHOW, CLICK, WEIGHT, EMBEDDING };

constexpr u32 NONE = 0xffffffff;    // an empty bucket, no leader, or another device's key
constexpr u32 PADDING = 0xfffffffe; // the row of key 0

// A fault is one of these plus a position in the batch. The smallest is kept.
constexpr u64 UNKNOWN_KEY = 0, BAD_VALUE = 1ull << 32, BAD_SHOW = 2ull << 32;

constexpr float UNIT = 4294967296.0f; // 1.0 in fixed point
constexpr float MIN_SHOW = 8192.0f;   // in fixed point

struct alignas(16) Bucket {
    u64 key;
    u32 row;
    u32 unused;
};

// Slot, Rule and Model have twins in kernels.go.
struct Slot {
    const u64* keys;
    float* values;
    u32 count;
    u32 first; // the position of keys[0] in the whole batch
    u32 width;
    float id;
};

struct Rule {
    float learning_rate, initial_g2sum, initial_range, min_bound, max_bound;
};

struct Model {
    u64 seed;
    u32 dim;
    float nonclk_coeff, clk_coeff, create_threshold;
    Rule weight, embedding;
    u32 divides_by_show;
};

static __device__ u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
static __device__ u32 thread_count() { return gridDim.x * blockDim.x; }

static __device__ u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

constexpr u64 GAMMA = 0x9e3779b97f4a7c15ull;

static __device__ u64 hash_of(u64 key) { return mix(key + GAMMA); }

// reduce maps 32 bits of a hash onto [0, n).
static __device__ u32 reduce(u32 hash, u32 n) { return (u64)hash * n >> 32; }

static __device__ u32 next_bucket(u32 at, u32 buckets) { return at + 1 == buckets ? 0 : at + 1; }

// build_index gives keys[i] row i. The keys are distinct, so claiming a bucket's
// row is enough, and no key is reserved to mean "empty".
extern "C" __global__ void build_index(Bucket* index, u32 buckets, const u64* keys, u32 count) {
    for (u32 row = thread_index(); row < count; row += thread_count()) {
        u64 key = keys[row];
        u32 at = reduce(hash_of(key) >> 32, buckets);
        while (atomicCAS(&index[at].row, NONE, row) != NONE) at = next_bucket(at, buckets);
        index[at].key = key;
    }
}

static __device__ u32 find(const Bucket* __restrict__ index, u32 buckets, u64 key, u64 hash) {
    for (u32 at = reduce(hash >> 32, buckets);; at = next_bucket(at, buckets)) {
        Bucket bucket = index[at];
        if (bucket.row == NONE || bucket.key == key) return bucket.row;
    }
}

// look_up finds the row for each position whose key this shard owns. Given
// leaders, it also makes each row's first position the leader of its duplicates.
extern "C" __global__ void look_up(const Slot* __restrict__ slots, const Bucket* __restrict__ index, u32 buckets,
                                   u32 shard, u32 shards, u32* __restrict__ row_at, u32* leaders, u64* fault) {
    const Slot slot = slots[blockIdx.y];
    for (u32 i = thread_index(); i < slot.count; i += thread_count()) {
        u64 key = slot.keys[i], hash = hash_of(key);
        u32 position = slot.first + i, row = NONE;
        if (reduce(hash, shards) == shard) {
            row = key == 0 ? PADDING : find(index, buckets, key, hash);
            if (row == NONE) atomicMin(fault, UNKNOWN_KEY + position);
        }
        row_at[position] = row;
        if (leaders && row < PADDING) atomicMin(&leaders[row], position);
    }
}

// gather copies one float per thread, so that neighbouring threads read and
// write neighbouring addresses whatever the width. Each thread starts several
// loads before it stores, to hide their latency.
extern "C" __global__ void gather(const Slot* __restrict__ slots, const u32* __restrict__ row_at,
                                  const float* __restrict__ rows, u32 row_width) {
    constexpr u32 LOADS = 4;
    const Slot slot = slots[blockIdx.y];
    const u32 total = slot.count * slot.width;
    for (u32 start = thread_index(); start < total; start += LOADS * thread_count()) {
        u32 row[LOADS];
        float value[LOADS];
#pragma unroll
        for (u32 k = 0; k < LOADS; k++) {
            u32 at = start + k * thread_count();
            row[k] = at < total ? row_at[slot.first + at / slot.width] : NONE;
        }
#pragma unroll
        for (u32 k = 0; k < LOADS; k++) {
            u32 at = start + k * thread_count();
            value[k] = row[k] < PADDING ? rows[(u64)row[k] * row_width + ROW_SHOW + at % slot.width] : 0.0f;
        }
#pragma unroll
        for (u32 k = 0; k < LOADS; k++) {
            if (row[k] != NONE) slot.values[start + k * thread_count()] = value[k];
        }
    }
}

// merge adds each pushed value to the fixed-point sums of its row's leader, and
// records there the widest slot that the row occurs in. It changes no row.
extern "C" __global__ void merge(const Slot* __restrict__ slots, const u32* __restrict__ row_at,
                                 const u32* __restrict__ leaders, float gradient_scale, float limit,
                                 u64* sums, u32 sums_width, u32* widths, u64* fault) {
    const Slot slot = slots[blockIdx.y];
    const u32 total = slot.count * slot.width;
    for (u32 at = thread_index(); at < total; at += thread_count()) {
        u32 position = slot.first + at / slot.width, column = at % slot.width;
        u32 row = row_at[position];
        if (row >= PADDING) continue;
        u32 leader = leaders[row];
        if (column == SHOW) atomicMax(&widths[leader], slot.width);

        float scaled = slot.values[at] * (column < WEIGHT ? UNIT : gradient_scale);
        if (!(-limit < scaled && scaled < limit)) {
            atomicMin(fault, BAD_VALUE + position);
        } else if (column == SHOW && scaled < MIN_SHOW) {
            atomicMin(fault, BAD_SHOW + position);
        } else if (scaled != 0.0f) {
            atomicAdd(&sums[(u64)leader * sums_width + column], (u64)(long long)scaled);
        }
    }
}

// merge_sums is merge for values that are in fixed point and checked already. Each
// position has stride of them, and a width that says how many count.
extern "C" __global__ void merge_sums(const Slot* __restrict__ slots, const u32* __restrict__ row_at,
                                      const u32* __restrict__ leaders, const u64* __restrict__ values, u32 stride,
                                      const u32* __restrict__ value_widths, u64* sums, u32 sums_width, u32* widths) {
    const Slot slot = slots[blockIdx.y];
    const u32 total = slot.count * stride;
    for (u32 at = thread_index(); at < total; at += thread_count()) {
        u32 position = slot.first + at / stride, column = at % stride;
        u32 row = row_at[position];
        if (row >= PADDING) continue;
        u32 leader = leaders[row];
        if (column == SHOW) atomicMax(&widths[leader], value_widths[position]);
        u64 value = values[(u64)position * stride + column];
        if (value != 0) atomicAdd(&sums[(u64)leader * sums_width + column], value);
    }
}

static __device__ float to_float(u64 sum) { return (float)(long long)sum / UNIT; }

static __device__ float clamp(const Rule& rule, float w) {
    return w > rule.max_bound ? rule.max_bound : w >= rule.min_bound ? w : rule.min_bound;
}

static __device__ float score(const Model& model, float show, float click) {
    return (show - click) * model.nonclk_coeff + click * model.clk_coeff;
}

static __device__ void adagrad(const Rule& rule, float* __restrict__ weights, u32 count, float* g2sum,
                               const u64* __restrict__ sums, float divisor) {
    double damping = sqrtf(rule.initial_g2sum / (rule.initial_g2sum + *g2sum)), squares = 0;
    for (u32 i = 0; i < count; i++) {
        double h = to_float(sums[i]) / divisor;
        weights[i] = clamp(rule, (float)(weights[i] - rule.learning_rate * h * damping));
        squares += h * h;
    }
    *g2sum = (float)(*g2sum + squares / count);
}

static __device__ void create_embedding(const Model& model, u64 key, float* row, u32 dim) {
    u64 sequence = mix(mix(model.seed + GAMMA) ^ key);
    for (u32 i = 0; i < dim; i++) {
        u64 draw = mix(sequence + GAMMA * (i + 2));
        float unit = (float)((int)(draw >> 40) - (1 << 23)) / (1 << 23);
        row[ROW_EMBEDDING + i] = clamp(model.embedding, unit * model.embedding.initial_range);
    }
    row[ROW_DIM] = dim;
    row[ROW_EMBEDDING + model.dim + 1] = 0;
}

static __device__ void train(const Model& model, const u64* key, float* row, float slot_id, const u64* sums, u32 dim) {
    float show = to_float(sums[SHOW]), click = to_float(sums[CLICK]);
    row[ROW_SLOT] = slot_id;
    row[ROW_UNSEEN_DAYS] = 0;
    row[ROW_DELTA_SCORE] += score(model, show, click);
    row[ROW_SHOW] += show;
    row[ROW_CLICK] += click;

    float divisor = model.divides_by_show ? show : 1.0f;
    float* g2sums = row + ROW_EMBEDDING + model.dim;
    adagrad(model.weight, row + ROW_WEIGHT, 1, g2sums, sums + WEIGHT, divisor);
    float created = row[ROW_DIM];
    if (created >= 1) {
        adagrad(model.embedding, row + ROW_EMBEDDING, created < dim ? (u32)created : dim, g2sums + 1, sums + EMBEDDING, divisor);
    } else if (created == 0 && score(model, row[ROW_SHOW], row[ROW_CLICK]) >= model.create_threshold) {
        create_embedding(model, *key, row, dim);
    }
}

// apply lets each leader train its row, if commit is set. Either way it leaves
// leaders, sums and widths empty for the next push.
extern "C" __global__ void apply(const Slot* __restrict__ slots, const u32* __restrict__ row_at, u32* leaders,
                                 u64* sums, u32 sums_width, u32* widths,
                                 const Model* __restrict__ model, float* rows, u32 row_width, u32 commit) {
    const Slot slot = slots[blockIdx.y];
    for (u32 i = thread_index(); i < slot.count; i += thread_count()) {
        u32 position = slot.first + i, width = widths[position];
        if (width == 0) continue;
        u32 row = row_at[position];
        u64* own = sums + (u64)position * sums_width;
        if (commit) train(*model, slot.keys + i, rows + (u64)row * row_width, slot.id, own, width - EMBEDDING);
        for (u32 column = 0; column < width; column++) own[column] = 0;
        widths[position] = 0;
        leaders[row] = NONE;
    }
}
