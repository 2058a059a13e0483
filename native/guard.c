#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "guard.h"
#include "guard_requests.h"
#include "rebind.h"

#include <sys/wait.h>

_Thread_local bool sc_is_checked;

bool sc_is_child(int pid) {
    siginfo_t unused;
    return !waitid(P_PID, (id_t)pid, &unused, WEXITED | WNOHANG | WNOWAIT);
}

#ifndef SC_CAN_REBIND
void sc_guard_set_mode(int Py_UNUSED(mode), uintptr_t Py_UNUSED(handler)) {}
void sc_guard_rebind(bool Py_UNUSED(is_bound)) {}
bool sc_guard_is_complete(void) { return false; }
unsigned sc_guard_get_timeout_count(void) { return 0; }
bool sc_guard_is_listing_suspended(void) { return false; }
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <utime.h>

#define EXEMPT_COUNT 256
#define DENIAL_CAPACITY 1024

static atomic_bool is_rebound, is_complete;
static _Atomic ino_t exempt_inodes[EXEMPT_COUNT]; /* by descriptor */

/* ---- Denials that outlast a replay ----
 * A library's threads would deliver what a replay queued as soon as that replay closed. So a call site and port that
 * were denied to one stay denied to all that existed then, and to those that they start. A new client is unaffected. */

static _Atomic uintptr_t denial_keys[DENIAL_CAPACITY];
static atomic_uint denial_count;
static _Thread_local unsigned first_denial_index;

static bool is_library_thread(void) { return !PyGILState_GetThisThreadState(); }

static bool was_denied(uintptr_t key) {
    unsigned count = denial_count;
    for (unsigned index = count; index > first_denial_index && count - index < DENIAL_CAPACITY; index--)
        if (denial_keys[(index - 1) % DENIAL_CAPACITY] == key) return true;
    return false;
}

static bool check_network(const void *site, const char *event, const void *subject, size_t size, long detail, uint16_t port) {
    bool is_allowed = sc_get_decision(site, SC_REPLAYING, event, subject, size, detail);
    uintptr_t key = (uintptr_t)site << 16 | port;
    if (was_denied(key) && is_library_thread()) {
        errno = EPERM;
        return false;
    }
    if (!is_allowed && is_library_thread()) denial_keys[denial_count++ % DENIAL_CAPACITY] = key;
    return is_allowed;
}

typedef struct {
    void *(*function)(void *), *argument;
    unsigned first_denial_index;
} thread_start;

static void *start_thread(void *argument) {
    thread_start start = *(thread_start *)argument;
    free(argument);
    first_denial_index = start.first_denial_index;
    return start.function(start.argument);
}

static int stub_pthread_create(pthread_t *thread, const pthread_attr_t *options, void *(*function)(void *), void *argument) {
    if (!denial_count) return pthread_create(thread, options, function, argument);
    thread_start *start = malloc(sizeof *start);
    if (!start) return EAGAIN;
    *start = (thread_start){function, argument, is_library_thread() ? first_denial_index : denial_count};
    int error = pthread_create(thread, options, start_thread, start);
    if (error) free(start);
    return error;
}

/* ---- Filters for the calls that need a decision ---- */

static bool check_text(const void *site, const char *event, const char *text, long detail) {
    return !text || sc_get_decision(site, SC_REPLAYING, event, text, strlen(text), detail);
}

static bool check_path(const void *site, const char *event, int directory, const char *path) {
    return sc_get_decision(site, SC_PROTECTING_FILES, event, path ? path : "", path ? strlen(path) : 0, directory);
}

static bool check_open(const void *site, int directory, const char *path, int flags) {
    bool is_writing = flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC) && (flags & O_TMPFILE) != O_TMPFILE;
    return !is_writing || check_path(site, "write", directory, path);
}

static bool check_address(const void *site, const char *event, const struct sockaddr *address, socklen_t size, int local_port) {
    int family = address ? address->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6 && family != AF_UNIX) return true;
    uint16_t port = family == AF_UNIX ? 0 : ntohs(((const struct sockaddr_in *)address)->sin_port);
    return check_network(site, event, address, size, local_port, port);
}

