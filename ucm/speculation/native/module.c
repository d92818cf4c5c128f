/* Bindings on the stable ABI. ucm/speculation/_native.pyi gives each argument's type. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>

#include "drafts.h"

#define COUNT(buffer, type) ((size_t)(buffer).len / sizeof(type))

typedef struct {
    Py_buffer buffers[10];
    int count;
} Held;

static PyObject *release(Held *held, PyObject *result) {
    while (held->count) PyBuffer_Release(&held->buffers[--held->count]);
    return result;
}

static bool check(bool holds) {
    if (!holds) PyErr_SetString(PyExc_ValueError, "array lengths do not match");
    return holds;
}

static bool read_text(PyObject *arrays, Text *text, Held *held) {
    Py_buffer *buffers = held->buffers + held->count;
    Py_ssize_t length;
    uint32_t *orders = text->orders;
    if (!PyArg_ParseTuple(arrays, "w*w*n(III)", buffers, buffers + 1, &length, orders, orders + 1, orders + 2))
        return false;
    held->count += 2;
    text->entries = buffers[0].buf, text->length = length;
    text->heads = buffers[1].buf, text->slots = COUNT(buffers[1], uint32_t) / ORDERS;
    return check(text->length <= COUNT(buffers[0], Entry) && text->length < UINT32_MAX && text->slots &&
                 0 < orders[0] && orders[0] < orders[1] && orders[1] < orders[2] && orders[2] <= TAIL_TOKENS);
}

static bool read_request(PyObject *own, PyObject *memory, Request *request, Held *held) {
    PyObject *own_text, *memory_text;
    Py_ssize_t prompt_tokens, passages;
    Py_buffer *b = held->buffers;
    if (!PyArg_ParseTuple(own, "O!w*y*y*nI", &PyTuple_Type, &own_text, b, b + 1, b + 2, &prompt_tokens,
                          &request->vocabulary))
        return false;
    held->count = 3;
    if (!PyArg_ParseTuple(memory, "O!w*nw*I", &PyTuple_Type, &memory_text, b + 3, &passages, b + 4, &request->clock))
        return false;
    held->count = 5;
    request->state = b[0].buf, request->sketch = b[1].buf, request->weights = b[2].buf;
    request->passages = b[3].buf, request->passage_count = passages;
    request->verdicts = b[4].buf, request->verdict_count = COUNT(b[4], Verdict);
    request->prompt_tokens = prompt_tokens;
    return check(b[0].len == sizeof(State) && b[1].len == SKETCH_BYTES && b[2].len == sizeof(Weights) &&
                 request->passage_count <= COUNT(b[3], Passage) && request->verdict_count) &&
           read_text(own_text, &request->own, held) && read_text(memory_text, &request->memory, held);
}

static PyObject *py_link(PyObject *Py_UNUSED(self), PyObject *args) {
    PyObject *arrays;
    Py_ssize_t start;
    Text text;
    Held held = {.count = 0};
    if (!PyArg_ParseTuple(args, "O!n", &PyTuple_Type, &arrays, &start) || !read_text(arrays, &text, &held))
        return release(&held, NULL);
    Py_BEGIN_ALLOW_THREADS
    link_text(&text, start);
    Py_END_ALLOW_THREADS
    return release(&held, Py_NewRef(Py_None));
}

static PyObject *py_start(PyObject *Py_UNUSED(self), PyObject *args) {
    PyObject *own, *memory;
    Request request;
    Held held = {.count = 0};
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &own, &PyTuple_Type, &memory) ||
        !read_request(own, memory, &request, &held))
        return release(&held, NULL);
    find_cursors(&request, &request.state->place);
    return release(&held, Py_NewRef(Py_None));
}

static PyObject *py_commit(PyObject *Py_UNUSED(self), PyObject *args) {
    PyObject *own, *memory;
    Py_ssize_t count;
    Request request;
    Held held = {.count = 0};
    if (!PyArg_ParseTuple(args, "O!O!n", &PyTuple_Type, &own, &PyTuple_Type, &memory, &count) ||
        !read_request(own, memory, &request, &held) || !check((size_t)count <= request.own.length))
        return release(&held, NULL);
    double log_likelihood = 0;
    for (request.own.length -= count; count--;) {
        uint32_t token = request.own.entries[request.own.length].token;
        log_likelihood += logf(fmaxf(learn(&request, token), 1e-9f));
        request.own.length++;
        link_text(&request.own, request.own.length - 1);
        advance(&request, &request.state->place, token, count ? SHALLOW : DEEP);
    }
    return release(&held, PyFloat_FromDouble(log_likelihood));
}

static PyObject *py_draft(PyObject *Py_UNUSED(self), PyObject *args) {
    PyObject *own, *memory;
    Py_ssize_t most, depth;
    float least;
    int branches;
    Request request;
    Held held = {.count = 0};
    if (!PyArg_ParseTuple(args, "O!O!nnfp", &PyTuple_Type, &own, &PyTuple_Type, &memory, &most, &depth, &least,
                          &branches) ||
        !read_request(own, memory, &request, &held) || !check((size_t)most <= MAX_NODES && depth >= 0 && least >= 0))
        return release(&held, NULL);
    Node nodes[MAX_NODES];
    size_t count = grow_tree(&request, &(Limits){most, depth, least, branches}, nodes);
    PyObject *list = PyList_New(count);
    for (size_t n = 0; list && n < count; n++) {
        PyObject *node = Py_BuildValue("Iif", nodes[n].token, nodes[n].parent, nodes[n].probability);
        if (!node || PyList_SetItem(list, n, node)) Py_CLEAR(list);
    }
    return release(&held, list);
}

static PyMethodDef methods[] = {
    {"link", py_link, METH_VARARGS, NULL},
    {"start", py_start, METH_VARARGS, NULL},
    {"commit", py_commit, METH_VARARGS, NULL},
    {"draft", py_draft, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "ucm.speculation._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *made = PyModule_Create(&module);
    if (made && (PyModule_AddIntConstant(made, "STATE_BYTES", sizeof(State)) || PyModule_AddIntMacro(made, MAX_NODES) ||
                 PyModule_AddIntMacro(made, SKETCH_BYTES)))
        Py_CLEAR(made);
    return made;
}
