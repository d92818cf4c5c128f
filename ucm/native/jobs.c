/* Hands a job's tiles to the pools' threads, in layer order, and tells who waits. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "jobs.h"

#define NOBODY SIZE_MAX
#define TURNS_PER_SAVE 4 /* while loads are queued, saves get one tile in this many */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void forget_holder(void) { lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }
void jobs_init(void) { pthread_atfork(NULL, NULL, forget_holder); }

static double now_s(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Spans of layers double in length. Short ones start a pipeline soon, and long ones run fast. */
static void aim_at(Step *step, size_t layer, size_t block) {
    size_t span = layer < step->longest_span ? layer : step->longest_span;
    if (span < step->first_span) span = step->first_span;
    if (span > step->layers - layer) span = step->layers - layer;
    size_t blocks = span && step->tile_pages > span ? step->tile_pages / span : 1;
    if (blocks > step->blocks - block) blocks = step->blocks - block;
    step->next = (Tile){layer, span, block, blocks};
}

static Tile advance(Step *step) {
    Tile tile = step->next;
    if (tile.block + tile.blocks < step->blocks) aim_at(step, tile.layer, tile.block + tile.blocks);
    else aim_at(step, tile.layer + tile.layers, 0);
    return tile;
}

static bool has_tiles(const Step *step) { return step->next.layers && step->blocks; }

/* The next layer must not wait behind much later ones. */
static bool is_due(Step *step) {
    Job *job = step->job;
    if (!step->stages || (size_t)step->stages[step->next.layer] <= job->ready + job->lookahead * step->next.layers)
        return true;
    job->is_held_back = true;
    return false;
}

static Step *first_due(Pool *pool, bool is_save) {
    Step *step;
    TAILQ_FOREACH(step, &pool->queues[is_save], in_queue)
        if (is_due(step)) return step;
    return NULL;
}

/* Loads go first. Saves keep one thread, so that they never stall. */
static Step *choose(Pool *pool) {
    if (pool->running[false] + pool->running[true] >= pool->threads) return NULL;
    Step *load = first_due(pool, false);
    size_t most_saving = load || pool->running[false] ? 1 : pool->most_saving;
    Step *save = pool->running[true] < most_saving ? first_due(pool, true) : NULL;
    return save && (!load || pool->turn % TURNS_PER_SAVE == 0) ? save : load;
}

/* Loads take turns, so that all of a step's requests get their first layers. Saves end one after another. */
static Tile take(Step *step) {
    Pool *pool = step->pool;
    Job *job = step->job;
    Tile tile = advance(step);
    if (!has_tiles(step) || !job->is_save) TAILQ_REMOVE(&pool->queues[job->is_save], step, in_queue);
    if (!has_tiles(step)) job->queued_steps--;
    else if (!job->is_save) TAILQ_INSERT_TAIL(&pool->queues[false], step, in_queue);
    pool->turn++;
    pool->running[job->is_save]++;
    job->running_tiles++;
    if (choose(pool)) pthread_cond_signal(&pool->has_work);
    return tile;
}

/* These two are called with the lock, and return with it. */
static void copy_inside_gate(Job *job, const CopyTable *table, Tile tile, const Cells *cells) {
    if (job->is_closed) return;
    job->inside++;
    pthread_mutex_unlock(&lock);
    copy_tile(table, tile, cells);
    pthread_mutex_lock(&lock);
    if (!--job->inside && job->is_closed) pthread_cond_broadcast(&job->changed);
}

static int read_and_deliver(Step *step, Tile tile, Buffer *buffer) {
    Job *job = step->job;
    Cells arrived;
    pthread_mutex_unlock(&lock);
    int error = read_tile(&step->stored, tile, buffer, &arrived);
    if (!error && !step->table.pages.blocks) check_cells(&arrived, tile);
    pthread_mutex_lock(&lock);
    if (error) return error;
    if (step->table.pages.blocks) copy_inside_gate(job, &step->table, tile, &arrived);
    if (step->stored.memory.blocks && !job->is_closed) {
        pthread_mutex_unlock(&lock);
        keep_tile(&step->stored, tile, &arrived);
        pthread_mutex_lock(&lock);
    }
    /* Reading goes on after a fault, so that one load finds all the damage and one save repairs it. */
    for (size_t block = 0; block < step->blocks; block++)
        if (!arrived.intact[block] && step->positions[block] < job->intact) job->intact = step->positions[block];
    return 0;
}

static void wake_pools(Job *job) {
    for (Step *step = job->steps; step < job->steps + job->step_count; step++)
        if (has_tiles(step)) pthread_cond_signal(&step->pool->has_work);
}

static void note_ready_stages(Job *job) {
    size_t before = job->ready;
    while (job->ready < job->stages && !job->pages_left[job->ready]) job->ready++;
    if (job->ready > before && job->is_held_back) {
        job->is_held_back = false;
        wake_pools(job);
    }
    if (job->ready >= job->awaited) {
        job->awaited = NOBODY;
        pthread_cond_broadcast(&job->changed);
    }
}

/* Whoever hears the bell may free the job, so this is the last use of it. */
static void end_if_idle(Job *job) {
    if (job->queued_steps || job->running_tiles || job->has_ended) return;
    int bell = job->bell;
    uint64_t token = job->token;
    job->has_ended = true;
    pthread_cond_broadcast(&job->changed);
    pthread_mutex_unlock(&lock);
    while (write(bell, &token, sizeof token) < 0 && errno == EINTR) continue;
    pthread_mutex_lock(&lock);
}

static void run(Step *step, Buffer *buffer) {
    Job *job = step->job;
    Tile tile = take(step);
    int error = 0;
    if (step->kind == COPY) {
        copy_inside_gate(job, &step->table, tile, NULL);
    } else if (step->kind == READ) {
        error = read_and_deliver(step, tile, buffer);
    } else {
        pthread_mutex_unlock(&lock);
        error = write_piece(&step->stored, tile.layer, buffer);
        pthread_mutex_lock(&lock);
    }
    if (error) {
        job->intact = 0;
        if (!job->error) job->error = error;
    }
    for (size_t layer = tile.layer; step->stages && layer < tile.layer + tile.layers; layer++)
        job->pages_left[step->stages[layer]] -= tile.blocks;
    step->pool->running[job->is_save]--;
    job->running_tiles--;
    job->progress_at = now_s();
    note_ready_stages(job);
    end_if_idle(job);
}

void pool_init(Pool *pool, size_t threads, size_t most_saving) {
    *pool = (Pool){PTHREAD_COND_INITIALIZER, .threads = threads, .most_saving = most_saving};
    TAILQ_INIT(&pool->queues[false]);
    TAILQ_INIT(&pool->queues[true]);
}

void pool_serve(Pool *pool) {
    Buffer buffer = {0};
    pthread_mutex_lock(&lock);
    for (Step *step; (step = choose(pool)) || !pool->is_stopping;) {
        if (step) run(step, &buffer);
        else pthread_cond_wait(&pool->has_work, &lock);
    }
    pthread_mutex_unlock(&lock);
    free(buffer.bytes);
}

void pool_stop(Pool *pool) {
    pthread_mutex_lock(&lock);
    pool->is_stopping = true;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&lock);
}

