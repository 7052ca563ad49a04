#define _GNU_SOURCE
#include "recorder.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <link.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cupti_abi.h"
#include "frames.h"
#include "pause.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { BUFFER_BYTES = 1 << 20, MOST_CALL_IDS = 2048 };
enum { QUEUED_WORK_WAITS = 25, QUEUED_WORK_WAIT_US = 20000 };
enum { WAIT_FOR_A_PAUSE_MS = 1000, WAIT_FOR_UNHEARD_CALLS_US = 50000 };

static const uint32_t KINDS_OF_WORK[] = {KIND_KERNEL, KIND_COPY, KIND_PEER_COPY, KIND_FILL};
/* The beginnings of their names. */
static const char *const RECORDED_CALLS[] = {
    "cuLaunchKernel",   "cuLaunchCooperative", "cuGraphLaunch",      "cuMemcpy",     "cuMemset",
    "cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize", "cuMemAlloc",   "cuMemFree",
    "cuMemCreate",      "cuMemRelease",        "cuMemHostAlloc",     "cuModuleLoad", "cuLibraryLoad",
    NULL,
};
static const char *const SYNCS[] = {"cuCtxSynchronize", "cuStreamSynchronize", NULL};

Sink whole_job = CLOSED_SINK;
Sink stretch = CLOSED_SINK;

static Cupti cupti;
static bool is_loaded, was_loaded_by_the_job;
static uint32_t version;
static int users_of_work;
static atomic_int buffers_lent;
static void *subscriber;
static atomic_bool records_calls;

/* --- Finding CUPTI */

static int note_if_cupti(struct dl_phdr_info *library, size_t size, void *found) {
    (void)size;
    if (!strstr(library->dlpi_name, "/libcupti")) return 0;
    *(const char **)found = library->dlpi_name;
    return 1;
}

#define FIND(function) (cupti.function = dlsym(library, "cupti" #function))

Problem load_cupti(const char *path) {
    if (is_loaded) return NO_PROBLEM;
    was_loaded_by_the_job = dl_iterate_phdr(note_if_cupti, &path);
    if (!path) return (Problem){"cupti", "no libcupti was named"};
    void *library = dlopen(path, RTLD_LAZY);
    if (!library) return (Problem){"cupti", dlerror()};

    is_loaded = FIND(GetVersion) && FIND(GetResultString) && FIND(GetTimestamp) && FIND(Finalize) &&
                FIND(Subscribe) && FIND(Unsubscribe) && FIND(GetCallbackName) && FIND(EnableCallback) &&
                FIND(ActivityRegisterCallbacks) && FIND(ActivityEnable) && FIND(ActivityDisable) &&
                FIND(ActivityFlushAll) && FIND(ActivityGetNextRecord) && FIND(ActivityGetNumDroppedRecords);
    return is_loaded ? NO_PROBLEM : (Problem){"cupti", dlerror()};
}

bool job_has_cupti(void) {
    return was_loaded_by_the_job;
}

static Problem problem_of(int status) {
    if (status == 0) return NO_PROBLEM;
    if (status == ALREADY_SUBSCRIBED) return ANOTHER_PROFILER;
    const char *text = "CUPTI_ERROR_UNKNOWN";
    cupti.GetResultString(status, &text);
    return (Problem){"cupti", text};
}

uint64_t now_ns(void) {
    uint64_t ns = 0;
    cupti.GetTimestamp(&ns);
    return ns;
}

/* --- The GPUs, as this process numbers them */

static struct {
    int (*get_count)(int *count);
    int (*get_device)(int *device, int number);
    int (*get_attribute)(int *value, int attribute, int device);
    int (*get_uuid)(uint8_t *uuid, int device);
    int (*get_context_state)(int device, unsigned *flags, int *is_active);
} driver;

/* Also fills in `driver`. Returns false while the driver is still starting. */
static bool count_devices(int *count) {
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!cuda) return false;
    driver.get_count = dlsym(cuda, "cuDeviceGetCount");
    driver.get_device = dlsym(cuda, "cuDeviceGet");
    driver.get_attribute = dlsym(cuda, "cuDeviceGetAttribute");
    driver.get_uuid = dlsym(cuda, "cuDeviceGetUuid");
    driver.get_context_state = dlsym(cuda, "cuDevicePrimaryCtxGetState");
    bool has_all = driver.get_count && driver.get_device && driver.get_attribute && driver.get_uuid &&
                   driver.get_context_state;
    return has_all && driver.get_count(count) == 0;
}

bool describe_devices(Sink *sink) {
    int count;
    if (!count_devices(&count)) return false;
    for (int number = 0; number < count; number++) {
        int device, major, minor, sms;
        uint8_t uuid[16];
        bool has_failed = driver.get_device(&device, number) || driver.get_uuid(uuid, device) ||
                          driver.get_attribute(&major, ATTRIBUTE_MAJOR, device) ||
                          driver.get_attribute(&minor, ATTRIBUTE_MINOR, device) ||
                          driver.get_attribute(&sms, ATTRIBUTE_SM_COUNT, device);
        if (has_failed) continue;
        char hex[2 * sizeof uuid + 1];
        for (size_t i = 0; i < sizeof uuid; i++) sprintf(hex + 2 * i, "%02x", uuid[i]);
        sink_print(sink, "[\"device\",%d,%d,%d,\"%s\"]\n", number, major * 10 + minor, sms, hex);
    }
    return true;
}

