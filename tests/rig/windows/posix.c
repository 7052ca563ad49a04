#define RIG_POSIX_ITSELF
#include "posix.h"

#include <io.h>
#include <string.h>
#include <windows.h>

static HANDLE open_shared(const char *path) { /* a scenario may be replaced while it is being opened */
    for (int attempt = 0; attempt < 200; attempt++, Sleep(5)) {
        HANDLE file = CreateFileA(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL,
                                  OPEN_EXISTING, 0, NULL);
        if (file != INVALID_HANDLE_VALUE) return file;
    }
    return NULL;
}

int rig_stat(const char *path, struct rig_stat *out) {
    BY_HANDLE_FILE_INFORMATION info;
    HANDLE file = open_shared(path);
    if (!file || !GetFileInformationByHandle(file, &info)) return -1;
    *out = (struct rig_stat){info.nFileIndexLow, info.nFileSizeLow, info.ftLastWriteTime.dwLowDateTime};
    return !CloseHandle(file);
}

FILE *rig_fopen(const char *path, const char *mode) {
    if (*mode != 'r') return fopen(path, "wb");
    HANDLE file = open_shared(path);
    return file ? _fdopen(_open_osfhandle((intptr_t)file, O_RDONLY), "rb") : NULL;
}

int rig_rename(const char *from, const char *to) {
    for (int attempt = 0; attempt < 1000; attempt++, Sleep(2))
        if (MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING)) return 0;
    return -1;
}

/* For writing, one at a time: the text goes through a temporary file, and reaches the buffer on closing. */
static struct { FILE *file; char *buffer; size_t size; } memory;

FILE *fmemopen(void *buffer, size_t size, const char *mode __attribute__((unused))) {
    if (!memory.file) memory.file = fopen(_tempnam(NULL, "rig"), "w+bTD");
    memory.buffer = buffer, memory.size = size;
    rewind(memory.file);
    return memory.file;
}

int rig_fclose(FILE *file) {
    if (file != memory.file) return fclose(file);
    size_t written = min((size_t)ftell(file), memory.size - 1);
    rewind(file);
    memory.buffer[fread(memory.buffer, 1, written, file)] = 0;
    return 0;
}

char *strsep(char **text, const char *separators) {
    char *start = *text;
    if (start && (*text = strpbrk(start, separators))) *(*text)++ = 0;
    return start;
}

int fnmatch(const char *glob, const char *text, int flags) { /* knows only the star */
    if (*glob == '*') return fnmatch(glob + 1, text, flags) && (!*text || fnmatch(glob, text + 1, flags));
    return *glob != *text || (*glob && fnmatch(glob + 1, text + 1, flags));
}
