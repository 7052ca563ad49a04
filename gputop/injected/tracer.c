/* The CUDA driver loads the tracer into each process of a job (CUDA_INJECTION64_PATH). This file decides when it records:
 *
 *   for `run --kernels`, all of the GPU's work, which it sends to the socket that GPUTOP_TRACE_KERNELS names;
 *   for `run --why`, a short stretch whenever gputop connects to the process. Between those, CUPTI records nothing.
 *
 * Each of the two has a sink (sink.c) and a thread that sends what is in it. recorder.c fills the sinks from CUPTI, and
 * frames.c adds the Python stacks. `control` is locked before a sink, never after.
 *
 * It only records. gputop/cuda/trace/records.py describes the records, and all sums are made there.
 * Whatever goes wrong here, the job must go on, so the tracer prints nothing and never waits long on the job's threads. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "frames.h"
#include "pause.h"
#include "recorder.h"

enum { TICK_MS = 20, TICKS_BETWEEN_FLUSHES = 10, TICKS_TO_SEND_AT_EXIT = 10 };
/* The cost of a stretch is in its records, so a job that makes many gets a shorter one. */
enum { MOST_STRETCH_BYTES = 3 << 20, LONGEST_STRETCH_TICKS = 10000 / TICK_MS };
enum { LONGEST_WAIT_FOR_A_SYNC_TICKS = 10000 / TICK_MS, LONGEST_WAIT_FOR_PYTHON_TICKS = 1000 / TICK_MS };
enum { PATIENCE_S = 5, CONNECT_PATIENCE_S = 1 };

/* Held to call the recorder, and to change what follows. It is never held while records are sent. */
static pthread_mutex_t control = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool records_whole_job, records_stretch, waits_to_detach, is_detached, waits_to_attach;

static atomic_bool is_exiting, job_profiles_itself, serves_a_reader;
static bool has_started, hears_of_profilers;
static const char *our_cupti;
static pthread_t main_thread_of_python;
static int (*add_pending_call)(int (*function)(void *), void *argument); /* NULL in a program without Python */
static int listener = -1;
static pthread_t whole_job_thread;
static bool has_whole_job_thread;

static struct timespec deadline(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    time.tv_sec += PATIENCE_S;
    return time;
}

/* For the job's threads. CUPTI may be stuck behind a GPU that hangs, and the job must still be able to end. */
static bool take_control_in_time(void) {
    struct timespec until = deadline();
    return pthread_mutex_timedlock(&control, &until) == 0;
}

static void write_problem(Sink *sink, Problem problem) {
    FILE *file = sink_begin(sink);
    if (!file) return;
    fprintf(file, "[\"problem\",\"%s\",", problem.code);
    write_string(file, problem.detail);
    fputs("]\n", file);
    sink_end(sink);
}

static void write_end(Sink *sink, uint64_t ns) {
    sink_print(sink, "[\"end\",%" PRIu64 "]\n", ns);
}

