/* The GIL is the ring's only lock: nothing here runs Python code between the capacity check and the commit. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#ifdef __linux__
#include <sys/vfs.h>
#endif

#include "ring.h"
#include "secret_prefilter.h"
#include "event_filter.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the ring file is little-endian");

/* The same values as in _journal/format. */
enum { KIND, RUN, EVENT_CONTEXT, OPERATION_INFO, TARGET, START, DURATION, FLAGS, ARGUMENTS, RESULT, FIELD_COUNT };
enum { KIND_CALL = 1, KIND_LOSS = 11, KIND_CHUNK = 64 };
enum { FLAG_SHARED = 32 };
enum { CONTENT_ROOT = 1, CONTENT_SHARED = 2, CONTENT_CHUNKS = 4, CONTENT_LOSS = 8 };

/* The same values as in _journal/ring.py. */
enum { ACCEPTED, MAY_CONTAIN_SECRET, FULL, TOO_LARGE, CLOSED, MALFORMED, STALE };

enum {
    MAX_INLINE = 32 << 10,
    MAX_FRAME = 1 << 20,
    MIN_CAPACITY = 4096,
    MAX_FRAMING = 1 + 5 * 9 + 5 * 5, /* what msgpack can add to an event's five byte strings */
};

typedef struct {
    char magic[8];
    uint64_t session;
    uint64_t capacity;
    uint64_t head; /* positions count bytes from the session's start, and never wrap */
    uint64_t tail;
    char unused[24];
} ring_header;

typedef struct {
    uint64_t checksum;
    uint64_t run;
    uint32_t size; /* of the record that follows */
    uint32_t content_flags;
} entry_header;

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    Py_buffer mirror; /* a mapped file with the same layout, which is written and never read; or no `buf` */
    bool is_mirrored; /* false again after a store to `mirror` has faulted */
    char *data;
    uint64_t session, capacity, epoch;
    uint64_t head, tail; /* the mapped copies are only for readers */
    uint64_t max_inline, max_record, wake_threshold;
    uint64_t event_count; /* accepted events */
    uint64_t segment_start;    /* the position at which the newest segment begins */
    char *scratch; /* an entry is built here, where it never wraps */
    char *spill;   /* entries that were forced into a full ring; their positions follow the head */
    uint64_t spilled_bytes;
    unsigned long fork_generation;
    bool is_closed, is_sleeping, is_wake_requested;
    PyThread_type_lock wake_lock;
    PyObject *get_address, *prefilter_object;
    const sc_prefilter *prefilter;
} Ring;

static PyTypeObject ring_type;

/* Incremented in each forked child, which shares its parent's mapping and must not write to it. */
static unsigned long fork_generation;

static void count_fork(void) { fork_generation++; }

static bool is_inherited(const Ring *ring) { return ring->fork_generation != fork_generation; }

static bool is_accepting(const Ring *ring) { return !ring->is_closed && !is_inherited(ring); }

static uint64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * 1000000000u + (uint64_t)time.tv_nsec;
}

/* ---- The mirror ---- */

/* A store to a mapped file raises SIGBUS if the file was truncated or the disk has no block for it. Our handler
   stays installed while the process has no other. Otherwise it is installed only during our stores, so that it
   neither replaces nor depends on the application's or faulthandler's. The GIL protects this state. */
static struct {
    char *volatile start;
    volatile size_t size;
    volatile sig_atomic_t has_faulted;
    struct sigaction previous;
} guard;

