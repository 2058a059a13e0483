/* Validates every record, since the input may come from any file. */
#define PY_SSIZE_T_CLEAN
#include "event_filter.h"

#include <stdbool.h>

/* The same values as in _journal/format. */
enum { KIND = 0, RUN = 1, FLAGS = 7, FIELD_COUNT = 10, KIND_CHUNK = 64 };

typedef struct {
    const uint8_t *position, *end;
} cursor;

typedef struct {
    uint64_t kind, run, flags; /* all 0 for a chunk */
} record;

static bool read_big_endian(cursor *input, int width, uint64_t *value) {
    if (input->end - input->position < width)
        return false;
    for (*value = 0; width; width--)
        *value = *value << 8 | *input->position++;
    return true;
}

/* Consumes a number, a bin, or an array header, whose item count it adds to `pending`. */
static bool read_token(cursor *input, uint64_t *value, uint64_t *pending) {
    if (input->position == input->end)
        return false;
    uint8_t tag = *input->position++;
    *value = tag;
    if (tag < 0x80)
        return true;
    if (tag >= 0xC4 && tag <= 0xC6) {
        if (!read_big_endian(input, 1 << (tag - 0xC4), value) || *value > (uint64_t)(input->end - input->position))
            return false;
        input->position += *value;
        return true;
    }
    if (tag >= 0xCC && tag <= 0xD3)
        return read_big_endian(input, 1 << (tag & 3), value);
    if (tag >> 4 == 9)
        *value = tag & 15;
    else if ((tag != 0xDC && tag != 0xDD) || !read_big_endian(input, 2 << (tag & 1), value))
        return false;
    *pending += *value;
    return *value <= FIELD_COUNT;
}

static bool read_record(cursor *input, record *found) {
    uint64_t fields[FIELD_COUNT] = {0}, count = 0, ignored;
    if (!read_token(input, &ignored, &count) || !count)
        return false;
    for (uint64_t index = 0; index < count; index++) {
        uint64_t nested = 0;
        if (!read_token(input, &fields[index], &nested))
            return false;
        while (nested--)
            if (!read_token(input, &ignored, &nested))
                return false;
    }
    *found = fields[KIND] == KIND_CHUNK ? (record){0} : (record){fields[KIND], fields[RUN], fields[FLAGS]};
    return fields[KIND] <= KIND_CHUNK;
}

static PyObject *raise_malformed(PyObject *partial_result) {
    Py_DECREF(partial_result);
    return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "its records are not events and payload chunks");
}

static int call_with_number(int (*operation)(PyObject *, PyObject *), PyObject *collection, uint64_t value) {
    PyObject *number = PyLong_FromUnsignedLongLong(value);
    int result = number ? operation(collection, number) : -1;
    Py_XDECREF(number);
    return result;
}

static cursor create_cursor(PyObject *bytes) {
    const uint8_t *start = (const uint8_t *)PyBytes_AS_STRING(bytes);
    return (cursor){start, start + PyBytes_GET_SIZE(bytes)};
}

PyObject *sc_filter_records(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *packed, *runs, *filtered;
    unsigned long long kinds, flags;
    if (!PyArg_ParseTuple(args, "SKKO", &packed, &kinds, &flags, &runs) ||
        !(filtered = PyBytes_FromStringAndSize(NULL, PyBytes_GET_SIZE(packed))))
        return NULL;
    Py_ssize_t size = 0;
    for (cursor input = create_cursor(packed); input.position < input.end;) {
        const uint8_t *start = input.position;
        record found;
        if (!read_record(&input, &found))
            return raise_malformed(filtered);
        int is_selected = kinds >> found.kind & 1 || found.flags & flags;
        if (!is_selected && found.kind && runs != Py_None &&
            (is_selected = call_with_number(PySet_Contains, runs, found.run)) < 0)
            return raise_malformed(filtered);
        if (is_selected) {
            memcpy(PyBytes_AS_STRING(filtered) + size, start, (size_t)(input.position - start));
            size += input.position - start;
        }
    }
    return _PyBytes_Resize(&filtered, size) < 0 ? NULL : filtered;
}

PyObject *sc_find_event_indexes(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *packed, *indexes;
    unsigned long long flags, index;
    if (!PyArg_ParseTuple(args, "SKK", &packed, &flags, &index) || !(indexes = PyList_New(0)))
        return NULL;
    for (cursor input = create_cursor(packed); input.position < input.end;) {
        record found;
        if (!read_record(&input, &found) ||
            (found.flags & flags && call_with_number(PyList_Append, indexes, index) < 0))
            return raise_malformed(indexes);
        index += found.kind != 0;
    }
    return indexes;
}

PyObject *sc_collect_run_numbers(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *packed, *runs;
    if (!PyArg_ParseTuple(args, "S", &packed) || !(runs = PySet_New(NULL)))
        return NULL;
    uint64_t last_run = UINT64_MAX;
    for (cursor input = create_cursor(packed); input.position < input.end;) {
        record found;
        if (!read_record(&input, &found))
            return raise_malformed(runs);
        if (found.kind && found.run != last_run && call_with_number(PySet_Add, runs, last_run = found.run) < 0)
            return raise_malformed(runs);
    }
    return runs;
}
