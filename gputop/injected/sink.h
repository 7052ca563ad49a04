/* A connection to gputop, with the records that wait to be sent there: one JSON array a line.
 * The job's threads only write to memory. Sending is left to the tracer's threads, so a slow reader never holds up the
 * job. */
#pragma once
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    pthread_mutex_t lock;
    int socket;    /* -1 while nobody listens */
    FILE *pending; /* it writes to `text` */
    char *text;
    size_t text_size;
    uint64_t *hashes; /* by id, of what has been defined */
    uint64_t dropped;
} Sink;

#define CLOSED_SINK {.lock = PTHREAD_MUTEX_INITIALIZER, .socket = -1}

/* Both return a socket, or -1. The names are abstract, so they leave no file behind. */
int listen_on(const char *name);
int connect_to(const char *name, int patience_s);
/* Zero is for no limit. */
void limit_each_send(int socket, int seconds);

/* Takes over the socket. It fails, and closes that, unless the other end is this process's user. */
bool sink_open(Sink *sink, int socket);
bool sink_is_open(Sink *sink);
void sink_close(Sink *sink);
/* For a forked child, which has none of the parent's other threads. */
void sink_abandon(Sink *sink);

/* Returns where to write whole records until `sink_end`, or NULL if the sink is closed or full. */
FILE *sink_begin(Sink *sink);
void sink_end(Sink *sink);
/* Writes one record. */
void sink_print(Sink *sink, const char *format, ...) __attribute__((format(printf, 2, 3)));
void sink_count_dropped(Sink *sink, uint64_t records);

/* A stack or a kernel's shape is written once, and later records give its id. Call this between `sink_begin` and
 * `sink_end`. If it returns true, write the definition: an id stands for whatever was last defined with it. */
bool sink_needs_definition(Sink *sink, uint64_t hash, uint32_t *id);
uint64_t add_to_hash(uint64_t hash, uint64_t value);

size_t sink_pending_bytes(Sink *sink);
/* Returns false if the reader has gone. It waits for a slow one, within `limit_each_send`. */
bool sink_send(Sink *sink);

/* Both write JSON: a character within a string, and a whole string with a character for each byte. */
void write_character(FILE *file, uint32_t code_point);
void write_string(FILE *file, const char *text);