static void handle_bus_error(int number, siginfo_t *info, void *Py_UNUSED(context)) {
    int saved_errno = errno;
    bool is_sent = info->si_code <= 0 || info->si_code == SI_USER;
    if (!is_sent && (uintptr_t)info->si_addr - (uintptr_t)guard.start < guard.size &&
        mmap(guard.start, guard.size, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
            MAP_FAILED) {
        guard.has_faulted = true; /* the store is retried, in anonymous memory */
    } else {
        sigaction(number, &guard.previous, NULL); /* another thread's fault recurs under its own handler */
        if (is_sent)
            raise(number);
    }
    errno = saved_errno;
}

#define HANDLER_CHECK_INTERVAL_NS 1000000

static const struct sigaction bus_error_action = {.sa_sigaction = handle_bus_error,
                                                  .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};

/* Whether a fault on this thread reaches our handler now. The system calls would cost half as much
   as a recorded call, so their result is reused for a millisecond, until another thread stores. */
static bool is_handler_resident(void) {
    static uint64_t next_check;
    static pthread_t checked_thread;
    static bool is_resident;
    uint64_t now = read_clock(CLOCK_MONOTONIC);
    if (now < next_check && pthread_equal(checked_thread, pthread_self()))
        return is_resident;
    checked_thread = pthread_self();
    next_check = now + HANDLER_CHECK_INTERVAL_NS;
    struct sigaction installed;
    sigset_t mask;
    sigaction(SIGBUS, NULL, &installed);
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    bool is_default = installed.sa_handler == SIG_DFL;
    if (is_default)
        sigaction(SIGBUS, &bus_error_action, NULL);
    is_resident = (is_default || installed.sa_sigaction == handle_bus_error) && !sigismember(&mask, SIGBUS);
    return is_resident;
}

/* Copies `size` bytes of entries from `position`, and then the header, from the memory to the mirror. */
static void update_mirror(Ring *ring, uint64_t position, size_t size) {
    if (!ring->is_mirrored)
        return;
    sigset_t bus_error, old_mask;
    bool is_temporary = !is_handler_resident();
    guard.start = ring->mirror.buf;
    guard.size = (size_t)ring->mirror.len;
    guard.has_faulted = false;
    if (is_temporary) {
        sigemptyset(&bus_error);
        sigaddset(&bus_error, SIGBUS);
        pthread_sigmask(SIG_UNBLOCK, &bus_error, &old_mask); /* a fault kills a thread that blocks the signal */
        sigaction(SIGBUS, &bus_error_action, &guard.previous);
    }
    atomic_signal_fence(memory_order_seq_cst);

    char *data = (char *)ring->mirror.buf + sizeof(ring_header);
    size_t offset = position % ring->capacity, first = Py_MIN(size, ring->capacity - offset);
    memcpy(data + offset, ring->data + offset, first);
    memcpy(data, ring->data, size - first);
    atomic_thread_fence(memory_order_release);
    memcpy(ring->mirror.buf, ring->memory.buf, sizeof(ring_header));

    atomic_signal_fence(memory_order_seq_cst);
    if (is_temporary) {
        sigaction(SIGBUS, &guard.previous, NULL);
        guard.previous = (struct sigaction){.sa_handler = SIG_DFL}; /* which a resident handler replaced */
        if (sigismember(&old_mask, SIGBUS))
            pthread_sigmask(SIG_SETMASK, &old_mask, NULL);
    }
    guard.size = 0;
    ring->is_mirrored = !guard.has_faulted;
}

static void release_mirror(Ring *ring) {
    Py_buffer mirror = ring->mirror; /* releasing it can run other threads */
    ring->is_mirrored = false;
    ring->mirror = (Py_buffer){0};
    PyBuffer_Release(&mirror);
}

/* ---- Entries ---- */

/* Each step is a bijection, so a change within one word always changes the checksum. */
static uint64_t mix_word(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9E3779B97F4A7C15u;
    return state << 29 | state >> 35;
}

/* Covers the position too, so a stale entry from before a wraparound is never valid. */
static uint64_t compute_checksum(uint64_t session, uint64_t position, const entry_header *entry, const char *record) {
    uint64_t state =
        mix_word(mix_word(mix_word(session, position), entry->run), (uint64_t)entry->content_flags << 32 | entry->size);
    uint64_t word;
    size_t offset = 0;
    for (; offset + 8 <= entry->size; offset += 8) {
        memcpy(&word, record + offset, 8);
        state = mix_word(state, word);
    }
    for (word = 0; offset < entry->size; offset++)
        word |= (uint64_t)(uint8_t)record[offset] << 8 * (offset % 8);
    return mix_word(state, word);
}

static uint32_t get_content_flags(uint64_t kind, uint64_t run, uint64_t flags) {
    if (kind == KIND_CHUNK)
        return CONTENT_CHUNKS;
    return (run ? 0 : CONTENT_ROOT) | (flags & FLAG_SHARED ? CONTENT_SHARED : 0) |
           (kind == KIND_LOSS ? CONTENT_LOSS : 0);
}

static void copy_out(void *to, const char *data, uint64_t capacity, uint64_t position, size_t size) {
    size_t offset = position % capacity, first = Py_MIN(size, capacity - offset);
    memcpy(to, data + offset, first);
    memcpy((char *)to + first, data, size - first);
}

static uint64_t get_free_bytes(const Ring *ring) { return ring->capacity - (ring->head - ring->tail); }

static void commit_entry(Ring *ring, const char *entry, size_t size) {
    size_t offset = ring->head % ring->capacity, first = Py_MIN(size, ring->capacity - offset);
    memcpy(ring->data + offset, entry, first);
    if (first < size)
        memcpy(ring->data, entry + first, size - first);
    ring->head += size;
    ((ring_header *)ring->memory.buf)->head = ring->head;
    update_mirror(ring, ring->head - size, size);
}

static void wake_writer(Ring *ring) {
    ring->is_wake_requested = true;
    if (ring->is_sleeping) {
        ring->is_sleeping = false;
        PyThread_release_lock(ring->wake_lock);
    }
}

static int spill_entry(Ring *ring, size_t size) {
    char *grown = PyMem_RawRealloc(ring->spill, ring->spilled_bytes + size);
    if (!grown)
        return FULL;
    memcpy(grown + ring->spilled_bytes, ring->scratch, size);
    ring->spill = grown;
    ring->spilled_bytes += size;
    return ACCEPTED;
}

static void drain_spill(Ring *ring) {
    size_t moved = 0;
    while (moved < ring->spilled_bytes) {
        entry_header entry;
        memcpy(&entry, ring->spill + moved, sizeof entry);
        if (sizeof entry + entry.size > get_free_bytes(ring))
            break;
        commit_entry(ring, ring->spill + moved, sizeof entry + entry.size);
        moved += sizeof entry + entry.size;
    }
    ring->spilled_bytes -= moved;
    if (moved)
        memmove(ring->spill, ring->spill + moved, ring->spilled_bytes);
}

static char *get_scratch_record(const Ring *ring) { return ring->scratch + sizeof(entry_header); }

/* Queues the record that is in the scratch buffer. */
static int enqueue_record(Ring *ring, size_t record_size, uint64_t run, uint32_t content_flags, bool force) {
    entry_header *entry = (entry_header *)ring->scratch;
    size_t size = sizeof *entry + record_size;
    *entry = (entry_header){.run = run, .size = (uint32_t)record_size, .content_flags = content_flags};
    entry->checksum =
        compute_checksum(ring->session, ring->head + ring->spilled_bytes, entry, get_scratch_record(ring));
    if (ring->spilled_bytes || size > get_free_bytes(ring)) {
        wake_writer(ring);
        if (!force || spill_entry(ring, size))
            return FULL;
    } else {
        commit_entry(ring, ring->scratch, size);
        if (ring->head - ring->tail >= ring->wake_threshold)
            wake_writer(ring);
    }
    ring->event_count += !(content_flags & CONTENT_CHUNKS);
    return ACCEPTED;
}

/* ---- Events ---- */

static char *pack_tagged(char *out, uint8_t tag, uint64_t value, int width) {
    uint64_t big_endian = __builtin_bswap64(value << (64 - 8 * width));
    *out = (char)tag;
    memcpy(out + 1, &big_endian, 8); /* the excess is overwritten, or falls in the scratch buffer's slack */
    return out + 1 + width;
}

static char *pack_number(char *out, uint64_t value) {
    if (value < 0x80) {
        *out = (char)value;
        return out + 1;
    }
    if (value <= UINT16_MAX)
        return pack_tagged(out, 0xCD, value, 2);
    return value <= UINT32_MAX ? pack_tagged(out, 0xCE, value, 4) : pack_tagged(out, 0xCF, value, 8);
}

static size_t get_size(PyObject *bytes) { return (size_t)PyBytes_GET_SIZE(bytes); }

static char *pack_bytes(char *out, PyObject *bytes) {
    size_t size = get_size(bytes);
    if (size <= UINT8_MAX)
        out = pack_tagged(out, 0xC4, size, 1);
    else
        out = size <= UINT16_MAX ? pack_tagged(out, 0xC5, size, 2) : pack_tagged(out, 0xC6, size, 4);
    memcpy(out, PyBytes_AS_STRING(bytes), size);
    return out + size;
}

/* False unless the object is an int from 0 to 2**63 - 1. Never raises. */
static bool read_number(PyObject *object, uint64_t *number) {
    int overflow;
    long long value = PyLong_Check(object) ? PyLong_AsLongLongAndOverflow(object, &overflow) : -1;
    *number = (uint64_t)value;
    return value >= 0;
}

typedef struct {
    uint64_t run, start, flags;
    PyObject *event_context, *operation_info, *target, *arguments, *result;
} event_fields;

/* Parses the eight fields in `args`. Returns ACCEPTED if the event is_valid in one record with inline payloads. */
static int read_event(const Ring *ring, PyObject *const *args, event_fields *event) {
    *event = (event_fields){.event_context = args[1],
                            .operation_info = args[2],
                            .target = args[3],
                            .arguments = args[6],
                            .result = args[7]};
    if (!is_accepting(ring))
        return CLOSED;
    if (!read_number(args[0], &event->run) || !read_number(args[4], &event->start) ||
        !read_number(args[5], &event->flags) || !PyBytes_Check(event->event_context) ||
        !PyBytes_Check(event->operation_info) || !PyBytes_Check(event->target) || !PyBytes_Check(event->arguments) ||
        !PyBytes_Check(event->result))
        return MALFORMED;
    size_t target = get_size(event->target), arguments = get_size(event->arguments), result = get_size(event->result);
    size_t size =
        MAX_FRAMING + get_size(event->event_context) + get_size(event->operation_info) + target + arguments + result;
    bool is_inline = target <= ring->max_inline && arguments <= ring->max_inline && result <= ring->max_inline;
    return is_inline && size <= ring->max_record ? ACCEPTED : TOO_LARGE;
}

static int enqueue_event(Ring *ring, uint64_t kind, const event_fields *event) {
    uint64_t start = Py_MAX(event->start, ring->epoch), end = read_clock(CLOCK_MONOTONIC);
    char *out = get_scratch_record(ring);
    *out++ = (char)(0x90 | FIELD_COUNT);
    out = pack_number(out, kind);
    out = pack_number(out, event->run);
    out = pack_bytes(out, event->event_context);
    out = pack_bytes(out, event->operation_info);
    out = pack_bytes(out, event->target);
    out = pack_number(out, start - ring->epoch);
    out = pack_number(out, end > start ? end - start : 0);
    out = pack_number(out, event->flags);
    out = pack_bytes(out, event->arguments);
    out = pack_bytes(out, event->result);
    uint32_t content_flags = get_content_flags(kind, event->run, event->flags);
    return enqueue_record(ring, (size_t)(out - get_scratch_record(ring)), event->run, content_flags, false);
}

/* Only cffi can read the address in its pointer objects, so the address is cached. */
static bool set_prefilter(Ring *ring, PyObject *prefilter) {
    while (ring->prefilter_object != prefilter) { /* releasing the old one may run code that sets another */
        PyObject *address = PyObject_CallOneArg(ring->get_address, prefilter);
        if (!address)
            return false;
        ring->prefilter = PyLong_AsVoidPtr(address);
        Py_DECREF(address);
        Py_XSETREF(ring->prefilter_object, Py_NewRef(prefilter));
    }
    return true;
}

static int scan_payload(const Ring *ring, PyObject *payload) {
    return sc_scan_payload(ring->prefilter, PyBytes_AS_STRING(payload), get_size(payload));
}

/* A bin on its own was `bytes`, which needs no encoder. One inside a value may have been a bytearray. */
static int get_rejection_mask(PyObject *result, bool is_encoded) {
    uint8_t tag = (uint8_t)PyBytes_AS_STRING(result)[0];
    return is_encoded || tag == 0xC4 || tag == 0xC5 ? SC_SCAN_SECRET : ~0;
}

static PyObject *push_call(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count < 10 || count > 11 || !Py_IS_TYPE(args[0], &ring_type))
        return PyErr_Format(PyExc_TypeError, "push_call() takes a ring, a prefilter, eight fields and is_encoded");
    bool is_encoded = count == 11 && args[10] == Py_True; /* the encoder wrote the result's bins and tags */
    Ring *ring = (Ring *)args[0];
    if (!set_prefilter(ring, args[1]))
        return NULL;
    event_fields event;
    int status = read_event(ring, args + 2, &event);
    if (status == ACCEPTED && (scan_payload(ring, event.arguments) & SC_SCAN_SECRET ||
                               scan_payload(ring, event.result) & get_rejection_mask(event.result, is_encoded)))
        status = MAY_CONTAIN_SECRET;
    return PyLong_FromLong(status == ACCEPTED ? enqueue_event(ring, KIND_CALL, &event) : status);
}

