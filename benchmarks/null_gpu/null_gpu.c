// An H100 that computes nothing. Preloaded, it stands in for the CUDA runtime and driver, NVML, cuBLAS, cuSOLVER and NCCL.
//
// Device memory is address space that is never touched, counted against NULL_GPU_BYTES. Launches and waits are counted.
// Copies to the host give zeros. Only entry points that must answer or count are here: `run` makes every other one
// return success. Arguments after the last one that is used are left out, which the C calling convention allows.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GIVES(name, value, ...) int name(__VA_ARGS__) { *out = (value); return 0; }
#define COUNT(field, n) __atomic_add_fetch(&null_gpu.field, n, __ATOMIC_RELAXED)
#define HANDLE ((void *)(uintptr_t)(16 * __atomic_add_fetch(&handles, 1, __ATOMIC_RELAXED)))
typedef void *P;

struct { int64_t launches, syncs, after_sync, collectives, megaflops, reads, held, peak; } null_gpu;  // as Counters in the shim
void (*null_gpu_on_sync)(void);
static int64_t handles;
static int is_drained;  // since a sync, and until the next matrix product
static __thread int device, last_error;
static int64_t setting(const char *name, int64_t usual) { return getenv(name) ? atoll(getenv(name)) : usual; }
static int64_t capacity(void) { return setting("NULL_GPU_BYTES", 80000000000); }

// Memory. Addresses are not used twice, so one after another from an arena will do.
#define ARENA ((size_t)1 << 44)
#define GRAIN ((size_t)2 << 20)
typedef struct { char *start; size_t used; size_t sizes[ARENA / GRAIN]; } Arena;
static Arena on_device, pinned;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static char *take(Arena *arena, size_t size) {
    pthread_mutex_lock(&lock);
    if (!arena->start) {
        char *start = mmap(0, ARENA + GRAIN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED) abort();
        arena->start = start + -(uintptr_t)start % GRAIN;
    }
    char *found = arena->start + arena->used;
    if ((arena->used += (size / GRAIN + 1) * GRAIN) > ARENA) abort();
    arena->sizes[(found - arena->start) / GRAIN] = size;
    pthread_mutex_unlock(&lock);
    return found;
}
static int holds(Arena *arena, const void *p) { return arena->start && (size_t)((char *)p - arena->start) < ARENA; }
static size_t size_of(Arena *arena, P p) { return holds(arena, p) ? arena->sizes[((char *)p - arena->start) / GRAIN] : 0; }
static int charge(size_t size) {
    if (size > (size_t)(capacity() - null_gpu.held)) return cudaErrorMemoryAllocation;
    if (COUNT(held, size) > null_gpu.peak) null_gpu.peak = null_gpu.held;
    return 0;
}
int cudaMalloc(P *out, size_t size) {
    if (charge(size)) return last_error = cudaErrorMemoryAllocation;
    *out = take(&on_device, size);
    return 0;
}
int cudaFree(P p) { COUNT(held, -size_of(&on_device, p)); return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = (*total = capacity()) - null_gpu.held; return 0; }
int cudaHostAlloc(P *out, size_t size) { return mprotect(*out = take(&pinned, size), size, PROT_READ | PROT_WRITE) ? 2 : 0; }
int cudaMallocHost(P *out, size_t size) { return cudaHostAlloc(out, size); }
int cudaFreeHost(P p) { madvise(p, size_of(&pinned, p), MADV_DONTNEED); return 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *out, P p) {
    int type = holds(&on_device, p) ? cudaMemoryTypeDevice : holds(&pinned, p) ? cudaMemoryTypeHost : 0;
    *out = (struct cudaPointerAttributes){.type = type, .device = device, .devicePointer = p, .hostPointer = p};
    return 0;
}
int cuPointerGetAttribute(P *out, int what, P p) { *out = p; return !(holds(&on_device, p) || holds(&pinned, p)); }
// For expandable_segments:True. A handle is its size.
int cuMemCreate(size_t *out, size_t size) { return charge(*out = size); }
int cuMemRelease(size_t size) { COUNT(held, -size); return 0; }
GIVES(cuMemAddressReserve, take(&on_device, size), P *out, size_t size)
GIVES(cuMemGetAllocationGranularity, GRAIN, size_t *out)

// Whole pages are handed back instead of written, so that zeros take no host memory.
static void zero(char *p, size_t size) {
    size_t page = getpagesize(), head = -(uintptr_t)p % page, whole = size > 1 << 20 ? (size - head) / page * page : 0;
    if (!whole || madvise(p + head, whole, MADV_DONTNEED)) head = whole = 0;
    memset(p, 0, head);
    memset(p + head + whole, 0, size - head - whole);
}