void wait_for_contexts(void) {
    int count;
    if (!count_devices(&count)) return;
    for (int number = 0; number < count; number++) {
        int device, is_active;
        unsigned flags;
        /* The driver answers only once the context is complete. */
        if (driver.get_device(&device, number) == 0) driver.get_context_state(device, &flags, &is_active);
    }
}

/* --- The GPU's work. CUPTI reports it in buffers, on a thread of its own or on the one that flushes. */

static uint64_t hash_of_shape(const KernelActivity *kernel, const char *name) {
    uint32_t fields[] = {kernel->device,  kernel->stream,   kernel->registers, kernel->static_shared,
                         kernel->grid[0], kernel->grid[1],  kernel->grid[2],   kernel->dynamic_shared,
                         kernel->block[0], kernel->block[1], kernel->block[2]};
    uint64_t hash = 0;
    for (size_t i = 0; i < COUNT(fields); i++) hash = add_to_hash(hash, fields[i]);
    for (const char *letter = name; *letter; letter++) hash = add_to_hash(hash, *letter);
    return hash;
}

static void write_kernel(Sink *sink, const KernelActivity *kernel) {
    const char *name = kernel->name ? kernel->name : "";
    uint64_t hash = hash_of_shape(kernel, name);
    FILE *file = sink_begin(sink);
    if (!file) return;
    uint32_t shape;
    if (sink_needs_definition(sink, hash, &shape)) {
        fprintf(file, "[\"shape\",%u,%u,%u,", shape, kernel->device, kernel->stream);
        fprintf(file, "[%u,%u,%u],", kernel->grid[0], kernel->grid[1], kernel->grid[2]);
        fprintf(file, "[%u,%u,%u],", kernel->block[0], kernel->block[1], kernel->block[2]);
        fprintf(file, "%u,%u,", kernel->registers, kernel->static_shared + kernel->dynamic_shared);
        write_string(file, name);
        fputs("]\n", file);
    }
    fprintf(file, "[\"kernel\",%" PRIu64 ",%" PRIu64 ",%u,%u]\n", kernel->start, kernel->end, kernel->correlation, shape);
    sink_end(sink);
}

static void write_copy(Sink *sink, const CopyActivity *copy, uint32_t correlation) {
    bool is_pageable = copy->source_memory == PAGEABLE_MEMORY || copy->target_memory == PAGEABLE_MEMORY;
    sink_print(sink, "[\"copy\",%" PRIu64 ",%" PRIu64 ",%u,%u,%u,%" PRIu64 ",%s]\n", copy->start, copy->end, correlation,
               copy->device, copy->direction, copy->bytes, is_pageable ? "true" : "false");
}

static void write_work(Sink *sink, const void *record) {
    const CopyActivity *copy = record;
    switch (copy->kind) {
    case KIND_KERNEL:
        write_kernel(sink, record);
        break;
    case KIND_COPY:
        write_copy(sink, copy, copy->correlation);
        break;
    case KIND_PEER_COPY:
        write_copy(sink, copy, ((const PeerCopyActivity *)record)->correlation);
        break;
    case KIND_FILL:
        sink_print(sink, "[\"fill\",%" PRIu64 ",%" PRIu64 ",%u]\n", copy->start, copy->end, copy->correlation);
        break;
    }
}

static void lend_buffer(uint8_t **buffer, size_t *size, size_t *most_records) {
    *buffer = calloc(1, BUFFER_BYTES);
    *size = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0; /* as many as fit */
    if (*buffer) buffers_lent++;
}

static void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
    (void)size;
    size_t dropped = 0;
    cupti.ActivityGetNumDroppedRecords(context, stream, &dropped);
    Sink *sinks[] = {&whole_job, &stretch};
    for (size_t i = 0; i < COUNT(sinks); i++) {
        if (!sink_is_open(sinks[i])) continue;
        sink_count_dropped(sinks[i], dropped);
        void *record = NULL;
        while (used && cupti.ActivityGetNextRecord(buffer, used, &record) == 0) write_work(sinks[i], record);
    }
    if (buffer) buffers_lent--;
    free(buffer);
}

Problem start_recording_work(void) {
    if (users_of_work == 0) {
        int status = cupti.ActivityRegisterCallbacks(lend_buffer, take_buffer);
        if (status == 0) status = cupti.ActivityEnable(KIND_KERNEL);
        if (status != 0) return problem_of(status);
        /* Only copies and fills need the pause. */
        pause_calls(WAIT_FOR_A_PAUSE_MS);
        for (size_t i = 1; i < COUNT(KINDS_OF_WORK); i++) cupti.ActivityEnable(KINDS_OF_WORK[i]);
        resume_calls();
    }
    users_of_work++;
    return NO_PROBLEM;
}