/* ---- The Ring type ---- */

static PyObject *ring_put_event(Ring *ring, PyObject *const *args, Py_ssize_t count) {
    if (count != 9)
        return PyErr_Format(PyExc_TypeError, "put_event() takes a kind and eight fields");
    event_fields event;
    uint64_t kind;
    bool is_valid_kind = read_number(args[0], &kind) && kind > 0 && kind < KIND_CHUNK;
    int status = is_valid_kind ? read_event(ring, args + 1, &event) : MALFORMED;
    return PyLong_FromLong(status == ACCEPTED ? enqueue_event(ring, kind, &event) : status);
}

static int enqueue_packed(Ring *ring, PyObject *record, uint64_t run, uint32_t content_flags, bool force) {
    memcpy(get_scratch_record(ring), PyBytes_AS_STRING(record), get_size(record));
    return enqueue_record(ring, get_size(record), run, content_flags, force);
}

static PyObject *ring_put_record(Ring *ring, PyObject *args) {
    PyObject *record;
    unsigned long long kind, run, flags;
    int force;
    if (!PyArg_ParseTuple(args, "SKKKp", &record, &kind, &run, &flags, &force))
        return NULL;
    if (!is_accepting(ring))
        return PyLong_FromLong(CLOSED);
    if (get_size(record) > ring->max_record)
        return PyLong_FromLong(TOO_LARGE);
    return PyLong_FromLong(enqueue_packed(ring, record, run, get_content_flags(kind, run, flags), force));
}

