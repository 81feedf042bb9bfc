// Needs no headers, so NVRTC alone compiles it. Every loop is bounded by a count as well as by time.

typedef unsigned long long u64;

struct __align__(16) CycleSample {
    u64 timer_ns;
    u64 cycles;
};

constexpr int MAX_POLLS = 1 << 20;
constexpr int MAX_ROUNDS = 1 << 18;
constexpr int BLOCK_THREADS = 256;
constexpr int WARP_THREADS = 32;

__device__ __forceinline__ u64 read_timer_ns() {
    u64 t;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
    return t;
}

__device__ __forceinline__ unsigned read_sm_id() {
    unsigned id;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
    return id;
}

// Samples at the first timer tick at or after `due_ns`. On the edge of a tick, even a coarse timer is exact.
__device__ __forceinline__ CycleSample sample_at(u64 due_ns) {
    u64 previous_ns = read_timer_ns();
    CycleSample sample = {previous_ns, 0};
    for (int poll = 0; poll < MAX_POLLS; ++poll) {
        sample.timer_ns = read_timer_ns();
        sample.cycles = clock64();
        if (sample.timer_ns != previous_ns && sample.timer_ns >= due_ns) break;
        previous_ns = sample.timer_ns;
    }
    return sample;
}

// Samples every `interval_ns` for `duration_ns`. out[0] holds the sample count and the SM index; the samples follow.
__device__ void sample_for(CycleSample* out, int capacity, u64 interval_ns, u64 duration_ns) {
    CycleSample sample = sample_at(0);
    const u64 end_ns = sample.timer_ns + duration_ns;
    int count = 1;
    out[1] = sample;
    do {
        // The last interval includes the remainder, because a very short one would give a noisy slope.
        u64 due_ns = sample.timer_ns + interval_ns;
        sample = sample_at(due_ns + interval_ns / 2 > end_ns ? end_ns : due_ns);
        out[++count] = sample;
    } while (sample.timer_ns < end_ns && count < capacity - 1);
    out[0] = CycleSample{(u64)count, read_sm_id()};
}

// Returns true in the first warp, which takes the samples while all other warps run the load.
__device__ __forceinline__ bool sample_if_first_warp(
    CycleSample* out, int capacity, u64 interval_ns, u64 duration_ns) {
    if (blockIdx.x || threadIdx.x >= WARP_THREADS) return false;
    if (!threadIdx.x) sample_for(out, capacity, interval_ns, duration_ns);
    return true;
}

extern "C" __global__ void spin(CycleSample* out, int capacity, u64 interval_ns, u64 duration_ns) {
    sample_for(out, capacity, interval_ns, duration_ns);
}

extern "C" __global__ __launch_bounds__(BLOCK_THREADS, 4) void run_fma(
    CycleSample* out, int capacity, u64 interval_ns, u64 duration_ns, float* sink) {
    if (sample_if_first_warp(out, capacity, interval_ns, duration_ns)) return;
    const u64 end_ns = read_timer_ns() + duration_ns;
    float a = 0.001f * threadIdx.x, b = a + 0.3f, c = a + 0.6f, d = a + 0.9f;
    for (int round = 0; round < MAX_ROUNDS && read_timer_ns() < end_ns; ++round) {
#pragma unroll
        for (int i = 0; i < 64; ++i) {
            // x * x - 1.9 is chaotic and bounded, so the bits keep toggling.
            a = fmaf(a, a, -1.9f), b = fmaf(b, b, -1.9f), c = fmaf(c, c, -1.9f), d = fmaf(d, d, -1.9f);
        }
    }
    sink[threadIdx.x] = a + b + c + d;
}

extern "C" __global__ __launch_bounds__(BLOCK_THREADS, 4) void copy(
    CycleSample* out, int capacity, u64 interval_ns, u64 duration_ns,
    const float4* __restrict__ source, float4* __restrict__ destination, unsigned index_mask) {
    if (sample_if_first_warp(out, capacity, interval_ns, duration_ns)) return;
    const u64 end_ns = read_timer_ns() + duration_ns;
    const unsigned stride = gridDim.x * blockDim.x;
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    for (int round = 0; round < MAX_ROUNDS && read_timer_ns() < end_ns; ++round) {
#pragma unroll
        for (int i = 0; i < 4; ++i, index += stride) destination[index & index_mask] = source[index & index_mask];
    }
}

// Runs between library calls, with one block for each SM. Only SM 0 writes, so that cycle counts are comparable.
extern "C" __global__ void write_timestamp(CycleSample* out) {
    if (!read_sm_id()) *out = sample_at(0);
}

// Counts as load for the governor, and ends as soon as the host sets `is_cancelled`.
extern "C" __global__ void run_pulse(const volatile u64* is_cancelled, u64 duration_ns) {
    const u64 end_ns = read_timer_ns() + duration_ns;
    for (int poll = 0; poll < MAX_POLLS && !*is_cancelled && read_timer_ns() < end_ns; ++poll) {}
}

extern "C" __global__ void sample_timer_ticks(CycleSample* out, int count) {
    for (int i = 0; i < count; ++i) out[i] = sample_at(0);
}

// Normally distributed half-precision values: zeros would draw far less power.
extern "C" __global__ void fill_random(unsigned short* out, u64 count) {
    for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < count; i += (u64)gridDim.x * blockDim.x) {
        u64 bits = (i + 1) * 0x9E3779B97F4A7C15ull;
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
        float radius = sqrtf(-2.0f * __logf(((bits >> 40) + 1) / 16777217.0f));
        float value = radius * __cosf((bits >> 8 & 0xFFFFFF) * (6.2831853f / 16777216.0f));
        unsigned short half;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
        out[i] = half;
    }
}
