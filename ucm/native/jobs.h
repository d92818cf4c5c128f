/* Whole plans, run with no GIL. A job has steps, each step is cut into tiles, and a pool's threads run the tiles. */
#pragma once

#include <pthread.h>
#include <sys/queue.h>
#include <sys/types.h>
#include <sys/uio.h>

#include "native.h"

/* Where the tests put their faults. */
typedef struct {
    ssize_t (*read)(int descriptor, const struct iovec *parts, int count, off_t offset);
    ssize_t (*write)(int descriptor, const struct iovec *parts, int count, off_t offset);
    bool (*is_sound)(const uint8_t *page, size_t bytes, const uint8_t *trailer, uint64_t tag);
    void (*before_copy)(bool to_pages);
} Seams;

extern __attribute__((visibility("default"))) Seams ucm_seams;
bool is_sound(const uint8_t *page, size_t bytes, const uint8_t *trailer, uint64_t tag);

/* files.c: errors are positive numbers, as in errno. */
#define SECTOR_BYTES 4096
#define MAX_PARTS 256

typedef struct File File;

File *file_new(const char *path, int flags);
int file_rename(File *file, const char *path);
void file_close(File *file);
void file_free(File *file);

/* Gathers parts that follow each other in a file into one call. */
typedef struct {
    File *file;
    bool is_write;
    int descriptor, error, count;
    uint64_t start, end;
    uint64_t cut_at; /* the lowest offset that a call fell short of */
    struct iovec parts[MAX_PARTS];
} Transfer;

void transfer_begin(Transfer *transfer, File *file, bool is_write);
void transfer_add(Transfer *transfer, uint64_t offset, uint64_t address, size_t bytes);
void transfer_flush(Transfer *transfer);
int transfer_end(Transfer *transfer);

/* segments.c */
typedef struct {
    uint8_t *bytes;
    size_t size;
} Buffer;

/* Cells in a file. The grids of `cells` hold offsets there, which ascend by layer and by block. */
typedef struct {
    File *file;
    Cells cells;
    Grid memory; /* a write's pages, or where a read's will stay; it has no blocks if they stay nowhere */
    bool has_trailers_apart;
    size_t most_gap_bytes;
    const uint8_t *key; /* of CIPHER_KEY_BYTES, or none if the cells are not encrypted */
} Stored;

/* Sets `arrived` to the tile's cells in memory. Blocks that the file lacks are no longer intact. */
int read_tile(const Stored *stored, Tile tile, Buffer *buffer, Cells *arrived);
void keep_tile(const Stored *stored, Tile tile, const Cells *arrived);
size_t count_writes(const Stored *stored);
int write_piece(const Stored *stored, size_t number, Buffer *buffer);

/* cipher.c: an encrypted cell's trailer is its authentication tag. `cipher_load` comes before any other call. */
#define CIPHER_KEY_BYTES 32

typedef struct Cipher Cipher;

bool cipher_load(void);
Cipher *cipher_new(const uint8_t *key, bool encrypts);
void cipher_free(Cipher *cipher);
bool encrypt_cell(Cipher *cipher, const Stored *stored, size_t layer, size_t block, uint8_t *page, uint8_t *trailer);
/* In place. A cell that fails clears its block's `intact`. False if the library fails, which is no damage. */
bool decrypt_tile(const Stored *stored, Tile tile, Cells *arrived);

/* jobs.c: one lock guards all pools and jobs. */
typedef struct Job Job;
typedef struct Step Step;
typedef enum { COPY, READ, WRITE } Kind;

typedef struct {
    pthread_cond_t has_work;
    TAILQ_HEAD(, Step) queues[2]; /* loads, then saves */
    size_t running[2], threads, most_saving, turn;
    bool is_stopping;
} Pool;

struct Step {
    Kind kind;
    Job *job;
    Pool *pool;
    const int64_t *stages; /* for each layer, its number in the job; none for a write */
    size_t layers, blocks, first_span, longest_span, tile_pages;
    CopyTable table; /* a read's has no blocks if it fills no pages */
    Stored stored;
    const int64_t *positions; /* of a read's blocks, in the job's count */
    Tile next;
    TAILQ_ENTRY(Step) in_queue;
};

struct Job {
    pthread_cond_t changed;
    Step *steps;
    size_t step_count, queued_steps, running_tiles;
    size_t *pages_left, stages, ready; /* the first `ready` stages have none left */
    size_t lookahead, awaited;
    size_t inside; /* threads that are touching the engine's pages */
    bool is_save, is_closed, is_held_back, has_ended;
    int64_t intact;
    int error;
    double progress_at;
    int bell; /* gets `token` when the job ends */
    uint64_t token;
};

void jobs_init(void);
void pool_init(Pool *pool, size_t threads, size_t most_saving);
void pool_serve(Pool *pool);
void pool_stop(Pool *pool);
bool job_init(Job *job);
void job_start(Job *job);
bool job_wait(Job *job, size_t stages, double timeout_s);
void job_close(Job *job);
bool job_is_in_use(Job *job);
