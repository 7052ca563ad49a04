/* The CUDA driver loads this into each process of a job (CUDA_INJECTION64_PATH). It sums CUPTI's activity records
 * in tables of fixed size and rewrites one small file with the totals, which records.py reads. It prints nothing.
 *
 * It includes no CUDA header: NVIDIA's wheels don't bring all that CUPTI's headers need. The structs below are the
 * leading fields that CUPTI's records have kept since CUDA 11, and a test holds them against the real headers. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { MEMCPY = 1, KERNEL = 10, PEER_MEMCPY = 22, FLUSH_FORCED = 1, ALREADY_SUBSCRIBED = 39 };
enum { SM_COUNT = 16, MAJOR = 75, MINOR = 76 };
typedef struct {
    uint32_t kind; uint16_t cache, registers; uint32_t unused[2]; u64 start, end, completed;
    uint32_t device, context, stream, grid[3], block[3], static_shared, dynamic_shared, unused2[5]; const char *name;
} KernelRecord;
typedef struct { uint32_t kind; uint8_t direction, unused[3]; u64 bytes, start, end; uint32_t device; } CopyRecord;

enum { BUFFER = 1 << 20, DEVICES = 64, ROWS = 1 << 15, EDGES = 1 << 19, DIRECTIONS = 16, STREAMS = 512 };
enum { NAME = 2048, NAME_BYTES = 8 << 20 };
typedef struct { uint32_t device, registers, shared, grid[3], block[3]; } Shape;
typedef struct { Shape shape; u64 hash, launches, ns, streams[STREAMS / 64]; char *name; } Row;
/* Time with any kernel running, with several, with any copy, and with both a kernel and a copy. */
typedef struct { u64 now, first, busy, overlapped, copying, hidden; int running[2], peak; } Sweep;
typedef struct { Sweep sweep; u64 *edges, edge_count, copies[DIRECTIONS][3]; char about[128]; } Device;

static Row rows[ROWS];
static Device devices[DEVICES];
static u64 row_count, name_bytes, dropped, late;
static int changed, described, finished, lent;
static pid_t owner;
static char path[4096], scratch[4100];
static pthread_mutex_t tables = PTHREAD_MUTEX_INITIALIZER, flushing = PTHREAD_MUTEX_INITIALIZER;
static void *cupti;
static int (*next_record)(uint8_t *, size_t, void **), (*count_dropped)(void *, uint32_t, size_t *), (*flush)(uint32_t);

static Row *find_row(Shape shape, const char *name, u64 most_rows) {
    size_t length = strnlen(name, NAME);
    u64 hash = 0;
    for (size_t i = 0; i < length; i++) hash = hash * 131 + (uint8_t)name[i];
    for (size_t i = 0; i < sizeof shape; i++) hash = hash * 131 + ((uint8_t *)&shape)[i];
    for (u64 slot = hash * 0x9E3779B97F4A7C15 >> 40;; slot++) {
        Row *row = &rows[slot % ROWS];
        if (!row->name) {
            if (row_count >= most_rows || (length && name_bytes > NAME_BYTES / ROWS * most_rows)) return NULL;
            *row = (Row){.shape = shape, .hash = hash, .name = strndup(name, NAME)};
            row_count++, name_bytes += length;
            return row->name ? row : NULL;
        }
        if (row->hash == hash && !memcmp(&row->shape, &shape, sizeof shape) && !strncmp(row->name, name, NAME))
            return row;
    }
}

/* An edge is a time, then a bit for start or end, then a bit for copy or kernel. So ends sort before starts. */
static int by_value(const void *a, const void *b) { return (*(u64 *)a > *(u64 *)b) - (*(u64 *)a < *(u64 *)b); }