static bool start_thread(pthread_t *thread, void *(*work)(void *)) {
    /* The job's signals are for the job's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool is_running = pthread_create(thread, NULL, work, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (is_running) pthread_setname_np(*thread, "gputop-tracer");
    return is_running;
}

static void finish(void);

/* Handlers run in reverse, and CUPTI adds its own as it is first used. So this is for after that. */
static void finish_before_cupti_does(void) {
    static bool is_arranged;
    if (!is_arranged) atexit(finish);
    is_arranged = true;
}

/* --- Attaching CUPTI for stretches. That is done as CUDA starts, and by Python's main thread after each detaching. */

/* Loads CUPTI, and says if stretches must leave it alone. */
static Problem prepare_cupti(void) {
    if (is_exiting) return (Problem){"exiting", ""};
    if (job_profiles_itself) return ANOTHER_PROFILER;
    Problem problem = load_cupti(our_cupti);
    if (problem.code) return problem;
    /* A profiler that starts during a stretch never records anything, so the tracer must be told of it beforehand. */
    bool may_start_one = add_pending_call || job_has_cupti();
    if (may_start_one && !hears_of_profilers) return (Problem){"unannounced_profiler", ""};
    return can_switch_cupti() ? NO_PROBLEM : (Problem){"old_cupti", ""};
}

static void attach(void) {
    if (!prepare_cupti().code) attach_cupti();
    is_detached = false;
}

/* Python calls this between two instructions. */
static int attach_again(void *unused) {
    (void)unused;
    if (take_control_in_time()) {
        if (is_detached) attach();
        pthread_mutex_unlock(&control);
    }
    waits_to_attach = false;
    return 0;
}

static void have_python_attach_again(void) {
    pthread_mutex_lock(&control); /* which keeps Python from exiting meanwhile */
    if (is_detached && !is_exiting && !waits_to_attach) {
        waits_to_attach = true;
        if (add_pending_call(attach_again, NULL) != 0) waits_to_attach = false;
    }
    pthread_mutex_unlock(&control);
}

/* --- Detaching CUPTI, which gputop asks for after a stretch of a job that CUPTI would keep slowing */

static void stop_waiting_to_detach(void) {
    if (waits_to_detach) stop_hearing_calls();
    waits_to_detach = false;
}

/* This runs on a thread of the job. If it can't have control at once, a later sync will do. */
static void detach_now(void) {
    /* Any other thread might be in a call when the main one attaches it again. */
    if (!add_pending_call || !pthread_equal(pthread_self(), main_thread_of_python)) return;
    if (pthread_mutex_trylock(&control) != 0) return;
    if (waits_to_detach) {
        stop_waiting_to_detach();
        detach_cupti();
        is_detached = true;
    }
    pthread_mutex_unlock(&control);
}

static bool has_input(int socket, int wait_ms) {
    struct pollfd polled = {.fd = socket, .events = POLLIN};
    return poll(&polled, 1, wait_ms) > 0;
}

static void detach_at_the_next_sync(void) {
    pthread_mutex_lock(&control);
    waits_to_detach = !is_exiting && !job_profiles_itself && start_watching_syncs(detach_now);
    pthread_mutex_unlock(&control);

    for (int ticks = 0; waits_to_detach && ticks < LONGEST_WAIT_FOR_A_SYNC_TICKS; ticks++) {
        if (has_input(listener, TICK_MS)) break; /* someone wants the next stretch */
    }
    pthread_mutex_lock(&control);
    stop_waiting_to_detach();
    pthread_mutex_unlock(&control);
}

/* --- Stretches */

static Problem start_stretch(void) {
    Problem problem = prepare_cupti();
    if (problem.code) return problem;
    if (is_detached) return (Problem){"detached", ""};
    if (!describe_devices(&stretch)) return (Problem){"starting", ""};
    wait_for_contexts();

    /* This comes first because it fails if a profiler has CUPTI, and then any other call could crash the job. */
    problem = start_recording_calls();
    if (problem.code) return problem;
    problem = start_recording_work();
    finish_before_cupti_does();
    if (problem.code) {
        stop_recording_calls();
        stop_hearing_calls();
        return problem;
    }
    sink_print(&stretch, "[\"start\",%" PRIu64 ",%s]\n", now_ns(), reads_frames() ? "true" : "false");
    records_stretch = true;
    return NO_PROBLEM;
}

/* After this, stretches have no hold on CUPTI. */
static void end_stretch(void) {
    stop_waiting_to_detach();
    if (!records_stretch) return;
    uint64_t ended_at = now_ns();
    stop_recording_calls();
    stop_recording_work();
    stop_hearing_calls();
    write_end(&stretch, ended_at);
    records_stretch = false;
}

/* gputop says so by closing its half of the connection. */
static bool reader_has_enough(void) {
    return has_input(stretch.socket, TICK_MS);
}

/* For that it connects only to send one byte. */
static bool reader_asks_to_detach(void) {
    char byte;
    return recv(stretch.socket, &byte, 1, MSG_DONTWAIT) == 1;
}

static void record_a_stretch(void) {
    have_python_attach_again();
    for (int ticks = 0; waits_to_attach && ticks < LONGEST_WAIT_FOR_PYTHON_TICKS; ticks++) {
        if (reader_has_enough()) break;
    }
    pthread_mutex_lock(&control);
    Problem problem = start_stretch();
    pthread_mutex_unlock(&control);
    if (problem.code) write_problem(&stretch, problem);
    sink_send(&stretch);

    for (int ticks = 0; records_stretch && !is_exiting && ticks < LONGEST_STRETCH_TICKS; ticks++) {
        if (reader_has_enough() || sink_pending_bytes(&stretch) > MOST_STRETCH_BYTES) break;
    }
    /* A copy may wait for the GPU for long. Unlike the job's threads, this one can wait until that has ended. */
    while (records_stretch && !is_exiting && !pause_calls(TICK_MS)) {}
    pthread_mutex_lock(&control);
    end_stretch();
    resume_calls();
    pthread_mutex_unlock(&control);
    sink_send(&stretch);
}

static void *serve_stretches(void *unused) {
    while (true) {
        int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (connection < 0 && errno == EBADF) return unused;
        if (connection < 0) { /* the job has run out of descriptors, for now */
            sleep(1);
            continue;
        }
        /* A reader that was stopped, as by Ctrl-Z, must not keep the next one waiting. */
        limit_each_send(connection, PATIENCE_S);
        if (!sink_open(&stretch, connection)) continue;
        serves_a_reader = true;
        if (!reader_has_enough()) record_a_stretch(); /* it may have given up while it waited for its turn */
        bool detaches = reader_asks_to_detach();
        sink_close(&stretch);
        serves_a_reader = false;
        if (detaches) detach_at_the_next_sync();
    }
}

static void listen_for_gputop(void) {
    /* Containers can share abstract names while their PIDs overlap. ipc/sockets.py makes the same name. */
    struct stat pid_namespace = {0};
    stat("/proc/self/ns/pid", &pid_namespace);
    char name[64];
    snprintf(name, sizeof name, "gputop-tracer-%ju-%d", (uintmax_t)pid_namespace.st_ino, getpid());
    listener = listen_on(name);
    pthread_t thread;
    if (listener < 0) return;
    if (start_thread(&thread, serve_stretches)) {
        pthread_detach(thread);
    } else {
        close(listener);
        listener = -1;
    }
}

/* --- The whole job */

static void end_whole_job(void) {
    if (!records_whole_job) return;
    bool is_lost = has_lost_cupti();
    if (!is_lost) stop_recording_work();
    if (is_lost || job_profiles_itself) write_problem(&whole_job, ANOTHER_PROFILER);
    write_end(&whole_job, 0);
    records_whole_job = false;
}

/* It sends as the job goes, since a process that is killed or leaves by _exit runs no exit handler. */
static void *send_whole_job(void *unused) {
    bool is_described = false;
    for (unsigned ticks = 0; records_whole_job; ticks++) {
        pthread_mutex_lock(&control);
        if (records_whole_job && !is_described) is_described = describe_devices(&whole_job);
        if (records_whole_job && is_described && ticks % TICKS_BETWEEN_FLUSHES == 0) flush_work();
        pthread_mutex_unlock(&control);

        if (!sink_send(&whole_job)) { /* gputop has gone */
            pthread_mutex_lock(&control);
            end_whole_job();
            pthread_mutex_unlock(&control);
        }
        usleep(TICK_MS * 1000);
    }
    sink_send(&whole_job);
    sink_close(&whole_job);
    return unused;
}

static void start_whole_job(const char *address) {
    int connection = connect_to(address, CONNECT_PATIENCE_S);
    if (connection < 0 || !sink_open(&whole_job, connection)) return;
    Problem problem = job_profiles_itself ? ANOTHER_PROFILER : load_cupti(our_cupti);
    if (!problem.code) problem = start_recording_work();
    if (problem.code) {
        write_problem(&whole_job, problem);
        sink_send(&whole_job);
        sink_close(&whole_job);
        return;
    }
    atexit(finish); /* after CUPTI's first use, as for a stretch */
    records_whole_job = true;
    has_whole_job_thread = start_thread(&whole_job_thread, send_whole_job);
}

/* --- What gputop_startup.py tells the tracer */

EXPORTED int gputop_is_first_interpreter(void) {
    static atomic_int interpreters;
    if (interpreters++ > 0) return false;
    main_thread_of_python = pthread_self();
    return true;
}

EXPORTED void gputop_will_announce_profilers(void) {
    hears_of_profilers = true;
}

/* A profiler of the job's own is about to start. It gets CUPTI for good. */
EXPORTED void gputop_stand_aside(void) {
    job_profiles_itself = true;
    if (!take_control_in_time()) return;
    end_stretch();
    end_whole_job();
    pthread_mutex_unlock(&control);
}

EXPORTED void gputop_python_exits(void) {
    is_exiting = true;
    if (!take_control_in_time()) return;
    end_stretch();
    pthread_mutex_unlock(&control);
}

/* --- The life of the process */

static void finish(void) {
    is_exiting = true;
    /* A job may exit in a signal handler, on a thread that holds the stretch's lock or one of CUPTI's. So it is left to
     * the tracer's thread to end the stretch, and then it gets a moment to send that. */
    for (int ticks = 0; records_stretch || (serves_a_reader && ticks < TICKS_TO_SEND_AT_EXIT); ticks++) {
        if (ticks == PATIENCE_S * 1000 / TICK_MS) return;
        usleep(TICK_MS * 1000);
    }
    if (!take_control_in_time()) return;
    end_stretch(); /* one that was only starting */
    if (records_whole_job) describe_devices(&whole_job); /* a short process may end before the thread has done so */
    end_whole_job();
    pthread_mutex_unlock(&control);

    struct timespec until = deadline();
    if (has_whole_job_thread) pthread_timedjoin_np(whole_job_thread, NULL, &until);
    has_whole_job_thread = false;
}

/* A child can't use its parent's CUDA, and has none of the tracer's threads. */
static void forget_in_child(void) {
    pthread_mutex_init(&control, NULL);
    records_whole_job = false;
    records_stretch = false;
    waits_to_detach = false;
    is_detached = false;
    serves_a_reader = false;
    has_whole_job_thread = false;
    sink_abandon(&whole_job);
    sink_abandon(&stretch);
    if (listener >= 0) close(listener);
    listener = -1;
}

/* The driver calls this as CUDA starts. Anything but success would fail the job. */
EXPORTED int InitializeInjection(void) {
    if (has_started) return 1;
    has_started = true;
    pthread_atfork(NULL, NULL, forget_in_child);
    /* The tracer's threads can't read the environment safely, since the job may be changing it. */
    const char *cupti = getenv("GPUTOP_TRACE_CUPTI");
    our_cupti = cupti ? strdup(cupti) : NULL;
    add_pending_call = dlsym(RTLD_DEFAULT, "Py_AddPendingCall");
    const char *address = getenv("GPUTOP_TRACE_KERNELS");
    bool gives_stretches = getenv("GPUTOP_TRACE_STRETCHES");
    pthread_mutex_lock(&control);
    if (address) start_whole_job(address);
    if (gives_stretches) attach();
    pthread_mutex_unlock(&control);
    if (gives_stretches) listen_for_gputop();
    return 1;
}