static int check_group(Ring *ring, PyObject *records, uint64_t overflow, uint64_t oldest) {
    uint64_t size = 0;
    if (!is_accepting(ring))
        return CLOSED;
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(records); index++) {
        PyObject *record = PyList_GET_ITEM(records, index);
        if (!PyBytes_Check(record))
            return MALFORMED;
        if (get_size(record) > ring->max_record)
            return TOO_LARGE;
        size += sizeof(entry_header) + get_size(record);
    }
    if (oldest < ring->segment_start)
        return STALE;
    if ((!ring->spilled_bytes && size <= get_free_bytes(ring)) || ring->spilled_bytes + size <= overflow)
        return ACCEPTED;
    wake_writer(ring);
    return FULL;
}

/* Atomic, so that no segment boundary falls between a payload's chunks and its event. */
static PyObject *ring_put_group(Ring *ring, PyObject *args) {
    PyObject *records;
    unsigned long long kind, run, flags, overflow, oldest;
    if (!PyArg_ParseTuple(args, "O!KKKKK", &PyList_Type, &records, &kind, &run, &flags, &overflow, &oldest))
        return NULL;
    int status = check_group(ring, records, overflow, oldest);
    for (Py_ssize_t index = 0, last = PyList_GET_SIZE(records) - 1; index <= last && status == ACCEPTED; index++) {
        uint32_t content_flags = index == last ? get_content_flags(kind, run, flags) : CONTENT_CHUNKS;
        status = enqueue_packed(ring, PyList_GET_ITEM(records, index), index == last ? run : 0, content_flags, true);
    }
    return PyLong_FromLong(status);
}