void flush_work(void) {
    cupti.ActivityFlushAll(FLUSH_FINISHED);
}

void stop_recording_work(void) {
    if (--users_of_work == 0) {
        pause_calls(WAIT_FOR_A_PAUSE_MS);
        for (size_t i = COUNT(KINDS_OF_WORK); i > 0; i--) cupti.ActivityDisable(KINDS_OF_WORK[i - 1]);
    }
    resume_calls();
    /* Work that is still queued gets a moment to end. To synchronize instead could break a graph's capture, or hang. */
    flush_work();
    for (int waits = 0; buffers_lent > 0 && waits < QUEUED_WORK_WAITS; waits++) {
        usleep(QUEUED_WORK_WAIT_US);
        flush_work();
    }
    /* A buffer that stayed with CUPTI would be handed to the next profiler, with that one's records in it. */
    if (users_of_work == 0) cupti.ActivityFlushAll(FLUSH_ALL);
}

/* --- The job's calls to the driver. CUPTI reports each on the thread that makes it, as it enters and as it leaves. */

static void on_call(void *unused, uint32_t domain, uint32_t id, const DriverCall *call) {
    static __thread uint64_t entered_at;
    static __thread uint32_t entered_call;
    (void)unused;
    (void)domain;
    (void)id;
    /* A sync gives the GPU no work, and may last for ever. */
    bool is_a_sync = strstr(call->function, "Synchronize");
    if (!is_a_sync && call->site == CALL_ENTERS) call_begins();
    if (!is_a_sync && call->site != CALL_ENTERS) call_ends();
    if (!records_calls) return;
    if (call->site == CALL_ENTERS) {
        entered_at = now_ns();
        entered_call = call->correlation;
        return;
    }
    if (!entered_at || entered_call != call->correlation) return; /* it entered before the stretch began */
    uint64_t left_at = now_ns();

    FILE *file = sink_begin(&stretch);
    if (!file) return;
    if (records_calls) {
        uint32_t stack = define_this_stack(&stretch, file);
        fprintf(file, "[\"call\",%" PRIu64 ",%" PRIu64 ",%u,\"%s\",%u]\n", entered_at, left_at, call->correlation,
                call->function, stack);
    }
    sink_end(&stretch);
}

static bool begins_with_any(const char *name, const char *const *beginnings) {
    for (; *beginnings; beginnings++) {
        if (strncmp(name, *beginnings, strlen(*beginnings)) == 0) return true;
    }
    return false;
}

static int subscribe_to(const char *const *calls, OnCall *callback) {
    int status = cupti.Subscribe(&subscriber, callback, NULL);
    for (uint32_t id = 1; status == 0 && id < MOST_CALL_IDS; id++) {
        const char *name = NULL;
        bool exists = cupti.GetCallbackName(DRIVER_CALLS, id, &name) == 0 && name;
        if (exists && begins_with_any(name, calls)) cupti.EnableCallback(true, subscriber, DRIVER_CALLS, id);
    }
    return status;
}

bool can_switch_cupti(void) {
    /* Before 12.0 it can crash on a CUDA graph that was made before it was switched on. By NVIDIA's release notes, the
     * first release of 13.0 can deadlock as it is switched off. */
    cupti.GetVersion(&version);
    return version >= CUPTI_12_0 && version != FIRST_CUPTI_13_0;
}

Problem start_recording_calls(void) {
    int status = subscribe_to(RECORDED_CALLS, on_call);
    /* Calls that began before this can't be seen by a pause. They get time to end, even on a busy host. */
    if (status == 0) usleep(WAIT_FOR_UNHEARD_CALLS_US);
    records_calls = status == 0;
    return problem_of(status);
}

void stop_recording_calls(void) {
    /* Frames are read under the sink's lock, so after this none is. Python frees them as it exits. */
    pthread_mutex_lock(&stretch.lock);
    records_calls = false;
    pthread_mutex_unlock(&stretch.lock);
}

void stop_hearing_calls(void) {
    cupti.Unsubscribe(subscriber);
    forget_open_calls();
}

static int subscribe_for_a_moment(void) {
    void *handle;
    int status = cupti.Subscribe(&handle, on_call, NULL);
    if (status == 0) cupti.Unsubscribe(handle);
    return status;
}

bool has_lost_cupti(void) {
    if (records_calls) return false; /* the subscriber is the tracer itself */
    return subscribe_for_a_moment() == ALREADY_SUBSCRIBED;
}

/* --- Attaching and detaching */

void attach_cupti(void) {
    subscribe_for_a_moment();
}

static void (*after_a_sync)(void);

static void on_sync(void *unused, uint32_t domain, uint32_t id, const DriverCall *call) {
    (void)unused;
    (void)domain;
    (void)id;
    if (call->site != CALL_ENTERS) after_a_sync();
}

bool start_watching_syncs(void (*then)(void)) {
    /* Older ones can crash on a CUDA graph when they are attached again. */
    if (version < CUPTI_12_6 || users_of_work > 0) return false;
    after_a_sync = then;
    return subscribe_to(SYNCS, on_sync) == 0;
}

void detach_cupti(void) {
    cupti.Finalize();
}