/* Signal handlers write to pipes and socket pairs, so those must return before anything that is not async-signal-safe. */
static bool check_send(const void *site, int fd) {
    struct sockaddr_storage peer;
    socklen_t size = sizeof peer;
    if (fd <= STDERR_FILENO || !sc_is_mode_active(SC_REPLAYING)) return true;
    int saved_errno = errno;
    bool is_external = !getpeername(fd, (struct sockaddr *)&peer, &size) && size > sizeof peer.ss_family;
    if (is_external && peer.ss_family == AF_UNIX) {
        struct ucred owner;
        socklen_t owner_size = sizeof owner;
        is_external = getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &owner, &owner_size) || owner.pid != getpid();
    }
    struct sockaddr_in6 local = {0}; /* IPv4 has its port at the same offset */
    socklen_t local_size = sizeof local;
    if (is_external) getsockname(fd, (struct sockaddr *)&local, &local_size);
    errno = saved_errno;
    return !is_external || check_address(site, "send", (struct sockaddr *)&peer, size, ntohs(local.sin6_port));
}

static bool check_send_to(const void *site, int fd, const struct sockaddr *address, socklen_t size) {
    return address && size ? check_address(site, "send to", address, size, 0) : check_send(site, fd);
}

static bool check_messages(const void *site, int fd, const struct mmsghdr *messages, unsigned count) {
    for (unsigned index = 0; index < count; index++)
        if (!check_send_to(site, fd, messages[index].msg_hdr.msg_name, messages[index].msg_hdr.msg_namelen)) return false;
    return true;
}

static bool check_write(const void *site, int fd) {
    struct stat status;
    if (fd <= STDERR_FILENO || !sc_is_mode_active(SC_REPLAYING) || fstat(fd, &status)) return true;
    if (S_ISSOCK(status.st_mode)) return check_send(site, fd);
    if (!S_ISREG(status.st_mode) || !status.st_nlink || !sc_is_mode_active(SC_PROTECTING_FILES)) return true;
    if (exempt_inodes[fd % EXEMPT_COUNT] == status.st_ino) return true;
    int decision = sc_get_decision(site, SC_PROTECTING_FILES, "write", "", 0, fd);
    if (decision == SC_EXEMPT) exempt_inodes[fd % EXEMPT_COUNT] = status.st_ino;
    return decision;
}

/* ---- Stubs ---- */

#define SITE __builtin_return_address(0)
#define STUB(name, failure, parameters, arguments, is_allowed) \
    static __typeof__(failure) stub_##name parameters { return (is_allowed) ? name arguments : (failure); }
#define ENTRY(directory, path) check_path(SITE, "entry", directory, path)
#define CONTENT(directory, path) check_path(SITE, "write", directory, path)
#define PROCESS(program) check_text(SITE, "process", program, 0)
#define READS_ONLY(access) (*access == 'r' && !strchr(access, '+'))
#define NO_SIZE ((ssize_t)-1)
#define NO_FILE ((FILE *)NULL)
typedef const char *text;
typedef char *const *texts;

/* Older C libraries lack these. No object that loads there imports them. */
__attribute__((weak)) int renameat2(int, text, int, text, unsigned);
__attribute__((weak)) ssize_t pwritev2(int, const struct iovec *, int, off_t, int);
__attribute__((weak)) ssize_t copy_file_range(int, off_t *, int, off_t *, size_t, unsigned);

STUB(connect, -1, (int fd, const struct sockaddr *to, socklen_t size), (fd, to, size), check_address(SITE, "connect", to, size, 0))
STUB(send, NO_SIZE, (int fd, const void *data, size_t size, int flags), (fd, data, size, flags), check_send(SITE, fd))
STUB(sendto, NO_SIZE, (int fd, const void *data, size_t size, int flags, const struct sockaddr *to, socklen_t to_size),
     (fd, data, size, flags, to, to_size), check_send_to(SITE, fd, to, to_size))
STUB(sendmsg, NO_SIZE, (int fd, const struct msghdr *message, int flags), (fd, message, flags),
     check_send_to(SITE, fd, message->msg_name, message->msg_namelen))
STUB(sendmmsg, -1, (int fd, struct mmsghdr *messages, unsigned count, int flags), (fd, messages, count, flags),
     check_messages(SITE, fd, messages, count))
STUB(gethostbyname, (struct hostent *)NULL, (text name), (name), check_text(SITE, "lookup", name, 0))
STUB(gethostbyname_r, EPERM, (text name, struct hostent *host, char *buffer, size_t size, struct hostent **result, int *error),
     (name, host, buffer, size, result, error), check_text(SITE, "lookup", name, 0) || (*result = NULL, *error = NO_RECOVERY, false))