static PyObject *ring_start_segment(Ring *ring, PyObject *Py_UNUSED(nothing)) {
    ring->segment_start = ring->head + ring->spilled_bytes;
    return PyLong_FromUnsignedLongLong(ring->segment_start);
}

static PyObject *ring_set_mirror(Ring *ring, PyObject *argument) {
    Py_buffer mirror;
    release_mirror(ring);
    if (argument == Py_None)
        Py_RETURN_NONE;
    if (PyObject_GetBuffer(argument, &mirror, PyBUF_WRITABLE) < 0)
        return NULL;
    if (!ring->data || is_inherited(ring) || mirror.len != ring->memory.len) {
        PyBuffer_Release(&mirror);
        return PyErr_Format(PyExc_ValueError, "a mirror needs an attached ring of the same size, in this process");
    }
    ring->mirror = mirror;
    ring->is_mirrored = true;
    update_mirror(ring, ring->tail, ring->head - ring->tail);
    Py_RETURN_NONE;
}

static PyObject *ring_release(Ring *ring, PyObject *argument) {
    uint64_t position;
    if (!ring->data || is_inherited(ring) || !read_number(argument, &position) || position < ring->tail ||
        position > ring->head)
        return PyErr_Format(PyExc_ValueError, "position %R is outside the ring's queued range", argument);
    ((ring_header *)ring->memory.buf)->tail = ring->tail = position;
    update_mirror(ring, position, 0);
    drain_spill(ring);
    Py_RETURN_NONE;
}

