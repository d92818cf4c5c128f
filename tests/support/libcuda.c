/* A libcuda.so.1 for tests: just enough for kvikio to treat ranges of host memory as a GPU's. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RANGES = 256, CONTEXT = 1, MEMORY_TYPE = 2, DEVICE_POINTER = 3, HOST_MEMORY = 1, DEVICE_MEMORY = 2 };

static struct { uintptr_t start, bytes; } ranges[MAX_RANGES];
static _Atomic int range_count;
static int handle;

_Atomic long test_bytes_to_device;
int test_copies_fail;

void test_add_device_range(uintptr_t start, uintptr_t bytes) {
    int at = range_count++;
    ranges[at].start = start, ranges[at].bytes = bytes;
}

static int range_of(uintptr_t address) {
    for (int at = 0; at < range_count; at++)
        if (address - ranges[at].start < ranges[at].bytes) return at;
    return -1;
}

int cuPointerGetAttribute(void *value, int attribute, uintptr_t address) {
    if (attribute == CONTEXT) *(void **)value = &handle;
    else if (attribute == DEVICE_POINTER) *(uintptr_t *)value = address;
    else if (attribute == MEMORY_TYPE) *(int *)value = range_of(address) < 0 ? HOST_MEMORY : DEVICE_MEMORY;
    else *(int *)value = 0;
    return 0;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, uintptr_t address) {
    for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(values[i], attributes[i], address);
    return 0;
}

int cuMemGetAddressRange_v2(uintptr_t *start, size_t *bytes, uintptr_t address) {
    int at = range_of(address);
    if (at >= 0) *start = ranges[at].start, *bytes = ranges[at].bytes;
    return at < 0;
}

int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t bytes) {
    if (test_copies_fail || range_of(to) < 0 || range_of(to) != range_of(to + bytes - 1)) return 1;
    memcpy((void *)to, (void *)from, bytes);
    test_bytes_to_device += bytes;
    return 0;
}

int cuMemcpyBatchAsync_v2(uintptr_t *to, uintptr_t *from, size_t *bytes, size_t count) {
    int failed = 0;
    for (size_t i = 0; i < count; i++) failed |= cuMemcpyAsync(to[i], from[i], bytes[i]);
    return failed;
}

int cuMemcpyHtoDAsync_v2(uintptr_t to, uintptr_t from, size_t bytes) { return cuMemcpyAsync(to, from, bytes); }
int cuMemHostAlloc(void **memory, size_t bytes) { return posix_memalign(memory, 4096, bytes); }
int cuMemFreeHost(void *memory) { return free(memory), 0; }

#define GIVES(name, type, answer) int name(type *result) { return *result = answer, 0; }
#define NAMES_ERROR(name) int name(int error, const char **text) { return *text = "a test's error", 0; }
#define SUCCEEDS(name) int name(void) { return 0; }
#define FAILS(name) int name(void) { return 1; }

GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuDeviceGet, int, 0) GIVES(cuDeviceGetCount, int, 1) GIVES(cuDeviceGetAttribute, int, 0)
GIVES(cuCtxGetDevice, int, 0) GIVES(cuCtxGetCurrent, void *, &handle) GIVES(cuCtxPopCurrent_v2, void *, &handle)
GIVES(cuDevicePrimaryCtxRetain, void *, &handle) GIVES(cuStreamCreate, void *, &handle)
GIVES(cuEventCreate, void *, &handle)
NAMES_ERROR(cuGetErrorName) NAMES_ERROR(cuGetErrorString)
SUCCEEDS(cuInit) SUCCEEDS(cuMemHostRegister_v2) SUCCEEDS(cuMemHostUnregister) SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventQuery)
FAILS(cuMemcpyDtoHAsync_v2) FAILS(cuCtxCreate_v4) FAILS(cuCtxDestroy_v2) FAILS(cuLaunchHostFunc)