STUB(write, NO_SIZE, (int fd, const void *data, size_t size), (fd, data, size), check_write(SITE, fd))
STUB(writev, NO_SIZE, (int fd, const struct iovec *parts, int count), (fd, parts, count), check_write(SITE, fd))
STUB(pwrite, NO_SIZE, (int fd, const void *data, size_t size, off_t offset), (fd, data, size, offset), check_write(SITE, fd))
STUB(pwritev, NO_SIZE, (int fd, const struct iovec *parts, int count, off_t offset), (fd, parts, count, offset), check_write(SITE, fd))
STUB(pwritev2, NO_SIZE, (int fd, const struct iovec *parts, int count, off_t offset, int flags), (fd, parts, count, offset, flags),
     check_write(SITE, fd))
STUB(copy_file_range, NO_SIZE, (int source, off_t *source_offset, int fd, off_t *offset, size_t size, unsigned flags),
     (source, source_offset, fd, offset, size, flags), check_write(SITE, fd))
STUB(fallocate, -1, (int fd, int flags, off_t offset, off_t size), (fd, flags, offset, size), check_write(SITE, fd))
STUB(posix_fallocate, EPERM, (int fd, off_t offset, off_t size), (fd, offset, size), check_write(SITE, fd))
STUB(sendfile, NO_SIZE, (int fd, int source, off_t *offset, size_t size), (fd, source, offset, size), check_write(SITE, fd))
STUB(splice, NO_SIZE, (int source, off_t *source_offset, int fd, off_t *offset, size_t size, unsigned flags),
     (source, source_offset, fd, offset, size, flags), check_write(SITE, fd))
STUB(ftruncate, -1, (int fd, off_t size), (fd, size), check_write(SITE, fd))
STUB(fchmod, -1, (int fd, mode_t permissions), (fd, permissions), check_write(SITE, fd))
STUB(fchown, -1, (int fd, uid_t user, gid_t group), (fd, user, group), check_write(SITE, fd))
STUB(futimens, -1, (int fd, const struct timespec *times), (fd, times), check_write(SITE, fd))
STUB(mmap, MAP_FAILED, (void *address, size_t size, int protection, int flags, int fd, off_t offset),
     (address, size, protection, flags, fd, offset), !(protection & PROT_WRITE && flags & MAP_SHARED) || check_write(SITE, fd))

/* Both ABIs pass a variadic integer in the register of a fixed one. */
STUB(open, -1, (text path, int flags, mode_t permissions), (path, flags, permissions), check_open(SITE, AT_FDCWD, path, flags))
STUB(openat, -1, (int directory, text path, int flags, mode_t permissions), (directory, path, flags, permissions),
     check_open(SITE, directory, path, flags))
STUB(creat, -1, (text path, mode_t permissions), (path, permissions), CONTENT(AT_FDCWD, path))
STUB(fopen, NO_FILE, (text path, text access), (path, access), READS_ONLY(access) || CONTENT(AT_FDCWD, path))
STUB(freopen, NO_FILE, (text path, text access, FILE *file), (path, access, file), READS_ONLY(access) || CONTENT(AT_FDCWD, path))
STUB(truncate, -1, (text path, off_t size), (path, size), CONTENT(AT_FDCWD, path))
STUB(chmod, -1, (text path, mode_t permissions), (path, permissions), CONTENT(AT_FDCWD, path))
STUB(fchmodat, -1, (int directory, text path, mode_t permissions, int flags), (directory, path, permissions, flags), CONTENT(directory, path))
STUB(chown, -1, (text path, uid_t user, gid_t group), (path, user, group), CONTENT(AT_FDCWD, path))
STUB(fchownat, -1, (int directory, text path, uid_t user, gid_t group, int flags), (directory, path, user, group, flags), CONTENT(directory, path))
STUB(lchown, -1, (text path, uid_t user, gid_t group), (path, user, group), ENTRY(AT_FDCWD, path))
STUB(mkfifo, -1, (text path, mode_t permissions), (path, permissions), ENTRY(AT_FDCWD, path))
STUB(utime, -1, (text path, const struct utimbuf *times), (path, times), CONTENT(AT_FDCWD, path))
STUB(utimes, -1, (text path, const struct timeval *times), (path, times), CONTENT(AT_FDCWD, path))
STUB(utimensat, -1, (int directory, text path, const struct timespec *times, int flags), (directory, path, times, flags), CONTENT(directory, path))
STUB(remove, -1, (text path), (path), ENTRY(AT_FDCWD, path))
STUB(unlink, -1, (text path), (path), ENTRY(AT_FDCWD, path))
STUB(unlinkat, -1, (int directory, text path, int flags), (directory, path, flags), ENTRY(directory, path))
STUB(rmdir, -1, (text path), (path), ENTRY(AT_FDCWD, path))
STUB(mkdir, -1, (text path, mode_t permissions), (path, permissions), check_path(SITE, "mkdir", AT_FDCWD, path))
STUB(mkdirat, -1, (int directory, text path, mode_t permissions), (directory, path, permissions), check_path(SITE, "mkdir", directory, path))
STUB(symlink, -1, (text target, text path), (target, path), ENTRY(AT_FDCWD, path))
STUB(symlinkat, -1, (text target, int directory, text path), (target, directory, path), ENTRY(directory, path))
STUB(link, -1, (text from, text to), (from, to), CONTENT(AT_FDCWD, from) && ENTRY(AT_FDCWD, to))
STUB(linkat, -1, (int from_directory, text from, int to_directory, text to, int flags), (from_directory, from, to_directory, to, flags),
     CONTENT(from_directory, from) && ENTRY(to_directory, to))
