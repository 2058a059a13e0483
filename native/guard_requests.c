#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "guard.h"
#include "guard_requests.h"
#include "rebind.h"

#ifdef SC_CAN_REBIND
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/syscall.h>

#if PY_VERSION_HEX < 0x030D0000
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

#define DECISION_TIMEOUT_NS 3000000000L
#define LISTING_TIMEOUT_NS 500000000L
#define NS_PER_SECOND 1000000000L

static atomic_int mode;
static atomic_bool is_listing_suspended;
static atomic_uint timeout_count;
static _Atomic pid_t guarded_pid;
static PyObject *handler;

typedef struct {
    const char *event;
    long detail;
    PyThreadState *caller; /* NULL for a thread that a C library started */
    atomic_bool is_abandoned;
    atomic_int reference_count;
    int decision;
    sem_t completion;
    char library[PATH_MAX];
    Py_ssize_t subject_size;
    char subject[];
} request;

static void release_request(request *pending) {
    if (--pending->reference_count) return;
    sem_destroy(&pending->completion);
    free(pending);
}

static int raise_error(void *error) {
    PyErr_SetObject((PyObject *)Py_TYPE((PyObject *)error), error);
    Py_DECREF((PyObject *)error);
    return -1;
}

/* In the main thread the error may be a signal handler's, which the program has to get once the C call returns. */
static void forward_error(void) {
    if (syscall(SYS_gettid) != getpid()) {
        PyErr_WriteUnraisable(handler);
        return;
    }
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    if (Py_AddPendingCall(raise_error, error)) Py_DECREF(error);
    Py_DECREF(type);
    Py_XDECREF(traceback);
}

static void call_handler(request *pending) {
    PyThreadState *caller = pending->is_abandoned ? NULL : pending->caller;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    sc_is_checked = true;
    PyObject *context = Py_NewRef(caller && caller->context ? caller->context : Py_None);
    PyObject *frame = caller ? (PyObject *)PyThreadState_GetFrame(caller) : NULL;
    PyObject *result = PyObject_CallFunction(handler, "sy#lyNN", pending->event, pending->subject, pending->subject_size,
                                             pending->detail, pending->library, context, frame ? frame : Py_NewRef(Py_None));
    if (result) pending->decision = (int)PyLong_AsLong(result);
    else forward_error();
    Py_XDECREF(result);
    sc_is_checked = false;
    PyErr_Restore(type, value, traceback);
}

static void *handle_request(void *argument) {
    request *pending = argument;
    PyGILState_STATE state = PyGILState_Ensure();
    call_handler(pending);
    PyGILState_Release(state);
    sem_post(&pending->completion);
    release_request(pending);
    return NULL;
}

/* The caller may hold a lock that the owner of the GIL waits for, so another thread takes the GIL for it.
 * Returns whether that thread finished within `timeout_ns`. */
static bool wait_for_decision(request *pending, long timeout_ns) {
    pthread_t thread;
    pending->reference_count++;
    if (!Py_IsInitialized() || pthread_create(&thread, NULL, handle_request, pending)) {
        pending->reference_count--;
        return false;
    }
    pthread_detach(thread);
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (deadline.tv_nsec + timeout_ns) / NS_PER_SECOND;
    deadline.tv_nsec = (deadline.tv_nsec + timeout_ns) % NS_PER_SECOND;
    while (sem_timedwait(&pending->completion, &deadline))
        if (errno != EINTR) return !(pending->is_abandoned = true);
    return true;
}

bool sc_is_guarded_process(void) { return getpid() == guarded_pid; }
bool sc_is_mode_active(int modes) { return (mode & modes) && sc_is_guarded_process(); }

int sc_get_decision(const void *call_site, int strict_modes, const char *event, const void *subject, size_t size, long detail) {
    if (!sc_is_mode_active(SC_ANY_SESSION) || sc_is_checked) return SC_ALLOW;
    PyThreadState *caller = PyGILState_GetThisThreadState();
    if (!caller && strict_modes && !(mode & SC_REPLAYING)) return SC_ALLOW; /* it may belong to a recorded port */
    /* A call that is only listed must not keep stalling the program, as SQLite's would on a shared connection. */
    bool is_only_listed = !(mode & (strict_modes ? strict_modes : SC_REPLAYING));
    if (is_only_listed && is_listing_suspended) return SC_ALLOW;
    int saved_errno = errno, decision = mode & strict_modes ? SC_DENY : SC_ALLOW;
    request *pending = malloc(sizeof *pending + size);
    bool has_decision = pending != NULL;
    if (pending) {
        *pending = (request){event, detail, caller, .reference_count = 1, .decision = -1, .subject_size = (Py_ssize_t)size};
        memcpy(pending->subject, subject, size);
        sem_init(&pending->completion, 0, 0);
        sc_get_object_path(call_site, pending->library, sizeof pending->library);
        if (caller && caller == PyThreadState_GetUnchecked()) call_handler(pending);
        else has_decision = wait_for_decision(pending, is_only_listed ? LISTING_TIMEOUT_NS : DECISION_TIMEOUT_NS);
        if (!has_decision && is_only_listed) is_listing_suspended = true;
        if ((has_decision = has_decision && pending->decision >= 0)) decision = pending->decision;
        release_request(pending);
    }
    timeout_count += !has_decision && decision == SC_DENY;
    errno = decision == SC_DENY ? EPERM : saved_errno;
    return decision;
}

void sc_set_handler(int new_mode, uintptr_t new_handler) {
    handler = (PyObject *)new_handler;
    guarded_pid = getpid();
    is_listing_suspended = false;
    mode = new_mode;
}

unsigned sc_guard_get_timeout_count(void) { return timeout_count; }
bool sc_guard_is_listing_suspended(void) { return is_listing_suspended; }
#endif
