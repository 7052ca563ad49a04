/* A simulated CUPTI and, with -DDRIVER, the little of libcuda that loads and answers a tracer. A job makes its
 * records by calling fake_call, fake_kernel and fake_copy; see fake_cupti.py. Records are written by their byte offsets. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

#ifdef DRIVER
static _Atomic int started;
int cuInit(unsigned flags) {
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    if (library) ((int (*)(void))dlsym(library, "InitializeInjection"))();
    started = 1;
    return (int)flags;
}
/* While this is set, the job is creating a context on its second GPU. */
_Atomic int fake_creates_a_context;
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    while (device == 1 && fake_creates_a_context) usleep(1000);
    return *flags = 0, *is_active = 1, 0;
}
int cuDriverGetVersion(int *version) { return *version = setting("FAKE_CUDA_VERSION", 13000), 0; }
int cuDeviceGetCount(int *count) { return started ? (*count = 2, 0) : 3; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int size, int device) { return strncpy(name, device ? "Small" : "Large", size), 0; }
int cuDeviceGetUuid(uint8_t *uuid, int device) { return memset(uuid, 0xA0 + device, 16), 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { /* sm_90 with 132 SMs, and sm_86 with 28 */
    *value = which == 16 ? (device ? 28 : 132) : which == 75 ? (device ? 8 : 9) : device ? 6 : 0;
    return 0;
}
#else
enum { RECORD = 216 };
#define PUT(type, offset, value) (*(type *)(record + (offset)) = (type)(value))
static void (*lend)(uint8_t **, size_t *, size_t *), (*take)(void *, uint32_t, uint8_t *, size_t, size_t);
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint8_t *_Atomic buffer;
static size_t size, used, dropped;
static _Atomic uint64_t enabled;
static const uint64_t EPOCH_NS = 1798000000000000000;

int cuptiActivityRegisterCallbacks(void *a, void *b) { return lend = a, take = b, 0; }
int cuptiActivityEnable(int kind) { return enabled |= 1ULL << kind, setting("FAKE_CUPTI_ERROR", 0); }
static _Atomic int open_calls, disabled_in_a_call;
int cuptiActivityDisable(int kind) {
    disabled_in_a_call += open_calls;
    return enabled &= ~(1ULL << kind), 0;
}
int fake_disabled_in_a_call(void) { return disabled_in_a_call; }
/* For how long each call really lasts. */
int fake_call_us;
int cuptiGetVersion(uint32_t *version) { return *version = setting("FAKE_CUPTI_VERSION", 130001), 0; }

/* The clock is the job's to move. Each thread has its own latest call, to which its work is joined. */
static _Atomic uint64_t now;
static uint32_t correlations;
static __thread uint32_t correlation;
int cuptiGetTimestamp(uint64_t *ns) { return *ns = EPOCH_NS + now, 0; }
void fake_set_clock(uint64_t ns) { now = ns; }

static const char *CALLS[] = {"", "cuLaunchKernel", "cuStreamSynchronize", "cuMemcpyHtoDAsync_v2", "cuMemAlloc_v2",
                              "cuMemFree_v2", "cuGraphLaunch", "cuCtxGetCurrent"};
enum { CALL_IDS = sizeof CALLS / sizeof *CALLS };
static _Atomic int subscribed, wanted[CALL_IDS];
static void (*_Atomic on_call)(void *, uint32_t, uint32_t, void *);
static _Atomic int attaching_thread; /* 0 while it is detached */
int fake_attaching_thread(void) { return attaching_thread; }
int cuptiSubscribe(void **handle, void *callback) {
    (void)handle;
    if (subscribed) return 39;
    if (!attaching_thread) attaching_thread = syscall(SYS_gettid);
    for (int id = 0; id < CALL_IDS; id++) wanted[id] = 0;
    return subscribed = 1, on_call = callback, 0;
}
int cuptiUnsubscribe(void) { return on_call = NULL, subscribed = 0; }
static int detachments;
int cuptiFinalize(void) { return attaching_thread = 0, detachments++, 0; }
int fake_detachments(void) { return detachments; }
int cuptiGetCallbackName(uint32_t domain, uint32_t id, const char **name) {
    return domain == 1 && id < CALL_IDS ? (*name = CALLS[id], 0) : 1;
}
int cuptiEnableCallback(uint32_t enable, void *handle, uint32_t domain, uint32_t id) {
    return (void)handle, (void)domain, wanted[id] = enable, 0;
}
/* 1 for a subscriber, 2 for any kind of activity, and 4 for a buffer that is lent. */
int fake_in_use(void) { return subscribed | (enabled ? 2 : 0) | (buffer ? 4 : 0); }

/* The name that the tracer is given instead of the true one, unless it is NULL. */
const char *fake_wrong_name;

void fake_call(const char *name, uint64_t ns) {
    uint32_t id = 0;
    while (strcmp(CALLS[id], name)) id++;
    uint8_t record[72] = {0};
    correlation = __atomic_add_fetch(&correlations, 1, __ATOMIC_RELAXED);
    PUT(const char *, 8, fake_wrong_name ? fake_wrong_name : CALLS[id]), PUT(uint32_t, 64, correlation);
    for (int site = 0; site < 2; site++) {
        void (*callback)(void *, uint32_t, uint32_t, void *) = on_call;
        now += site * ns, PUT(uint32_t, 0, site);
        if (callback && wanted[id]) callback(NULL, 1, id, record);
        if (site == 0 && fake_call_us) open_calls++, usleep(fake_call_us), open_calls--;
    }
}

int cuptiGetResultString(int status, const char **text) { return *text = status ? "CUPTI_ERROR_INVALID_DEVICE" : "", 0; }
int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *count) {
    (void)context, (void)stream;
    return *count = dropped, dropped = 0, 0;
}
int cuptiActivityGetNextRecord(uint8_t *start, size_t valid, uint8_t **record) {
    *record = *record ? *record + RECORD : start;
    return *record < start + valid ? 0 : 12;
}
static void hand_over(void) {
    if (buffer) take(NULL, 0, buffer, size, used);
    buffer = NULL, used = 0;
}
int cuptiActivityFlushAll(uint32_t flags) {
    pthread_mutex_lock(&lock), hand_over(), pthread_mutex_unlock(&lock);
    return (void)flags, 0;
}