static Sweep sweep(Device *device, u64 count) {
    Sweep s = device->sweep;
    if (count) qsort(device->edges, device->edge_count, sizeof(u64), by_value);
    for (u64 *edge = device->edges; count--; edge++) {
        u64 time = *edge >> 2, passed = time - s.now;
        int kernels = s.running[0], copies = s.running[1];
        s.busy += passed * (kernels > 0), s.overlapped += passed * (kernels > 1);
        s.copying += passed * (copies > 0), s.hidden += passed * (kernels > 0 && copies > 0);
        if (passed && kernels > s.peak) s.peak = kernels;
        if (!s.first && (*edge & 3) == 2) s.first = time;
        s.running[*edge & 1] += *edge & 2 ? 1 : -1;
        s.now = time;
    }
    return s;
}

/* Records come out of order, so the newer half of the edges always waits for stragglers. */
static void add_interval(Device *device, u64 start, u64 end, int is_copy) {
    if (device->edge_count == EDGES) {
        device->sweep = sweep(device, EDGES / 2);
        memmove(device->edges, device->edges + EDGES / 2, (device->edge_count = EDGES / 2) * sizeof(u64));
    }
    if (start < device->sweep.now) late++, start = device->sweep.now;
    if (end <= start) return;
    device->edges[device->edge_count++] = start << 2 | 2 | is_copy;
    device->edges[device->edge_count++] = end << 2 | is_copy;
}

static Device *device_of(uint32_t id, u64 start, u64 end) {
    if (id >= DEVICES || !start || end < start) return NULL; /* no times: it had not finished */
    if (!devices[id].edges) devices[id].edges = malloc(EDGES * sizeof(u64));
    return devices[id].edges ? &devices[id] : NULL;
}

static int add_kernel(KernelRecord *k) {
    Device *device = device_of(k->device, k->start, k->end);
    if (!device) return 0;
    Shape shape = {k->device, k->registers, k->static_shared + k->dynamic_shared,
                   {k->grid[0], k->grid[1], k->grid[2]}, {k->block[0], k->block[1], k->block[2]}};
    const char *name = k->name ? k->name : "";
    /* As the table fills up, new launches lose first their shape and then their name, but they still count. */
    Row *row = find_row(shape, name, ROWS / 2);
    if (!row) row = find_row((Shape){.device = k->device}, name, ROWS * 3 / 4);
    if (!row) row = find_row((Shape){.device = k->device}, "", ROWS - 1);
    if (!row) return 0;
    row->launches++, row->ns += k->end - k->start;
    row->streams[k->stream % STREAMS / 64] |= 1ULL << k->stream % 64;
    add_interval(device, k->start, k->end, 0);
    return 1;
}

static int add_copy(CopyRecord *c) {
    Device *device = device_of(c->device, c->start, c->end);
    if (!device) return 0;
    u64 *total = device->copies[c->direction < DIRECTIONS ? c->direction : 0];
    total[0]++, total[1] += c->bytes, total[2] += c->end - c->start;
    add_interval(device, c->start, c->end, 1);
    return 1;
}

static void lend_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = calloc(1, BUFFER), *size = *buffer ? BUFFER : 0, *max_records = 0;
    if (*buffer) __atomic_add_fetch(&lent, 1, __ATOMIC_RELAXED);
}

static void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
    size_t lost = 0;
    (void)size;
    if (getpid() != owner) return;
    count_dropped(context, stream, &lost);
    pthread_mutex_lock(&tables);
    for (void *record = NULL; used && !next_record(buffer, used, &record);) {
        uint32_t kind = *(uint32_t *)record;
        if (kind == KERNEL) dropped += !add_kernel(record);
        if (kind == MEMCPY || kind == PEER_MEMCPY) dropped += !add_copy(record);
    }
    dropped += lost, changed = 1;
    pthread_mutex_unlock(&tables);
    if (buffer) free(buffer), __atomic_sub_fetch(&lent, 1, __ATOMIC_RELAXED);
}

