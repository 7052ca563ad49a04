#define _GNU_SOURCE
#include "sink.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

enum { MOST_PENDING_BYTES = 32 << 20, IDS = 1 << 17, LONGEST_STRING = 2048, WAITING_READERS = 8 };

/* --- Sockets */

static socklen_t abstract_address(struct sockaddr_un *address, const char *name) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    char *after_the_zero = address->sun_path + 1;
    snprintf(after_the_zero, sizeof address->sun_path - 1, "%s", name);
    return offsetof(struct sockaddr_un, sun_path) + 1 + strlen(after_the_zero);
}

int listen_on(const char *name) {
    struct sockaddr_un address;
    socklen_t length = abstract_address(&address, name);
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener < 0) return -1;
    if (bind(listener, (struct sockaddr *)&address, length) != 0 || listen(listener, WAITING_READERS) != 0) {
        close(listener);
        return -1;
    }
    return listener;
}

void limit_each_send(int socket, int seconds) {
    struct timeval limit = {.tv_sec = seconds};
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

int connect_to(const char *name, int patience_s) {
    struct sockaddr_un address;
    socklen_t length = abstract_address(&address, name);
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0) return -1;
    limit_each_send(connection, patience_s); /* it also limits `connect`, which waits once a stopped gputop's queue is full */
    if (connect(connection, (struct sockaddr *)&address, length) != 0) {
        close(connection);
        return -1;
    }
    limit_each_send(connection, 0);
    return connection;
}

/* Anybody on the machine can reach an abstract name, so this is what keeps a job's records to its user. */
static bool peer_is_our_user(int socket) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

/* --- Opening and closing */

bool sink_open(Sink *sink, int socket) {
    uint64_t *hashes = peer_is_our_user(socket) ? calloc(IDS, sizeof *hashes) : NULL;
    if (!hashes) {
        close(socket);
        return false;
    }
    pthread_mutex_lock(&sink->lock);
    sink->socket = socket;
    sink->hashes = hashes;
    sink->dropped = 0;
    sink->pending = open_memstream(&sink->text, &sink->text_size);
    pthread_mutex_unlock(&sink->lock);
    return true;
}

bool sink_is_open(Sink *sink) {
    pthread_mutex_lock(&sink->lock);
    bool is_open = sink->socket >= 0;
    pthread_mutex_unlock(&sink->lock);
    return is_open;
}

/* Returns what was pending, for the caller to free. The caller holds the lock. */
static char *take_pending(Sink *sink, size_t *size) {
    *size = 0;
    if (!sink->pending) return NULL;
    if (sink->dropped) fprintf(sink->pending, "[\"dropped\",%" PRIu64 "]\n", sink->dropped);
    sink->dropped = 0;
    fclose(sink->pending);
    sink->pending = NULL;
    if (sink->text) *size = sink->text_size;
    return sink->text;
}

void sink_close(Sink *sink) {
    size_t size;
    pthread_mutex_lock(&sink->lock);
    free(take_pending(sink, &size));
    free(sink->hashes);
    sink->hashes = NULL;
    int socket = sink->socket;
    sink->socket = -1;
    pthread_mutex_unlock(&sink->lock);
    shutdown(socket, SHUT_RDWR); /* a child that was forked just now may have a copy */
    close(socket);
}

void sink_abandon(Sink *sink) {
    if (sink->socket >= 0) close(sink->socket);
    /* The stream is left open, since another thread may have been writing to it. It keeps pointing to `text`. */
    pthread_mutex_init(&sink->lock, NULL);
    sink->socket = -1;
    sink->pending = NULL;
}

/* --- Writing */

FILE *sink_begin(Sink *sink) {
    pthread_mutex_lock(&sink->lock);
    if (sink->pending && ftell(sink->pending) < MOST_PENDING_BYTES) return sink->pending;
    sink->dropped++;
    pthread_mutex_unlock(&sink->lock);
    return NULL;
}

void sink_end(Sink *sink) {
    pthread_mutex_unlock(&sink->lock);
}

void sink_print(Sink *sink, const char *format, ...) {
    FILE *file = sink_begin(sink);
    if (!file) return;
    va_list values;
    va_start(values, format);
    vfprintf(file, format, values);
    va_end(values);
    sink_end(sink);
}

void sink_count_dropped(Sink *sink, uint64_t records) {
    pthread_mutex_lock(&sink->lock);
    sink->dropped += records;
    pthread_mutex_unlock(&sink->lock);
}

bool sink_needs_definition(Sink *sink, uint64_t hash, uint32_t *id) {
    hash |= 1; /* zero marks an id that is not in use */
    *id = (hash >> 32) % IDS;
    bool is_new = sink->hashes[*id] != hash;
    sink->hashes[*id] = hash;
    return is_new;
}

uint64_t add_to_hash(uint64_t hash, uint64_t value) {
    const uint64_t golden_ratio = 0x9E3779B97F4A7C15;
    hash = (hash + value + 1) * golden_ratio;
    return hash ^ (hash >> 29);
}

void write_character(FILE *file, uint32_t code_point) {
    bool is_plain = code_point >= ' ' && code_point <= '~' && code_point != '"' && code_point != '\\';
    bool is_half_a_pair = code_point >= 0xD800 && code_point <= 0xDFFF;
    if (is_plain) {
        putc_unlocked(code_point, file);
    } else if (is_half_a_pair) { /* Python keeps a file name's stray bytes so, and JSON can't */
        fputs("\\ufffd", file);
    } else if (code_point <= 0xFFFF) {
        fprintf(file, "\\u%04x", code_point);
    } else { /* as a surrogate pair of UTF-16 */
        uint32_t above = code_point - 0x10000;
        fprintf(file, "\\u%04x\\u%04x", 0xD800 + (above >> 10), 0xDC00 + (above & 0x3FF));
    }
}

void write_string(FILE *file, const char *text) {
    fputc('"', file);
    for (size_t i = 0; text[i] && i < LONGEST_STRING; i++) write_character(file, (uint8_t)text[i]);
    fputc('"', file);
}

/* --- Sending */

size_t sink_pending_bytes(Sink *sink) {
    pthread_mutex_lock(&sink->lock);
    size_t bytes = sink->pending ? ftell(sink->pending) : 0;
    pthread_mutex_unlock(&sink->lock);
    return bytes;
}

bool sink_send(Sink *sink) {
    size_t size;
    pthread_mutex_lock(&sink->lock);
    char *text = take_pending(sink, &size);
    sink->pending = open_memstream(&sink->text, &sink->text_size);
    pthread_mutex_unlock(&sink->lock);

    size_t sent = 0;
    while (sent < size) {
        ssize_t count = send(sink->socket, text + sent, size - sent, MSG_NOSIGNAL);
        if (count < 0 && errno == EINTR) continue; /* the job was stopped for a while, which no mask prevents */
        if (count < 0) break;
        sent += count;
    }
    free(text);
    return sent == size;
}
