/* The calls that run on the caller's thread. */
#include "bind.h"

#include <errno.h>

#define LONG_CRC_BYTES (1 << 20) /* from here on, other threads run meanwhile */

static int to_memory(PyObject *object, Array *array, int flags) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, flags)) return 0;
    *array = (Array){buffer.buf, buffer.len};
    PyBuffer_Release(&buffer);
    return 1;
}

int to_array(PyObject *object, void *array) { return to_memory(object, array, PyBUF_SIMPLE); }
int to_writable(PyObject *object, void *array) { return to_memory(object, array, PyBUF_WRITABLE); }

int to_grid(PyObject *object, void *grid) {
    Array layers = {0}, blocks = {0};
    if (object != Py_None && !PyArg_ParseTuple(object, "O&O&", to_array, &layers, to_array, &blocks)) return 0;
    *(Grid *)grid = (Grid){layers.start, blocks.start, COUNT(layers, uint64_t), COUNT(blocks, uint64_t), 0};
    return 1;
}

int to_table(PyObject *object, void *result) {
    CopyTable *table = result;
    Array offsets;
    PyObject *owners;
    int to_pages;
    *table = (CopyTable){0};
    if (object == Py_None) return 1;
    if (!PyArg_ParseTuple(object, "O&O&(O&n)pO", to_grid, &table->pages, to_grid, &table->packed, to_array, &offsets,
                          &table->run_bytes, &to_pages, &owners))
        return 0;
    table->run_offsets = offsets.start;
    table->runs = COUNT(offsets, int64_t);
    table->to_pages = to_pages;
    return require_match(same_shape(&table->pages, &table->packed));
}