/* The caller has filled in the steps, and the job's settings. */
bool job_init(Job *job) {
    for (Step *step = job->steps; step < job->steps + job->step_count; step++)
        if (step->stages && step->layers && (size_t)step->stages[step->layers - 1] >= job->stages)
            job->stages = step->stages[step->layers - 1] + 1;
    if (!(job->pages_left = calloc(job->stages + 1, sizeof *job->pages_left))) return false;
    for (Step *step = job->steps; step < job->steps + job->step_count; step++) {
        step->job = job;
        aim_at(step, 0, 0);
        for (size_t layer = 0; step->stages && layer < step->layers; layer++)
            job->pages_left[step->stages[layer]] += step->blocks;
    }
    pthread_condattr_t monotonic; /* pthread_cond_clockwait would need glibc 2.30 */
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&job->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    job->awaited = NOBODY;
    job->progress_at = now_s();
    return true;
}

void job_start(Job *job) {
    pthread_mutex_lock(&lock);
    for (Step *step = job->steps; step < job->steps + job->step_count; step++)
        if (has_tiles(step)) {
            TAILQ_INSERT_TAIL(&step->pool->queues[job->is_save], step, in_queue);
            job->queued_steps++;
        }
    note_ready_stages(job);
    wake_pools(job);
    end_if_idle(job);
    pthread_mutex_unlock(&lock);
}

/* A thread that waits for a load has a core to give, and needs no waking. */
static bool help(Job *job) {
    Step *step = job->steps;
    while (step < job->steps + job->step_count && !(step->kind == COPY && has_tiles(step) && is_due(step))) step++;
    if (step == job->steps + job->step_count || job->is_save) return false;
    Pool *pool = step->pool;
    if (pool->running[false] + pool->running[true] >= pool->threads) return false;
    run(step, NULL);
    return true;
}

/* True once this many stages are ready, or the job has ended. */
bool job_wait(Job *job, size_t stages, double timeout_s) {
    double deadline_s = now_s() + timeout_s;
    struct timespec deadline = {deadline_s, (deadline_s - (time_t)deadline_s) * 1e9};
    pthread_mutex_lock(&lock);
    bool has_helped = false, is_there;
    while (!(is_there = job->has_ended || job->ready >= stages) && now_s() < deadline_s) {
        if (help(job)) {
            has_helped = true;
            continue;
        }
        if (stages < job->awaited) job->awaited = stages;
        pthread_cond_timedwait(&job->changed, &lock, &deadline);
    }
    /* A thread may have gone to sleep for want of the core that is now free. */
    for (Step *step = job->steps; has_helped && step < job->steps + job->step_count; step++)
        if (step->kind == COPY && choose(step->pool)) pthread_cond_signal(&step->pool->has_work);
    pthread_mutex_unlock(&lock);
    return is_there;
}

/* Returns when no thread is touching the pages, and none will again. Reads in flight end by themselves. */
void job_close(Job *job) {
    pthread_mutex_lock(&lock);
    if (!job->has_ended) job->intact = 0;
    job->is_closed = true;
    for (Step *step = job->steps; step < job->steps + job->step_count; step++)
        if (has_tiles(step)) {
            TAILQ_REMOVE(&step->pool->queues[job->is_save], step, in_queue);
            job->queued_steps--;
            step->next.layers = 0;
        }
    while (job->inside) pthread_cond_wait(&job->changed, &lock);
    end_if_idle(job);
    pthread_mutex_unlock(&lock);
}

bool job_is_in_use(Job *job) {
    pthread_mutex_lock(&lock);
    bool is_in_use = job->queued_steps || job->running_tiles;
    pthread_mutex_unlock(&lock);
    return is_in_use;
}