STUB(rename, -1, (text from, text to), (from, to), ENTRY(AT_FDCWD, from) && ENTRY(AT_FDCWD, to))
STUB(renameat, -1, (int from_directory, text from, int to_directory, text to), (from_directory, from, to_directory, to),
     ENTRY(from_directory, from) && ENTRY(to_directory, to))
STUB(renameat2, -1, (int from_directory, text from, int to_directory, text to, unsigned flags),
     (from_directory, from, to_directory, to, flags), ENTRY(from_directory, from) && ENTRY(to_directory, to))

STUB(fork, -1, (void), (), PROCESS("fork"))
STUB(system, -1, (text command), (command), PROCESS("sh"))
STUB(popen, NO_FILE, (text command, text access), (command, access), PROCESS("sh"))
STUB(execv, -1, (text path, texts arguments), (path, arguments), PROCESS(path))
STUB(execvp, -1, (text path, texts arguments), (path, arguments), PROCESS(path))
STUB(execve, -1, (text path, texts arguments, texts environment), (path, arguments, environment), PROCESS(path))
#define SPAWN_STUB(name)                                                                                                    \
    STUB(name, EPERM, (pid_t *pid, text path, const posix_spawn_file_actions_t *actions, const posix_spawnattr_t *options, \
                       texts arguments, texts environment), (pid, path, actions, options, arguments, environment), PROCESS(path))
SPAWN_STUB(posix_spawn)
SPAWN_STUB(posix_spawnp)
STUB(kill, -1, (pid_t pid, int number), (pid, number), !number || pid == getpid() || check_text(SITE, "signal", "", pid))

static int stub_getaddrinfo(text name, text service, const struct addrinfo *hints, struct addrinfo **result) {
    if (!name || (hints && hints->ai_flags & AI_NUMERICHOST)) return getaddrinfo(name, service, hints, result);
    long port = service ? atol(service) : 0;
    if (!check_network(SITE, "lookup", name, strlen(name), port, (uint16_t)port)) return EAI_FAIL;
    int error = getaddrinfo(name, service, hints, result);
    for (struct addrinfo *entry = error ? NULL : *result; entry && sc_is_mode_active(SC_ANY_SESSION); entry = entry->ai_next) {
        char pair[2 * NI_MAXHOST], address[NI_MAXHOST];
        if (getnameinfo(entry->ai_addr, entry->ai_addrlen, address, sizeof address, NULL, 0, NI_NUMERICHOST)) continue;
        snprintf(pair, sizeof pair, "%s %s", address, name);
        sc_get_decision(SITE, 0, "resolved", pair, strlen(pair), 0);
    }
    return error;
}

/* The paths that these create are exempt, like those from `tempfile`. */
#define TEMPORARY_STUB(name, failure, parameters, arguments)                                \
    static __typeof__(failure) stub_##name parameters {                                     \
        __typeof__(failure) result = name arguments;                                        \
        if (result != (failure)) sc_get_decision(SITE, 0, "temporary", path, strlen(path), AT_FDCWD); \
        return result;                                                                      \
    }