int to_cells(PyObject *object, void *result) {
    Cells *cells = result;
    Array intact;
    if (!PyArg_ParseTuple(object, "O&O&O&nO&", to_grid, &cells->pages, to_grid, &cells->trailers, to_grid, &cells->tags,
                          &cells->page_bytes, to_writable, &intact))
        return 0;
    cells->intact = intact.start;
    cells->are_checked = false;
    return require_match(same_shape(&cells->pages, &cells->trailers) && same_shape(&cells->pages, &cells->tags) &&
                         COUNT(intact, bool) == cells->pages.blocks);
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

static PyObject *py_crc32c(PyObject *Py_UNUSED(self), PyObject *object) {
    Array data;
    if (!to_array(object, &data)) return NULL;
    PyThreadState *released = data.bytes >= LONG_CRC_BYTES ? PyEval_SaveThread() : NULL;
    uint32_t crc = crc32c(data.start, data.bytes);
    if (released) PyEval_RestoreThread(released);
    return PyLong_FromSize_t(crc);
}

static PyObject *py_has_crc_instruction(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(crc32c_has_instruction());
}

static PyObject *py_crc32c_rows(PyObject *Py_UNUSED(self), PyObject *args) {
    Array rows, crcs;
    size_t row_bytes;
    if (!PyArg_ParseTuple(args, "O&nO&", to_array, &rows, &row_bytes, to_writable, &crcs)) return NULL;
    if (!require_match(rows.bytes == COUNT(crcs, uint32_t) * row_bytes)) return NULL;
    for (size_t i = 0; i < COUNT(crcs, uint32_t); i++)
        ((uint32_t *)crcs.start)[i] = crc32c((uint8_t *)rows.start + i * row_bytes, row_bytes);
    Py_RETURN_NONE;
}

static PyObject *py_copy(PyObject *Py_UNUSED(self), PyObject *args) {
    CopyTable table;
    Cells cells = {0};
    if (!PyArg_ParseTuple(args, "O&|O&", to_table, &table, to_cells, &cells)) return NULL;
    if (!require_match(!cells.page_bytes || same_shape(&table.pages, &cells.pages))) return NULL;
    Py_BEGIN_ALLOW_THREADS
    copy_tile(&table, whole(&table.pages), cells.page_bytes ? &cells : NULL);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_list_pieces(PyObject *Py_UNUSED(self), PyObject *args) {
    CopyTable table;
    size_t seam_bytes, count;
    Array columns;
    if (!PyArg_ParseTuple(args, "O&nO&", to_table, &table, &seam_bytes, to_writable, &columns)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    count = list_pieces(&table, seam_bytes, columns.start, COUNT(columns, Piece));
    Py_END_ALLOW_THREADS
    return PyLong_FromSize_t(count);
}

static PyObject *py_seal_cells(PyObject *Py_UNUSED(self), PyObject *args) {
    Array cells;
    Grid pages, tags;
    size_t page_bytes;
    if (!PyArg_ParseTuple(args, "O&O&O&n", to_writable, &cells, to_grid, &pages, to_grid, &tags, &page_bytes))
        return NULL;
    size_t bytes = pages.layers * pages.blocks * (padded_bytes(page_bytes) + TRAILER_BYTES);
    if (!require_match(same_shape(&pages, &tags) && cells.bytes >= bytes)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    seal_cells(cells.start, &pages, &tags, page_bytes);
    Py_END_ALLOW_THREADS
    return PyLong_FromSize_t(bytes);
}

static PyObject *py_check_cells(PyObject *Py_UNUSED(self), PyObject *object) {
    Cells cells;
    if (!to_cells(object, &cells)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    check_cells(&cells, whole(&cells.pages));
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_send_cells(PyObject *Py_UNUSED(self), PyObject *args) {
    Grid pages, tags;
    size_t page_bytes, sent;
    int descriptor;
    int64_t moved;
    if (!PyArg_ParseTuple(args, "iO&O&nn", &descriptor, to_grid, &pages, to_grid, &tags, &page_bytes, &sent))
        return NULL;
    if (!require_match(same_shape(&pages, &tags))) return NULL;
    Py_BEGIN_ALLOW_THREADS
    moved = send_cells(descriptor, &pages, &tags, page_bytes, sent);
    Py_END_ALLOW_THREADS
    if (moved >= 0) return PyLong_FromLongLong(moved);
    errno = -moved;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static int to_key_table(PyObject *object, void *table) {
    Array slots, keys;
    unsigned long long seed;
    if (!PyArg_ParseTuple(object, "O&O&K", to_writable, &slots, to_writable, &keys, &seed)) return 0;
    *(KeyTable *)table = (KeyTable){slots.start, COUNT(slots, int32_t) - 1, keys.start, seed};
    return 1;
}

static PyObject *py_find_keys(PyObject *Py_UNUSED(self), PyObject *args) {
    KeyTable table;
    Array wanted, rows;
    if (!PyArg_ParseTuple(args, "O&O&O&", to_key_table, &table, to_array, &wanted, to_writable, &rows)) return NULL;
    if (!require_match(COUNT(rows, int32_t) == COUNT(wanted, Key))) return NULL;
    key_table_find(&table, wanted.start, COUNT(wanted, Key), rows.start);
    Py_RETURN_NONE;
}

static PyObject *py_intern_keys(PyObject *Py_UNUSED(self), PyObject *args) {
    KeyTable table;
    Array wanted, spare, rows;
    if (!PyArg_ParseTuple(args, "O&O&O&O&", to_key_table, &table, to_array, &wanted, to_array, &spare, to_writable,
                          &rows))
        return NULL;
    size_t count = COUNT(wanted, Key);
    if (!require_match(COUNT(rows, int32_t) == count && COUNT(spare, int32_t) >= count)) return NULL;
    return PyLong_FromSize_t(key_table_intern(&table, wanted.start, count, spare.start, rows.start));
}

static PyObject *py_remove_keys(PyObject *Py_UNUSED(self), PyObject *args) {
    KeyTable table;
    Array rows;
    if (!PyArg_ParseTuple(args, "O&O&", to_key_table, &table, to_array, &rows)) return NULL;
    key_table_remove(&table, rows.start, COUNT(rows, int32_t));
    Py_RETURN_NONE;
}

static PyObject *py_add_at(PyObject *Py_UNUSED(self), PyObject *args) {
    Array counts, listed;
    int amount;
    if (!PyArg_ParseTuple(args, "O&O&i", to_writable, &counts, to_array, &listed, &amount)) return NULL;
    const int32_t *rows = listed.start;
    for (size_t i = 0; i < COUNT(listed, int32_t); i++) {
        if (!require_match((size_t)rows[i] < COUNT(counts, int32_t))) return NULL;
        ((int32_t *)counts.start)[rows[i]] += amount;
    }
    Py_RETURN_NONE;
}

static PyObject *py_stored_prefix(PyObject *Py_UNUSED(self), PyObject *args) {
    Array tiers, family_ids, rows, fastest;
    int family_id, reachable;
    if (!PyArg_ParseTuple(args, "O&O&O&iiO&", to_array, &tiers, to_array, &family_ids, to_array, &rows, &family_id,
                          &reachable, to_writable, &fastest))
        return NULL;
    if (!require_match(tiers.bytes == COUNT(family_ids, int32_t) && fastest.bytes == COUNT(rows, int32_t))) return NULL;
    Holdings all = {tiers.start, family_ids.start, tiers.bytes};
    return PyLong_FromSize_t(stored_prefix(&all, rows.start, fastest.bytes, family_id, reachable, fastest.start));
}

static PyObject *py_are_page_ids(PyObject *Py_UNUSED(self), PyObject *args) {
    Array ids;
    long long page_count;
    int distinct;
    if (!PyArg_ParseTuple(args, "O&Lp", to_array, &ids, &page_count, &distinct)) return NULL;
    return PyBool_FromLong(are_page_ids(ids.start, COUNT(ids, int64_t), page_count, distinct));
}

static PyObject *py_score_summaries(PyObject *Py_UNUSED(self), PyObject *args) {
    Array bytes, queries, logits;
    Py_ssize_t heads, group, dim, tokens, size;
    if (!PyArg_ParseTuple(args, "O&O&O&nnnnn", to_array, &bytes, to_array, &queries, to_writable, &logits, &heads,
                          &group, &dim, &tokens, &size))
        return NULL;
    bool is_done, matched = heads > 0 && group > 0 && dim > 0 && tokens > 0 && size > 0;
    Summaries all = {bytes.start, matched ? bytes.bytes / heads / size : 0, heads, group, dim, tokens, size};
    matched &= COUNT(queries, float) == all.heads * group * dim && COUNT(logits, float) == all.blocks * heads * group;
    if (!require_match(matched)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    is_done = score_summaries(&all, queries.start, logits.start);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(is_done);
}

static PyObject *py_attend_pages(PyObject *Py_UNUSED(self), PyObject *args) {
    Array bytes, ids, queries, outputs;
    Py_ssize_t heads, group, dim, tokens, last;
    int number;
    if (!PyArg_ParseTuple(args, "O&O&O&O&nnnnni", to_array, &bytes, to_array, &ids, to_array, &queries, to_writable,
                          &outputs, &heads, &group, &dim, &tokens, &last, &number))
        return NULL;
    bool is_done, matched = heads > 0 && group > 0 && dim > 0 && last > 0 && last <= tokens;
    size_t per_head = matched ? COUNT(ids, int64_t) / heads : 0;
    Pages all = {bytes.start, ids.start, heads, per_head, group, dim, tokens, last, number};
    matched &= COUNT(queries, float) == all.heads * group * dim && queries.bytes == outputs.bytes;
    for (size_t n = 0; matched && n < COUNT(ids, int64_t); n++)
        matched = (uint64_t)all.ids[n] < bytes.bytes / (tokens * 2 * dim * number_bytes(number));
    if (!require_match(matched)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    is_done = attend_pages(&all, queries.start, outputs.start);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(is_done);
}

static PyMethodDef methods[] = {
    {"pack_tokens", py_pack_tokens, METH_O, NULL},
    {"crc32c", py_crc32c, METH_O, NULL},
    {"has_crc_instruction", py_has_crc_instruction, METH_NOARGS, NULL},
    {"crc32c_rows", py_crc32c_rows, METH_VARARGS, NULL},
    {"copy", py_copy, METH_VARARGS, NULL},
    {"list_pieces", py_list_pieces, METH_VARARGS, NULL},
    {"seal_cells", py_seal_cells, METH_VARARGS, NULL},
    {"check_cells", py_check_cells, METH_O, NULL},
    {"send_cells", py_send_cells, METH_VARARGS, NULL},
    {"find_keys", py_find_keys, METH_VARARGS, NULL},
    {"intern_keys", py_intern_keys, METH_VARARGS, NULL},
    {"remove_keys", py_remove_keys, METH_VARARGS, NULL},
    {"add_at", py_add_at, METH_VARARGS, NULL},
    {"stored_prefix", py_stored_prefix, METH_VARARGS, NULL},
    {"are_page_ids", py_are_page_ids, METH_VARARGS, NULL},
    {"score_summaries", py_score_summaries, METH_VARARGS, NULL},
    {"attend_pages", py_attend_pages, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ucm._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    crc32c_init();
    copy_init();
    jobs_init();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddFunctions(module, job_methods)) Py_CLEAR(module);
    return module;
}
