/* Reads the Python stack of the calling thread, without the GIL.
 * That is safe inside a CUDA call, since only a thread itself changes its frames, and they keep their code alive. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "sink.h"

#define EXPORTED __attribute__((visibility("default")))

enum { ABSENT = -1, MOST_FRAMES = 256 };

/* Byte offsets in CPython's structs, which differ between its versions. gputop_startup.py has their values. */
typedef struct {
    int cframe;        /* in the thread state, or ABSENT where that points to the current frame itself */
    int current_frame; /* in the cframe, or else in the thread state */
    int previous;      /* this and the next three are in a frame */
    int code;
    int instruction;
    int owner;    /* or ABSENT */
    int bytecode; /* this and the rest are in a code object. ABSENT means that `instruction` is an index */
    int file;
    int function;
} FrameLayout;

typedef struct {
    uintptr_t code;
    intptr_t offset; /* of the current instruction, in bytes */
} Frame;

/* Fills `frames` from the innermost on, as the tracer would, and returns their number. No layout can make it crash. */
EXPORTED int gputop_try_layout(const FrameLayout *layout, Frame frames[MOST_FRAMES]);
/* For a layout that gave the true frames. */
EXPORTED void gputop_use_layout(const FrameLayout *layout);

bool reads_frames(void);
/* Returns the id of this thread's stack, which it defines if need be. Without frames, the stack is empty. */
uint32_t define_this_stack(Sink *sink, FILE *file);