static uint8_t *begin(int kind, uint64_t start, uint64_t ns) {
    size_t most;
    pthread_mutex_lock(&lock);
    if (buffer && used + RECORD > size) hand_over();
    uint8_t *lent;
    if (!buffer) lend(&lent, &size, &most), buffer = lent;
    uint8_t *record = memset(buffer + used, 0, RECORD);
    used += RECORD;
    PUT(uint32_t, 0, kind);
    if (ns) PUT(uint64_t, 16, EPOCH_NS + start), PUT(uint64_t, 24, EPOCH_NS + start + ns);
    return record;
}

/* `v`: start, ns (0: unfinished), count, period, device, stream, grid, grid step, block, registers, static, dynamic. */
void fake_kernel(const char *name, const uint64_t *v) {
    name = strdup(name);
    for (uint64_t i = 0; i < v[2] && enabled & 1 << 10; i++) {
        uint8_t *record = begin(10, v[0] + i * v[3], v[1]);
        PUT(uint16_t, 6, v[9]), PUT(uint32_t, 40, v[4]), PUT(uint32_t, 48, v[5]), PUT(const char *, 104, name);
        PUT(int, 52, v[6] + i * v[7]), PUT(int, 56, 1), PUT(int, 60, 1), PUT(int, 64, v[8]), PUT(int, 68, 1), PUT(int, 72, 1);
        PUT(int, 76, v[10]), PUT(int, 80, v[11]), PUT(uint32_t, 92, correlation);
        pthread_mutex_unlock(&lock);
    }
}

/* `v`: start, ns, direction, bytes, whether the host's memory is pageable. */
void fake_copy(const uint64_t *v) {
    if (!(enabled & 1 << 1)) return;
    uint8_t *record = begin(1, v[0], v[1]);
    PUT(uint8_t, 4, v[2]), PUT(uint8_t, 5, v[4] ? 1 : 2), PUT(uint64_t, 8, v[3]), PUT(uint32_t, 44, correlation);
    pthread_mutex_unlock(&lock);
}

void fake_drop(int count) { dropped += count; }
#endif