// Launches, copies and waits.
static int launch(void) { COUNT(launches, 1); COUNT(after_sync, is_drained); return 0; }
static int product(void) { is_drained = 0; return launch(); }
static int product_of(double m, double n, double k) { COUNT(megaflops, (int64_t)(2e-6 * m * n * k)); return product(); }
static int collective(void) { COUNT(collectives, 1); return launch(); }
static int wait(void) {
    COUNT(syncs, 1);
    is_drained = 1;
    if (null_gpu_on_sync) null_gpu_on_sync();
    return 0;
}
static int launch_on(dim3 grid, dim3 block) {
    size_t threads = (size_t)block.x * block.y * block.z;
    int fits = grid.x - 1 < INT32_MAX && grid.y - 1 < 65535 && grid.z - 1 < 65535 && threads - 1 < 1024;
    return fits ? launch() : (last_error = cudaErrorInvalidConfiguration);
}
static __thread struct { dim3 grid, block; } pushed;
int __cudaPushCallConfiguration(dim3 grid, dim3 block) { pushed.grid = grid, pushed.block = block; return 0; }
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block) { *grid = pushed.grid, *block = pushed.block; return 0; }
int cudaLaunchKernel(P kernel, dim3 grid, dim3 block) { return launch_on(grid, block); }
int __cudaLaunchKernel(P kernel, dim3 grid, dim3 block) { return launch_on(grid, block); }
int cudaMemcpyAsync(P to, P from, size_t size) {
    if (holds(&on_device, to)) return launch();
    if (!holds(&on_device, from)) return memmove(to, from, size), 0;
    COUNT(reads, 1);
    zero(to, size);
    return launch();
}
int cudaMemcpy(P to, P from, size_t size) { return cudaMemcpyAsync(to, from, size), wait(); }
#define AS(what, name) int name(void) { return what(); }
AS(launch, cudaLaunchKernelExC) AS(launch, cudaLaunchCooperativeKernel) AS(launch, cudaMemsetAsync)
AS(launch, cudaMemcpy2DAsync) AS(launch, cudaGraphLaunch) AS(launch, cuLaunchKernel) AS(launch, cuLaunchKernelEx)
AS(wait, cudaStreamSynchronize) AS(wait, cudaDeviceSynchronize)
// Operations are counted for single products, which a dense model's step consists of. A layout is its number of elements.
#define GEMM(name) int name(P h, int op_a, int op_b, int m, int n, int k) { return product_of(m, n, k); }
GEMM(cublasGemmEx) GEMM(cublasSgemmEx) GEMM(cublasSgemm_v2)
GIVES(cublasLtMatrixLayoutCreate, rows * columns, uint64_t *out, int type, uint64_t rows, uint64_t columns)
int cublasLtMatmul(P h, P op, P alpha, P a, uint64_t mk, P b, uint64_t kn, P beta, P c, uint64_t mn) {
    return product_of(__builtin_sqrt(mk), __builtin_sqrt(kn), __builtin_sqrt(mn));
}
AS(product, cublasGemmStridedBatchedEx) AS(product, cublasSgemmStridedBatched) AS(product, cublasSgemv_v2)
AS(product, cublasDgemm_v2) AS(product, cublasDgemmStridedBatched) AS(product, cublasDgemv_v2)
AS(launch, cublasStrsm_v2) AS(launch, cublasStrsmBatched) AS(launch, cublasSgetrfBatched) AS(launch, cublasSgetrsBatched)
AS(launch, cusolverDnXpotrf) AS(launch, cusolverDnSpotrfBatched) AS(launch, cusolverDnSgetrf) AS(launch, cusolverDnSgetrs)
AS(collective, ncclAllReduce) AS(collective, ncclAllGather) AS(collective, ncclReduceScatter) AS(collective, ncclReduce)
AS(collective, ncclBroadcast) AS(collective, ncclBcast) AS(collective, ncclSend) AS(collective, ncclRecv)
int cudaEventSynchronize(void) { COUNT(syncs, 1); return 0; }  // without the hook: the allocator calls it under its lock