TEMPORARY_STUB(mkdtemp, (char *)NULL, (char *path), (path))
TEMPORARY_STUB(mkostemp, -1, (char *path, int flags), (path, flags))
TEMPORARY_STUB(mkstemp, -1, (char *path), (path))

static void *stub_dlsym(void *handle, text name);

#define IMPORT(name) {#name, (void *)name, (void *)stub_##name}
#define ALIAS(alias, name) {#alias, (void *)name, (void *)stub_##name}
#define LARGE_FILE(name) IMPORT(name), ALIAS(name##64, name)

/* Sorted by name. vfork() returns twice on one stack, which a stub cannot wrap, so it becomes fork(). */
static const sc_import imports[] = {
    ALIAS(__open64_2, open), ALIAS(__open_2, open), ALIAS(__openat64_2, openat), ALIAS(__openat_2, openat),
    IMPORT(chmod), IMPORT(chown), IMPORT(connect), IMPORT(copy_file_range), LARGE_FILE(creat), IMPORT(dlsym),
    IMPORT(execv), IMPORT(execve), IMPORT(execvp), LARGE_FILE(fallocate), IMPORT(fchmod), IMPORT(fchmodat), IMPORT(fchown),
    IMPORT(fchownat), LARGE_FILE(fopen), IMPORT(fork), LARGE_FILE(freopen), LARGE_FILE(ftruncate), IMPORT(futimens),
    IMPORT(getaddrinfo), IMPORT(gethostbyname), IMPORT(gethostbyname_r), IMPORT(kill), IMPORT(lchown), IMPORT(link), IMPORT(linkat),
    IMPORT(mkdir), IMPORT(mkdirat), IMPORT(mkdtemp), IMPORT(mkfifo), LARGE_FILE(mkostemp), LARGE_FILE(mkstemp), LARGE_FILE(mmap),
    LARGE_FILE(open), LARGE_FILE(openat), IMPORT(popen), LARGE_FILE(posix_fallocate), IMPORT(posix_spawn), IMPORT(posix_spawnp),
    IMPORT(pthread_create), LARGE_FILE(pwrite), IMPORT(pwritev), IMPORT(pwritev2), ALIAS(pwritev64, pwritev),
    ALIAS(pwritev64v2, pwritev2), IMPORT(remove), IMPORT(rename), IMPORT(renameat), IMPORT(renameat2), IMPORT(rmdir),
    IMPORT(send), LARGE_FILE(sendfile), IMPORT(sendmmsg), IMPORT(sendmsg), IMPORT(sendto), IMPORT(splice),
    IMPORT(symlink), IMPORT(symlinkat), IMPORT(system), LARGE_FILE(truncate), IMPORT(unlink), IMPORT(unlinkat),
    IMPORT(utime), IMPORT(utimensat), IMPORT(utimes), {"vfork", (void *)vfork, (void *)stub_fork}, IMPORT(write), IMPORT(writev),
};
#define IMPORT_COUNT (sizeof imports / sizeof *imports)

/* Returns the stub for a function that ctypes, cffi or a library looks up by name, or NULL. */
static __attribute__((noinline)) void *rebind_before_lookup(void *handle, text name) {
    if (!is_rebound || !sc_is_guarded_process()) return NULL;
    is_complete = sc_rebind(imports, IMPORT_COUNT, true);
    const sc_import *import = handle == RTLD_NEXT ? NULL : sc_find_import(imports, IMPORT_COUNT, name);
    return import && dlsym(handle, name) == import->original ? import->stub : NULL;
}

/* A dlopen() is followed by a symbol lookup. dlopen() and dlsym() both search from their caller's
 * object, so the first has no stub, and this one ends in a tail call. */
static void *stub_dlsym(void *handle, text name) {
    void *stub = rebind_before_lookup(handle, name);
    return stub ? stub : dlsym(handle, name);
}

void sc_guard_set_mode(int new_mode, uintptr_t new_handler) {
    for (int index = 0; index < EXEMPT_COUNT; index++) atomic_store_explicit(&exempt_inodes[index], 0, memory_order_relaxed);
    sc_set_handler(new_mode, new_handler);
}

void sc_guard_rebind(bool is_bound) {
    if (!is_bound && (!is_rebound || denial_count)) return;
    is_rebound = is_bound;
    is_complete = sc_rebind(imports, IMPORT_COUNT, is_bound);
}

bool sc_guard_is_complete(void) { return is_complete; }
#endif
