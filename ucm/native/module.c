/* Bindings on the stable ABI. ucm/_native.pyi gives each array's type; addresses are the caller's to check. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>

#include "native.h"

#define COUNT(buffer, type) ((size_t)(buffer).len / sizeof(type))

/* Releases the buffers, and returns `result` unless their lengths did not match. */
#define FINISH(matched, result, ...) finish(matched, result, (Py_buffer *[]){__VA_ARGS__, NULL})

static PyObject *finish(bool matched, size_t result, Py_buffer **buffers) {
    for (; *buffers; buffers++) PyBuffer_Release(*buffers);
    return matched ? PyLong_FromSize_t(result) : PyErr_Format(PyExc_ValueError, "array lengths do not match");
}

static PyObject *py_pack_tokens(PyObject *Py_UNUSED(self), PyObject *tokens) {
    Py_ssize_t count = PyList_Size(tokens);
    PyObject *packed = count < 0 ? NULL : PyBytes_FromStringAndSize(NULL, count * sizeof(uint32_t));
    if (!packed) return NULL;
    uint32_t *words = (uint32_t *)PyBytes_AsString(packed);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyList_GetItem(tokens, i);
        int overflow;
        long token = PyLong_CheckExact(item) ? PyLong_AsLongAndOverflow(item, &overflow) : -1;
        if (token < 0 || token > UINT32_MAX) {
            Py_DECREF(packed);
            Py_RETURN_NONE;
        }
        words[i] = token;
    }
    return packed;
}

static PyObject *py_crc32c(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    return FINISH(true, crc32c(data.buf, data.len), &data);
}

static PyObject *py_has_crc_instruction(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(crc32c_has_instruction());
}

static PyObject *py_crc32c_rows(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer rows, crcs;
    Py_ssize_t row_bytes;
    if (!PyArg_ParseTuple(args, "y*nw*", &rows, &row_bytes, &crcs)) return NULL;
    size_t count = COUNT(crcs, uint32_t);
    bool matched = (size_t)rows.len == count * row_bytes;
    for (size_t i = 0; matched && i < count; i++)
        ((uint32_t *)crcs.buf)[i] = crc32c((uint8_t *)rows.buf + i * row_bytes, row_bytes);
    return FINISH(matched, count, &rows, &crcs);
}

static Grid grid_in(const Py_buffer parts[2]) {
    return (Grid){parts[0].buf, parts[1].buf, COUNT(parts[0], uint64_t), COUNT(parts[1], uint64_t)};
}

static bool same_shape(const Grid *one, const Grid *other) {
    return one->layers == other->layers && one->blocks == other->blocks;
}

static PyObject *py_copy(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer pages[2], packed[2], offsets, tags[2] = {0}, intact = {0};
    Py_ssize_t run_bytes, cell_bytes = 0;
    int to_pages;
    if (!PyArg_ParseTuple(args, "((y*y*)(y*y*)(y*n)p)|((y*y*)nw*)", pages, pages + 1, packed, packed + 1, &offsets,
                          &run_bytes, &to_pages, tags, tags + 1, &cell_bytes, &intact))
        return NULL;
    CopyTable table = {grid_in(pages), grid_in(packed), offsets.buf, COUNT(offsets, int64_t), run_bytes, to_pages};
    Check check = {grid_in(tags), cell_bytes, intact.buf};
    bool matched = same_shape(&table.pages, &table.packed) &&
                   (!cell_bytes || (same_shape(&table.pages, &check.tags) && COUNT(intact, bool) == check.tags.blocks));
    Py_BEGIN_ALLOW_THREADS
    if (matched) copy_table(&table, cell_bytes ? &check : NULL);
    Py_END_ALLOW_THREADS
    return FINISH(matched, table.pages.blocks, pages, pages + 1, packed, packed + 1, &offsets, tags, tags + 1, &intact);
}

