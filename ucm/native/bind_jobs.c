/* Files, pools and jobs, as capsules. */
#include "bind.h"

#include <errno.h>
#include <stdlib.h>

static int to_file(PyObject *object, void *file) { return !!(*(File **)file = PyCapsule_GetPointer(object, "file")); }
static int to_pool(PyObject *object, void *pool) { return !!(*(Pool **)pool = PyCapsule_GetPointer(object, "pool")); }
static int to_job(PyObject *object, void *job) { return !!(*(Job **)job = PyCapsule_GetPointer(object, "job")); }

static PyObject *none_unless(int error) {
    if (!error) Py_RETURN_NONE;
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static void free_file(PyObject *capsule) { file_free(PyCapsule_GetPointer(capsule, "file")); }

static PyObject *py_new_file(PyObject *Py_UNUSED(self), PyObject *args) {
    const char *path;
    int flags;
    if (!PyArg_ParseTuple(args, "yi", &path, &flags)) return NULL;
    File *file = file_new(path, flags);
    return file ? PyCapsule_New(file, "file", free_file) : PyErr_NoMemory();
}

static PyObject *py_rename_file(PyObject *Py_UNUSED(self), PyObject *args) {
    File *file;
    const char *path;
    int error;
    if (!PyArg_ParseTuple(args, "O&y", to_file, &file, &path)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = file_rename(file, path);
    Py_END_ALLOW_THREADS
    return none_unless(error);
}

static PyObject *py_close_file(PyObject *Py_UNUSED(self), PyObject *object) {
    File *file;
    if (!to_file(object, &file)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    file_close(file);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_write_file(PyObject *Py_UNUSED(self), PyObject *args) {
    File *file;
    Array data;
    long long offset;
    int error;
    if (!PyArg_ParseTuple(args, "O&O&L", to_file, &file, to_array, &data, &offset)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    Transfer transfer;
    transfer_begin(&transfer, file, true);
    transfer_add(&transfer, offset, (uint64_t)data.start, data.bytes);
    error = transfer_end(&transfer);
    Py_END_ALLOW_THREADS
    return none_unless(error);
}

static PyObject *py_load_cipher(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(cipher_load());
}

static void free_pool(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, "pool")); }

static PyObject *py_new_pool(PyObject *Py_UNUSED(self), PyObject *args) {
    size_t threads, most_saving;
    if (!PyArg_ParseTuple(args, "nn", &threads, &most_saving)) return NULL;
    Pool *pool = malloc(sizeof *pool);
    if (!pool) return PyErr_NoMemory();
    pool_init(pool, threads, most_saving);
    return PyCapsule_New(pool, "pool", free_pool);
}

static PyObject *py_serve_pool(PyObject *Py_UNUSED(self), PyObject *object) {
    Pool *pool;
    if (!to_pool(object, &pool)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    pool_serve(pool);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_stop_pool(PyObject *Py_UNUSED(self), PyObject *object) {
    Pool *pool;
    if (!to_pool(object, &pool)) return NULL;
    pool_stop(pool);
    Py_RETURN_NONE;
}

static bool to_stages(PyObject *object, Step *step) {
    Array stages;
    if (!to_array(object, &stages)) return false;
    step->stages = stages.start;
    bool ascend = COUNT(stages, int64_t) == step->layers;
    for (size_t i = 0; ascend && i < step->layers; i++) ascend = step->stages[i] > (i ? step->stages[i - 1] : -1);
    return require_match(ascend);
}

static int to_stored(PyObject *object, void *result) {
    Stored *stored = result;
    int is_apart;
    Py_ssize_t key_bytes;
    if (object == Py_None) return 1;
    if (!PyArg_ParseTuple(object, "O&O&O&pnz#", to_file, &stored->file, to_cells, &stored->cells, to_grid,
                          &stored->memory, &is_apart, &stored->most_gap_bytes, &stored->key, &key_bytes))
        return 0;
    stored->has_trailers_apart = is_apart;
    return require_match(!stored->key || key_bytes == CIPHER_KEY_BYTES) &&
           require_match(!stored->memory.blocks || same_shape(&stored->memory, &stored->cells.pages));
}

static bool to_step(PyObject *object, Step *step) {
    PyObject *stages, *positions;
    if (!PyArg_ParseTuple(object, "O&O(nnn)O&O&O", to_pool, &step->pool, &stages, &step->first_span,
                          &step->longest_span, &step->tile_pages, to_table, &step->table, to_stored, &step->stored,
                          &positions))
        return false;
    if (!step->first_span) step->first_span = 1;
    if (stages == Py_None) {
        if (!require_match(step->stored.memory.blocks && step->stored.memory.layers)) return false;
        step->kind = WRITE;
        step->layers = count_writes(&step->stored);
        step->blocks = step->first_span = step->longest_span = 1;
        return true;
    }
    const Grid *shape = step->stored.file ? &step->stored.cells.pages : &step->table.pages;
    step->kind = step->stored.file ? READ : COPY;
    step->layers = shape->layers;
    step->blocks = shape->blocks;
    if (step->kind == READ) {
        Array listed;
        if (!to_array(positions, &listed)) return false;
        step->positions = listed.start;
        step->tile_pages = SIZE_MAX; /* a read has all of its run's blocks */
        bool fits_table = !step->table.pages.blocks || same_shape(&step->table.pages, shape);
        if (!require_match(COUNT(listed, int64_t) == step->blocks && fits_table)) return false;
    }
    return to_stages(stages, step);
}

static void free_memory_of(Job *job) {
    free(job->steps);
    free(job->pages_left);
    free(job);
}

/* A job that hangs on a dead drive keeps its memory and its arrays. */
static void free_job(PyObject *capsule) {
    Job *job = PyCapsule_GetPointer(capsule, "job");
    if (job_is_in_use(job)) return;
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
    free_memory_of(job);
}

static PyObject *py_start_job(PyObject *Py_UNUSED(self), PyObject *args) {
    Job settings = {0}, *job;
    PyObject *steps, *capsule = NULL;
    int is_save;
    if (!PyArg_ParseTuple(args, "O!LnpiK", &PyTuple_Type, &steps, &settings.intact, &settings.lookahead, &is_save,
                          &settings.bell, &settings.token))
        return NULL;
    if (!(job = malloc(sizeof *job))) return PyErr_NoMemory();
    *job = settings;
    job->is_save = is_save;
    job->step_count = PyTuple_Size(steps);
    bool is_fine = (job->steps = calloc(job->step_count + 1, sizeof *job->steps));
    for (size_t i = 0; is_fine && i < job->step_count; i++)
        is_fine = to_step(PyTuple_GetItem(steps, i), job->steps + i);
    if (!is_fine || !job_init(job) || !(capsule = PyCapsule_New(job, "job", free_job))) {
        free_memory_of(job);
        return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    }
    PyCapsule_SetContext(capsule, Py_NewRef(steps));
    Py_BEGIN_ALLOW_THREADS
    job_start(job);
    Py_END_ALLOW_THREADS
    return capsule;
}

static PyObject *py_wait_job(PyObject *Py_UNUSED(self), PyObject *args) {
    Job *job;
    size_t stages;
    double timeout_s;
    bool is_there;
    if (!PyArg_ParseTuple(args, "O&nd", to_job, &job, &stages, &timeout_s)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    is_there = job_wait(job, stages, timeout_s);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(is_there);
}

static PyObject *py_job_state(PyObject *Py_UNUSED(self), PyObject *object) {
    Job *job;
    return to_job(object, &job) ? Py_BuildValue("Ldi", (long long)job->intact, job->progress_at, job->error) : NULL;
}

static PyObject *py_close_job(PyObject *Py_UNUSED(self), PyObject *object) {
    Job *job;
    if (!to_job(object, &job)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    job_close(job);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

PyMethodDef job_methods[] = {
    {"new_file", py_new_file, METH_VARARGS, NULL},
    {"rename_file", py_rename_file, METH_VARARGS, NULL},
    {"close_file", py_close_file, METH_O, NULL},
    {"write_file", py_write_file, METH_VARARGS, NULL},
    {"load_cipher", py_load_cipher, METH_NOARGS, NULL},
    {"new_pool", py_new_pool, METH_VARARGS, NULL},
    {"serve_pool", py_serve_pool, METH_O, NULL},
    {"stop_pool", py_stop_pool, METH_O, NULL},
    {"start_job", py_start_job, METH_VARARGS, NULL},
    {"wait_job", py_wait_job, METH_VARARGS, NULL},
    {"job_state", py_job_state, METH_O, NULL},
    {"close_job", py_close_job, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