/* Returns 0 while the driver is still starting. */
static int describe_devices(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!cuda) return 0;
    int (*get_count)(int *) = dlsym(cuda, "cuDeviceGetCount"), (*get)(int *, int) = dlsym(cuda, "cuDeviceGet");
    int (*get_attribute)(int *, int, int) = dlsym(cuda, "cuDeviceGetAttribute"), count;
    int (*get_uuid)(uint8_t *, int) = dlsym(cuda, "cuDeviceGetUuid");
    if (!get_count || !get || !get_attribute || !get_uuid || get_count(&count)) return 0;
    for (int id = 0, handle, major, minor, sms; id < count && id < DEVICES; id++) {
        uint8_t uuid[16];
        if (get(&handle, id) || get_uuid(uuid, handle) || get_attribute(&sms, SM_COUNT, handle) ||
            get_attribute(&major, MAJOR, handle) || get_attribute(&minor, MINOR, handle)) continue;
        char *end = devices[id].about;
        end += sprintf(end, ",\"capability\":%d,\"sms\":%d,\"uuid\":\"", major * 10 + minor, sms);
        for (int i = 0; i < 16; i++) end += sprintf(end, i < 15 ? "%02x" : "%02x\"", uuid[i]);
    }
    return 1;
}

static void write_text(FILE *file, const char *text) {
    fputc('"', file);
    for (const uint8_t *c = (const uint8_t *)text; *c; c++)
        *c < 32 || *c > 126 || *c == '"' || *c == '\\' ? fprintf(file, "\\u%04x", *c) : fputc(*c, file);
    fputc('"', file);
}

/* One JSON document a line. A reader sees the old file or the new one, never half of one. */
static void save(const char *error) {
    FILE *file = fopen(scratch, "we");
    if (!file) return;
    pthread_mutex_lock(&tables);
    fprintf(file, "{\"type\":\"process\",\"finished\":%s,\"dropped\":%llu,\"late\":%llu,\"error\":",
            finished ? "true" : "false", dropped, late);
    write_text(file, error), fputs("}\n", file);
    for (Device *d = devices; d < devices + DEVICES; d++) {
        if (!d->edges) continue;
        Sweep s = sweep(d, d->edge_count);
        fprintf(file, "{\"type\":\"device\",\"id\":%d%s,\"span_ns\":%llu,\"busy_ns\":%llu,\"overlapped_ns\":%llu,"
                "\"peak\":%d,\"copying_ns\":%llu,\"hidden_ns\":%llu}\n", (int)(d - devices), d->about,
                s.first ? s.now - s.first : 0, s.busy, s.overlapped, s.peak, s.copying, s.hidden);
        for (int i = 0; i < DIRECTIONS; i++)
            if (d->copies[i][0])
                fprintf(file, "{\"type\":\"copies\",\"direction\":%d,\"count\":%llu,\"bytes\":%llu,\"ns\":%llu}\n", i,
                        d->copies[i][0], d->copies[i][1], d->copies[i][2]);
    }
    for (Row *row = rows; row < rows + ROWS; row++) {
        if (!row->name) continue;
        Shape *s = &row->shape;
        fprintf(file, "{\"type\":\"kernel\",\"device\":%u,\"launches\":%llu,\"ns\":%llu,\"grid\":[%u,%u,%u],"
                "\"block\":[%u,%u,%u],\"registers\":%u,\"shared_bytes\":%u,\"streams\":\"",
                s->device, row->launches, row->ns, s->grid[0], s->grid[1], s->grid[2],
                s->block[0], s->block[1], s->block[2], s->registers, s->shared);
        for (int i = STREAMS / 64; i--;) fprintf(file, "%016llx", row->streams[i]);
        fputs("\",\"symbol\":", file), write_text(file, row->name), fputs("}\n", file);
    }
    changed = 0;
    pthread_mutex_unlock(&tables);
    int failed = ferror(file);
    fclose(file) || failed ? unlink(scratch) : rename(scratch, path);
}