static PyObject *py_seal_cells(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer cells, sources, tags;
    Py_ssize_t page_bytes, cell_bytes;
    if (!PyArg_ParseTuple(args, "w*y*y*nn", &cells, &sources, &tags, &page_bytes, &cell_bytes)) return NULL;
    size_t count = COUNT(sources, int64_t);
    bool matched = sources.len == tags.len && (size_t)cells.len >= count * cell_bytes;
    Py_BEGIN_ALLOW_THREADS
    if (matched) seal_cells(cells.buf, sources.buf, tags.buf, count, page_bytes, cell_bytes);
    Py_END_ALLOW_THREADS
    return FINISH(matched, count, &cells, &sources, &tags);
}

static PyObject *py_check_cells(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer addresses[2], tags[2], intact;
    Py_ssize_t cell_bytes;
    if (!PyArg_ParseTuple(args, "(y*y*)((y*y*)nw*)", addresses, addresses + 1, tags, tags + 1, &cell_bytes, &intact))
        return NULL;
    Grid cells = grid_in(addresses);
    Check check = {grid_in(tags), cell_bytes, intact.buf};
    bool matched = same_shape(&cells, &check.tags) && COUNT(intact, bool) == cells.blocks;
    Py_BEGIN_ALLOW_THREADS
    if (matched) check_cells(&cells, &check);
    Py_END_ALLOW_THREADS
    return FINISH(matched, cells.blocks, addresses, addresses + 1, tags, tags + 1, &intact);
}

static PyObject *py_transfer_file(PyObject *Py_UNUSED(self), PyObject *args) {
    const char *path;
    int flags;
    Py_buffer buffer;
    long long offset, moved;
    if (!PyArg_ParseTuple(args, "yiw*L", &path, &flags, &buffer, &offset)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    moved = transfer_file(path, flags, buffer.buf, buffer.len, offset);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    if (moved >= 0) return PyLong_FromLongLong(moved);
    errno = -moved;
    return PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
}

static PyObject *py_send_cells(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer addresses[2], tags[2];
    Py_ssize_t page_bytes, cell_bytes, sent;
    int descriptor;
    if (!PyArg_ParseTuple(args, "i(y*y*)(y*y*)nnn", &descriptor, addresses, addresses + 1, tags, tags + 1, &page_bytes,
                          &cell_bytes, &sent))
        return NULL;
    Grid pages = grid_in(addresses), their_tags = grid_in(tags);
    bool matched = same_shape(&pages, &their_tags);
    int64_t moved = 0;
    Py_BEGIN_ALLOW_THREADS
    if (matched) moved = send_cells(descriptor, &pages, &their_tags, page_bytes, cell_bytes, sent);
    Py_END_ALLOW_THREADS
    PyObject *result = FINISH(matched, moved, addresses, addresses + 1, tags, tags + 1);
    if (moved >= 0) return result;
    Py_XDECREF(result);
    errno = -moved;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static KeyTable table_in(const Py_buffer *slots, const Py_buffer *keys, uint64_t seed) {
    return (KeyTable){slots->buf, COUNT(*slots, int32_t) - 1, keys->buf, seed};
}

static PyObject *py_find_keys(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer slots, keys, wanted, rows;
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "w*w*Ky*w*", &slots, &keys, &seed, &wanted, &rows)) return NULL;
    KeyTable table = table_in(&slots, &keys, seed);
    size_t count = COUNT(wanted, Key);
    bool matched = COUNT(rows, int32_t) == count;
    if (matched) key_table_find(&table, wanted.buf, count, rows.buf);
    return FINISH(matched, count, &slots, &keys, &wanted, &rows);
}

static PyObject *py_intern_keys(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer slots, keys, wanted, spare, rows;
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "w*w*Ky*y*w*", &slots, &keys, &seed, &wanted, &spare, &rows)) return NULL;
    KeyTable table = table_in(&slots, &keys, seed);
    size_t count = COUNT(wanted, Key);
    bool matched = COUNT(rows, int32_t) == count && COUNT(spare, int32_t) >= count;
    size_t used = matched ? key_table_intern(&table, wanted.buf, count, spare.buf, rows.buf) : 0;
    return FINISH(matched, used, &slots, &keys, &wanted, &spare, &rows);
}

