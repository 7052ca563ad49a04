/* The little of POSIX that the simulated NVML and libcuda use and mingw lacks, so that the same sources make DLLs. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

struct rig_stat { unsigned long long st_ino, st_size, st_mtim; };
int rig_stat(const char *path, struct rig_stat *out);
FILE *rig_fopen(const char *path, const char *mode);
int rig_fclose(FILE *file);
int rig_rename(const char *from, const char *to);
FILE *fmemopen(void *buffer, size_t size, const char *mode);
char *strsep(char **text, const char *separators);
int fnmatch(const char *glob, const char *text, int flags);

#ifndef RIG_POSIX_ITSELF
#define stat rig_stat
#define fopen rig_fopen
#define fclose rig_fclose
#define rename rig_rename
#define O_CLOEXEC (O_NOINHERIT | O_BINARY)
#define pwrite(fd, data, size, offset) (lseek(fd, offset, SEEK_SET), write(fd, data, size))
#define setlinebuf(file) setvbuf(file, NULL, _IONBF, 0)
#endif
