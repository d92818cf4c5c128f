/* Bindings on the stable ABI. ucm/_native.pyi gives each array's type; addresses are the caller's to check. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "jobs.h"

/* An array's memory. It lasts while the array does, which the caller sees to. */
typedef struct {
    void *start;
    size_t bytes;
} Array;

#define COUNT(array, type) ((array).bytes / sizeof(type))

/* For "O&". */
int to_array(PyObject *object, void *array);
int to_writable(PyObject *object, void *array);
int to_grid(PyObject *object, void *grid);
int to_table(PyObject *object, void *table);
int to_cells(PyObject *object, void *cells);

static inline bool same_shape(const Grid *one, const Grid *other) {
    return one->layers == other->layers && one->blocks == other->blocks;
}

/* Sets an exception unless the arrays fit together. */
static inline bool require_match(bool matched) {
    if (!matched) PyErr_SetString(PyExc_ValueError, "array lengths do not match");
    return matched;
}

extern PyMethodDef job_methods[];