static PyObject *py_remove_keys(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer slots, keys, rows;
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "w*w*Ky*", &slots, &keys, &seed, &rows)) return NULL;
    KeyTable table = table_in(&slots, &keys, seed);
    key_table_remove(&table, rows.buf, COUNT(rows, int32_t));
    return FINISH(true, COUNT(rows, int32_t), &slots, &keys, &rows);
}

static PyObject *py_score_summaries(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer bytes, queries, logits;
    Py_ssize_t heads, group, dim, tokens, size;
    if (!PyArg_ParseTuple(args, "y*y*w*nnnnn", &bytes, &queries, &logits, &heads, &group, &dim, &tokens, &size))
        return NULL;
    bool is_done, matched = heads > 0 && group > 0 && dim > 0 && tokens > 0 && size > 0;
    Summaries all = {bytes.buf, matched ? bytes.len / heads / size : 0, heads, group, dim, tokens, size};
    matched &= COUNT(queries, float) == all.heads * group * dim && COUNT(logits, float) == all.blocks * heads * group;
    Py_BEGIN_ALLOW_THREADS
    is_done = matched && score_summaries(&all, queries.buf, logits.buf);
    Py_END_ALLOW_THREADS
    return FINISH(matched, is_done, &bytes, &queries, &logits);
}

static PyObject *py_attend_pages(PyObject *Py_UNUSED(self), PyObject *args) {
    Py_buffer bytes, ids, queries, outputs;
    Py_ssize_t heads, group, dim, tokens, last;
    int number;
    if (!PyArg_ParseTuple(args, "y*y*y*w*nnnnni", &bytes, &ids, &queries, &outputs, &heads, &group, &dim, &tokens,
                          &last, &number))
        return NULL;
    bool is_done, matched = heads > 0 && group > 0 && dim > 0 && last > 0 && last <= tokens;
    size_t per_head = matched ? COUNT(ids, int64_t) / heads : 0;
    Pages all = {bytes.buf, ids.buf, heads, per_head, group, dim, tokens, last, number};
    matched &= COUNT(queries, float) == all.heads * group * dim && queries.len == outputs.len;
    for (size_t n = 0; matched && n < COUNT(ids, int64_t); n++)
        matched = (uint64_t)all.ids[n] < bytes.len / (tokens * 2 * dim * number_bytes(number));
    Py_BEGIN_ALLOW_THREADS
    is_done = matched && attend_pages(&all, queries.buf, outputs.buf);
    Py_END_ALLOW_THREADS
    return FINISH(matched, is_done, &bytes, &ids, &queries, &outputs);
}

static PyMethodDef methods[] = {
    {"pack_tokens", py_pack_tokens, METH_O, NULL},
    {"crc32c", py_crc32c, METH_VARARGS, NULL},
    {"has_crc_instruction", py_has_crc_instruction, METH_NOARGS, NULL},
    {"crc32c_rows", py_crc32c_rows, METH_VARARGS, NULL},
    {"copy", py_copy, METH_VARARGS, NULL},
    {"seal_cells", py_seal_cells, METH_VARARGS, NULL},
    {"check_cells", py_check_cells, METH_VARARGS, NULL},
    {"transfer_file", py_transfer_file, METH_VARARGS, NULL},
    {"send_cells", py_send_cells, METH_VARARGS, NULL},
    {"find_keys", py_find_keys, METH_VARARGS, NULL},
    {"intern_keys", py_intern_keys, METH_VARARGS, NULL},
    {"remove_keys", py_remove_keys, METH_VARARGS, NULL},
    {"score_summaries", py_score_summaries, METH_VARARGS, NULL},
    {"attend_pages", py_attend_pages, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "ucm._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    crc32c_init();
    return PyModule_Create(&module);
}
