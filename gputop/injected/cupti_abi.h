/* What the tracer needs of CUPTI's and the driver's headers, which NVIDIA's wheels don't bring in full.
 * The structs hold the leading fields that have stayed in place since CUDA 11. A test holds them against the headers. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { KIND_COPY = 1, KIND_FILL = 2, KIND_KERNEL = 10, KIND_PEER_COPY = 22 };
enum { FLUSH_FINISHED = 0, FLUSH_ALL = 1 };
enum { PAGEABLE_MEMORY = 1 };
enum { DRIVER_CALLS = 1, CALL_ENTERS = 0 };
enum { ALREADY_SUBSCRIBED = 39 };
enum { CUPTI_12_0 = 19, CUPTI_12_6 = 24, FIRST_CUPTI_13_0 = 130000 };
enum { ATTRIBUTE_SM_COUNT = 16, ATTRIBUTE_MAJOR = 75, ATTRIBUTE_MINOR = 76 };

typedef struct {
    uint32_t kind;
    uint16_t cache_settings;
    uint16_t registers;
    uint32_t global_cache_settings[2];
    uint64_t start, end, completed;
    uint32_t device, context, stream;
    uint32_t grid[3], block[3];
    uint32_t static_shared, dynamic_shared;
    uint32_t local_memory[2];
    uint32_t correlation;
    int64_t grid_id;
    const char *name;
} KernelActivity;

/* A fill has the same fields from `bytes` on. */
typedef struct {
    uint32_t kind;
    uint8_t direction, source_memory, target_memory, flags;
    uint64_t bytes, start, end;
    uint32_t device, context, stream;
    uint32_t correlation;
} CopyActivity;

typedef struct {
    uint32_t kind;
    uint8_t direction, source_memory, target_memory, flags;
    uint64_t bytes, start, end;
    uint32_t device, context, stream;
    uint32_t source_and_target[4];
    uint32_t correlation;
} PeerCopyActivity;

typedef struct {
    uint32_t site;
    const char *function;
    const void *parameters, *result, *symbol, *context;
    uint32_t context_id;
    uint64_t *user_data;
    uint32_t correlation;
} DriverCall;

typedef void LendBuffer(uint8_t **buffer, size_t *size, size_t *most_records);
typedef void TakeBuffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used);
typedef void OnCall(void *user_data, uint32_t domain, uint32_t id, const DriverCall *call);

/* Each is named as in CUPTI, without the `cupti`. All return 0 on success. */
typedef struct {
    int (*GetVersion)(uint32_t *version);
    int (*GetResultString)(int status, const char **text);
    int (*GetTimestamp)(uint64_t *ns);
    int (*Finalize)(void);
    int (*Subscribe)(void **subscriber, OnCall *callback, void *user_data);
    int (*Unsubscribe)(void *subscriber);
    int (*GetCallbackName)(uint32_t domain, uint32_t id, const char **name);
    int (*EnableCallback)(uint32_t enable, void *subscriber, uint32_t domain, uint32_t id);
    int (*ActivityRegisterCallbacks)(LendBuffer *lend, TakeBuffer *take);
    int (*ActivityEnable)(uint32_t kind);
    int (*ActivityDisable)(uint32_t kind);
    int (*ActivityFlushAll)(uint32_t how);
    int (*ActivityGetNextRecord)(uint8_t *buffer, size_t used, void **record);
    int (*ActivityGetNumDroppedRecords)(void *context, uint32_t stream, size_t *count);
} Cupti;