static PyObject *ring_wait(Ring *ring, PyObject *argument) {
    long milliseconds = PyLong_AsLong(argument);
    if (PyErr_Occurred())
        return NULL;
    if (!ring->is_wake_requested && !ring->spilled_bytes && is_accepting(ring)) {
        PyLockStatus lock_status;
        ring->is_sleeping = true;
        Py_BEGIN_ALLOW_THREADS
        lock_status = PyThread_acquire_lock_timed(ring->wake_lock, milliseconds * 1000, 0);
        Py_END_ALLOW_THREADS
        if (lock_status != PY_LOCK_ACQUIRED && !ring->is_sleeping) /* released just after the timeout */
            PyThread_acquire_lock(ring->wake_lock, NOWAIT_LOCK);
    }
    ring->is_sleeping = ring->is_wake_requested = false;
    Py_RETURN_NONE;
}

static PyObject *ring_wake(Ring *ring, PyObject *Py_UNUSED(nothing)) {
    if (!is_inherited(ring))
        wake_writer(ring);
    Py_RETURN_NONE;
}

static PyObject *ring_close(Ring *ring, PyObject *nothing) {
    ring->is_closed = true;
    return ring_wake(ring, nothing);
}

static void release_memory(Ring *ring) {
    PyMem_RawFree(ring->scratch);
    PyMem_RawFree(ring->spill);
    ring->is_closed = true;
    ring->spilled_bytes = 0;
    ring->data = ring->scratch = ring->spill = NULL;
    release_mirror(ring);
    PyBuffer_Release(&ring->memory);
}

static PyObject *ring_detach(Ring *ring, PyObject *Py_UNUSED(nothing)) {
    release_memory(ring);
    Py_RETURN_NONE;
}

static void ring_dealloc(Ring *ring) {
    release_memory(ring);
    if (ring->wake_lock && !is_inherited(ring))
        PyThread_free_lock(ring->wake_lock);
    Py_XDECREF(ring->get_address);
    Py_XDECREF(ring->prefilter_object);
    Py_TYPE(ring)->tp_free(ring);
}

static bool initialize_ring(Ring *ring, PyObject *args) {
    unsigned long long session;
    PyObject *get_address;
    if (!PyArg_ParseTuple(args, "w*KO", &ring->memory, &session, &get_address))
        return false;
    if ((size_t)ring->memory.len < sizeof(ring_header) + MIN_CAPACITY) {
        PyErr_Format(PyExc_ValueError, "a ring needs at least %d bytes", MIN_CAPACITY);
        return false;
    }
    ring->get_address = Py_NewRef(get_address);
    ring->session = session;
    ring->fork_generation = fork_generation;
    ring->epoch = read_clock(CLOCK_MONOTONIC);
    ring->data = (char *)ring->memory.buf + sizeof(ring_header);
    ring->capacity = (size_t)ring->memory.len - sizeof(ring_header);
    ring->max_inline = Py_MIN(ring->capacity / 8, MAX_INLINE);
    ring->max_record = Py_MIN(ring->capacity - sizeof(entry_header), MAX_FRAME);
    ring->wake_threshold = Py_MIN(ring->capacity / 4, MAX_FRAME);
    ring->scratch = PyMem_RawMalloc(sizeof(entry_header) + ring->max_record + sizeof(uint64_t));
    ring->wake_lock = PyThread_allocate_lock();
    if (!ring->scratch || !ring->wake_lock) {
        PyErr_NoMemory();
        return false;
    }
    PyThread_acquire_lock(ring->wake_lock, NOWAIT_LOCK);
    *(ring_header *)ring->memory.buf = (ring_header){
        .magic = {'S', 'C', 'A', 'P', 'R', 'I', 'N', 'G'}, .session = session, .capacity = ring->capacity};
    return true;
}

static PyObject *ring_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Ring *ring = (Ring *)type->tp_alloc(type, 0);
    if (ring && !initialize_ring(ring, args))
        Py_CLEAR(ring);
    return (PyObject *)ring;
}

static PyObject *ring_get_position(Ring *ring, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(ring->head + ring->spilled_bytes);
}

static PyObject *ring_is_accepting(Ring *ring, void *Py_UNUSED(closure)) { return PyBool_FromLong(is_accepting(ring)); }

static PyObject *ring_is_inherited(Ring *ring, void *Py_UNUSED(closure)) { return PyBool_FromLong(is_inherited(ring)); }

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