// What the device is.
GIVES(cudaGetDeviceCount, setting("NULL_GPU_COUNT", 1), int *out)
GIVES(cuDeviceGetCount, setting("NULL_GPU_COUNT", 1), int *out)
GIVES(nvmlDeviceGetCount_v2, setting("NULL_GPU_COUNT", 1), int *out)
GIVES(cudaGetDevice, device, int *out)
GIVES(cuCtxGetDevice, device, int *out)
GIVES(cuDeviceGet, index, int *out, int index)
int cudaSetDevice(int index) { return index < setting("NULL_GPU_COUNT", 1) ? device = index, 0 : cudaErrorInvalidDevice; }
GIVES(cudaDriverGetVersion, 13000, int *out)
GIVES(cuDriverGetVersion, 13000, int *out)
GIVES(cuDevicePrimaryCtxGetState, 1, int index, int *flags, int *out)
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -5; return 0; }
int cudaGetDeviceProperties(struct cudaDeviceProp *out) {
    *out = (struct cudaDeviceProp){
        .name = "NVIDIA H100 (null)", .major = 9, .totalGlobalMem = capacity(), .multiProcessorCount = 132, .warpSize = 32,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535}, .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448,
        .sharedMemPerMultiprocessor = 233472, .l2CacheSize = 50 << 20, .memoryBusWidth = 5120, .unifiedAddressing = 1};
    return 0;
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *out) { return cudaGetDeviceProperties(out); }
static const int attributes[256] = {
    [cudaDevAttrComputeCapabilityMajor] = 9, [cudaDevAttrMultiProcessorCount] = 132, [cudaDevAttrWarpSize] = 32,
    [cudaDevAttrMaxThreadsPerBlock] = 1024, [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
    [cudaDevAttrMaxBlocksPerMultiprocessor] = 32, [cudaDevAttrMaxGridDimX] = INT32_MAX, [cudaDevAttrMaxGridDimY] = 65535,
    [cudaDevAttrMaxGridDimZ] = 65535, [cudaDevAttrMaxRegistersPerBlock] = 65536, [cudaDevAttrL2CacheSize] = 50 << 20,
    [cudaDevAttrMaxSharedMemoryPerBlock] = 49152, [cudaDevAttrMaxSharedMemoryPerBlockOptin] = 232448,
    [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = 233472, [cudaDevAttrClockRate] = 1980000,
    [cudaDevAttrMemoryClockRate] = 2619000, [cudaDevAttrGlobalMemoryBusWidth] = 5120};
GIVES(cudaDeviceGetAttribute, attributes[what & 255], int *out, int what)
GIVES(cuDeviceGetAttribute, attributes[what & 255], int *out, int what)
GIVES(cudaFuncGetAttributes, ((struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90,
      .binaryVersion = 90}), struct cudaFuncAttributes *out)
GIVES(cuFuncGetAttribute, what == 0 ? 1024 : what == 4 ? 32 : 0, int *out, int what)  // threads, registers
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2, int *out)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2, int *out)
GIVES(cudaDeviceCanAccessPeer, 1, int *out)
GIVES(nvmlDeviceGetComputeRunningProcesses, 0, P index, int *out)

// Handles, states and errors.
#define MAKES(name) GIVES(name, HANDLE, P *out)
MAKES(cudaStreamCreate) MAKES(cudaStreamCreateWithFlags) MAKES(cudaStreamCreateWithPriority) MAKES(cudaEventCreate)
MAKES(cudaEventCreateWithFlags) MAKES(__cudaGetKernel) MAKES(cuModuleLoad) MAKES(cuModuleLoadData)
MAKES(cuModuleGetFunction) MAKES(cublasCreate_v2) MAKES(cublasLtCreate) MAKES(cusolverDnCreate) MAKES(cusparseCreate)
MAKES(ncclCommInitRank) MAKES(ncclCommInitRankConfig) MAKES(ncclCommInitRankScalable)
GIVES(ncclCommSplit, HANDLE, P parent, int colour, int key, P *out)
GIVES(ncclCommGetAsyncError, 0, P communicator, int *out)
GIVES(cuCtxGetCurrent, &handles, P *out)
GIVES(cuDevicePrimaryCtxRetain, &handles, P *out)
GIVES(cudaStreamIsCapturing, 0, P stream, int *out)
GIVES(cudaStreamGetCaptureInfo, 0, P stream, int *out)
GIVES(cudaStreamGetPriority, 0, P stream, int *out)
GIVES(cudaEventElapsedTime, 10, float *out)  // long, so that autotuning repeats little
P __cudaRegisterFatBinary(void) { return &handles; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
GIVES(cuGetErrorString, "an error of the null GPU", int error, const char **out)
int cudaGetDriverEntryPoint(const char *name, P *out, uint64_t flags, int *status) {
    *out = dlsym(RTLD_DEFAULT, name);
    if (status) *status = !*out;
    return 0;
}
int cudaGetDriverEntryPointByVersion(const char *name, P *out, int version, uint64_t flags, int *status) {
    return cudaGetDriverEntryPoint(name, out, flags, status);
}
int cuGetProcAddress_v2(const char *name, P *out, int version, uint64_t flags, int *status) {
    return cudaGetDriverEntryPoint(name, out, flags, status);
}

// Libraries have one algorithm, which needs no workspace.
int cublasLtMatmulAlgoGetHeuristic(P h, P op, P a, P b, P c, P d, P wishes, int wanted, P result, int *count) {
    memset(result, 0, 96);
    return *count = 1, 0;
}
int cusolverDnXpotrf_bufferSize(P h, P how, int uplo, int64_t n, int type, P a, int64_t lda, int as, size_t *there, size_t *here) {
    return *there = *here = 0;
}
int cusolverDnXgetrf_bufferSize(P h, P how, int64_t m, int64_t n, int type, P a, int64_t lda, int as, size_t *there, size_t *here) {
    return *there = *here = 0;
}
GIVES(cusolverDnSgetrf_bufferSize, 0, P h, int m, int n, P a, int lda, int *out)
GIVES(cusolverDnDgetrf_bufferSize, 0, P h, int m, int n, P a, int lda, int *out)