/* CUPTI serves one client, and doesn't tell the first when a second takes over. But profilers subscribe to it. */
static void ignore(void) {}
static int has_another_client(void) {
    int (*subscribe)(void **, void *, void *) = dlsym(cupti, "cuptiSubscribe");
    int (*unsubscribe)(void *) = dlsym(cupti, "cuptiUnsubscribe");
    void *handle;
    if (!subscribe || !unsubscribe) return 0;
    int status = subscribe(&handle, ignore, NULL);
    if (!status) unsubscribe(handle);
    return status == ALREADY_SUBSCRIBED;
}

static void checkpoint(int last) {
    pthread_mutex_lock(&flushing);
    if (!finished) {
        if (!described) described = describe_devices();
        int failed = (described || last) && flush(last ? FLUSH_FORCED : 0);
        int displaced = (finished = last) && (failed || lent || has_another_client());
        if (last || __atomic_load_n(&changed, __ATOMIC_RELAXED))
            save(displaced ? "the job seems to run a profiler of its own, which gets the records once it starts" : "");
    }
    pthread_mutex_unlock(&flushing);
}

/* A process that is killed, or leaves by _exit, runs no exit handler: its file then holds what was saved here. */
static void *keep_saving(void *unused) {
    for (useconds_t pause = 15625;; pause *= pause < 1000000 ? 2 : 1) usleep(pause), checkpoint(0);
    return unused;
}

static void finish(void) {
    if (getpid() == owner) checkpoint(1); /* a forked child inherits the handler, but not CUDA */
}

static const char *start_cupti(void) {
    /* Two copies of CUPTI can't share a process, so one that the job has loaded comes first. */
    static const char *loaded[] = {"libcupti.so.13", "libcupti.so.12", "libcupti.so.11.8", "libcupti.so.11.7"};
    const char *chosen = getenv("GPUTOP_TRACE_CUPTI"), *error = "unknown error";
    for (size_t i = 0; !cupti && i < sizeof loaded / sizeof *loaded; i++)
        cupti = dlopen(loaded[i], RTLD_LAZY | RTLD_NOLOAD);
    if (!cupti && !(chosen && (cupti = dlopen(chosen, RTLD_LAZY)))) return chosen ? dlerror() : "no CUPTI was named";
    int (*set_callbacks)(void *, void *) = dlsym(cupti, "cuptiActivityRegisterCallbacks");
    int (*enable)(int) = dlsym(cupti, "cuptiActivityEnable");
    int (*explain)(int, const char **) = dlsym(cupti, "cuptiGetResultString");
    next_record = dlsym(cupti, "cuptiActivityGetNextRecord"), flush = dlsym(cupti, "cuptiActivityFlushAll");
    count_dropped = dlsym(cupti, "cuptiActivityGetNumDroppedRecords");
    if (!set_callbacks || !enable || !explain || !next_record || !flush || !count_dropped) return "no activity API";
    int status;
    if ((status = set_callbacks(lend_buffer, take_buffer)) || (status = enable(KERNEL)))
        return explain(status, &error), error;
    enable(MEMCPY), enable(PEER_MEMCPY);
    return NULL;
}

/* Always reports success: whatever goes wrong here, the job must go on. */
int InitializeInjection(void) {
    const char *folder = getenv("GPUTOP_TRACE_DIR");
    if (owner || !folder) return 1;
    owner = getpid();
    snprintf(path, sizeof path, "%s/%d-XXXXXX", folder, (int)owner);
    int descriptor = mkstemp(path);
    if (descriptor < 0) return 1;
    close(descriptor);
    snprintf(scratch, sizeof scratch, "%s.new", path);
    const char *error = start_cupti();
    save(error ? error : "");
    if (error) return 1;
    atexit(finish);
    sigset_t all, before; /* the job's signals are for the job's threads */
    pthread_t thread;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!pthread_create(&thread, NULL, keep_saving, NULL)) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return 1;
}