static PyTypeObject ring_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shadowcap._journal.ring.Ring",
    .tp_basicsize = sizeof(Ring),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = ring_new,
    .tp_dealloc = (destructor)ring_dealloc,
    .tp_methods = (PyMethodDef[]){
        METHOD("put_event", ring_put_event, METH_FASTCALL),
        METHOD("put_record", ring_put_record, METH_VARARGS),
        METHOD("put_group", ring_put_group, METH_VARARGS),
        METHOD("start_segment", ring_start_segment, METH_NOARGS),
        METHOD("set_mirror", ring_set_mirror, METH_O),
        METHOD("release", ring_release, METH_O),
        METHOD("wait", ring_wait, METH_O),
        METHOD("wake_writer", ring_wake, METH_NOARGS),
        METHOD("close", ring_close, METH_NOARGS),
        METHOD("detach", ring_detach, METH_NOARGS),
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"epoch", T_ULONGLONG, offsetof(Ring, epoch), 0, NULL},
        {"wake_threshold", T_ULONGLONG, offsetof(Ring, wake_threshold), 0, NULL},
        {"event_count", T_ULONGLONG, offsetof(Ring, event_count), READONLY, NULL},
        {"spilled_bytes", T_ULONGLONG, offsetof(Ring, spilled_bytes), READONLY, NULL},
        {"released_position", T_ULONGLONG, offsetof(Ring, tail), READONLY, NULL},
        {"max_inline", T_ULONGLONG, offsetof(Ring, max_inline), READONLY, NULL},
        {"is_mirrored", T_BOOL, offsetof(Ring, is_mirrored), READONLY, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"position", (getter)ring_get_position, NULL, NULL, NULL},
        {"is_accepting", (getter)ring_is_accepting, NULL, NULL, NULL},
        {"is_inherited", (getter)ring_is_inherited, NULL, NULL, NULL},
        {0},
    },
};

/* ---- Reading ---- */

typedef struct {
    uint64_t min_run, max_run;
    uint32_t event_count, content_flags;
} summary;

static void add_to_summary(summary *sum, uint64_t run, uint32_t content_flags) {
    sum->content_flags |= content_flags;
    sum->event_count += !(content_flags & CONTENT_CHUNKS);
    if (run) {
        sum->min_run = sum->min_run ? Py_MIN(sum->min_run, run) : run;
        sum->max_run = Py_MAX(sum->max_run, run);
    }
}

static PyObject *build_summary(const summary *sum) {
    return Py_BuildValue("IIKK", sum->content_flags, sum->event_count, (unsigned long long)sum->min_run,
                         (unsigned long long)sum->max_run);
}

/* Allocating a whole frame and shrinking it would be simpler, but fragments the heap by tens of megabytes. */
static size_t measure_records(const char *data, uint64_t capacity, uint64_t position, uint64_t stop) {
    size_t size = 0;
    entry_header entry;
    for (; position < stop; position += sizeof entry + entry.size) {
        copy_out(&entry, data, capacity, position, sizeof entry);
        if (entry.size == 0 || entry.size > Py_MIN(capacity, MAX_FRAME) - size)
            break;
        size += entry.size;
    }
    return size;
}

/* Validates every entry, since the image may be a damaged file. */
static PyObject *copy_records(const char *data, uint64_t capacity, uint64_t session, uint64_t position, uint64_t stop) {
    size_t limit = measure_records(data, capacity, position, stop), size = 0;
    PyObject *records = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)limit);
    if (!records)
        return NULL;
    summary sum = {0};
    while (size < limit) {
        entry_header entry;
        char *record = PyBytes_AS_STRING(records) + size;
        copy_out(&entry, data, capacity, position, sizeof entry);
        if (entry.size == 0 || entry.size > limit - size)
            break;
        copy_out(record, data, capacity, position + sizeof entry, entry.size);
        if (entry.checksum != compute_checksum(session, position, &entry, record))
            break;
        add_to_summary(&sum, entry.run, entry.content_flags);
        size += entry.size;
        position += sizeof entry + entry.size;
    }
    if (_PyBytes_Resize(&records, (Py_ssize_t)size) < 0)
        return NULL;
    return Py_BuildValue("NKN", records, (unsigned long long)position, build_summary(&sum));
}

static PyObject *read_records(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer image;
    unsigned long long session, start, stop;
    if (!PyArg_ParseTuple(args, "y*KKK", &image, &session, &start, &stop))
        return NULL;
    PyObject *result = (size_t)image.len < sizeof(ring_header) + MIN_CAPACITY
        ? PyErr_Format(PyExc_ValueError, "the image is smaller than the minimum ring size")
        : copy_records((char *)image.buf + sizeof(ring_header), (size_t)image.len - sizeof(ring_header), session,
                    start, stop);
    PyBuffer_Release(&image);
    return result;
}

