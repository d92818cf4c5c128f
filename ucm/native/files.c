/* Region files whose descriptors stay open. They are opened by the thread that reads, since an open can hang. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "jobs.h"

#define SHARE_OF_DESCRIPTORS 4 /* the engine needs most of them */

struct File {
    pthread_mutex_t lock;
    char *path;
    int flags, descriptor;
    size_t users;
    ino_t inode;
    bool is_closing;
};

Seams ucm_seams = {preadv, pwritev, is_sound, NULL};

static atomic_size_t open_files;

File *file_new(const char *path, int flags) {
    File *file = malloc(sizeof *file);
    if (!file) return NULL;
    *file = (File){PTHREAD_MUTEX_INITIALIZER, strdup(path), flags | O_CLOEXEC, -1, 0, 0, false};
    if (file->path) return file;
    free(file);
    return NULL;
}

static void close_if_unused(File *file) {
    if (file->users || file->descriptor < 0) return;
    close(file->descriptor);
    file->descriptor = -1;
    open_files--;
}

/* A kept descriptor is good while its path names the same file. So a deletion shows, and a replacement is read. */
static int open_if_stale(File *file) {
    struct stat status;
    if (file->descriptor >= 0) {
        if (!stat(file->path, &status) && status.st_ino == file->inode) return 0;
        if (file->users) return ENOENT;
        close_if_unused(file);
    }
    if ((file->descriptor = open(file->path, file->flags)) < 0) return errno;
    open_files++;
    file->inode = fstat(file->descriptor, &status) ? 0 : status.st_ino;
    return 0;
}

static bool has_too_many_open(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) || open_files > limit.rlim_cur / SHARE_OF_DESCRIPTORS;
}

int file_rename(File *file, const char *path) {
    char *copy = strdup(path);
    if (!copy) return ENOMEM;
    pthread_mutex_lock(&file->lock);
    int error = rename(file->path, path) ? errno : 0;
    free(error ? copy : file->path);
    if (!error) file->path = copy;
    pthread_mutex_unlock(&file->lock);
    return error;
}

/* From now on, it is open only while it is being used. */
void file_close(File *file) {
    pthread_mutex_lock(&file->lock);
    file->is_closing = true;
    close_if_unused(file);
    pthread_mutex_unlock(&file->lock);
}

void file_free(File *file) {
    close_if_unused(file);
    free(file->path);
    free(file);
}

void transfer_begin(Transfer *transfer, File *file, bool is_write) {
    pthread_mutex_lock(&file->lock);
    transfer->error = open_if_stale(file);
    transfer->descriptor = transfer->error ? -1 : file->descriptor;
    if (!transfer->error) file->users++;
    pthread_mutex_unlock(&file->lock);
    transfer->file = file;
    transfer->is_write = is_write;
    transfer->count = 0;
    transfer->cut_at = UINT64_MAX;
}

void transfer_flush(Transfer *transfer) {
    struct iovec *parts = transfer->parts;
    uint64_t at = transfer->start;
    while (transfer->count && !transfer->error) {
        ssize_t moved =
            (transfer->is_write ? ucm_seams.write : ucm_seams.read)(transfer->descriptor, parts, transfer->count, at);
        if (moved < 0) {
            if (errno != EINTR) transfer->error = errno;
            continue;
        }
        at += moved;
        /* A call that ends inside a sector has met the end of the file, and direct I/O refuses to go on there. */
        if (at == transfer->end || !moved || moved % SECTOR_BYTES) break;
        for (; (size_t)moved >= parts->iov_len; parts++, transfer->count--) moved -= parts->iov_len;
        *parts = (struct iovec){(uint8_t *)parts->iov_base + moved, parts->iov_len - moved};
    }
    if (at < transfer->end && at < transfer->cut_at) transfer->cut_at = at;
    transfer->count = 0;
}

void transfer_add(Transfer *transfer, uint64_t offset, uint64_t address, size_t bytes) {
    if (transfer->count && (offset != transfer->end || transfer->count == MAX_PARTS)) transfer_flush(transfer);
    struct iovec *next = transfer->parts + transfer->count;
    if (!transfer->count) transfer->start = offset;
    transfer->end = offset + bytes;
    if (transfer->count && (uint64_t)next[-1].iov_base + next[-1].iov_len == address) {
        next[-1].iov_len += bytes;
    } else {
        *next = (struct iovec){(void *)address, bytes};
        transfer->count++;
    }
}

int transfer_end(Transfer *transfer) {
    File *file = transfer->file;
    if (transfer->count) transfer_flush(transfer);
    if (transfer->descriptor >= 0) {
        pthread_mutex_lock(&file->lock);
        file->users--;
        if (file->is_closing || has_too_many_open()) close_if_unused(file);
        pthread_mutex_unlock(&file->lock);
    }
    if (transfer->is_write && !transfer->error && transfer->cut_at != UINT64_MAX) return EIO;
    return transfer->error;
}
