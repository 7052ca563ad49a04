/* Drives CUPTI, and writes what that reports to the two sinks. Only one thread at a time may call these functions. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "sink.h"

/* Both get kernels, copies and fills. A stretch also gets the calls to the driver, each with its Python stack. */
extern Sink whole_job;
extern Sink stretch;

/* Why there are no records. The codes are those of `ProblemRecord` in records.py, and NULL is for none. */
typedef struct {
    const char *code;
    const char *detail;
} Problem;

#define NO_PROBLEM ((Problem){NULL, ""})
#define ANOTHER_PROFILER ((Problem){"profiler", ""})

/* Two copies of CUPTI can't share a process, so `path` is only for a job that has loaded none. */
Problem load_cupti(const char *path);
/* Whether the job had loaded CUPTI itself, and so has a profiler that it may start. */
bool job_has_cupti(void);
/* Whether this version is safe to switch on and off while the job runs. */
bool can_switch_cupti(void);
/* Whether a profiler has taken CUPTI over. CUPTI serves one client, and doesn't tell the first about a second. */
bool has_lost_cupti(void);
uint64_t now_ns(void);

/* Returns false while the driver is still starting. */
bool describe_devices(Sink *sink);
/* Returns once the job has completed any context that it is creating, so that CUPTI is not switched on in half of one. */
void wait_for_contexts(void);

/* The GPU's work is recorded until each start has had its stop. */
Problem start_recording_work(void);
void stop_recording_work(void);
/* Hands the sinks the records of work that has ended. */
void flush_work(void);

Problem start_recording_calls(void);
void stop_recording_calls(void);
/* Gives up CUPTI's one subscription. Until then the job's calls can be paused, which stopping the work needs. */
void stop_hearing_calls(void);

/* From then on CUPTI follows the job's contexts and modules, and records nothing. If the job is creating one of those
 * meanwhile, a later launch can crash. So this is for a thread of the job, between its calls. */
void attach_cupti(void);
/* Once it has recorded work, CUPTI keeps adding about a microsecond to each launch, until it is detached.
 * Detaching waits for the GPU, which would spoil a graph's capture, so it is done where the job has just waited itself.
 * `then` is called there, on the job's thread, and may call `detach_cupti`. Returns false if that would be unsafe. */
bool start_watching_syncs(void (*then)(void));
void detach_cupti(void);