/* Whether an object is a list with one item for each letter: n a number, b bytes, p a payload field. */
static bool has_shape(PyObject *list, const char *shape) {
    if (!PyList_CheckExact(list) || (size_t)PyList_GET_SIZE(list) != strlen(shape))
        return false;
    for (Py_ssize_t index = 0; shape[index]; index++) {
        PyObject *item = PyList_GET_ITEM(list, index);
        uint64_t number;
        bool is_valid = shape[index] == 'n' ? PyLong_CheckExact(item) && read_number(item, &number)
                                        : PyBytes_CheckExact(item) || (shape[index] == 'p' && has_shape(item, "bnnn"));
        if (!is_valid)
            return false;
    }
    return true;
}

static uint64_t get_number(PyObject *list, Py_ssize_t index) {
    uint64_t number;
    read_number(PyList_GET_ITEM(list, index), &number);
    return number;
}

static PyObject *summarize_records(PyObject *Py_UNUSED(module), PyObject *records) {
    if (!PyList_CheckExact(records))
        return PyErr_Format(PyExc_TypeError, "summarize_records() takes a list");
    summary sum = {0};
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(records); index++) {
        PyObject *record = PyList_GET_ITEM(records, index);
        if (has_shape(record, "nnbbpnnnpp") && get_number(record, KIND) < KIND_CHUNK) {
            uint64_t run = get_number(record, RUN);
            add_to_summary(&sum, run, get_content_flags(get_number(record, KIND), run, get_number(record, FLAGS)));
        } else if (has_shape(record, "nbnb") && get_number(record, KIND) == KIND_CHUNK) {
            add_to_summary(&sum, 0, CONTENT_CHUNKS);
        } else {
            Py_RETURN_NONE;
        }
    }
    return build_summary(&sum);
}

/* ---- System calls that bypass Python's functions, which tests mock and sessions record ---- */

static PyObject *get_monotonic_ns(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLongLong((long long)read_clock(CLOCK_MONOTONIC));
}

static PyObject *get_wall_clock_ns(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLongLong((long long)read_clock(CLOCK_REALTIME));
}

static PyObject *generate_random_id(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    uint64_t id;
    return getentropy(&id, sizeof id) ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromUnsignedLongLong(id);
}

/* On a network file system, a page fault waits for a server, with the GIL held. */
static PyObject *is_network_file(PyObject *Py_UNUSED(module), PyObject *file) {
    int descriptor = PyObject_AsFileDescriptor(file);
    if (descriptor < 0)
        return NULL;
#ifdef __linux__
    enum { NFS = 0x6969, CEPH = 0x00C36400, FUSE = 0x65735546, V9FS = 0x01021997 };
    const uint32_t cifs = 0xFF534D42, smb2 = 0xFE534D42;
    struct statfs system;
    if (fstatfs(descriptor, &system) == 0) {
        uint32_t type = (uint32_t)system.f_type;
        return PyBool_FromLong(type == NFS || type == CEPH || type == FUSE || type == V9FS || type == cifs ||
                               type == smb2);
    }
#endif
    Py_RETURN_FALSE;
}

static PyMethodDef functions[] = {
    METHOD("push_call", push_call, METH_FASTCALL),
    METHOD("read_records", read_records, METH_VARARGS),
    METHOD("summarize_records", summarize_records, METH_O),
    METHOD("filter_records", sc_filter_records, METH_VARARGS),
    METHOD("find_event_indexes", sc_find_event_indexes, METH_VARARGS),
    METHOD("collect_run_numbers", sc_collect_run_numbers, METH_VARARGS),
    METHOD("get_monotonic_ns", get_monotonic_ns, METH_NOARGS),
    METHOD("get_wall_clock_ns", get_wall_clock_ns, METH_NOARGS),
    METHOD("generate_random_id", generate_random_id, METH_NOARGS),
    METHOD("is_network_file", is_network_file, METH_O),
    {0},
};

int sc_ring_export(const char *module_name) {
    PyObject *module = PyImport_AddModule(module_name);
    if (!module || PyModule_AddType(module, &ring_type) < 0 || PyModule_AddFunctions(module, functions) < 0) {
        PyErr_WriteUnraisable(module);
        return -1;
    }
    return pthread_atfork(NULL, NULL, count_fork);
}
