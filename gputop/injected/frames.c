#define _GNU_SOURCE
#include "frames.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

enum { BYTES_PER_INSTRUCTION = 2, LONGEST_NAME = 1000 };
enum { FIRST_INTERNAL_OWNER = 3 }; /* from here on, a frame is the interpreter's own and has no line */
enum { REFERENCE_TAGS = 3 };       /* Python 3.14 keeps flags in the lowest bits of a frame's code */

/* None of these allocates, or changes an object. */
static void *(*this_thread_state)(void);
static int (*line_at_offset)(void *code, int offset);
static ssize_t (*length_of)(void *string);
static uint32_t (*character_at)(void *string, ssize_t index);

static FrameLayout proven_layout;
static bool is_proven;

static bool find_python(void) {
    this_thread_state = dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
    line_at_offset = dlsym(RTLD_DEFAULT, "PyCode_Addr2Line");
    length_of = dlsym(RTLD_DEFAULT, "PyUnicode_GetLength");
    character_at = dlsym(RTLD_DEFAULT, "PyUnicode_ReadChar");
    return this_thread_state && line_at_offset && length_of && character_at;
}

/* A layout on trial is read through a pipe: the kernel then does the reading, so a bad address gives zeros where it would
 * otherwise crash. A proven one is read directly, and `pipe` is NULL. */
static void read_memory(const int *pipe, uintptr_t address, void *value, ssize_t size) {
    if (!pipe) {
        memcpy(value, (void *)address, size);
    } else if (write(pipe[1], (void *)address, size) != size || read(pipe[0], value, size) != size) {
        memset(value, 0, size);
    }
}

static uintptr_t pointer_at(const int *pipe, uintptr_t address) {
    uintptr_t pointer;
    read_memory(pipe, address, &pointer, sizeof pointer);
    return pointer;
}

static bool is_internal(const FrameLayout *layout, const int *pipe, uintptr_t frame) {
    uint8_t owner = 0;
    if (layout->owner != ABSENT) read_memory(pipe, frame + layout->owner, &owner, sizeof owner);
    return owner >= FIRST_INTERNAL_OWNER;
}

static Frame read_frame(const FrameLayout *layout, const int *pipe, uintptr_t frame) {
    uintptr_t code = pointer_at(pipe, frame + layout->code) & ~(uintptr_t)REFERENCE_TAGS;
    if (layout->bytecode == ABSENT) {
        int index;
        read_memory(pipe, frame + layout->instruction, &index, sizeof index);
        return (Frame){code, (intptr_t)index * BYTES_PER_INSTRUCTION};
    }
    uintptr_t instruction = pointer_at(pipe, frame + layout->instruction);
    return (Frame){code, instruction - (code + layout->bytecode)};
}

static int read_frames(const FrameLayout *layout, const int *pipe, Frame *frames) {
    uintptr_t holder = (uintptr_t)this_thread_state();
    if (holder && layout->cframe != ABSENT) holder = pointer_at(pipe, holder + layout->cframe);
    if (!holder) return 0;

    int count = 0;
    uintptr_t frame = pointer_at(pipe, holder + layout->current_frame);
    for (int depth = 0; frame && depth < MOST_FRAMES; depth++) {
        if (!is_internal(layout, pipe, frame)) frames[count++] = read_frame(layout, pipe, frame);
        frame = pointer_at(pipe, frame + layout->previous);
    }
    return count;
}

int gputop_try_layout(const FrameLayout *layout, Frame frames[MOST_FRAMES]) {
    int pipe[2];
    if (!find_python() || pipe2(pipe, O_CLOEXEC) != 0) return 0;
    int count = read_frames(layout, pipe, frames);
    close(pipe[0]);
    close(pipe[1]);
    return count;
}

void gputop_use_layout(const FrameLayout *layout) {
    proven_layout = *layout;
    is_proven = true;
}

bool reads_frames(void) {
    return is_proven;
}

static void write_python_string(FILE *file, uintptr_t address) {
    void *string = (void *)pointer_at(NULL, address);
    ssize_t length = length_of(string);
    fputc('"', file);
    for (ssize_t i = 0; i < length && i < LONGEST_NAME; i++) write_character(file, character_at(string, i));
    fputc('"', file);
}

static void write_frame(FILE *file, Frame frame) {
    fputc('[', file);
    write_python_string(file, frame.code + proven_layout.file);
    fprintf(file, ",%d,", line_at_offset((void *)frame.code, frame.offset));
    write_python_string(file, frame.code + proven_layout.function);
    fputc(']', file);
}

uint32_t define_this_stack(Sink *sink, FILE *file) {
    Frame frames[MOST_FRAMES];
    int count = is_proven ? read_frames(&proven_layout, NULL, frames) : 0;
    uint64_t hash = 0;
    for (int i = 0; i < count; i++) hash = add_to_hash(add_to_hash(hash, frames[i].code), frames[i].offset);

    uint32_t id;
    if (sink_needs_definition(sink, hash, &id)) {
        fprintf(file, "[\"stack\",%u,[", id);
        for (int i = count - 1; i >= 0; i--) {
            write_frame(file, frames[i]);
            if (i > 0) fputc(',', file);
        }
        fputs("]]\n", file);
    }
    return id;
}
